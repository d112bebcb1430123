"""A checked body as the requests that answer it on one model."""

import math
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

from llamakv.cache.namespaces import memos_of
from llamakv.cache.prefix.identity import salted
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.adapters import Adapter
from llamakv.llamacpp.guidance import Guide
from llamakv.llamacpp.prompts import Prompt, prompt_of
from llamakv.llamacpp.sampling import SEEDS, Grammar, Sampling, fixed_seed
from llamakv.model import Model
from llamakv.output.schemas import guide_for, schema_of
from llamakv.output.validation import reply_schemas
from llamakv.prompt.render import render_chat, render_infill
from llamakv.protocols.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody
from llamakv.protocols.chat_plan import chat_of, plan_chat
from llamakv.protocols.completions import ChatResponse, Choice, CompletionResponse, ResponseBuilder
from llamakv.protocols.labels import labelled_chat, labels_after
from llamakv.request import Labels, Request, Staging
from llamakv.settings import TemplateSettings

_MOST_COUNTED_TOKENS = 2**18
_USUAL_MOST_TOKEN_CHARS = 8
_CONVERTED = ("seed", "grammar", "logit_bias", "min_tokens")
_COPIED = [field.name for field in fields(Sampling) if field.name in Body.model_fields and field.name not in _CONVERTED]


class PreparedRequest(NamedTuple):
    """Request `i` gives the response's choice `i`."""

    requests: list[Request]
    response: ResponseBuilder
    locate: Callable[[int], int | str] = lambda position: "the prompt"
    """The index of the message that holds a token, or else words for its place."""


def prepare(
    model: Model, body: ChatBody | CompletionBody, template: TemplateSettings, namespace: str | None = None
) -> PreparedRequest:
    """`namespace` takes the place of the model's own."""
    namespace = salted(namespace or model.settings.namespace, body.cache_salt)
    model.check_engine_can_run()
    body = body.with_defaults(model.usual_sampling)
    try:
        with model.in_use(), memos_of(namespace):
            if isinstance(body, ChatBody):
                exchange = _chat(model, body, template, namespace)
            else:
                exchange = _completion(model, body, namespace)
    except UnicodeEncodeError:
        raise LlamaKVError(
            "the request holds half of a surrogate pair, which is not text; remove or complete it"
        ) from None
    return exchange._replace(requests=_staged(exchange.requests))


def count_tokens(model: Model, body: ChatBody, template: TemplateSettings) -> int:
    """The prompt need not fit in the context, since clients count in order to find that out."""
    chat = chat_of(body, template)
    return render_chat(model, replace(chat, most_tokens=max(model.context_tokens, _MOST_COUNTED_TOKENS))).prompt.cells


def adapters_of(model: Model, body: Body) -> list[Adapter]:
    return model.adapters if body.adapters is None else model.adapter_library.load(body.adapters, model.store)


def grammar_of(body: Body) -> Grammar | None:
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


def _completion(model: Model, body: CompletionBody, namespace: str) -> PreparedRequest:
    llm, requests, choices = model.llm, [], []
    if len(body.prompts) * body.n > MAX_CHOICES:
        raise LlamaKVError(f"`prompt` and `n` ask for over {MAX_CHOICES} choices; send several requests")
    schemas = reply_schemas(schema_of(body.response_format))
    for given in body.prompts:
        is_text = isinstance(given, str)
        if is_text and body.labels and given.endswith(" ") and given[-2:-1].strip():
            given = given[:-1]  # Most tokenizers join a space to the next word, so the labels bring their own.
        if not is_text and len(given) >= model.context_tokens:
            raise ContextLengthError(len(given), model.context_tokens)
        text = given if is_text else llm.detokenize(given).decode(errors="ignore")
        prompt = render_infill(model, text, body.suffix) if body.suffix else prompt_of(llm, given, model.context_tokens)
        request = _request(model, body, namespace, prompt, _shape_of(body), body.logprobs)
        if schemas:
            request = replace(request, new_check=schemas.new_check)
        if body.labels:
            request = _labelled(model, request, labels_after(model, prompt, body.labels))
        requests += _for_each_choice(replace(request, scores_prompt=body.echo and body.logprobs is not None), body.n)
        hides_first_token = is_text and prompt.tokens[0] == llm.token_bos()
        choices += [Choice(len(text), text * body.echo, bool(hides_first_token)) for _ in range(body.n)]
    has_logprobs = body.logprobs is not None
    return PreparedRequest(
        requests, CompletionResponse(model.name, choices, per_prompt=body.n, has_logprobs=has_logprobs)
    )


def _chat(model: Model, body: ChatBody, template: TemplateSettings, namespace: str) -> PreparedRequest:
    planned = plan_chat(model, body, template)
    logprobs = body.top_logprobs if body.logprobs else None
    request = _request(model, body, namespace, planned.chat.prompt, planned.guide or grammar_of(body), logprobs)
    biases = dict(request.sampling.logit_bias) | dict.fromkeys(planned.banned_tokens, -math.inf)
    request = replace(
        request,
        sampling=replace(request.sampling, logit_bias=tuple(biases.items())),
        reading=planned.reading,
        new_check=planned.schemas.new_check if planned.schemas else None,
        stopping_criteria=(*request.stopping_criteria, *planned.chat.rendered.stopping_criteria),
    )
    if body.labels:
        prompt, labels = labelled_chat(model, body, planned, template)
        request = _labelled(model, replace(request, prompt=prompt), labels)
    choices = [Choice() for _ in range(body.n)]
    response = ChatResponse(model.name, choices, per_prompt=body.n, has_logprobs=body.logprobs)
    response.repeats_call = bool(body.functions) or (planned.choice.is_required and len(planned.choice.names) == 1)
    response.used_ids = {
        message.get("tool_call_id") for message in body.messages if isinstance(message.get("tool_call_id"), str)
    }
    return PreparedRequest(_for_each_choice(request, body.n), response, partial(planned.chat.locate, model))


def _labelled(model: Model, request: Request, labels: Labels) -> Request:
    """The token limit is left for the reasoning, which must leave room for a label."""
    room = model.context_tokens - request.prompt.cells - labels.longest
    return replace(request, labels=labels, stop=(), max_tokens=max(1, min(request.max_tokens, room)))


def _shape_of(body: CompletionBody) -> Grammar | Guide | None:
    schema = schema_of(body.response_format)
    return grammar_of(body) if schema is None else guide_for(schema)


def _request(
    model: Model,
    body: Body,
    namespace: str,
    prompt: Prompt,
    grammar: Grammar | Guide | None,
    logprobs: int | None,
) -> Request:
    if not len(prompt.tokens):
        raise LlamaKVError("the prompt is empty")
    prompt.check_fits(model.context_tokens)
    model.check_takes(prompt)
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
        is_seeded=seed is not None,
        is_repeatable=model.must_repeat(seed),
        is_private=model.is_private,
    )


def _penalty_tokens(model: Model, body: Body) -> int:
    if body.repeat_last_n is None:
        return model.llm.last_n_tokens_size
    return model.context_tokens if body.repeat_last_n < 0 else min(body.repeat_last_n, model.context_tokens)


def _tokens_of_prediction(model: Model, text: str) -> tuple[int, ...]:
    start = text[: _USUAL_MOST_TOKEN_CHARS * model.context_tokens]
    return tuple(model.llm.tokenize(start.encode(errors="replace"), add_bos=False))


def _staged(requests: list[Request]) -> list[Request]:
    """Makes a seeded body's requests start together from the store, with only the last token left to decode."""
    if not all(request.is_repeatable and request.max_tokens for request in requests):
        return requests
    group = object()
    # A prompt that is scored needs the logits of every token, and so starts from nothing.
    lengths = (0 if request.scores_prompt else len(request.prompt.tokens) - 1 for request in requests)
    return [replace(each, staging=Staging(group, length)) for each, length in zip(requests, lengths, strict=True)]


def _for_each_choice(request: Request, count: int) -> list[Request]:
    """The engine computes what they share once, as it does for any requests."""
    sampling = request.sampling
    # A large step keeps one seed's second choice from being the next seed's first.
    seeds = ((sampling.seed + index * 2_654_435_761) % SEEDS for index in range(1, count))
    return [request, *(replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds)]
