"""Turns the engine's results for a row into the columns that a job adds: answers, their properties and their counts."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import cell_text, fold
from llamakv.jobs.spec import JobSpec
from llamakv.output.schemas import property_types

Result = dict[str, Any]
"""What a runner gives for a request: a completion object, or `{"error": {"message": ..., "type": ...}}`."""
RowResults = Mapping[str, Result]
"""A row's results by the question's name, which is "" in a job without questions. An empty row has none."""

_TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
# The field of a schema's property has this prefix, which keeps it apart from the fields that every job has.
_PROPERTY = "property "
_PROBABILITY = "probability_"
_PYTHON_TYPES: dict[str, Any] = {"integer": int, "number": int | float, "boolean": bool, "object": dict}


class NewColumn(NamedTuple):
    """A column that a job adds."""

    name: str
    kind: str
    """Its type, as JSON schemas name it. A value that has no one plain type is a "string" of JSON."""
    labels: tuple[str, ...] = ()
    """The keys of an "object", which holds the probabilities of labels that all rows share."""


class AnswerColumns:
    """The columns that a job adds to each row, and their values for its results.

    A field is what a column holds, such as "answer" or "error". `field_of` gives those of a question. `columns` maps
    each field to its column, whose name gets the prefix `llamakv_` if the input has a column of that name.

    Args:
        columns: The input's columns.
        answer_column: The user's name for the answer's column.
        is_table: Whether token counts and errors are plain columns, and an answer that is one string has no quotes.
        is_flat: Whether the format has no cell that can hold a mapping.
        rows_have_labels: Whether any row brings labels of its own.
        has_probabilities: Whether each label's probability gets a column.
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
        has_probabilities: bool = False,
    ) -> None:
        self._is_table = is_table
        self._specs = spec.by_question
        self._property_types = {name: property_types(each.schema or {}) for name, each in self._specs.items()}
        taken = set(map(fold, columns))
        if answer_column is not None and spec.questions:
            raise LlamaKVError("each question's answer goes under the question's name; leave out the answer's column")
        if answer_column is not None and (fold(answer_column) in taken or not answer_column.strip()):
            raise LlamaKVError(
                f"the input has a column {answer_column!r}, or it is blank; name the answer's column anew"
            )
        if has_probabilities and (rows_have_labels or not spec.label_sets):
            raise LlamaKVError("a column for each label's probability needs labels that all rows share; give them")

        self.columns: dict[str, NewColumn] = {}
        for question, each in self._specs.items():
            self.columns[field_of(question, "answer")] = NewColumn(question or answer_column or "answer", "string")
            for name, kind in self._property_types[question].items():
                self._add(question, _PROPERTY + name, kind)
            if each.labels or rows_have_labels:
                self._add(question, "confidence", "number")
                if not is_flat:
                    self._add(question, "probabilities", "string" if rows_have_labels else "object", each.labels)
            for label in each.labels if has_probabilities else ():
                self._add(question, _PROBABILITY + label, "number")
        self._add("", "finish_reason", "string")
        for field in _TOKEN_COUNTS if is_table else ["usage"]:
            self._add("", field, "integer" if is_table else "string")
        self._add("", "error", "string")
        if "logprobs" in columns and not spec.questions:
            self._add("", "logprobs", "string")

        # The answers choose their names first, and the properties of schemas last.
        answers = {field_of(question, "answer") for question in self._specs}
        for field in sorted(self.columns, key=lambda field: (field not in answers, field.startswith(_PROPERTY))):
            self.columns[field] = self.columns[field]._replace(name=_claim_name(self.columns[field].name, taken))
        self.names = {field: column.name for field, column in self.columns.items()}
        self.reasoning_names = {
            field_of(question, "reasoning"): _claim_name(_column_name(question, "reasoning_content"), taken)
            for question in self._specs
        }

    def values(self, results: RowResults, line: int) -> dict[str, Any]:
        """Return a row's values by field, with each "reasoning". With several choices, a choice's values are lists.

        A row in which one question failed has that error beside the other answers.
        """
        answered = {question: result for question, result in results.items() if "error" not in result}
        values: dict[str, Any] = {}
        for question, result in answered.items():
            choices = [dict(self._values_of_choice(question, choice)) for choice in result["choices"]]
            for field in choices[0]:
                found = [choice[field] for choice in choices]
                values[field_of(question, field)] = found[0] if len(found) == 1 else found
        if "" in answered:
            values |= token_counts(answered.values()) | {"usage": answered[""]["usage"]}
        elif answered:
            counts = token_counts(answered.values())
            reasons = [values[field_of(question, "finish_reason")] for question in answered]
            reason = next((reason for reason in reasons if reason != "stop"), "stop")
            values |= counts | {"usage": _usage(counts), "finish_reason": reason}
        if error := first_error(results):
            message = f"line {line}: {error['message']}"
            values["error"] = message if self._is_table else error | {"message": message, "line": line}
        return values

    def typed_values(self, results: RowResults, line: int) -> dict[str, Any]:
        """Return a row's values by the column's name, each of its column's type or else None."""
        values = self.values(results, line)
        return {column.name: _as_type(values.get(field), column.kind) for field, column in self.columns.items()}

    def _add(self, question: str, field: str, kind: str, labels: tuple[str, ...] = ()) -> None:
        name = _column_name(question, field.removeprefix(_PROPERTY))
        self.columns[field_of(question, field)] = NewColumn(name, kind, labels)

    def _values_of_choice(self, question: str, choice: Result) -> Iterator[tuple[str, Any]]:
        message, spec = choice.get("message", {}), self._specs[question]
        answer = cell_text(message.get("tool_calls") or message.get("content")) if message else str(choice["text"])
        parsed = None
        if spec.schema is not None:
            with suppress(ValueError):  # The row may have had a grammar of its own.
                parsed = json.loads(answer, strict=False)
        yield "answer", parsed if isinstance(parsed, str) and self._is_table else answer
        yield "reasoning", message.get("reasoning_content")
        for field in ("finish_reason", "logprobs", "confidence", "probabilities"):
            yield field, choice.get(field)
        for name in self._property_types[question]:
            yield _PROPERTY + name, parsed.get(name) if isinstance(parsed, dict) else None
        for label in spec.labels:
            yield _PROBABILITY + label, choice.get("probabilities", {}).get(label)


def field_of(question: str, field: str) -> str:
    """Return the field that holds this part of a question's answer. Journals store these, so they must not change."""
    return f"{field} of {question!r}" if question else field


def first_error(results: RowResults) -> dict[str, Any] | None:
    """Return the error of a row's first question that failed, with that question's name in its message."""
    for question, result in results.items():
        if error := result.get("error"):
            return dict(error, message=f"{question}: {error['message']}" if question else error["message"])
    return None


def token_counts(results: Iterable[Result]) -> dict[str, int]:
    """Return the prompt, cached and completion tokens of these results together, under the names of their columns."""
    counts = Counter(dict.fromkeys(_TOKEN_COUNTS, 0))
    for usage in (result["usage"] for result in results):
        counts["prompt_tokens"] += usage["prompt_tokens"]
        counts["cached_tokens"] += usage["prompt_tokens_details"]["cached_tokens"]
        counts["completion_tokens"] += usage["completion_tokens"]
    return dict(counts)


def _usage(counts: Mapping[str, int]) -> dict[str, Any]:
    """Return token counts in the shape of a completion's `usage`."""
    return {
        "prompt_tokens": counts["prompt_tokens"],
        "completion_tokens": counts["completion_tokens"],
        "total_tokens": counts["prompt_tokens"] + counts["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": counts["cached_tokens"]},
    }


def _column_name(question: str, name: str) -> str:
    return f"{question}_{name}" if question else name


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
