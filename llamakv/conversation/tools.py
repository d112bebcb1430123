"""The tools of a request, and what their schemas say of each argument."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llamakv.errors import LlamaKVError

Schema = dict[str, Any]
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
_DEEPEST_REFERENCE = 8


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


def branches(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """The alternatives that `schema` allows, with references followed and one type each."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
        options = rest.pop("allOf")
    if isinstance(schema.get("$ref"), str):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        options = [target]
    if isinstance(options, list):
        for option in options:
            yield from (rest | branch for branch in branches(option, root, depth + 1))
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in schema["type"])
    else:
        yield schema


def choices_in(branch: Schema) -> list[Any] | None:
    choices = [branch["const"]] if "const" in branch else branch.get("enum")
    return choices if isinstance(choices, list) else None


def types_in(branch: Schema) -> set[str]:
    if isinstance(kind := branch.get("type"), str):
        return {"number" if kind == "integer" else kind}
    return {_JSON_TYPES.get(type(choice), "null") for choice in choices_in(branch) or ()}
