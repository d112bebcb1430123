"""`JobSpec`, which makes each record of a job into a request, and the readers of the files that go into one.

A record is text for a template, a simple row with `prompt` or `messages`, or a row in OpenAI's batch format.
"""

import csv
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from llamakv.conversations.conversation import DOCUMENT_SEPARATOR
from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.jobs.columns import RowTemplate, find_column, fold, listed
from llamakv.jobs.questions import Question
from llamakv.jobs.text_input import JSON, TEXT_COLUMN
from llamakv.output.schemas import json_rule
from llamakv.protocols.bodies import REQUEST_FIELDS, SYNONYMS, check_one_constraint, with_our_names

RequestFields = dict[str, Any]
"""The body of a chat or completion request, not yet checked."""

# This is enough for most answers, while a model that never stops cannot spend a whole context on every row.
DEFAULT_MAX_TOKENS = 1024
# Each question has its own copy of the row's text.
_MOST_ROW_CHARACTERS = 2**25
ONLY_TEXT = RowTemplate(f"{{{TEXT_COLUMN}}}")
"""The template for lines of text and for files, if the job has none."""

# These are other servers' names for request fields. A name of one word, such as "temp", is as likely to be data.
OTHER_SERVERS_ARGUMENTS = frozenset(name for name in SYNONYMS if "_" in name) | {"repeat_last_n"}
# These request fields have rules of their own in a simple row, or are common names for the columns of a data set.
_NOT_ARGUMENTS = {
    "prompt",
    "messages",
    "model",
    "labels",
    "label_template",
    "cache_salt",
    "prediction",
    "stream_options",
}
# These keys of a simple row go to the engine, which refuses any that it cannot honour. The rest are the user's columns.
ARGUMENTS = (REQUEST_FIELDS - _NOT_ARGUMENTS) | OTHER_SERVERS_ARGUMENTS | {"tfs_z"}
_TEXT_FIELDS = ("grammar", "stop", "suffix")
_LARGE_INTEGER_FIELDS = ("max_completion_tokens", "max_tokens", "min_tokens", "seed", "top_k")
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s]\d{3})+")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_CONTENT_BY_URL = {"/v1/chat/completions": "messages", "/v1/completions": "prompt", "/v1/responses": "input"}
_SYSTEM_ROLES = ("system", "developer")

SCHEMA_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "oneOf", "anyOf", "allOf", "$ref"}
"""A JSON schema that says anything has one of these."""
_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class JobSpec:
    """What a job adds to every row's request. A row's own value wins over any of these.

    The `from_` methods return a row's request, and raise `LlamaKVError` if the row cannot make one.
    """

    template: RowTemplate | None = None
    system: str | None = None
    examples: list[dict[str, Any]] = field(default_factory=list)
    schema: dict[str, Any] | None = None
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    temperature: float | None = None
    seed: int | None = None
    labels: tuple[str, ...] = ()
    sampling: RequestFields = field(default_factory=dict)
    """Any other request fields that all rows get."""
    data_keys: tuple[str, ...] = ()
    """Keys of a JSON row that are only the user's data, although they are named like request fields."""
    documents: str = ""
    """The text of a pin's files, which opens the first of the user's messages, as it does in a chat."""
    questions: tuple[Question, ...] = ()
    """What follows the template, in a request for each. They have their own labels and schemas."""
    is_calibrated: bool = False
    """Whether the model's bias among the labels is estimated from all the rows, and taken out when the job ends."""

    def __post_init__(self) -> None:
        if self.system and any(map(_is_system, self.examples)):
            raise LlamaKVError("--examples has a system message and so does --system; keep one of them")
        grammar = self.sampling.get("grammar")
        for each in self.questions or (self,):
            schema = each.schema is not None
            check_one_constraint({"--labels": each.labels, "--schema": schema, "--grammar-file": grammar})
        if self.is_calibrated and not self.label_sets:
            raise LlamaKVError("calibration takes out the model's bias among labels, and there are none; give labels")

    @cached_property
    def by_question(self) -> dict[str, "JobSpec"]:
        """The spec of each question's requests, by its name. A job without questions has only its own, under ""."""
        plain = replace(self, questions=(), is_calibrated=False) if self.questions else self
        specs = {each.name: replace(plain, labels=each.labels, schema=each.schema) for each in self.questions}
        return specs or {"": self}

    @property
    def label_sets(self) -> dict[str, tuple[str, ...]]:
        """The labels of each question that has any."""
        return {name: spec.labels for name, spec in self.by_question.items() if spec.labels}

    @property
    def column_names(self) -> list[str]:
        """The names of the placeholders in the template and in the questions."""
        templates = [self.template, *(question.template for question in self.questions)]
        return list(dict.fromkeys(name for template in templates if template for name in template.names))

    def from_template(self, record: Mapping[str, Any]) -> dict[str, RequestFields]:
        """Return a record's request for each question, or none if every cell that they would hold is empty."""
        template = self.template or ONLY_TEXT
        values = template.values(record)
        asked_values = [question.template.values(record) for question in self.questions]
        if not any(value.strip() for each in (values, *asked_values) for value in each.values()):
            return {}
        text = template.filled(values)
        if len(text) * len(self.questions) > _MOST_ROW_CHARACTERS:
            raise LlamaKVError(
                f"the row has {len(text):,} characters, too many for {len(self.questions)} questions; shorten it"
            )
        # The engine estimates the model's bias among labels from the message without a row's values.
        blank = _blank(template) if self.template else None
        if not self.questions:
            return {"": self.from_text(text, blank)}
        requests = {}
        for question, own_values in zip(self.questions, asked_values, strict=True):
            asked = question.template.filled(own_values)
            spec, blank_question = self.by_question[question.name], _blank(question.template)
            if template.text:
                asked, blank_question = f"{text}\n\n{asked}", f"{blank}\n\n{blank_question}"
            requests[question.name] = spec.from_text(asked, blank_question)
        return requests

    def from_text(self, text: str, label_template: str | None = None) -> RequestFields:
        """Return the request that has `text` as its user message."""
        request = self._with_defaults({"messages": [{"role": "user", "content": text}]})
        return {"label_template": label_template} | request if self.labels and label_template else request

    def from_simple(self, record: dict[str, Any], *, is_json: bool) -> RequestFields:
        """Return the request of a row that has `prompt` or `messages`. Without `is_json` it is a table's row."""
        given = {key: value for key, value in record.items() if value is not None and key not in self.data_keys}
        request = _json_fields(given) if is_json else _table_fields(given)
        contents = {name: given[key] for name in ("prompt", "messages") if (key := find_column(name, given))}
        if len(contents) != 1:
            found = listed(given) or "nothing"
            raise LlamaKVError(f"the row has {found}; give it either 'prompt' or 'messages', or use --template")
        if contents.get("prompt") == "":
            raise LlamaKVError("the row's prompt is empty; fill it in or delete the row")
        system = given.get(find_column("system", given) or "system")
        needs_chat = system or self.system or self.examples or self.labels or self.documents
        if needs_chat and isinstance(contents.get("prompt"), str):
            contents = {"messages": [{"role": "user", "content": contents["prompt"]}]}
        if system:
            messages = contents.get("messages")
            if not isinstance(messages, list) or any(map(_is_system, messages[:1])):
                raise LlamaKVError("the row's 'system' needs a text prompt, or messages with no system message")
            contents = {"messages": [{"role": "system", "content": system}, *messages]}
        return self._with_defaults(request | contents)

    def from_openai(self, record: dict[str, Any]) -> RequestFields:
        """Return the request of a row in OpenAI's batch format. A Responses body becomes a chat."""
        body, url = record.get("body"), record.get("url")
        if not isinstance(record.get("custom_id"), str | int) or record["custom_id"] == "":
            raise LlamaKVError("the row has no custom_id; give it a unique one")
        if fold(str(record.get("method") or "POST")) != "post":
            raise LlamaKVError(f"the method is {record['method']!r}; use POST")
        if not isinstance(body, dict):
            raise LlamaKVError("the row's body is not a JSON object; put the request's arguments in one")
        if url is not None:
            content = _CONTENT_BY_URL.get(str(url))
            if content is None:
                raise LlamaKVError(f"the url is {url!r}; use {' or '.join(_CONTENT_BY_URL)}")
            if content not in body:
                raise LlamaKVError(f"the body has no {content!r}, which {url} needs; add it or change the url")
        if asks_for_response(record):
            from llamakv.protocols.responses import translate_response

            body = translate_response(body).chat_fields()
        return self._with_defaults({key: value for key, value in body.items() if value is not None})

    def _with_defaults(self, request: RequestFields) -> RequestFields:
        """Add the job's sampling, constraint and opening messages, where the request has none of its own."""
        request = with_our_names(request)
        defaults: RequestFields = {"temperature": self.temperature, "seed": self.seed} | self.sampling
        if request.keys() & {"grammar", "response_format", "labels"}:
            defaults.pop("grammar", None)
        elif self.schema is not None:
            defaults["response_format"] = {"type": "json_object", "schema": self.schema}
        elif self.labels:
            defaults["labels"] = list(self.labels)
        defaults = {key: value for key, value in defaults.items() if value is not None}
        if "max_completion_tokens" not in request:
            defaults["max_tokens"] = self.max_tokens
        request = defaults | request
        if self.system or self.examples or self.documents:
            request["messages"] = self._with_documents(self._with_preamble(request.get("messages")))
        if isinstance(request.get("adapters"), dict):
            request["adapters"] = {full_path(path): scale for path, scale in request["adapters"].items()}
        return request

    def _with_documents(self, messages: list[Any]) -> list[Any]:
        """Put the documents at the start of the user's first message."""
        if not self.documents:
            return messages
        lead = self.documents + DOCUMENT_SEPARATOR
        for index, message in enumerate(messages):
            content = message.get("content") if isinstance(message, dict) and message.get("role") == "user" else None
            if isinstance(content, str | list):
                longer = lead + content if isinstance(content, str) else [{"type": "text", "text": lead}, *content]
                return [*messages[:index], message | {"content": longer}, *messages[index + 1 :]]
        raise LlamaKVError("--pin needs a user's message to put its files in; give the row one")

    def _with_preamble(self, messages: Any) -> list[Any]:
        """Put the system prompt and the examples before a row's messages. The row's own system message stays first."""
        if not isinstance(messages, list) or not messages:
            raise LlamaKVError(
                "--system, --pin and --examples need a list of messages to go before; make this a chat row"
            )
        if _is_system(messages[0]):
            return [messages[0], *(example for example in self.examples if not _is_system(example)), *messages[1:]]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + self.examples + messages


def job_template(text: str | None, questions: Sequence[Question]) -> RowTemplate | None:
    """Return the template that the user gave, or else the one that these questions need.

    Questions that all name columns are whole messages. Any other would be alike in every row, so they follow its text.
    """
    if text is not None:
        return RowTemplate(text)
    if not questions:
        return None
    if all(question.template.names for question in questions):
        return RowTemplate("", needs_column=False)
    return ONLY_TEXT


def _blank(template: RowTemplate) -> str:
    return template.filled(dict.fromkeys(template.names, "{}"))


def is_openai_row(record: dict[str, Any]) -> bool:
    """Return whether a JSON row is meant to be in OpenAI's batch format, even if it lacks part of that."""
    if "prompt" in record or "messages" in record:
        return False
    return isinstance(record.get("body"), dict) or ("custom_id" in record and ("url" in record or "method" in record))


def asks_for_response(record: dict[str, Any]) -> bool:
    """Return whether a row in OpenAI's batch format is for the Responses API."""
    return record.get("url") == "/v1/responses" if record.get("url") else "input" in record["body"]


def field_name(column: str) -> str:
    """Return a table's column as a request spells it, so that `Max Tokens` is `max_tokens`."""
    return re.sub("[ -]", "_", fold(column))


def _json_fields(record: dict[str, Any]) -> RequestFields:
    """Return the request fields among the keys of a JSON row."""
    fields = {key: value for key, value in record.items() if key in ARGUMENTS or key == "cache_salt"}
    # Data sets also have a column of this name, for the right answers.
    if isinstance(record.get("labels"), list) and len(record["labels"]) > 1:
        fields["labels"] = record["labels"]
    return fields


def _table_fields(record: dict[str, Any]) -> RequestFields:
    """Return the request fields among a table's cells."""
    cells = {field_name(column): cell for column, cell in record.items() if cell != ""}
    return {name: _cell_value(SYNONYMS.get(name, name), cell) for name, cell in cells.items() if name in ARGUMENTS}


def _cell_value(name: str, cell: Any) -> Any:
    """Return the number, truth value or JSON that a cell spells. Other text stays, for the engine to check."""
    if not isinstance(cell, str) or (name in _TEXT_FIELDS and not cell.startswith("[")):
        return cell
    text = cell
    if name in _LARGE_INTEGER_FIELDS and _GROUPED_THOUSANDS.fullmatch(cell):
        text = re.sub(r"\D", "", cell)
    elif _DECIMAL_COMMA.fullmatch(cell):
        text = cell.replace(",", ".")
    elif cell.isalpha():
        text = cell.lower()  # Spreadsheets write TRUE.
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return cell


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in _SYSTEM_ROLES


def full_path(path: StrPath) -> str:
    """Return `path` in a form that holds in any working directory, such as a Ray worker's."""
    return os.path.abspath(os.path.expanduser(path))


# The files that go into a spec


def read_examples(path: Path) -> list[dict[str, Any]]:
    """Return the messages of a file that holds messages, lists of them, or objects with a list under "messages"."""
    messages = []
    for value in _json_values(read_text(path), path):
        group = value.get("messages", value) if isinstance(value, dict) else value
        messages += group if isinstance(group, list) else [group]
    shape = '{"role": "user" or "assistant", "content": "..."}'
    if not messages:
        raise LlamaKVError(f"{path} has no messages; write each as {shape}")
    for number, message in enumerate(messages, start=1):
        is_message = isinstance(message, dict) and message.get("role") in _ROLES
        if not is_message or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise LlamaKVError(f"{path}: entry {number} is not a message; write it as {shape}")
    return messages


def read_schema(given: Path | str) -> dict[str, Any]:
    """Return the JSON schema in a file, or in a string of JSON. It may be inside OpenAI's `response_format` wrapping.

    A schema that constrained decoding cannot enforce raises `LlamaKVError`.
    """
    path = given if isinstance(given, Path) else "--schema"
    values = _json_values(read_text(given) if isinstance(given, Path) else given, path)
    schema = values[0] if len(values) == 1 else None
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and "properties" not in schema:
            schema = schema.get(wrapper, schema)
    if not isinstance(schema, dict) or not SCHEMA_KEYWORDS & schema.keys():
        raise LlamaKVError(f'{path} is not a JSON schema; write one such as {{"type": "object", "properties": ...}}')
    try:
        json_rule(schema)
    except LlamaKVError as error:
        raise LlamaKVError(f"{path}: {error}") from None
    return schema


def read_labels(given: Path | str, encoding: str | None) -> tuple[str, ...]:
    """Return the labels of --labels or --labels-file: one line with commas, or one label on each line."""
    path = given if isinstance(given, Path) else None
    lines = (read_text(given, encoding) if isinstance(given, Path) else given).strip().splitlines()
    cells = next(csv.reader(lines, skipinitialspace=True)) if len(lines) == 1 else lines
    labels = tuple(filter(None, map(str.strip, cells)))
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise LlamaKVError(f"{path or '--labels'} needs two or more different labels, as in a,b,c or one on each line")
    return labels


def _json_values(text: str, path: Path | str) -> list[Any]:
    """Return the values in JSON or JSONL text. Errors name `path` as its source."""
    values, end = [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = JSON.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise LlamaKVError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}); correct it") from error
    except (ValueError, RecursionError) as error:
        raise LlamaKVError(f"{path}: {error}") from error
    return values
