"""The tools of a request, and what their schemas say of each argument."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any, NamedTuple

from llamakv.errors import LlamaKVError

Schema = dict[str, Any]
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
INPUT_GRAMMAR = "input_grammar"
"""A function's field with the Lark grammar that its argument `input` must follow. It stands for a custom tool's."""
_DEEPEST_REFERENCE = 6
_MOST_BRANCHES = 64
# Tools' schemas are not validated unless they are strict or required, so keywords of another shape are passed over.
_SHAPES: dict[str, type] = {"$ref": str, "properties": dict} | dict.fromkeys(
    ("allOf", "anyOf", "oneOf", "enum", "required"), list
)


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


def branches(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """The alternatives that `schema` allows, with references followed, parts merged, and one type each."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return []
    own: Schema = {key: value for key, value in schema.items() if isinstance(value, _SHAPES.get(key, object))}
    choices = [[part] for part in own.pop("allOf", ())] + [own.pop(name) for name in ("anyOf", "oneOf") if name in own]
    choices += [[_referred_to(own.pop("$ref"), root)]] if "$ref" in own else []
    found = [own | {"type": kind} for kind in own["type"]] if isinstance(own.get("type"), list) else [own]
    for options in choices:
        others = (branch for option in options[:_MOST_BRANCHES] for branch in branches(option, root, depth + 1))
        pairs = islice(product(found, islice(others, _MOST_BRANCHES)), _MOST_BRANCHES)
        found = [merged for pair in pairs if (merged := _merged(*pair)) is not None]
    return [branch for branch in found if choices_in(branch) != []]


def _referred_to(reference: str, root: Schema) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def _merged(first: Schema, second: Schema) -> Schema | None:
    if "type" in first and "type" in second and types_in(first) != types_in(second):
        return None
    merged = first | second
    if "required" in merged:
        merged["required"] = [*first.get("required", ()), *second.get("required", ())]
    if "properties" in first and "properties" in second:
        own, others = first["properties"], second["properties"]
        merged["properties"] = (
            own | others | {key: {"allOf": [own[key], others[key]]} for key in own.keys() & others.keys()}
        )
    return merged


def _type_of(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def choices_in(branch: Schema) -> list[Any] | None:
    """Those that also have the branch's type."""
    choices = [branch["const"]] if "const" in branch else branch.get("enum")
    return choices and [each for each in choices if "type" not in branch or _type_of(each) in types_in(branch)]


def types_in(branch: Schema) -> set[str]:
    if "type" in branch:
        return {"number" if branch["type"] == "integer" else str(branch["type"])}
    return set(map(_type_of, choices_in(branch) or ()))
