"""A checked body as the requests that answer it on one model."""

import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from llamakv.api.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody
from llamakv.api.responses import ChatResponse, Choice, CompletionResponse, Response, ToolCallResponse
from llamakv.api.schemas import guide_for, schema_of
from llamakv.conversation.rendering import render_chat, render_infill
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llama.adapters import Adapter
from llamakv.llama.guides import Guide
from llamakv.llama.model import Model
from llamakv.llama.prompts import Arguments, Prompt, prompt_of
from llamakv.llama.sampling import SEEDS, Grammar, Sampling, fixed_seed
from llamakv.request import Request

_CONVERTED = ("seed", "grammar", "logit_bias", "min_tokens")
_COPIED = [field.name for field in fields(Sampling) if field.name in Body.model_fields and field.name not in _CONVERTED]
# What the handler and the template are called with, which a client's variables must not replace.
_RESERVED_VARIABLES = frozenset(
    {"llama", "self", "add_generation_prompt", "bos_token", "eos_token", "raise_exception", "strftime_now"}
)


class Exchange(NamedTuple):
    """Request `i` gives the response's choice `i`."""

    requests: list[Request]
    response: Response


def prepare(model: Model, body: ChatBody | CompletionBody) -> Exchange:
    try:
        with model.in_use():
            return _chat(model, body) if isinstance(body, ChatBody) else _completion(model, body)
    except UnicodeEncodeError:
        raise LlamaKVError(
            "the request holds half of a surrogate pair, which is not text; remove or complete it"
        ) from None


def adapters_of(model: Model, body: Body) -> list[Adapter]:
    return model.adapters if body.adapters is None else model.adapter_library.load(body.adapters, model.store)


def template_arguments(body: ChatBody) -> Arguments:
    if reserved := body.chat_template_kwargs.keys() & (_RESERVED_VARIABLES | {"messages", "tools"}):
        raise LlamaKVError(f"`chat_template_kwargs` cannot set {min(reserved)}; leave that out")
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    names = ("messages", "tools", "tool_choice", "functions", "function_call")
    return effort | body.chat_template_kwargs | {name: getattr(body, name) for name in names}


def grammar_of(body: Body, tool: Mapping[str, Any] | None = None) -> Grammar | Guide | None:
    # `response_format` shapes text, and a call has none.
    schema = schema_of(body.response_format) if tool is None else None
    shapes = {"`grammar`": body.grammar, "`response_format`": schema, "a chosen tool": tool}
    if len(given := [name for name, shape in shapes.items() if shape not in (None, "")]) > 1:
        raise LlamaKVError(f"{given[0]} and {given[1]} cannot both shape the answer; give one")
    if tool is not None:
        schema = tool.get("parameters") or {"type": "object", "properties": {}}
    if schema is not None:
        return guide_for(schema)
    if not body.grammar:
        return None
    return Grammar(body.grammar) if isinstance(body.grammar, str) else Grammar.of(body.grammar)


def logit_bias_of(model: Model, body: Body) -> dict[int, float]:
    biases: dict[int, float] = {}
    for key, bias in body.logit_bias.items():
        if body.logit_bias_type == "tokens":
            biases |= dict.fromkeys(model.llm.tokenize(str(key).encode(), add_bos=False, special=True), bias)
        elif str(key).isdecimal() and len(str(key)) < 20:
            biases[int(key)] = bias
        else:
            raise LlamaKVError(f"`logit_bias` has the key {key!r:.80}; give a mapping of token id to number")
    model.vocabulary.check(biases)
    return biases


def _completion(model: Model, body: CompletionBody) -> Exchange:
    llm, requests, choices = model.llm, [], []
    if len(body.prompts) * body.n > MAX_CHOICES:
        raise LlamaKVError(f"`prompt` and `n` ask for over {MAX_CHOICES} choices; send several requests")
    for given in body.prompts:
        is_text = isinstance(given, str)
        if not is_text and len(given) >= model.context_tokens:
            raise ContextLengthError(len(given), model.context_tokens)
        text = given if is_text else llm.detokenize(given).decode(errors="ignore")
        prompt = render_infill(model, text, body.suffix) if body.suffix else prompt_of(llm, given, model.context_tokens)
        request = _request(model, body, prompt, grammar_of(body), body.logprobs)
        requests += _for_each_choice(replace(request, scores_prompt=body.echo and body.logprobs is not None), body.n)
        hides_first_token = is_text and prompt.tokens[0] == llm.token_bos()
        choices += [Choice(len(text), text * body.echo, bool(hides_first_token)) for _ in range(body.n)]
    name, has_logprobs = body.model or llm.model_path, body.logprobs is not None
    return Exchange(requests, CompletionResponse(name, choices, per_prompt=body.n, has_logprobs=has_logprobs))


def _chat(model: Model, body: ChatBody) -> Exchange:
    _check_media(model, body)
    tool = _chosen_tool(body)
    grammar = grammar_of(body, tool)
    chat = render_chat(model, template_arguments(body))
    request = _request(model, body, chat.prompt, grammar, body.top_logprobs if body.logprobs else None)
    request = replace(
        request,
        stop=(*request.stop, *chat.stop),
        stopping_criteria=(*request.stopping_criteria, *chat.stopping_criteria),
    )
    response = (ToolCallResponse if tool else ChatResponse)(
        body.model or model.llm.model_path,
        [Choice() for _ in range(body.n)],
        per_prompt=body.n,
        has_logprobs=body.logprobs,
    )
    if tool and isinstance(response, ToolCallResponse):
        response.tool_name = tool["name"]
    return Exchange(_for_each_choice(request, body.n), response)


def _request(
    model: Model, body: Body, prompt: Prompt, grammar: Grammar | Guide | None, logprobs: int | None
) -> Request:
    if not len(prompt.tokens):
        raise LlamaKVError("the prompt is empty")
    prompt.check_fits(model.context_tokens)
    model.vocabulary.check([max(0, int(prompt.tokens.max()))])
    if grammar:
        grammar.check(model.vocabulary)
    seed = fixed_seed(body.seed)
    sampling = Sampling(
        seed=model.next_seed() if seed is None else seed,
        penalty_tokens=model.llm.last_n_tokens_size,
        min_tokens=sys.maxsize if body.ignore_eos else body.min_tokens,
        grammar=grammar,
        logit_bias=tuple(logit_bias_of(model, body).items()),
        logits_processors=tuple(body.logits_processor),
        **{name: getattr(body, name) for name in _COPIED},
    )
    room = model.context_tokens - prompt.cells
    return Request(
        prompt,
        room if body.token_limit is None else min(body.token_limit, room),
        adapters_of(model, body),
        model.settings.namespace,
        sampling,
        stop=tuple(body.stop_strings),
        stopping_criteria=tuple(body.stopping_criteria),
        logprobs=logprobs,
        is_seeded=seed is not None,
        is_private=model.is_private,
    )


def _for_each_choice(request: Request, count: int) -> list[Request]:
    """The engine computes what they share once, as it does for any requests."""
    sampling = request.sampling
    # A large step keeps one seed's second choice from being the next seed's first.
    seeds = ((sampling.seed + index * 2_654_435_761) % SEEDS for index in range(1, count))
    return [request, *(replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds)]


def _check_media(model: Model, body: ChatBody) -> None:
    """The stock handlers would drop whatever they cannot place."""
    parts = body.media_parts()
    if parts and model.projector() is None:
        raise LlamaKVError("the messages hold an image or audio, and the model has no projector; give --mmproj")
    if other := next((part["type"] for part in parts if part["type"] != "image_url"), None):
        raise LlamaKVError(f"a message has a part of type {other!r:.80}; give images and audio as image_url parts")


def _chosen_tool(body: ChatBody) -> Mapping[str, Any] | None:
    """The function that the reply must call."""
    choice = body.function_call or body.tool_choice
    functions: list[Any] = body.functions or [tool.get("function") for tool in body.tools or ()]
    named = {each["name"]: each for each in functions if isinstance(each, dict) and isinstance(each.get("name"), str)}
    if choice in (None, "auto", "none"):
        return None
    if choice == "required" and len(named) == 1:
        return next(iter(named.values()))
    if not isinstance(choice, dict):
        raise LlamaKVError(f"this model's chat handler cannot honour `tool_choice` {choice!r:.80}; name the tool")
    function = choice.get("function", choice)
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or name not in named:
        raise LlamaKVError(f"the tool {name!r:.80} is chosen, but it is not among the request's `tools`")
    return named[name]
