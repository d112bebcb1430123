"""`response_format` and tools' parameters as grammars."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from llama_cpp.llama_grammar import JSON_GBNF, json_schema_to_gbnf

from llamakv.errors import LlamaKVError


class UnsupportedSchemaError(LlamaKVError):
    """The schema is valid, but the converter cannot follow it."""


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


def grammar_for(schema: Mapping[str, Any]) -> str:
    """GBNF. The stock handlers fall back to any JSON when a schema fails, which would ignore it."""
    try:
        return _converted(json.dumps(schema)) if schema else str(JSON_GBNF)
    except LlamaKVError:
        raise
    except Exception as error:  # The converter asserts, indexes and recurses.
        raise UnsupportedSchemaError(f"the JSON schema cannot be turned into a grammar: {error!r:.200}") from error


@functools.lru_cache(maxsize=64)
def _converted(schema: str) -> str:
    _check(json.loads(schema))
    return str(json_schema_to_gbnf(schema))


def _check(schema: Any) -> None:
    """Few schemas name their draft, so one that is valid under any common draft will do."""
    import jsonschema  # It is slow to import, and most programs send no schema.

    problems = []
    for draft in (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator):
        problems.append(jsonschema.exceptions.best_match(draft(draft.META_SCHEMA).iter_errors(schema)))
        if problems[-1] is None:
            return
    # Draft 3's `"required": true` is still written. That draft allows much else, so it excuses only this.
    if problems[0].instance is True and list(problems[0].absolute_path)[-1:] == ["required"]:
        return
    raise LlamaKVError(f"the JSON schema is invalid at {problems[0].json_path}: {problems[0].message:.200}")
