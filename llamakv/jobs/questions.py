"""The questions that a job asks of each row, and the settings that users give for a question by its name."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from llamakv.errors import LlamaKVError
from llamakv.jobs.columns import RowTemplate, find_column, fold, listed

_MOST_QUESTIONS = 256
_COLUMN_NAME = re.compile(r"([\w.-]+( [\w.-]+){0,2})?")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Question:
    """One of several questions for each row. It follows the row's template, and its answer's column has its name."""

    name: str
    template: RowTemplate
    labels: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None


def make_questions(
    texts: Sequence[tuple[str, str]], labels: Mapping[str, tuple[str, ...]], schemas: Mapping[str, dict[str, Any]]
) -> tuple[Question, ...]:
    """Return a question for each name and text, with the labels or the schema that is under its name."""
    if len(texts) > _MOST_QUESTIONS:
        raise LlamaKVError(f"there are over {_MOST_QUESTIONS} questions; split them among several jobs")
    questions: dict[str, Question] = {}
    for name, text in texts:
        if not (name.strip() and text.strip()):
            raise LlamaKVError(f"the question {name or text!r:.80} needs both a name and a text")
        if fold(name) in questions:
            raise LlamaKVError(f"two questions are called {name!r}; rename one")
        template = RowTemplate(text, needs_column=False)
        questions[fold(name)] = Question(name, template, labels.get(name, ()), schemas.get(name))
    return tuple(questions.values())


def split_question(text: str) -> tuple[str, str]:
    """Return the name and the question of an `--ask NAME=QUESTION`."""
    name, separator, question = text.partition("=")
    # A question may have the sign too, as in "Rate it, from 1=low to 5=high".
    if not separator or not _is_column_name(name):
        raise LlamaKVError(
            f"--ask {text!r:.80} has no name for its column; write it as 'NAME=QUESTION', with a short name"
        )
    return name.strip(), question.strip()


def split_name(text: str, questions: Collection[str]) -> tuple[str | None, str]:
    """Return the name and the value of a flag's `NAME=VALUE`. The name is None if there is none, or no questions."""
    name, separator, value = text.partition("=")
    # A list of labels or a schema may have the sign too, but then not after a name.
    is_named = find_column(name.strip(), questions) is not None or _is_column_name(name)
    return (name.strip(), value.strip()) if questions and separator and is_named else (None, text)


def _is_column_name(text: str) -> bool:
    # Scripts such as Devanagari and Thai write vowels as combining marks, which a pattern's word characters leave out.
    letters = "".join(letter for letter in text if not unicodedata.category(letter).startswith("M"))
    return bool(_COLUMN_NAME.fullmatch(letters.strip()))


def by_question(flag: str, given: Sequence[tuple[str | None, _Value]], questions: Collection[str]) -> dict[str, _Value]:
    """Return the values of a flag by the name of their question, which is "" in a job without questions.

    A value without a name is for the only question that there is.
    """
    if not questions and len(given) > 1:
        raise LlamaKVError(f"{flag} is given {len(given)} times, and only one can be used; join them, or give it once")
    values: dict[str, _Value] = {}
    for name, value in given:
        if name is None and len(questions) > 1:
            raise LlamaKVError(f"{flag} does not say which question it is for; name one of {listed(questions)}")
        question = next(iter(questions), "") if name is None else find_column(name, questions)
        if question is None:
            raise LlamaKVError(f"{flag} is given for {name!r}, which is none of the questions {listed(questions)}")
        if question in values:
            raise LlamaKVError(f"{flag} is given twice for {question!r}; join them, or give it once")
        values[question] = value
    return values
