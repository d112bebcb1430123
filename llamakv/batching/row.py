"""A request, rendered and ready to decode."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamakv.batching.arguments import Request, check_request
from llamakv.errors import LlamaKVError
from llamakv.llama.adapters import Adapter
from llamakv.llama.prompts import Arguments, Prompt, generate_arguments, has_plain_chat_handler, prompt_of
from llamakv.prefix.tokens import NO_TOKENS, Tokens, as_tokens
from llamakv.wrapper.rendering import chat_to_completion
from llamakv.wrapper.session import Session

Result = dict[str, Any]
_DEFAULT_MAX_TOKENS = 16


@dataclass(eq=False)
class Row:
    index: int
    request: Request
    adapters: list[Adapter]
    seed: int
    tokens: Tokens
    """Empty for a row that only its chat handler can render."""
    max_tokens: int = 0
    completion: Arguments | None = None
    """The `create_completion` arguments. None: the row must run alone, through the wrapped `Llama`."""
    sampling: Arguments | None = None


def error_result(error: Exception) -> Result:
    if isinstance(error, UnicodeEncodeError):
        error = LlamaKVError("the request holds half of a surrogate pair, which is not text; remove or complete it")
    is_ours = isinstance(error, LlamaKVError)
    kind = "invalid_request_error" if isinstance(error, ValueError) else "server_error"
    return {"error": {"message": str(error) if is_ours else f"{type(error).__name__}: {error}", "type": kind}}


def checked_result(row: Row, result: Result) -> Result:
    if row.request.wants_json and not _is_whole_json(result["choices"][0]):
        tokens = result["usage"]["completion_tokens"]
        cause = (
            "the token limit; raise max_tokens"
            if result["choices"][0]["finish_reason"] == "length"
            else "a stop string"
        )
        return {
            "error": {"message": f"the JSON was cut off after {tokens} tokens by {cause}", "type": "incomplete_json"}
        }
    return result


def _is_whole_json(choice: Result) -> bool:
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    try:
        value = json.loads(text or "", strict=False)
    except (ValueError, RecursionError):
        return False
    # A number that was cut off still parses.
    return choice["finish_reason"] != "length" or not isinstance(value, int | float) or isinstance(value, bool)


def prepare_row(session: Session, index: int, raw_request: object, default_seed: int) -> Row:
    llm, request = session.handle.llm, check_request(raw_request)
    arguments = request.arguments
    adapters = (
        session.adapters if request.adapters is None else session.adapter_library.load(request.adapters, session.store)
    )
    row = Row(index, request, adapters, arguments.get("seed", default_seed), NO_TOKENS)
    if request.is_chat and not has_plain_chat_handler(llm):
        return row
    if request.is_chat:
        _check_plain_chat(arguments)
    completion = chat_to_completion(session, arguments) if request.is_chat else arguments
    sampling = generate_arguments(llm, completion)
    row.tokens = as_tokens(sampling.pop("tokens"))
    _check_tokens(session, row.tokens, completion)
    limit, room = completion.get("max_tokens", _DEFAULT_MAX_TOKENS), llm.n_ctx() - len(row.tokens)
    row.max_tokens = room if limit is None or limit <= 0 else min(limit, room)
    needs_prompt_logits = completion.get("echo") and completion.get("logprobs") is not None
    if session.family and session.family.name != "snapshot" and not needs_prompt_logits:
        row.completion, row.sampling = completion, sampling
    return row


def rendered_tokens(session: Session, row: Row) -> Tokens:
    if len(row.tokens):
        return row.tokens
    return prompt_of(session.handle.llm, chat_to_completion(session, row.request.arguments)["prompt"]).tokens


def _check_plain_chat(arguments: Arguments) -> None:
    if arguments.get("tool_choice") == "required":
        raise LlamaKVError('this model\'s chat handler cannot honour tool_choice "required"; name the tool')
    for message in arguments["messages"]:
        parts = message.get("content")
        if isinstance(parts, list) and any(isinstance(part, Mapping) and part.get("type") != "text" for part in parts):
            raise LlamaKVError("the messages hold an image or audio, and the model has no projector; give --mmproj")


def _check_tokens(session: Session, tokens: Tokens, completion: Arguments) -> None:
    context_tokens, vocabulary = session.handle.llm.n_ctx(), session.handle.vocabulary
    if not len(tokens):
        raise LlamaKVError("the prompt is empty")
    Prompt(tokens).check_fits(context_tokens)
    for token in (int(tokens.min()), int(tokens.max()), *map(int, completion.get("logit_bias") or ())):
        if not vocabulary.contains(token):
            raise LlamaKVError(f"{token} is not a token id of this model")
