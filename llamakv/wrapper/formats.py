"""`response_format` on a wrapped `Llama`, which answers as a plain one does wherever that can follow the schema."""

import functools
import json
import logging
from collections.abc import Mapping
from typing import Any

from llama_cpp.llama_grammar import json_schema_to_gbnf

from llamakv.conversation.schemas import UnservableSchemaError, guide_for, schema_of, subschemas
from llamakv.llama.prompts import Arguments
from llamakv.llama.sampling import GuidedGrammar

# The stock converter writes a rule for each repetition and each optional property, and llama.cpp refuses many more.
_MOST_REPETITIONS = 256
_MOST_PROPERTIES = 40
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_IGNORED = {
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minProperties",
    "maxProperties",
    "propertyNames",
}


def format_arguments(response_format: Any) -> Arguments:
    """The stock handlers know only `json_object`, and give any JSON, or crash, for a schema that fails."""
    if not isinstance(response_format, Mapping) or response_format.get("type") not in ("json_object", "json_schema"):
        return {}
    schema = schema_of(response_format)
    if not schema:
        return {"response_format": {"type": "json_object"}}
    stock = {"response_format": {"type": "json_object", "schema": schema}}
    try:
        guide = guide_for(schema)
    except UnservableSchemaError as error:
        if _suits_stock_converter(json.dumps(schema)):
            return stock
        if response_format["type"] == "json_schema":
            raise
        logging.getLogger("llamakv").warning("%s; as on a plain Llama, the answer may be any JSON", error)
        return {"response_format": {"type": "json_object"}}
    # A plain `Llama` ignores `json_schema`, so there is nothing to stay alike to.
    is_stock = response_format["type"] == "json_object" and _suits_stock_converter(json.dumps(schema))
    return stock if is_stock else {"response_format": None, "grammar": GuidedGrammar(guide)}


@functools.lru_cache(maxsize=64)
def _suits_stock_converter(schema: str) -> bool:
    for part in subschemas(json.loads(schema)):
        repetitions = max(part.get(name, 0) for name in _COUNTS)
        is_odd = "pattern" in part or "\\" in json.dumps([part.get("enum"), part.get("const")], ensure_ascii=False)
        if repetitions > _MOST_REPETITIONS or is_odd or len(part.get("properties", ())) > _MOST_PROPERTIES:
            return False
        if part.keys() & _IGNORED:
            return False
    try:
        json_schema_to_gbnf(schema)
    except Exception:  # It asserts, indexes and recurses.
        return False
    return True
