"""The tools of a request: their definitions, which of them a reply may call, and the calls in earlier messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llamakv.errors import LlamaKVError
from llamakv.output.schemas import Schema, branches, types_in

INPUT_GRAMMAR = "input_grammar"
"""A function's field with the Lark grammar that its argument `input` must follow. Responses' custom tools use it."""
# The order in which OpenAI's examples write these keys, and so the one that models were trained on.
_USUAL_ORDER = ("type", "name", "title", "description", "parameters", "properties", "items", "enum", "required")
_RANKS = {key: rank for rank, key in enumerate(_USUAL_ORDER)}


@dataclass(frozen=True)
class Toolset:
    """The function tools of one request. It is false if there are none. Its `repr` is in the result cache's keys."""

    functions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The functions by name. Each has a description and parameters, since templates count on both."""

    @classmethod
    def of(cls, tools: Sequence[Any] | None) -> "Toolset":
        """Read a chat request's `tools`, or a list of bare functions. Raise `LlamaKVError` if one is malformed."""
        functions: dict[str, dict[str, Any]] = {}
        for tool in tools or ():
            if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
                raise LlamaKVError(f"`tools` has one of type {tool['type']!r:.80}; only function tools are supported")
            function = _function_in(tool)
            name = function.get("name")
            if not isinstance(name, str) or not name:
                raise LlamaKVError('each of `tools` must be like {"type": "function", "function": {"name": "f"}}')
            if name in functions:
                raise LlamaKVError(f"`tools` has two named {name!r:.80}; rename one")
            function = _completed({key: value for key, value in function.items() if value is not None})
            try:
                functions[name] = _in_usual_order(function)
            except RecursionError:
                raise LlamaKVError(f"the tool {name!r:.80} is nested too deeply; flatten it") from None
        return cls(functions)

    def __bool__(self) -> bool:
        return bool(self.functions)

    @property
    def names(self) -> list[str]:
        return list(self.functions)

    def as_list(self) -> list[dict[str, Any]]:
        """Return the tools as a chat request lists them."""
        return [{"type": "function", "function": function} for function in self.functions.values()]

    def parameters_of(self, name: str) -> Schema:
        """Return the JSON schema of a tool's arguments. It is empty for an unknown tool."""
        parameters: Schema = self.functions[name]["parameters"] if name in self.functions else {}
        return parameters

    def is_strict(self, name: str) -> bool:
        """Return whether the request demands that every call of this tool fits its schema."""
        return bool(self.functions.get(name, {}).get("strict"))

    def for_prompt(self) -> dict[str, dict[str, Any]]:
        """Return the functions without their grammars, which their descriptions already show."""
        return {
            name: {key: value for key, value in function.items() if key != INPUT_GRAMMAR}
            for name, function in self.functions.items()
        }

    def keys_of(self, name: str) -> list[str]:
        """Return the names of a tool's arguments."""
        root = self.parameters_of(name)
        return [key for branch in branches(root, root) for key in branch.get("properties", ())]

    def types_of(self, name: str, key: str) -> set[str]:
        """Return the JSON types that an argument may have, or an empty set if the schema does not say."""
        root = self.parameters_of(name)
        parts = [each.get("properties", {}).get(key, each.get("additionalProperties")) for each in branches(root, root)]
        return {kind for part in parts for branch in branches(part, root) for kind in types_in(branch)}


class MessageCall(NamedTuple):
    """A tool call in a conversation's history."""

    id: str
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


class ToolChoice(NamedTuple):
    """What a request's `tool_choice` allows."""

    names: list[str]
    """The tools that the reply may call."""
    is_required: bool = False
    """Whether the reply must be a call."""
    is_named: bool = False
    """Whether the request named one tool, which is then called just once."""


def tool_choice_of(choice: object, tools: Toolset) -> ToolChoice:
    """Read a `tool_choice` or `function_call`. Raise `LlamaKVError` if it is malformed, or names an unknown tool."""
    if choice in (None, "auto", "none"):
        return ToolChoice([] if choice == "none" else tools.names)
    if choice == "required":
        if not tools:
            raise LlamaKVError("`tool_choice` is required, and the request has no `tools`; give some")
        return ToolChoice(tools.names, is_required=True)
    if not isinstance(choice, Mapping):
        fix = "give none, auto, required, or an object that names a tool"
        raise LlamaKVError(f"`tool_choice` is {choice!r:.80}; {fix}")
    if isinstance(allowed := choice.get("allowed_tools"), Mapping) and isinstance(allowed.get("tools"), list):
        names = [_chosen_name(each, tools) for each in allowed["tools"]]
        return ToolChoice(names, is_required=allowed.get("mode") == "required" and bool(names))
    return ToolChoice([_chosen_name(choice, tools)], is_required=True, is_named=True)


def _chosen_name(choice: object, tools: Toolset) -> str:
    name = _function_in(choice).get("name")
    if not isinstance(name, str) or name not in tools.names:
        raise LlamaKVError(f"the tool {name!r:.80} is chosen, but it is not among the request's `tools`")
    return name


def _function_in(tool: object) -> Mapping[str, Any]:
    """Return the function of a tool or of a choice, which may also be given bare. It is empty if there is none."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _completed(function: dict[str, Any]) -> dict[str, Any]:
    """Return the function with the description and the object schema that a client may leave out."""
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise LlamaKVError(f"the `parameters` of the tool {function['name']!r:.80} must be an object's JSON schema")
    if not parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        parameters = parameters | {"type": parameters.get("type", "object")}
        parameters.setdefault("properties", {})
    return function | {"description": function.get("description", ""), "parameters": parameters}


def is_in_usual_order(tools: Sequence[Any]) -> bool:
    """Return whether these tools have their keys in the order in which an engine would write them."""
    return json.dumps(list(tools), default=str) == json.dumps(_in_usual_order(list(tools)), default=str)


def _in_usual_order(value: Any) -> Any:
    """Return a tool, or a part of one, with its keys in one fixed order, so that equal tools give equal prompts.

    The names in `properties` keep their order, since the model writes the arguments in that.
    """
    if isinstance(value, list | tuple):
        return [_in_usual_order(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    ordered = {}
    for key in sorted(value, key=lambda key: (_RANKS.get(key, len(_RANKS)), str(key))):
        if key == "properties" and isinstance(value[key], Mapping):
            ordered[key] = {name: _in_usual_order(schema) for name, schema in value[key].items()}
        else:
            ordered[key] = _in_usual_order(value[key])
    return ordered
