"""The columns that a JSON schema's answers fill."""

from collections.abc import Iterator
from typing import Any

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", type(None): "null"}
_PLAIN_TYPES = {"boolean": {"boolean"}, "integer": {"integer"}, "number": {"integer", "number"}}


def property_types(schema: dict[str, Any]) -> dict[str, str]:
    """Of each top-level property. One that has no single plain type, apart from null, is a string."""
    found: dict[str, set[str]] = {}
    for part in _parts(schema, schema, set()):
        for name, own in part.get("properties", {}).items():
            found.setdefault(name, set()).update(*map(_types_in, _parts(own, schema, set())))
    return {name: _one_type(types - {"null"}) for name, types in found.items()}


def _one_type(types: set[str]) -> str:
    return next((name for name, held in _PLAIN_TYPES.items() if types and types <= held), "string")


def _parts(schema: Any, root: dict[str, Any], seen: set[int]) -> Iterator[dict[str, Any]]:
    """`schema` and those that it refers to or combines, as pydantic writes an optional field or an enum."""
    if not isinstance(schema, dict):
        yield {}
    elif id(schema) not in seen:
        seen.add(id(schema))
        inner = [each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, ())]
        if "$ref" in schema:
            target: Any = root
            for key in schema["$ref"].split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            inner.append(target)
        if not inner or schema.keys() & {"type", "properties", "enum", "const"}:
            yield schema
        for each in inner:
            yield from _parts(each, root, seen)


def _types_in(schema: dict[str, Any]) -> set[str]:
    if named := schema.get("type"):
        return {named} if isinstance(named, str) else set(named)
    values = [schema["const"]] if "const" in schema else schema.get("enum", [""])
    return {_TYPE_NAMES.get(type(value), "string") for value in values}
