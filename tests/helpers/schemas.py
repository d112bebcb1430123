"""JSON schemas as people and their libraries write them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter


def holding(value):
    return {"type": "object", "properties": {"a": value}, "required": ["a"]}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str] = Field(max_length=2)


class Owner(BaseModel):
    name: str | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


ORDINARY = {
    "a label": holding({"enum": ["yes", "no"]}),
    "maxLength 1000": holding({"type": "string", "maxLength": 1000}),
    "huge bounds": holding({"type": "array", "maxItems": 2**31 - 1, "items": {"type": "string", "maxLength": 2**40}}),
    "300 optional properties": {"type": "object", "properties": {f"p{n}": {"type": "boolean"} for n in range(300)}},
    "a description alone": holding({"description": "anything"}),
    "an unanchored pattern": holding({"type": "string", "pattern": "[a-z]", "maxLength": 5}),
    "an unknown format": holding({"type": "string", "format": "color"}),
    "an integer range": holding({"type": "integer", "minimum": 1, "maximum": 5}),
    "a date": holding({"type": "string", "format": "date"}),
    "keys from an enum": TypeAdapter(dict[Literal["x", "y"], bool]).json_schema(),
    "64-bit bounds": holding({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
    "odd annotations": holding({"type": "boolean", "default": None}) | {"$schema": "http://json-schema.org/schema#"},
    "an optional of zod's": holding({"anyOf": [{"not": {}}, {"type": "boolean"}]}) | {"unevaluatedProperties": False},
    "a pattern with classes": holding({"type": "string", "pattern": r"^\d{3}-[\w-]{1,4}$"}),
    "an enum with quotes": holding({"enum": ['say "a"']}),
    "a pydantic union": Owner.model_json_schema(),
}
UNSERVABLE = {
    "not": holding({"type": "string", "not": {"const": "x"}}),
    "pattern": holding({"type": "string", "pattern": "(?=a)b"}),
    "$ref": holding({"$ref": "#/$defs/missing"}),
}
