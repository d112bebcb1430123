"""Checking a row's arguments. Whatever would be ignored, or would crash llama.cpp, is an error here."""

import functools
import inspect
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llama_cpp import Llama, LogitsProcessorList, StoppingCriteriaList
from llama_cpp.llama_grammar import JSON_GBNF, LlamaGrammar

from llamakv.errors import LlamaKVError
from llamakv.llama.prompts import Arguments

_CHAT_NAMES = frozenset(inspect.signature(Llama.create_chat_completion).parameters) - {"self"}
_COMPLETION_NAMES = frozenset(inspect.signature(Llama.create_completion).parameters) - {"self"}
# Labels for the caller's own records. They ask nothing of the model.
_LABELS = ("user", "metadata")
_ONLY_VALUES: dict[str, object] = {"n": 1, "best_of": 1, "stream": False, "tfs_z": 1}
_NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "typical_p",
    "frequency_penalty",
    "presence_penalty",
    "repeat_penalty",
    "mirostat_tau",
    "mirostat_eta",
)
_WHOLE_NUMBERS = ("max_tokens", "top_k", "seed", "mirostat_mode", "top_logprobs")
_MAX_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class Request:
    arguments: Arguments
    """Only what `create_completion` or `create_chat_completion` takes."""
    adapters: Mapping[Any, float] | None
    wants_json: bool

    @property
    def is_chat(self) -> bool:
        return "messages" in self.arguments


def check_request(request: object) -> Request:
    if not isinstance(request, Mapping):
        raise LlamaKVError(f"a request is a dict of completion arguments, not a {type(request).__name__}")
    # JSON's null means "the default", except that a null max_tokens means "no limit".
    given = {name: value for name, value in request.items() if value is not None or name == "max_tokens"}
    if ("prompt" in given) == ("messages" in given):
        raise LlamaKVError("a request needs either `prompt` or `messages`, and not both")
    for name in _LABELS:
        given.pop(name, None)
    for name, only in _ONLY_VALUES.items():
        if given.pop(name, only) != only:
            raise LlamaKVError(f"`{name}` can only be {only} in a batch")
    if (limit := given.pop("max_completion_tokens", None)) is not None:
        if given.get("max_tokens") not in (None, limit):
            raise LlamaKVError("`max_tokens` and `max_completion_tokens` disagree; give one of them")
        given["max_tokens"] = limit
    adapters, response_format = given.pop("adapters", None), given.pop("response_format", None)
    known = _CHAT_NAMES if "messages" in given else _COMPLETION_NAMES
    if unknown := sorted(map(str, given.keys() - known)):
        kind = "create_chat_completion" if "messages" in given else "create_completion"
        raise LlamaKVError(f"{kind} has no argument {', '.join(f'`{name}`' for name in unknown)}")
    _check_values(given)
    wants_json = _set_grammar(given, response_format)
    _set_callbacks(given)
    if "messages" in given:
        _check_chat(given)
    return Request(given, adapters, wants_json)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _MAX_FLOAT32


def _check_values(given: Arguments) -> None:
    def require(name: str, is_right: bool, wanted: str) -> None:
        if given.get(name) is not None and not is_right:
            raise LlamaKVError(f"`{name}` is {given[name]!r:.80}; give {wanted}")

    for name in _NUMBERS:
        require(name, _is_number(given.get(name)), "a finite number")
    for name in _WHOLE_NUMBERS + (() if "messages" in given else ("logprobs",)):
        require(name, _is_number(given.get(name)) and given[name] % 1 == 0, "a whole number")
        if given.get(name) is not None:
            given[name] = int(given[name])  # Data frames write 5 as 5.0.
    require("mirostat_mode", given.get("mirostat_mode") in (0, 1, 2), "0, 1 or 2")
    require("repeat_penalty", given.get("repeat_penalty", 1) > 0, "a number above 0")
    stop, bias = given.get("stop"), given.get("logit_bias")
    is_texts = isinstance(stop, list | tuple) and all(isinstance(each, str) for each in stop)
    require("stop", isinstance(stop, str) or is_texts, "a string or a list of strings")
    if is_texts:
        given["stop"] = list(given["stop"])
    is_biases = isinstance(bias, Mapping) and all(
        str(token).isdecimal() and isinstance(value, int | float) and not math.isnan(value) and value != math.inf
        for token, value in bias.items()
    )
    require("logit_bias", is_biases, "a mapping of token id to number")
    prompt = given.get("prompt")
    is_ids = isinstance(prompt, list) and all(hasattr(token, "__index__") for token in prompt)
    require("prompt", isinstance(prompt, str) or is_ids, "text or a list of token ids")
    require("echo", not given.get("echo") or isinstance(prompt, str), "it only with a text prompt")


def _check_chat(given: Arguments) -> None:
    messages = given["messages"]
    if not (isinstance(messages, list) and messages and all(isinstance(m, Mapping) and "role" in m for m in messages)):
        raise LlamaKVError("`messages` must be a list of one or more objects, each with a `role`")
    for message in messages:
        if not isinstance(role := message["role"], str) or role != role.strip().lower() or not role:
            raise LlamaKVError(f"{role!r:.80} is not a role; give a lower-case one such as system, user or assistant")
        if role != "assistant" and not isinstance(message.get("content"), str | list):
            raise LlamaKVError(f"a {role} message needs a `content` of text or a list of parts")
    if given.get("logprobs"):
        given.setdefault("top_logprobs", 0)
    elif given.get("top_logprobs"):
        raise LlamaKVError("`top_logprobs` needs `logprobs` to be true")
    choice = given.get("tool_choice") or given.get("function_call")
    if isinstance(choice, Mapping) and not (given.get("tools") or given.get("functions")):
        raise LlamaKVError("a tool is chosen, but the request has no `tools`")
    if isinstance(choice, Mapping) and "grammar" in given:
        raise LlamaKVError("a chosen tool and a grammar or response format cannot both shape the answer; give one")


def _set_grammar(given: Arguments, response_format: Any) -> bool:
    """Turn grammar text and either spelling of a response format into a grammar. Returns whether JSON is wanted."""
    if isinstance(given.get("grammar"), str):
        given["grammar"] = LlamaGrammar.from_string(given["grammar"], verbose=False)
    if not isinstance(given.get("grammar"), LlamaGrammar | None):
        raise LlamaKVError("`grammar` must be GBNF text or a LlamaGrammar")
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if response_format is None or kind == "text":
        return False
    if kind not in ("json_object", "json_schema"):
        raise LlamaKVError("`response_format` needs a `type` of text, json_object or json_schema")
    if "grammar" in given:
        raise LlamaKVError("`grammar` and `response_format` cannot both shape the answer; give one")
    holder = response_format.get("json_schema") if kind == "json_schema" else response_format
    schema = holder.get("schema") if isinstance(holder, Mapping) else None
    if not isinstance(schema, Mapping) and (schema is not None or kind == "json_schema"):
        raise LlamaKVError("the schema of `response_format` must be an object, under `json_schema.schema` or `schema`")
    given["grammar"] = _json_grammar(json.dumps(schema) if schema else None)
    return True


@functools.lru_cache(maxsize=64)
def _json_grammar(schema: str | None) -> LlamaGrammar:
    """The stock handlers fall back to any JSON when a schema fails, which would ignore it."""
    if schema is None:
        return LlamaGrammar.from_string(JSON_GBNF, verbose=False)
    try:
        return LlamaGrammar.from_json_schema(schema, verbose=False)
    except Exception as error:
        raise LlamaKVError(f"the JSON schema cannot be turned into a grammar: {error!r:.200}") from error


def _set_callbacks(given: Arguments) -> None:
    for name, list_type in (("logits_processor", LogitsProcessorList), ("stopping_criteria", StoppingCriteriaList)):
        if name in given:
            if not (isinstance(given[name], list) and all(map(callable, given[name]))):
                raise LlamaKVError(f"`{name}` must be a list of functions")
            given[name] = list_type(given[name])
    # Given both, `Llama` drops the processors and the bias alike.
    if "logits_processor" in given and (bias := given.pop("logit_bias", None)):
        tokens, amounts = [int(token) for token in bias], list(bias.values())

        def add_bias(input_ids: Any, scores: Any) -> Any:
            biased = scores.copy()
            biased[tokens] += amounts
            return biased

        given["logits_processor"].append(add_bias)
