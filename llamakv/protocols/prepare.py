"""Turns a parsed body into the requests that answer it on one model: renders, tokenizes, and checks the fit."""

import math
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

from llamakv.cache.namespaces import memos_of, salted
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.adapters import Adapter
from llamakv.llamacpp.guidance import Guide
from llamakv.llamacpp.prompts import Prompt, prompt_of
from llamakv.llamacpp.sampling import SEEDS, Grammar, Sampling, fixed_seed
from llamakv.model import Model
from llamakv.output.schemas import guide_for, schema_of
from llamakv.output.validation import reply_schemas
from llamakv.prompt.render import HALF_SURROGATE, render_chat, render_infill
from llamakv.protocols.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody, each_prompt
from llamakv.protocols.chat_plan import chat_of, plan_chat
from llamakv.protocols.completions import ChatResponse, Choice, CompletionResponse, ResponseBuilder
from llamakv.protocols.labels import labelled_chat, labels_after
from llamakv.request import Labels, Request, Staging
from llamakv.settings import TemplateSettings

_MOST_COUNTED_TOKENS = 2**18
_USUAL_MOST_TOKEN_CHARS = 8
_USUAL_MOST_ALTERNATIVES = 20
_MOST_ALTERNATIVES_IN_ALL = 1_000_000
# The fields of `Sampling` that a body has under the same name: those that need converting, and the rest.
_CONVERTED = ("seed", "grammar", "logit_bias", "min_tokens")
_COPIED = [field.name for field in fields(Sampling) if field.name in Body.model_fields and field.name not in _CONVERTED]


class PreparedRequest(NamedTuple):
    """The engine's requests for one body, and the builder of its response. Request `i` gives choice `i`."""

    requests: list[Request]
    response: ResponseBuilder
    locate: Callable[[int], int | str] = lambda position: "the prompt"
    """Gives the index of the message that holds the token at a position, or else words for its place."""


def prepare(
    model: Model,
    body: ChatBody | CompletionBody,
    template: TemplateSettings,
    namespace: str | None = None,
    response: ResponseBuilder | None = None,
    *,
    for_engine: bool = True,
) -> PreparedRequest:
    """Make the requests for a body. Raise `LlamaKVError` if this model cannot meet it.

    `namespace` takes the place of the model's own. `response` is another protocol's builder, to use in place of that
    of an OpenAI completion, and it is given the model's name. Without `for_engine`, the requests are to run in the
    `Llama`'s own context.
    """
    namespace = salted(namespace or model.settings.namespace, body.cache_salt)
    if for_engine:
        model.check_engine_can_run()
    body = body.with_defaults(model.usual_sampling)
    try:
        with model.in_use(), memos_of(namespace):
            if isinstance(body, ChatBody):
                prepared = _chat(model, body, template, namespace)
            else:
                prepared = _completion(model, body, namespace)
    except UnicodeEncodeError:
        raise LlamaKVError(HALF_SURROGATE) from None
    _check_logprobs(prepared.requests)
    response = response or prepared.response
    response.model_name = model.name
    response.shows_progress = body.return_progress
    response.is_limited_by_context = body.token_limit != prepared.requests[0].max_tokens
    return PreparedRequest(_staged(prepared.requests), response, prepared.locate)


def _check_logprobs(requests: list[Request]) -> None:
    """Refuse log probabilities that could take much more memory than one usual reply's."""
    count = requests[0].logprobs or 0
    tokens = sum(each.max_tokens + (len(each.prompt.tokens) if each.scores_prompt else 0) for each in requests)
    is_usual = count <= _USUAL_MOST_ALTERNATIVES and len(requests) == 1
    if not is_usual and count * tokens > _MOST_ALTERNATIVES_IN_ALL:
        raise LlamaKVError(
            f"{count:,} log probabilities for each of up to {tokens:,} tokens are over {_MOST_ALTERNATIVES_IN_ALL:,}; "
            f"ask for one choice with at most {_USUAL_MOST_ALTERNATIVES}, or lower `max_tokens`"
        )


def count_tokens(model: Model, body: ChatBody, template: TemplateSettings) -> int:
    """Return the size of a chat's prompt. It need not fit in the context, since clients count to find that out."""
    chat = chat_of(body, template)
    return render_chat(model, replace(chat, most_tokens=max(model.context_tokens, _MOST_COUNTED_TOKENS))).prompt.cells


def adapters_of(model: Model, body: Body) -> list[Adapter]:
    """Return the LoRA adapters that a body names, loading them if need be, or else the model's own."""
    return model.adapters if body.adapters is None else model.adapter_library.load(body.adapters, model.store)


def grammar_of(body: Body) -> Grammar | None:
    """Return a body's GBNF grammar, or None."""
    if not body.grammar:
        return None
    return Grammar(body.grammar) if isinstance(body.grammar, str) else Grammar.of(body.grammar)


def logit_bias_of(model: Model, body: Body) -> dict[int, float]:
    """Return a body's `logit_bias` by token id. Raise `LlamaKVError` for a key that is no token of the model."""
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


def _completion(model: Model, body: CompletionBody, namespace: str) -> PreparedRequest:
    prompts = each_prompt(body.prompt)
    if len(prompts) * body.n > MAX_CHOICES:
        raise LlamaKVError(f"`prompt` and `n` ask for over {MAX_CHOICES} choices; send several requests")
    schema = schema_of(body.response_format)
    schemas = reply_schemas(schema)
    grammar = grammar_of(body) if schema is None else guide_for(schema)
    has_logprobs = body.logprobs is not None
    requests, choices = [], []
    for given in prompts:
        text, prompt = _text_and_prompt(model, body, given)
        request = _request(model, body, namespace, prompt, grammar, body.logprobs)
        if schemas:
            request = replace(request, new_check=schemas.new_check)
        if body.labels:
            request = _labelled(model, request, labels_after(model, prompt, body.labels))
        requests += _for_each_choice(replace(request, scores_prompt=body.echo and has_logprobs), body.n)
        hides_first_token = isinstance(given, str) and int(prompt.tokens[0]) == model.llm.token_bos()
        choices += [Choice(len(text), text if body.echo else "", hides_first_token) for _ in range(body.n)]
    return PreparedRequest(requests, CompletionResponse(model.name, choices, body.n, has_logprobs=has_logprobs))


def _text_and_prompt(model: Model, body: CompletionBody, given: str | list[int]) -> tuple[str, Prompt]:
    """Return one of a completion body's prompts both as text and as tokens."""
    if isinstance(given, str) and body.labels and given.endswith(" ") and given[-2:-1].strip():
        given = given[:-1]  # Most tokenizers join a space to the next word, so the labels bring their own.
    if isinstance(given, list) and len(given) >= model.context_tokens:
        raise ContextLengthError(len(given), model.context_tokens)
    text = given if isinstance(given, str) else model.llm.detokenize(given).decode(errors="ignore")
    if body.suffix:
        return text, render_infill(model, text, body.suffix)
    return text, prompt_of(model.llm, given, model.context_tokens)


def _chat(model: Model, body: ChatBody, template: TemplateSettings, namespace: str) -> PreparedRequest:
    planned = plan_chat(model, body, template)
    logprobs = body.top_logprobs if body.logprobs else None
    request = _request(model, body, namespace, planned.chat.prompt, planned.guide or grammar_of(body), logprobs)
    biases = dict(request.sampling.logit_bias) | dict.fromkeys(planned.banned_tokens, -math.inf)
    request = replace(
        request,
        sampling=replace(request.sampling, logit_bias=tuple(biases.items())),
        reading=planned.reading,
        has_tools=bool(planned.chat.reply_format.tools),
        new_check=planned.schemas.new_check if planned.schemas else None,
        stopping_criteria=(*request.stopping_criteria, *planned.chat.rendered.stopping_criteria),
    )
    if body.labels:
        prompt, labels = labelled_chat(model, body, planned, template)
        request = _labelled(model, replace(request, prompt=prompt), labels)
    choices = [Choice() for _ in range(body.n)]
    response = ChatResponse(model.name, choices, body.n, body.messages, has_logprobs=body.logprobs)
    response.repeats_call = bool(body.functions) or (planned.choice.is_required and len(planned.choice.names) == 1)
    return PreparedRequest(_for_each_choice(request, body.n), response, partial(planned.chat.locate, model))


def _labelled(model: Model, request: Request, labels: Labels) -> Request:
    """Make a request score labels. Its token limit is left for the reasoning, which must leave room for a label."""
    room = model.context_tokens - request.prompt.cells - labels.longest
    return replace(request, labels=labels, stop=(), max_tokens=max(1, min(request.max_tokens, room)))


def _request(
    model: Model,
    body: Body,
    namespace: str,
    prompt: Prompt,
    grammar: Grammar | Guide | None,
    logprobs: int | None,
) -> Request:
    """Check a prompt against the model, and return its request with the fields that every kind of body has."""
    if not len(prompt.tokens):
        raise LlamaKVError("the prompt is empty")
    prompt.check_fits(model.context_tokens)
    model.check_media_allowed(prompt)
    model.vocabulary.check([max(0, int(prompt.tokens.max()))])
    if grammar:
        grammar.check(model.vocabulary)
    seed = fixed_seed(body.seed)
    sampling = Sampling(
        seed=model.next_seed() if seed is None else seed,
        penalty_tokens=_penalty_tokens(model, body),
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
        namespace,
        sampling,
        stop=tuple(body.stop_strings),
        stopping_criteria=tuple(body.stopping_criteria),
        logprobs=logprobs,
        prediction=_tokens_of_prediction(model, body.prediction.text) if body.prediction else (),
        has_own_seed=seed is not None,
        is_repeatable=model.must_repeat(seed),
        is_private=model.is_private,
    )


def _penalty_tokens(model: Model, body: Body) -> int:
    """Return how many of the latest tokens the repetition penalties count."""
    if body.repeat_last_n is None:
        return model.llm.last_n_tokens_size
    return model.context_tokens if body.repeat_last_n < 0 else min(body.repeat_last_n, model.context_tokens)


def _tokens_of_prediction(model: Model, text: str) -> tuple[int, ...]:
    """Tokenize about as much of a prediction as could fit in the context."""
    start = text[: _USUAL_MOST_TOKEN_CHARS * model.context_tokens]
    return tuple(model.llm.tokenize(start.encode(errors="replace"), add_bos=False))


def _staged(requests: list[Request]) -> list[Request]:
    """Make a repeatable body's requests start together from the store, with only the last token left to decode."""
    if not all(request.is_repeatable and request.max_tokens for request in requests):
        return requests
    group = object()
    return [replace(each, staging=Staging(group, each.tokens_to_stage)) for each in requests]


def _for_each_choice(request: Request, count: int) -> list[Request]:
    """Return `count` copies of a request, each with its own seed. The engine prefills their prompt only once."""
    sampling = request.sampling
    # A large step keeps one seed's second choice from being the next seed's first.
    seeds = ((sampling.seed + index * 2_654_435_761) % SEEDS for index in range(1, count))
    return [request, *(replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds)]
