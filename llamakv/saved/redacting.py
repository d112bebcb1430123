"""Takes a text out of a saved conversation, and leaves the rest of it usable."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llamakv.saved.conversation import Conversation, Turn, as_document
from llamakv.saved.documents import Document, message_text

PLACEHOLDER = "[forgotten]"


def redacted(conversation: Conversation, pattern: re.Pattern[str]) -> Conversation:
    """Returns the conversation with a placeholder for each match, or the very same object if there is none."""
    files = [_document(each, pattern) for each in conversation.system_files]
    system = conversation.system and _text(conversation.system, pattern)
    if not (system or "").startswith(message_text(files, "")):
        files = []  # The text spans two of them, so their edits can no longer be followed.
    turns = [_redacted_turn(turn, pattern) for turn in conversation.turns]
    template = replace(conversation.model.template, variables=_value(conversation.model.template.variables, pattern))
    changed = replace(
        conversation,
        model=replace(conversation.model, template=template),
        system=system,
        system_files=files,
        turns=turns,
    )
    return conversation if as_document(changed) == as_document(conversation) else changed


def texts_of(conversation: Conversation) -> list[str]:
    """Returns the system prompt, and every message, reasoning and reply."""
    texts = (text for turn in conversation.turns for text in (turn.text, turn.reasoning, turn.assistant))
    return list(filter(None, (conversation.system, *texts)))


def _value(value: Any, pattern: re.Pattern[str]) -> Any:
    """Redacts the strings in a template variable, however deeply they lie."""
    if isinstance(value, Mapping):
        return {name: _value(each, pattern) for name, each in value.items()}
    if isinstance(value, list):
        return [_value(each, pattern) for each in value]
    return _text(value, pattern) if isinstance(value, str) else value


def _text(text: str, pattern: re.Pattern[str]) -> str:
    # A placeholder that is there already must not count as a match of "forgot".
    parts = text.split(PLACEHOLDER) if pattern.search(PLACEHOLDER) else [text]
    return PLACEHOLDER.join(pattern.sub(PLACEHOLDER, part) for part in parts)


def _document(document: Document, pattern: re.Pattern[str]) -> Document:
    """Redacts a document's name, text and path.

    The digest stays, so that the file is not attached again for as long as it is unchanged.
    """
    has_secret_path = document.path and pattern.search(document.path)
    return replace(
        document,
        name=document.name and _text(document.name, pattern),
        text=_text(document.text, pattern),
        path=None if has_secret_path else document.path,
    )


def _redacted_turn(turn: Turn, pattern: re.Pattern[str]) -> Turn:
    changed = replace(
        turn,
        user=_text(turn.user, pattern),
        documents=[_document(each, pattern) for each in turn.documents],
        assistant=_text(turn.assistant, pattern),
        reasoning=turn.reasoning and _text(turn.reasoning, pattern),
    )
    whole = _text(changed.text, pattern)
    # The text can span a document's end.
    return changed if whole == changed.text else replace(changed, user=whole, documents=[])
