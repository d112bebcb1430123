"""JSON schemas: walking them, checking that they are valid, and converting them for constrained decoding.

`subschemas` lists all that is nested in a schema, and `branches` lists the alternatives that one value may fit.
`json_rule` rewrites a schema into what llguidance can follow. Importing this module loads neither that nor llama.cpp.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product
from typing import TYPE_CHECKING, Any

from llamakv.cache.namespaces import memoized
from llamakv.errors import LlamaKVError

if TYPE_CHECKING:
    from llamakv.llamacpp.guidance import Guide

Schema = dict[str, Any]

MAX_SCHEMA_BYTES = 2**20
FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
"""The values of `format` that are enforced. Any other is only a label."""
_MOST_SUBSCHEMAS = 5000
_MOST_BRANCHES = 64
_DEEPEST_REFERENCE = 6

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_PLAIN_TYPES = {"boolean": {"boolean"}, "integer": {"integer"}, "number": {"integer", "number"}}
# The keywords that hold one schema, a list of schemas, and a mapping of names to schemas.
_ONE_SCHEMA = """
    additionalItems additionalProperties contains else if items not propertyNames then unevaluatedItems
    unevaluatedProperties
"""
_SCHEMA_LISTS = "allOf anyOf items oneOf prefixItems"
_SCHEMA_MAPS = "$defs definitions dependencies dependentSchemas patternProperties properties"
ANNOTATIONS = ("$comment", "$schema", "default", "description", "examples", "title")
# Tools' schemas are not validated unless they are strict or required, so keywords of another shape are passed over.
_SHAPES = {"$ref": str, "properties": dict} | dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required"), list)

# No grammar can hold to these, so only the finished answer is validated against them. They are not refused, since
# pydantic writes them for every `set` and for a `dict` with typed keys.
_LEFT_TO_VALIDATION = ("uniqueItems", "propertyNames")
# Bounds beyond these never bind, and llguidance cannot count so far.
_LARGEST = dict.fromkeys(("maxLength", "maxItems", "maxProperties"), 2**31 - 1)
_LARGEST |= dict.fromkeys(("maximum", "exclusiveMaximum"), 2**62)
# llguidance's options. Without flexible white space, a reply cannot run on in it.
_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
    "json_allow_general_unicode_escapes": True,
}
# A model that may not break the line after a bracket takes its next best token, which often closes that bracket.
# llguidance matches this at most once between two parts of the JSON.
_INDENTING = {"whitespace_pattern": r" |\r?\n[ \t]{0,24}"}


class UnservableSchemaError(LlamaKVError):
    """The schema is valid, but no grammar can follow it."""


def schema_of(response_format: Any) -> Mapping[str, Any] | None:
    """Return the schema of a `response_format`. It is empty for any JSON object, and None for free text."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if response_format is None or kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise LlamaKVError("`response_format` needs a `type` of text, json_object or json_schema")
    holder = response_format.get("json_schema", response_format) if kind == "json_schema" else response_format
    schema = holder.get("schema") if isinstance(holder, Mapping) else None
    if not isinstance(schema, Mapping) and (schema is not None or kind == "json_schema"):
        raise LlamaKVError("the schema of `response_format` must be an object, under `json_schema.schema` or `schema`")
    return schema or {}


# Walking a schema


def subschemas(schema: Any) -> Iterator[Schema]:
    """Yield `schema` and every schema nested in it, without following references."""
    if isinstance(schema, dict):
        yield schema
        nested = [schema.get(keyword) for keyword in _ONE_SCHEMA.split()]
        for keyword in (*_SCHEMA_LISTS.split(), *_SCHEMA_MAPS.split()):
            holder = schema.get(keyword)
            if isinstance(holder, list) or (isinstance(holder, dict) and keyword != "items"):
                nested += holder.values() if isinstance(holder, dict) else holder
        for each in nested:
            yield from subschemas(each)


def branches(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Return the alternatives that `schema` allows, each as a flat schema with at most one `type`.

    `anyOf`, `oneOf` and lists of types are multiplied out, and `allOf` and each `$ref` into `root` are merged in.
    Only alternatives that nothing fits are left out, since grammars are made of the rest. An empty schema stands for a
    reference that cannot be followed, and for what lies beyond `_MOST_BRANCHES` and `_DEEPEST_REFERENCE`.
    """
    if schema is True or depth > _DEEPEST_REFERENCE:
        return [{}]
    if not isinstance(schema, dict):
        return []
    own: Schema = {key: value for key, value in schema.items() if isinstance(value, _SHAPES.get(key, object))}
    # A value must fit one option of each group.
    groups = [[part] for part in own.pop("allOf", ())] + [own.pop(name) for name in ("anyOf", "oneOf") if name in own]
    if "$ref" in own:
        groups.append([_referred_to(own.pop("$ref"), root)])
    found = [own | {"type": kind} for kind in own["type"]] if isinstance(own.get("type"), list) else [own]
    for options in groups:
        others = _limited(branch for option in _limited(options) for branch in branches(option, root, depth + 1))
        found = _limited(merged for pair in product(found, others) if (merged := _merged(*pair)) is not None)
    return [branch for branch in found if choices_in(branch) != []]


def _limited(alternatives: Iterable[Any]) -> list[Any]:
    """Return the first `_MOST_BRANCHES` alternatives, and an empty schema in place of any others."""
    first = list(islice(alternatives, _MOST_BRANCHES + 1))
    return [*first[:-1], {}] if len(first) > _MOST_BRANCHES else first


def _referred_to(reference: str, root: Schema) -> Any:
    """Return the part of `root` that a path of keys leads to. Any other reference gives True, which allows anything."""
    start, *steps = reference.split("/")
    target: Any = root if start == "#" else True
    for step in steps:
        target = target.get(step, True) if isinstance(target, dict) else True
    return target


def _merged(first: Schema, second: Schema) -> Schema | None:
    """Return a branch for the values that fit both, or None if their types differ."""
    if "type" in first and "type" in second and types_in(first) != types_in(second):
        return None
    merged = first | second
    if "required" in merged:
        merged["required"] = [*first.get("required", ()), *second.get("required", ())]
    if "properties" in first and "properties" in second:
        own, others = first["properties"], second["properties"]
        in_both = {key: {"allOf": [own[key], others[key]]} for key in own.keys() & others.keys()}
        merged["properties"] = own | others | in_both
    return merged


def choices_in(branch: Schema) -> list[Any] | None:
    """Return the values of a branch's `const` or `enum` that also have its type, or None if it has neither keyword."""
    choices = [branch["const"]] if "const" in branch else branch.get("enum")
    if choices is None or "type" not in branch:
        return choices
    return [each for each in choices if json_type_of(each) in types_in(branch)]


def types_in(branch: Schema) -> set[str]:
    """Return the JSON types that a branch allows, or an empty set if it does not say. Integers count as numbers."""
    return {"number" if kind == "integer" else kind for kind in _exact_types_in(branch)}


def _exact_types_in(branch: Schema) -> set[str]:
    if "type" in branch:
        return {str(branch["type"])}
    return {_JSON_TYPES.get(type(choice), "null") for choice in choices_in(branch) or ()}


def json_type_of(value: object) -> str:
    """Return the JSON type of a value. Integers count as numbers."""
    return "number" if type(value) is int else _JSON_TYPES.get(type(value), "null")


def property_types(schema: Schema) -> dict[str, str]:
    """Return the type of each top-level property, in the schema's order: boolean, integer, number or string.

    Null is ignored. A property that has none of the first three as its only type counts as a string. These become the
    columns of a job, so a change here would change the stored rows' meaning. Unlike `branches`, this must never leave
    an alternative out, or a value would not fit its column.
    """
    found: dict[str, set[str]] = {}
    for part in _combined_in(schema, schema, set()):
        for name, own in part.get("properties", {}).items():
            types = found.setdefault(name, set())
            for option in _combined_in(own, schema, set()):
                named = option.get("type")
                types.update(named if isinstance(named, list) else _exact_types_in(option) or {"string"})
    return {name: _plain_type(types - {"null"}) for name, types in found.items()}


def _combined_in(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """Yield `schema` and all that it refers to or combines. What cannot be resolved allows anything."""
    if not isinstance(schema, dict):
        yield {}
    elif id(schema) not in seen:
        seen.add(id(schema))
        inner = [each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, ())]
        if "$ref" in schema:
            inner.append(_referred_to(schema["$ref"], root))
        if not inner or schema.keys() & {"type", "properties", "enum", "const"}:
            yield schema
        for each in inner:
            yield from _combined_in(each, root, seen)


def _plain_type(types: set[str]) -> str:
    return next((name for name, held in _PLAIN_TYPES.items() if types and types <= held), "string")


# Checking a schema


def schema_text(schema: Mapping[str, Any]) -> str:
    """Return `schema` as JSON, which caches can use as a key. An empty schema stands for any object."""
    try:
        text = json.dumps(schema or {"type": "object"})
    except (TypeError, RecursionError) as error:
        raise LlamaKVError(f"the JSON schema is not plain JSON, or is nested too deeply: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise LlamaKVError(f"the JSON schema is over {MAX_SCHEMA_BYTES >> 20} MiB; shorten it")
    return text


def checked_schema(text: str) -> tuple[Schema, Any]:
    """Return a new copy of the schema without its annotations, and the jsonschema class of its draft.

    An invalid schema raises `LlamaKVError`.
    """
    draft, problem = _draft_of(text)
    if problem:
        raise LlamaKVError(problem)
    return _without_annotations(text), draft


def _without_annotations(text: str) -> Schema:
    schema: Schema = json.loads(text)
    parts = list(islice(subschemas(schema), _MOST_SUBSCHEMAS + 1))
    if len(parts) > _MOST_SUBSCHEMAS:
        raise LlamaKVError(f"the JSON schema holds over {_MOST_SUBSCHEMAS:,} others; shorten it")
    for part, name in product(parts, ANNOTATIONS):
        part.pop(name, None)
    return schema


@memoized(64)
def _draft_of(text: str) -> tuple[Any, str | None]:
    """Return the newest common draft that a schema is valid under, or else what is wrong. Few schemas name theirs."""
    import jsonschema  # It is slow to import, and most programs send no schema.

    problems = []
    try:
        schema = _without_annotations(text)
        for draft in (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator):
            errors = draft(draft.META_SCHEMA).iter_errors(schema)
            problem = jsonschema.exceptions.best_match(error for error in errors if not _is_required_flag(error))
            if problem is None:
                return draft, None
            problems.append(problem)
    except RecursionError:
        return None, "the JSON schema is nested too deeply; flatten it"
    return None, f"the JSON schema is invalid at {problems[0].json_path}: {problems[0].message:.200}"


def _is_required_flag(error: Any) -> bool:
    """Return whether a schema is faulted only for a `required` that is true or false.

    Draft 3's `"required": true` is still written. That draft allows much else, so only this is excused.
    """
    return isinstance(error.instance, bool) and bool(error.json_path.endswith("required"))


# Converting a schema for constrained decoding


def guide_for(schema: Mapping[str, Any]) -> "Guide":
    """Return the grammar of a reply that is only JSON which fits `schema`. It raises as `json_rule` does."""
    return _guide(json_rule(schema, may_indent=True))


def json_rule(schema: Mapping[str, Any], *, may_indent: bool = False) -> str:
    """Return a Lark expression for the JSON that fits `schema`. No model is needed.

    An invalid schema raises `LlamaKVError`, and one that llguidance cannot follow raises `UnservableSchemaError`.
    """
    rule, problem = _converted(schema_text(schema), may_indent)
    if problem:
        raise UnservableSchemaError(f"the JSON schema cannot be served: {problem}")
    return rule


@memoized(64)
def _converted(text: str, may_indent: bool) -> tuple[str, str | None]:
    """Return the rule for a valid schema, and the reason if llguidance cannot follow it."""
    schema, _ = checked_schema(text)
    parts = list(subschemas(schema))
    merges_objects = any(map(_merges_objects, parts))
    for part in parts:
        _drop_idle_keywords(part)
        _respell(part, schema, merges_objects=merges_objects)
        for name in _LEFT_TO_VALIDATION:
            part.pop(name, None)
        # The standard allows any further keys, and a model would invent some.
        if part.get("properties") and set(part.get("required", ())) <= part["properties"].keys() and not merges_objects:
            part.setdefault("additionalProperties", False)
    rule = _rule(schema, may_indent=may_indent)
    problem = _guide(rule).problem()
    return rule, _explained(problem, parts) if problem else None


def _rule(schema: Schema, *, may_indent: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _STYLE | _INDENTING if may_indent else _STYLE})


def _guide(rule: str) -> "Guide":
    from llamakv.llamacpp.guidance import Guide  # It loads llama.cpp, which reading a schema does not need.

    return Guide(f"start: {rule}")


def _merges_objects(part: Schema) -> bool:
    """Return whether an object may get its properties from several schemas, so that none can forbid other keys."""
    extends_another = part.keys() & {"properties", "required"} and part.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return len(part.get("allOf", ())) > 1 or bool(extends_another)


def _drop_idle_keywords(part: Schema) -> None:
    """Remove the keywords that constrain nothing, and that llguidance would fail on."""
    idle = [name for name, largest in _LARGEST.items() if part.get(name, 0) > largest >= part.get("minimum", 0)]
    idle += [name for name in ("minimum", "exclusiveMinimum") if part.get(name, 0) < -_LARGEST["maximum"]]
    if part.get("format") not in FORMATS:
        idle.append("format")
    if isinstance(part.get("required"), bool):
        idle.append("required")
    if pattern_repeats_format(part):
        idle.append("pattern")
    for name in idle:
        part.pop(name, None)


def pattern_repeats_format(part: Schema) -> bool:
    """Return whether a `format` comes with a look-around `pattern`, as zod writes it. No grammar can follow that."""
    return part.get("format") in FORMATS and bool(re.search(r"\(\?<?[=!]", part.get("pattern", "")))


def _respell(part: Schema, root: Schema, *, merges_objects: bool) -> None:
    """Replace keywords that libraries write, and that llguidance lacks, with equivalent ones that it has."""
    if others := [option for option in part.get("anyOf", ()) if option != {"not": {}}]:
        part["anyOf"] = others
    if "unevaluatedProperties" in part and not merges_objects:
        part.setdefault("additionalProperties", part.pop("unevaluatedProperties"))
    keys = [choices_in(each) for each in branches(part.get("propertyNames"), root)]
    if keys and all(keys) and "properties" not in part:
        values = part.get("additionalProperties", {})
        part |= {"properties": {str(key): values for each in keys for key in each or ()}, "additionalProperties": False}
        del part["propertyNames"]


def _explained(problem: str, parts: list[Schema]) -> str:
    """Return llguidance's complaint with a fix, and with the keyword at fault, which it does not always name."""
    if unimplemented := re.search(r'Unimplemented keys: \["([^"]+)"', problem):
        return f"`{unimplemented[1]}` is not supported; leave it out"
    for part in parts:
        for name in part.keys() & {"pattern", "enum", "multipleOf"}:
            if own := _guide(_rule({name: part[name]})).problem():
                return f"its `{name}` fails ({own}); change it"
    fix = "a `$ref` must point within the schema" if re.search("Pointer|Resource", problem) else "simplify it"
    return f"{problem}; {fix}"
