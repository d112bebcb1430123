"""The columns that a JSON schema's answers fill.

The columns that a job adds to each row.
"""

import json
from collections.abc import Collection
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import cell_text, fold
from llamakv.jobs.spec import JobSpec
from llamakv.output.schemas import property_types

Result = dict[str, Any]

_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_PROPERTY = "property "
_TYPES = {"confidence": "number", **dict.fromkeys(_COUNTS, "integer")}


def token_counts(result: Result) -> dict[str, int]:
    usage = result["usage"]
    counts = (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"])
    return dict(zip(_COUNTS, counts, strict=True))


def free_name(name: str, taken: Collection[str]) -> str:
    while fold(name) in taken:
        name = f"llamakv_{name}"
    return name


class AnswerColumns:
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
        self._properties = property_types(spec.schema or {})
        self._has_one_label_set = bool(spec.labels) and not rows_have_labels
        has_labels = spec.labels or rows_have_labels
        fields = ["answer", *(_PROPERTY + name for name in self._properties)]
        fields += ["confidence", *["probabilities"] * (not is_flat)] if has_labels else []
        fields += ["finish_reason", *(_COUNTS if is_table else ["usage"]), "error"]
        fields += ["logprobs"] * ("logprobs" in columns)
        taken = set(map(fold, columns))
        if answer_column is not None and (fold(answer_column) in taken or not answer_column.strip()):
            raise LlamaKVError(
                f"the input has a column {answer_column!r}, or it is blank; name the answer's column anew"
            )
        names = {"answer": answer_column} if answer_column else {}
        # A property is the user's own word, so it gives way only to the columns that every job has.
        for field in sorted(fields, key=lambda field: (field != "answer", field.startswith(_PROPERTY))):
            names[field] = names.get(field) or free_name(field.removeprefix(_PROPERTY), taken)
            taken.add(fold(names[field]))
        self.names = {field: names[field] for field in fields}
        self.reasoning_name = free_name("reasoning_content", taken)

    def type_of(self, field: str) -> str:
        """As JSON schemas name it. What has no one plain type is JSON text, except for the labels' probabilities."""
        if field.startswith(_PROPERTY):
            return self._properties[field.removeprefix(_PROPERTY)]
        return "object" if field == "probabilities" and self._has_one_label_set else _TYPES.get(field, "string")

    def values(self, result: Result, line: int) -> dict[str, Any]:
        """By field. `reasoning` is there too, without a column."""
        if "error" in result:
            message = f"line {line}: {result['error']['message']}"
            return {"error": message if self._is_table else result["error"] | {"message": message, "line": line}}
        choices = list(map(self._of_choice, result["choices"]))
        fields = choices[0] if len(choices) == 1 else {name: [each[name] for each in choices] for name in choices[0]}
        return token_counts(result) | fields | {"usage": result["usage"]}

    def typed(self, values: dict[str, Any]) -> dict[str, Any]:
        """By name, each of its column's type."""
        kinds: dict[str, Any] = {"integer": int, "number": int | float, "boolean": bool, "object": dict}

        def fitted(value: Any, kind: str) -> Any:
            if kind == "string":
                return None if value is None else cell_text(value)
            value = int(value) if kind == "integer" and isinstance(value, float) and value.is_integer() else value
            return value if isinstance(value, kinds[kind]) and (kind != "integer" or abs(value) < 2**63) else None

        return {name: fitted(values.get(field), self.type_of(field)) for field, name in self.names.items()}

    def _of_choice(self, choice: Result) -> dict[str, Any]:
        message = choice.get("message")
        answer = cell_text(message.get("tool_calls") or message.get("content")) if message else str(choice["text"])
        value = None
        if self._has_schema:
            try:
                value = json.loads(answer, strict=False)
            except ValueError:  # The row had a grammar of its own.
                value = None
        found = value if isinstance(value, dict) else {}
        return {
            "answer": value if isinstance(value, str) and self._is_table else answer,
            "reasoning": (message or {}).get("reasoning_content"),
            **{name: choice.get(name) for name in ("finish_reason", "logprobs", "confidence", "probabilities")},
            **{_PROPERTY + name: found.get(name) for name in self._properties},
        }
