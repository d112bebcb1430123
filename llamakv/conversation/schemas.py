"""`response_format` and tools' parameters as grammars."""

import functools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import Any

from llamakv.conversation.tools import branches, choices_in
from llamakv.errors import LlamaKVError
from llamakv.llama.guides import Guide

MAX_SCHEMA_BYTES = 2**20
# No grammar here can hold to these, but pydantic writes them for every `set` and for a `dict` with typed keys.
_UNENFORCED = ("uniqueItems", "propertyNames")

_ONE_SCHEMA = "additionalItems additionalProperties contains else if items not propertyNames then"
_SCHEMA_LISTS = "allOf anyOf items oneOf prefixItems"
_SCHEMA_MAPS = "$defs definitions patternProperties properties"
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
# Bounds beyond these never bind, and llguidance cannot count so far.
_LARGEST = dict.fromkeys(("maxLength", "maxItems", "maxProperties"), 2**31 - 1) | dict.fromkeys(
    ("maximum", "exclusiveMaximum"), 2**62
)
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_ANNOTATIONS = ("$comment", "$schema", "default", "description", "examples", "title")
_MOST_SUBSCHEMAS = 5000
# A reply cannot run on in white space.
_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
    "json_allow_general_unicode_escapes": True,
}


class UnservableSchemaError(LlamaKVError):
    """The schema is valid, but no grammar can follow it."""


def schema_of(response_format: Any) -> Mapping[str, Any] | None:
    """The schema under either spelling. It is empty for any JSON object, and None for free text."""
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


def json_rule(schema: Mapping[str, Any]) -> str:
    """A Lark expression for the JSON that fits `schema`. One that cannot be served is refused, with no model."""
    try:
        text = json.dumps(schema or {"type": "object"})
        if len(text) > MAX_SCHEMA_BYTES:
            raise LlamaKVError(f"the JSON schema is over {MAX_SCHEMA_BYTES >> 20} MiB; shorten it")
        rule, problem = _converted(text)
    except (TypeError, RecursionError) as error:
        raise LlamaKVError(f"the JSON schema is not plain JSON, or is nested too deeply: {error}") from None
    if problem:
        raise (UnservableSchemaError if rule else LlamaKVError)(problem)
    return rule


def guide_for(schema: Mapping[str, Any]) -> Guide:
    return Guide(f"start: {json_rule(schema)}")


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """`schema` and all those within it."""
    if isinstance(schema, dict):
        yield schema
        within = [schema.get(keyword) for keyword in _ONE_SCHEMA.split()]
        for keyword in (*_SCHEMA_LISTS.split(), *_SCHEMA_MAPS.split()):
            holder = schema.get(keyword)
            if isinstance(holder, list) or (isinstance(holder, dict) and keyword != "items"):
                within += holder.values() if isinstance(holder, dict) else holder
        for each in within:
            yield from subschemas(each)


@functools.lru_cache(maxsize=64)
def _converted(text: str) -> tuple[str, str | None]:
    """The rule, which is empty for an invalid schema, and what is wrong."""
    schema = json.loads(text)
    parts = list(islice(subschemas(schema), _MOST_SUBSCHEMAS + 1))
    if len(parts) > _MOST_SUBSCHEMAS:
        return "", f"the JSON schema holds over {_MOST_SUBSCHEMAS:,} others; shorten it"
    for part, name in product(parts, _ANNOTATIONS):
        part.pop(name, None)
    if problem := _invalidity(schema):
        return "", problem
    merges_objects = any(len(part.get("allOf", ())) > 1 or _extends_another(part) for part in parts)
    for part in parts:
        _drop_what_says_nothing(part)
        _respell(part, schema, merges_objects=merges_objects)
        for name in (name for name in _UNENFORCED if part.pop(name, False)):
            logging.getLogger("llamakv").warning("a schema's `%s` is not enforced while sampling", name)
        # The standard allows any further keys, and a model would invent some.
        if part.get("properties") and set(part.get("required", ())) <= part["properties"].keys() and not merges_objects:
            part.setdefault("additionalProperties", False)
    rule = _rule(schema)
    problem = Guide(f"start: {rule}").problem()
    return rule, problem and f"the JSON schema cannot be served: {_explained(problem, parts)}"


def _rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _STYLE})


def _extends_another(part: dict[str, Any]) -> bool:
    return bool(part.keys() & {"properties", "required"} and part.keys() & {"$ref", "allOf", "anyOf", "oneOf"})


def _drop_what_says_nothing(part: dict[str, Any]) -> None:
    idle = [name for name, largest in _LARGEST.items() if part.get(name, 0) > largest >= part.get("minimum", 0)]
    idle += [name for name in _LOWER_BOUNDS if part.get(name, 0) < -_LARGEST["maximum"]]
    idle += ["format"] * (part.get("format") not in _FORMATS)
    idle += ["propertyNames"] * (part.get("propertyNames") in ({}, {"type": "string"}))
    idle += ["required"] * isinstance(part.get("required"), bool)
    idle += ["pattern"] * is_spelled_out(part)
    for name in idle:
        part.pop(name, None)


def is_spelled_out(part: dict[str, Any]) -> bool:
    """zod repeats a format as a pattern with look-around, which no grammar can follow."""
    return part.get("format") in _FORMATS and bool(re.search(r"\(\?<?[=!]", part.get("pattern", "")))


def _respell(part: dict[str, Any], root: dict[str, Any], *, merges_objects: bool) -> None:
    """Say in keywords that llguidance has what libraries write in others."""
    if others := [option for option in part.get("anyOf", ()) if option != {"not": {}}]:
        part["anyOf"] = others
    if "unevaluatedProperties" in part and not merges_objects:
        part.setdefault("additionalProperties", part.pop("unevaluatedProperties"))
    keys = [choices_in(each) for each in branches(part.get("propertyNames"), root)]
    if keys and all(keys) and "properties" not in part:
        values = part.get("additionalProperties", {})
        part |= {"properties": {str(key): values for each in keys for key in each or ()}, "additionalProperties": False}
        del part["propertyNames"]


def _explained(problem: str, parts: list[dict[str, Any]]) -> str:
    """llguidance does not always name the keyword."""
    if unimplemented := re.search(r'Unimplemented keys: \["([^"]+)"', problem):
        return f"`{unimplemented[1]}` is not supported; leave it out"
    for part in parts:
        for name in part.keys() & {"pattern", "enum", "multipleOf"}:
            if own := Guide(f"start: {_rule({name: part[name]})}").problem():
                return f"its `{name}` fails ({own}); change it"
    keyword = "a `$ref` must point within the schema" if re.search("Pointer|Resource", problem) else "simplify it"
    return f"{problem}; {keyword}"


def _invalidity(schema: Any) -> str | None:
    """Few schemas name their draft, so one that is valid under any common draft will do."""
    import jsonschema  # It is slow to import, and most programs send no schema.

    problems = []
    for draft in (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator):
        errors = draft(draft.META_SCHEMA).iter_errors(schema)
        # Draft 3's `"required": true` is still written. That draft allows much else, so it excuses only this.
        real = (
            each for each in errors if not (isinstance(each.instance, bool) and each.json_path.endswith("required"))
        )
        problems.append(jsonschema.exceptions.best_match(real))
        if problems[-1] is None:
            return None
    return f"the JSON schema is invalid at {problems[0].json_path}: {problems[0].message:.200}"
