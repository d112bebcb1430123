"""Turns the engine's result for a row into the columns that a job adds: the answer, its properties and its counts."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import cell_text, fold
from llamakv.jobs.spec import JobSpec
from llamakv.output.schemas import property_types

Result = dict[str, Any]
"""What a runner gives for a row: a completion object, or `{"error": {"message": ..., "type": ...}}`."""

_TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
# The field of a schema's property has this prefix, which keeps it apart from the fields that every job has.
_PROPERTY = "property "
_FIELD_TYPES = {"confidence": "number", **dict.fromkeys(_TOKEN_COUNTS, "integer")}
_PYTHON_TYPES: dict[str, Any] = {"integer": int, "number": int | float, "boolean": bool, "object": dict}


class AnswerColumns:
    """The columns that a job adds to each row, and their values for a result.

    A field is what a column holds, such as "answer" or "error". `names` maps each field to its column's name, which
    gets the prefix `llamakv_` if the input has a column of that name.

    Args:
        columns: The input's columns.
        answer_column: The user's name for the answer's column.
        is_table: Whether token counts and errors are plain columns, and an answer that is one string has no quotes.
        is_flat: Whether the format has no cell that can hold a mapping.
        rows_have_labels: Whether any row brings labels of its own.
    """

    def __init__(
        self,
        columns: Collection[str],
        spec: JobSpec,
        answer_column: str | None,
        *,
        is_table: bool,
        is_flat: bool,
        rows_have_labels: bool = False,
    ) -> None:
        self._is_table = is_table
        self._has_schema = spec.schema is not None
        self._property_types = property_types(spec.schema or {})
        self._has_one_label_set = bool(spec.labels) and not rows_have_labels
        fields = ["answer", *(_PROPERTY + name for name in self._property_types)]
        if spec.labels or rows_have_labels:
            fields += ["confidence"] if is_flat else ["confidence", "probabilities"]
        fields += ["finish_reason", *(_TOKEN_COUNTS if is_table else ["usage"]), "error"]
        if "logprobs" in columns:
            fields.append("logprobs")

        taken = set(map(fold, columns))
        if answer_column is not None and (fold(answer_column) in taken or not answer_column.strip()):
            raise LlamaKVError(
                f"the input has a column {answer_column!r}, or it is blank; name the answer's column anew"
            )
        self.names = dict.fromkeys(fields, "")
        # The columns that every job has choose their names first, and the schema's properties after them.
        for field in sorted(fields, key=lambda field: field.startswith(_PROPERTY)):
            wanted = answer_column if field == "answer" and answer_column else field.removeprefix(_PROPERTY)
            self.names[field] = _claim_name(wanted, taken)
        self.reasoning_name = _claim_name("reasoning_content", taken)

    def type_of(self, field: str) -> str:
        """Return a field's type, as JSON schemas name it.

        A value that has no one plain type is a "string" of JSON. The exception is the probabilities of labels that all
        rows share, which are an "object".
        """
        if field.startswith(_PROPERTY):
            return self._property_types[field.removeprefix(_PROPERTY)]
        return "object" if field == "probabilities" and self._has_one_label_set else _FIELD_TYPES.get(field, "string")

    def values(self, result: Result, line: int) -> dict[str, Any]:
        """Return a result's values by field, and its "reasoning". With several choices, a choice's values are lists."""
        if "error" in result:
            message = f"line {line}: {result['error']['message']}"
            return {"error": message if self._is_table else result["error"] | {"message": message, "line": line}}
        choices = list(map(self._values_of_choice, result["choices"]))
        fields = choices[0] if len(choices) == 1 else {name: [each[name] for each in choices] for name in choices[0]}
        return token_counts(result) | fields | {"usage": result["usage"]}

    def typed_values(self, result: Result, line: int) -> dict[str, Any]:
        """Return a result's values by the column's name, each of its column's type or else None."""
        values = self.values(result, line)
        return {name: _as_type(values.get(field), self.type_of(field)) for field, name in self.names.items()}

    def _values_of_choice(self, choice: Result) -> dict[str, Any]:
        message = choice.get("message", {})
        answer = cell_text(message.get("tool_calls") or message.get("content")) if message else str(choice["text"])
        parsed = None
        if self._has_schema:
            with suppress(ValueError):  # The row may have had a grammar of its own.
                parsed = json.loads(answer, strict=False)
        properties = parsed if isinstance(parsed, dict) else {}
        return {
            "answer": parsed if isinstance(parsed, str) and self._is_table else answer,
            "reasoning": message.get("reasoning_content"),
            **{name: choice.get(name) for name in ("finish_reason", "logprobs", "confidence", "probabilities")},
            **{_PROPERTY + name: properties.get(name) for name in self._property_types},
        }


def token_counts(result: Result) -> dict[str, int]:
    """Return a result's prompt, cached and completion tokens, under the names of their columns."""
    usage = result["usage"]
    counts = (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"])
    return dict(zip(_TOKEN_COUNTS, counts, strict=True))


def _claim_name(name: str, taken: set[str]) -> str:
    """Prefix `name` until it is none of the folded names in `taken`. Add it to them, and return it."""
    while fold(name) in taken:
        name = f"llamakv_{name}"
    taken.add(fold(name))
    return name


def _as_type(value: Any, kind: str) -> Any:
    """Return the value as a column of this type holds it, or None if it does not fit."""
    if kind == "string":
        return None if value is None else cell_text(value)
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, _PYTHON_TYPES[kind]) and (kind != "integer" or abs(value) < 2**63) else None
