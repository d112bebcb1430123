"""Reduces a tool's schema to what a grammar can enforce without changing what the model means.

A grammar cannot refuse a value. It can only bend it, token by token, into one that fits: under `minimum`, which rules
out exponents, `3e-5` becomes `3.5`. A tool that refuses a bad value lets the agent try again, while a bent value looks
right. So a call of a tool that is not strict is held only to its keys, their types and their enums.
"""

from collections.abc import Iterator

from llamakv.output.schemas import Schema, branches, choices_in

_DEEPEST = 8
# A recursive schema would otherwise unfold without end. What lies beyond these limits may be any value.
_MOST_PARTS = 500
# With any of these, an object may have keys that its `properties` do not name.
_ADDS_KEYS = {"patternProperties", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"}


def outline(parameters: Schema) -> Schema:
    """Return a schema without references, bounds, formats or patterns, which allows all that `parameters` does."""
    options = _options(parameters, parameters, 0, iter(range(_MOST_PARTS)))
    objects = [option for option in options if option.get("type") == "object"]
    return _any_of(objects) or {"type": "object", "additionalProperties": True}


def _options(schema: object, root: Schema, depth: int, allowance: Iterator[int]) -> list[Schema]:
    """Return the outline of each alternative of a schema. An empty list allows any value."""
    if depth > _DEEPEST or next(allowance, None) is None:
        return []
    found = branches(schema, root)
    options = [_branch(branch, root, depth, allowance) for branch in found]
    if any(branch.get("nullable") is True for branch in found):  # This is how OpenAPI allows null.
        options.append({"type": "null"})
    return options if all(options) else []


def _branch(branch: Schema, root: Schema, depth: int, allowance: Iterator[int]) -> Schema:
    if (choices := choices_in(branch)) is not None:
        return {"enum": choices}
    kind = branch.get("type", "object" if "properties" in branch else None)
    if kind == "array" and "prefixItems" not in branch:
        return {"type": kind, "items": _any_of(_options(branch.get("items"), root, depth + 1, allowance))}
    if kind != "object":
        return {"type": kind} if kind else {}
    required = [key for key in branch.get("required", ()) if isinstance(key, str)]
    properties = {}
    for key, schema in (dict.fromkeys(required) | branch.get("properties", {})).items():
        options = _options(schema, root, depth + 1, allowance)
        # Models write null for an optional key that they do not mean to use.
        if options and key not in required and {"type": "null"} not in options:
            options.append({"type": "null"})
        properties[key] = _any_of(options)
    # A model that has begun a key of its own would otherwise have to put its value under one of the optional keys.
    has_only_required = bool(properties) and properties.keys() == set(required)
    is_open = branch.get("additionalProperties", not has_only_required) is not False
    takes_others = is_open or not _ADDS_KEYS.isdisjoint(branch)
    return {"type": kind, "properties": properties, "required": required, "additionalProperties": takes_others}


def _any_of(options: list[Schema]) -> Schema:
    if len(options) > 1:
        return {"anyOf": options}
    return options[0] if options else {}
