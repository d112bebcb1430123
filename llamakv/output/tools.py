"""The tools of a request, and what their schemas say of each argument."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llamakv.errors import LlamaKVError
from llamakv.output.schemas import Schema, branches, types_in

INPUT_GRAMMAR = "input_grammar"
"""A function's field with the Lark grammar that its argument `input` must follow. It stands for a custom tool's."""


class MessageCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Toolset:
    functions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By name. Each has a description and parameters, since templates count on both."""

    @classmethod
    def of(cls, tools: Sequence[Any] | None) -> "Toolset":
        """`tools` as in a chat request, or bare functions."""
        functions: dict[str, dict[str, Any]] = {}
        for tool in tools or ():
            kind = tool.get("type", "function") if isinstance(tool, Mapping) else "function"
            if kind != "function":
                raise LlamaKVError(f"`tools` has one of type {kind!r:.80}; only function tools are supported")
            function = tool.get("function", tool) if isinstance(tool, Mapping) else None
            name = function.get("name") if isinstance(function, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(name, str) or not name:
                raise LlamaKVError('each of `tools` must be like {"type": "function", "function": {"name": "f"}}')
            if name in functions:
                raise LlamaKVError(f"`tools` has two named {name!r:.80}; rename one")
            functions[name] = _completed({key: value for key, value in function.items() if value is not None})
        return cls(functions)

    def __bool__(self) -> bool:
        return bool(self.functions)

    @property
    def names(self) -> list[str]:
        return list(self.functions)

    def as_list(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": function} for function in self.functions.values()]

    def parameters_of(self, name: str) -> Schema:
        parameters: Schema = self.functions[name]["parameters"] if name in self.functions else {}
        return parameters

    def is_strict(self, name: str) -> bool:
        """Return whether the request demands that every call of this tool fits its schema."""
        return bool(self.functions.get(name, {}).get("strict"))

    def input_grammar_of(self, name: str) -> str | None:
        grammar = self.functions[name].get(INPUT_GRAMMAR)
        return None if grammar is None else str(grammar)

    def for_prompt(self) -> dict[str, dict[str, Any]]:
        """Return the functions without their grammars, which their descriptions already show."""
        return {
            name: {key: value for key, value in function.items() if key != INPUT_GRAMMAR}
            for name, function in self.functions.items()
        }

    def keys_of(self, name: str) -> list[str]:
        root = self.parameters_of(name)
        return [key for branch in branches(root, root) for key in branch.get("properties", ())]

    def types_of(self, name: str, key: str) -> set[str]:
        """Empty if the schema does not say. Integers count as numbers."""
        root = self.parameters_of(name)
        schemas = (
            each.get("properties", {}).get(key, each.get("additionalProperties")) for each in branches(root, root)
        )
        return {kind for schema in schemas for branch in branches(schema, root) for kind in types_in(branch)}


def _completed(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise LlamaKVError(f"the `parameters` of the tool {function['name']!r:.80} must be an object's JSON schema")
    is_indirect = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    defaults: Schema = {} if is_indirect else {"type": "object", "properties": {}}
    parameters = parameters | {key: value for key, value in defaults.items() if key not in parameters}
    return function | {"description": function.get("description", ""), "parameters": parameters}


class ToolChoice(NamedTuple):
    names: list[str]
    """The tools that the reply may call."""
    is_required: bool = False
    is_named: bool = False


def tool_choice_of(choice: object, tools: Toolset) -> ToolChoice:
    if choice in (None, "auto", "none"):
        return ToolChoice([] if choice == "none" else tools.names)
    if choice == "required":
        if not tools:
            raise LlamaKVError("`tool_choice` is required, and the request has no `tools`; give some")
        return ToolChoice(tools.names, is_required=True)
    if not isinstance(choice, Mapping):
        raise LlamaKVError(
            f"`tool_choice` is {choice!r:.80}; give none, auto, required, or an object that names a tool"
        )
    if isinstance(allowed := choice.get("allowed_tools"), Mapping) and isinstance(allowed.get("tools"), list):
        return ToolChoice(
            [_name_in(each, tools) for each in allowed["tools"]],
            allowed.get("mode") == "required" and bool(allowed["tools"]),
        )
    return ToolChoice([_name_in(choice, tools)], is_required=True, is_named=True)


def _name_in(choice: object, tools: Toolset) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in tools.names:
        raise LlamaKVError(f"the tool {name!r:.80} is chosen, but it is not among the request's `tools`")
    return name
