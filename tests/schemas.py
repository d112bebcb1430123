"""JSON schemas as people and their libraries write them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field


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
    "a pydantic union": Owner.model_json_schema(),
}
UNSERVABLE = {
    "not": holding({"type": "string", "not": {"const": "x"}}),
    "pattern": holding({"type": "string", "pattern": "(?=a)b"}),
    "$ref": holding({"$ref": "#/$defs/missing"}),
}
