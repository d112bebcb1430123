"""Parses OpenAI's chat and completion bodies, and checks them once and alike for every route.

A field is honoured, harmlessly ignored, or refused by name. Null means the default, except that a null `max_tokens`
means no limit. `parse_body` does all the checks that need no model. Each field's description finishes the sentence
"give ..." in the error for a bad value.
"""

import difflib
import logging
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from llama_cpp.llama_grammar import LlamaGrammar
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, WrapValidator
from pydantic.json_schema import SkipJsonSchema

from llamakv.cache.namespaces import memoized
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.output.schemas import schema_of
from llamakv.output.tools import Toolset, tool_choice_of
from llamakv.prompt.messages import REASONING_FIELDS, TEXT_PARTS, check_message

SYNONYMS = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"), "max_tokens"),
    **dict.fromkeys(("rep_pen", "repetition_penalty"), "repeat_penalty"),
    **dict.fromkeys(("penalty_last_n", "repetition_context_size"), "repeat_last_n"),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range"), "repeat_last_n"),
    **dict.fromkeys(("stop_sequence", "stop_sequences", "stopping_strings"), "stop"),
    **dict.fromkeys(("n_cmpl", "num_return_sequences"), "n"),
    **dict.fromkeys(("random_seed", "sampler_seed"), "seed"),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"), "reasoning_budget"),
    **dict.fromkeys(("typ_p", "typical"), "typical_p"),
    "ban_eos_token": "ignore_eos",
    "min_new_tokens": "min_tokens",
    "mirostat": "mirostat_mode",
    "temp": "temperature",
}
"""Other servers' names for the fields of a request, each with our own name."""


MAX_CHOICES = 128
_MAX_LABELS = 1000
_MAX_LABEL_CHARS = 1000
_MAX_FLOAT32 = 3.4e38
_MAX_INT32 = 2**31 - 1

# Labels for the caller's own records, and hints that an answer is right without.
_IGNORED = frozenset(
    """
    cache_prompt id_slot keep_alive metadata models prompt_cache_key
    prompt_cache_retention safety_identifier service_tier store user verbosity
    """.split()  # noqa: SIM905
)

# Other servers' fields that would change the prompt, the model, the sampling or the answers that are allowed. Each is
# taken only with a value that asks for nothing: one of those here, or else an empty one or zero.
_NEUTRAL_VALUES: dict[str, list[object]] = {
    **{name: [1] for name in ("encoder_repetition_penalty", "guidance_scale", "length_penalty", "num_beams")},
    **{name: [1] for name in ("tfs", "tfs_z")},
    **{name: [True] for name in ("add_generation_prompt", "add_bos_token", "do_sample")},
    **{name: [-1, 0] for name in ("adaptive_target", "t_max_predict_ms", "top_n_sigma")},
    **{name: [{}] for name in ("extra_body", "generation_config", "options", "sampling_params")},
    "min_keep": [0, 1],
    "modalities": [["text"]],
}
_ORDER_FIELDS = ("sampler_order", "sampler_priority", "samplers")
# Our samplers in their order: by name, by llama.cpp's letters, and by KoboldAI's numbers.
_OUR_ORDERS: tuple[list[object], ...] = (["top_k", "top_p", "min_p", "temperature"], ["k", "p", "m", "t"], [0, 2, 5])
_UNSUPPORTED = _NEUTRAL_VALUES.keys() | frozenset(
    """
    allowed_token_ids audio bad_words banned_strings banned_tokens chat_template documents ebnf
    format grammar_string image_data images lora regex stop_token_ids structured_outputs system
    truncate_prompt_tokens use_beam_search web_search_options
    custom_token_bans dry_multiplier dynamic_temperature dynatemp_range epsilon_cutoff eta_cutoff
    include_stop_str_in_output max_length min_length n_indent n_probs negative_prompt no_repeat_ngram_size nsigma
    penalty_alpha prompt_logprobs sampler_order sampler_priority samplers smoothing_factor top_a xtc_probability
    """.split()  # noqa: SIM905
)

# The fields that act on sampling, and so mean nothing with `labels`.
_SAMPLED_ONLY = ("grammar", "response_format", "logprobs", "logit_bias", "logits_processor", "ignore_eos", "min_tokens")

Number = Annotated[float, Field(gt=-_MAX_FLOAT32, lt=_MAX_FLOAT32, description="a finite number")]
Whole = Annotated[int, Field(ge=-_MAX_INT32, le=_MAX_INT32, description="a whole number")]
Count = Annotated[int, Field(ge=0, le=_MAX_INT32, description="a whole number, 0 or more")]
TokenId = Annotated[int, Field(ge=0, le=_MAX_INT32)]
# Without `fail_fast`, a long list of the wrong kind would cost an error object for each item.
TokenIdList = Annotated[list[TokenId], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Prompts = str | TokenIdList | Texts | Annotated[list[TokenIdList], Field(fail_fast=True)]
"""Text, token ids, or a list of several such. `each_prompt` lists them."""
Flag = Annotated[bool, Field(description="true or false")]
Functions = SkipJsonSchema[Annotated[list[Callable[..., Any]], Field(description="a list of functions")]]
Objects = Annotated[
    Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None, Field(description="a list of objects")
]
NameOrObject = Annotated[
    str | dict[str, Any] | None, Field(description="none, auto, required, or an object that names a tool")
]
Label = Annotated[str, Field(pattern=r"\S", max_length=_MAX_LABEL_CHARS)]
_Body = TypeVar("_Body", bound="Body")
_Model = TypeVar("_Model", bound=BaseModel)


class StreamOptions(BaseModel):
    """The options of a streamed response."""

    include_usage: bool | None = None


def _unless_invalid(value: object, validate: Callable[[object], object]) -> object:
    """Validate a hint, which an answer is right without, and so drop one that is invalid."""
    try:
        return validate(value)
    except ValidationError:
        return None


class _TextPart(BaseModel):
    text: str


class Prediction(BaseModel):
    """Text that the reply is likely to repeat, which speculative decoding takes its drafts from."""

    content: str | Annotated[list[_TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Body(BaseModel):
    """The fields that chat and completion bodies share. The defaults are those of a `Llama`'s own methods."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    model: str | None = Field(None, description="a name")
    stream: Flag = False
    stream_options: StreamOptions | None = Field(None, description='an object such as {"include_usage": true}')
    return_progress: Flag = False
    n: int = Field(1, ge=1, le=MAX_CHOICES, description=f"a whole number from 1 to {MAX_CHOICES}")
    best_of: Count = 1
    max_tokens: int | None = Field(None, description="a whole number")
    max_completion_tokens: int | None = Field(None, description="a whole number")
    min_tokens: Count = 0
    ignore_eos: Flag = False
    stop: str | Texts = Field([], description="a string or a list of strings")
    seed: int | None = Field(None, description="a whole number")
    temperature: Number = 0.8
    top_k: Whole = 40
    top_p: Number = 0.95
    min_p: Number = 0.05
    typical_p: Number = 1.0
    repeat_penalty: float = Field(1.0, gt=0, lt=_MAX_FLOAT32, description="a number above 0")
    repeat_last_n: int | None = Field(None, ge=-1, le=_MAX_INT32, description="a number of tokens, or -1 for all")
    frequency_penalty: Number = 0.0
    presence_penalty: Number = 0.0
    mirostat_mode: int = Field(0, ge=0, le=2, description="0, 1 or 2")
    mirostat_tau: Number = 5.0
    mirostat_eta: Number = 0.1
    logit_bias: dict[str | int, Annotated[float, Field(lt=_MAX_FLOAT32)]] = Field(
        {}, description="a mapping of token id to number"
    )
    logit_bias_type: Literal["input_ids", "tokens"] = Field("input_ids", description="input_ids or tokens")
    grammar: str | SkipJsonSchema[LlamaGrammar] | None = Field(None, description="GBNF text or a LlamaGrammar")
    response_format: dict[str, Any] | None = Field(None, description="an object with a `type`")
    labels: Annotated[list[Label], Field(min_length=2, max_length=_MAX_LABELS, fail_fast=True)] | None = Field(
        None, description=f"a list of 2 to {_MAX_LABELS:,} short texts"
    )
    prediction: Annotated[Prediction | None, WrapValidator(_unless_invalid)] = None
    cache_salt: str | None = Field(None, description="text")
    adapters: SkipJsonSchema[Any] = None
    logits_processor: Functions = []
    stopping_criteria: Functions = []
    _given: frozenset[str] = PrivateAttr(frozenset())
    """The fields that the client gave, as opposed to those that a default filled in."""

    def with_defaults(self: _Body, defaults: Mapping[str, Any]) -> _Body:
        """Return a body that has these values in the fields that the client did not give, over any other default."""
        changes = {name: value for name, value in defaults.items() if name not in self._given}
        return self.model_copy(update=changes) if changes else self

    @property
    def token_limit(self) -> int | None:
        """The most tokens to generate, or None for no limit. As in llama.cpp, a negative limit is none."""
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return None if limit is None or limit < 0 else limit

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def includes_usage(self) -> bool:
        """Whether the response is a stream that must end with a chunk of usage."""
        return bool(self.stream and self.stream_options and self.stream_options.include_usage)


class CompletionBody(Body):
    """A request to go on from one or more prompts."""

    prompt: Prompts = Field(description="text, a list of token ids, or a list of several such prompts")
    max_tokens: int | None = Field(16, description="a whole number")
    suffix: str = Field("", description="text")
    echo: Flag = False
    logprobs: Annotated[Count | None, Field(description="a whole number, 0 or more")] = None


class ChatBody(Body):
    """A request for the next message of a conversation."""

    messages: list[dict[str, Any]] = Field(
        min_length=1, fail_fast=True, description="a list of one or more objects, each with a role"
    )
    temperature: Number = 0.2
    tools: Objects = None
    tool_choice: NameOrObject = None
    parallel_tool_calls: Flag = True
    functions: Objects = None
    function_call: NameOrObject = None
    logprobs: Flag = False
    top_logprobs: Count = 0
    reasoning_effort: str | None = Field(None, description="a word such as low or high")
    reasoning_budget: int | None = Field(None, ge=-1, le=_MAX_INT32, description="a number of tokens, or -1 for any")
    continue_final_message: Flag = False
    chat_template_kwargs: dict[str, Any] = Field({}, description="an object")
    label_template: str | None = Field(None, pattern=r"\{\}", description="the last message with {} for the row's text")

    @property
    def toolset(self) -> Toolset:
        """The tools, from `tools` or the older `functions`. Malformed ones raise `LlamaKVError`."""
        return Toolset.of(self.functions or self.tools)

    @property
    def requires_call(self) -> bool:
        """Whether the reply must be a tool call."""
        choice = self.function_call or self.tool_choice
        # A user's own chat handler may take tools of any shape, so they are read only if the choice needs them.
        return choice not in (None, "auto", "none") and tool_choice_of(choice, self.toolset).is_required

    def media_parts(self) -> list[dict[str, Any]]:
        """Return the parts of all the messages that are not text."""
        lists = (message["content"] for message in self.messages if isinstance(message.get("content"), list))
        return [
            part for parts in lists for part in parts if isinstance(part, dict) and part.get("type") not in TEXT_PARTS
        ]


REQUEST_FIELDS = frozenset(ChatBody.model_fields) | frozenset(CompletionBody.model_fields)
"""The name of every field that a chat or a completion body has."""


def parse_body(fields: object, defaults: Mapping[str, Any] | None = None) -> ChatBody | CompletionBody:
    """Parse a chat body if it has `messages`, and else a completion body. Raise `LlamaKVError` for a bad one.

    `defaults` take the place of the usual ones.
    """
    if not isinstance(fields, Mapping):
        raise LlamaKVError(f"a request is a dict of completion arguments, not a {type(fields).__name__}")
    renamed = with_our_names(fields)
    given = {name: _plain(value) for name, value in renamed.items() if value is not None or name == "max_tokens"}
    if given.get("logprobs") is False:  # For a prompt it would pass for 0, which asks for them.
        del given["logprobs"]
    if ("prompt" in given) == ("messages" in given):
        raise LlamaKVError("a request needs either `prompt` or `messages`, and not both")
    _take_bare_schema(given)
    if given.get("continue_final_message") and given.get("add_generation_prompt") is False:
        del given["add_generation_prompt"]  # vLLM wants the two together.
    kind: type[ChatBody | CompletionBody] = ChatBody if "messages" in given else CompletionBody
    for name in given.keys() - kind.model_fields.keys() - _IGNORED:
        _check_other_field(str(name), given.pop(name))
    body = validated(kind, {**(defaults or {}), **given})
    body._given = frozenset(given)
    if body.labels:
        _check_labels(body, body.labels)
    if given.get("max_tokens") is not None and body.max_completion_tokens not in (None, body.max_tokens):
        raise LlamaKVError("`max_tokens` and `max_completion_tokens` disagree; give one of them")
    if body.best_of > body.n:
        raise LlamaKVError("`best_of` is not supported; ask for `n` choices with `logprobs`, and pick one")
    if isinstance(body, ChatBody):
        if body.functions and body.tools:
            raise LlamaKVError("`functions` and `tools` both list the tools; put them all in `tools`")
        for message in body.messages:
            check_message(message)
        if body.continue_final_message:
            _check_continuation(body)
    if body.grammar or body.labels:
        _check_constraints(body)
    return body


def _take_bare_schema(given: dict[str, Any]) -> None:
    """Turn a top-level `json_schema`, as llama-server takes it, into a `response_format`."""
    schema = given.pop("json_schema", None)
    if schema in (None, ""):
        return
    if not isinstance(schema, Mapping):
        raise LlamaKVError(f"`json_schema` is {schema!r:.80}; give an object")
    asked = schema_of(given.get("response_format"))
    check_one_constraint({"`json_schema`": True, "`response_format`": asked, "`grammar`": given.get("grammar")})
    given["response_format"] = {"type": "json_object", "schema": schema}


def _check_continuation(body: ChatBody) -> None:
    """Refuse to go on with a message that cannot be continued, or whose start no grammar has seen."""
    last = body.messages[-1]
    if last["role"] != "assistant" or last.get("tool_calls") or last.get("function_call"):
        raise LlamaKVError("only a last message of the assistant's that has no tool calls can be continued")
    is_shaped = body.labels or body.grammar or body.requires_call or schema_of(body.response_format) is not None
    if is_shaped and any(last.get(name) for name in ("content", *REASONING_FIELDS)):
        raise LlamaKVError(
            "the assistant's last message cannot be continued under a schema, a grammar, labels or a required call; "
            "leave out one or the other"
        )


def check_one_constraint(constraints: Mapping[str, object]) -> None:
    """Raise `LlamaKVError` if several of the values are true. The keys name them as the user gave them."""
    given = [name for name, is_given in constraints.items() if is_given]
    if len(given) > 1:
        raise LlamaKVError(f"{given[0]} and {given[1]} cannot both shape the answer; give one")


def _check_constraints(body: Body) -> None:
    """Refuse a body that constrains its answer in two ways. A required call just replaces `response_format`."""
    constraints: dict[str, object] = {"`labels`": body.labels, "`grammar`": body.grammar}
    if isinstance(body, ChatBody) and body.requires_call:
        constraints["a chosen tool"] = True
    else:
        constraints["`response_format`"] = schema_of(body.response_format) is not None
    check_one_constraint(constraints)


def with_our_names(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with each of the `SYNONYMS` under our own name."""
    renamed = {name: value for name, value in fields.items() if name not in SYNONYMS}
    for other, ours in SYNONYMS.items():
        value, known = fields.get(other), renamed.get(ours)
        if value is None or value == known:
            continue
        if known is None or _asks_for_nothing(ours, known):
            renamed[ours] = value
        elif ours == "stop":
            renamed[ours] = _as_list(known) + _as_list(value)
        elif not _asks_for_nothing(ours, value):
            raise LlamaKVError(f"`{other}` means `{ours}`, and the request has two values for that; give one")
    return renamed


def _asks_for_nothing(name: str, value: object) -> bool:
    """Return whether a value only stands for "not set".

    Clients send -1 for a limit or a seed that the user has not set.
    """
    return name in ("max_tokens", "seed") and value == -1


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def with_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields, and each of the defaults that they do not give under any of its names."""
    given = {SYNONYMS.get(name, name) for name in fields}
    return {name: value for name, value in defaults.items() if SYNONYMS.get(name, name) not in given} | dict(fields)


def each_prompt(given: Prompts) -> list[Any]:
    """Return a list of prompts, each of them text or token ids, whether one was given or several."""
    is_several = isinstance(given, list) and given and not isinstance(given[0], int)
    return list(given) if is_several else [given]


def validated(kind: type[_Model], fields: Mapping[str, Any]) -> _Model:
    """Build a pydantic model from the fields. Its first error becomes a `LlamaKVError` that says what to give."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        name = str((error.errors()[0]["loc"] or ["the request"])[0])
        wanted = getattr(kind.model_fields.get(name), "description", None) or "valid text"
        found = f"{fields[name]!r:.80}" if name in fields else "missing"
        raise LlamaKVError(f"`{name}` is {found}; give {wanted}") from None


def _plain(value: object) -> Any:
    """Return a value as plain Python data. Those that come out of a table are numpy's."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _check_labels(body: Body, labels: list[str]) -> None:
    if len(set(labels)) < len(labels):
        raise LlamaKVError(f"`labels` has {max(labels, key=labels.count)!r:.80} twice; give each once")
    for name in _SAMPLED_ONLY:
        if getattr(body, name) not in (type(body).model_fields[name].default, {"type": "text"}):
            raise LlamaKVError(f"`labels` are scored, not sampled, so they cannot go with `{name}`; leave one out")


def _is_our_order(value: object) -> bool:
    """Return whether an order of samplers has ours in the order that they run in."""
    if not isinstance(value, str | list):
        return False
    return any([each for each in value if each in order] == order for order in _OUR_ORDERS)


def _check_other_field(name: str, value: object) -> None:
    """Refuse a field that this kind of body lacks, unless the answer is right without it."""
    if name in _ORDER_FIELDS and _is_our_order(value):
        return
    if name in _UNSUPPORTED or name.startswith("guided_"):
        # An empty object does ask for something: any JSON, or a search with the usual options.
        if value not in _NEUTRAL_VALUES.get(name, [False, "", []]):
            raise LlamaKVError(f"`{name}` is not supported; leave it out")
    elif name in REQUEST_FIELDS:
        if value and name not in ("reasoning_effort", "reasoning_budget", "parallel_tool_calls"):
            other = "messages" if name in ChatBody.model_fields else "prompt"
            raise LlamaKVError(f"`{name}` goes only with `{other}`; leave it out")
    elif meant := _misspelling_of(name[:80]):
        raise LlamaKVError(f"`{name:.80}` is no field of a request; write `{meant}`")


@memoized(256)
def _misspelling_of(name: str) -> str | None:
    """Return the field that `name` is a near miss of, or None.

    Clients gain fields all the time, so one that is like none of ours gets a single warning and no error.
    """
    meant = difflib.get_close_matches(name.lower(), REQUEST_FIELDS, n=1, cutoff=0.88)
    if not meant:
        logging.getLogger("llamakv").warning("requests' `%s` is unknown, and is ignored", printable(name))
    return meant[0] if meant else None
