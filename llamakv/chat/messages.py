"""The messages that chat sends. `warm` and `explain` build theirs here too, so that the tokens agree."""

import base64
import json
import mimetypes
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, Document
from llamakv.documents.text import read_stream
from llamakv.errors import LlamaKVError

MessageDict = dict[str, Any]


def file_document(content: Document) -> Document:
    """Return a file's plain content with its name around it."""
    name = json.dumps(content.name, ensure_ascii=False)
    return replace(content, text=f"<file name={name}>\n{document_text(content.text)}\n</file>")


def document_text(text: str) -> str:
    """`text` without the blank edges that editors and shells disagree about. The first line keeps its indent."""
    text = text.rstrip()
    first_visible = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, first_visible) + 1 :]


def piped_text(encoding: str | None) -> str | None:
    """Standard input as a document. None if it is a terminal, closed or blank."""
    if sys.stdin is None or sys.stdin.isatty():
        return None
    return document_text(read_stream(sys.stdin.buffer, "standard input", encoding)) or None


def image_url(path: Path) -> str:
    """The file's content as a data URL, which outlives the file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise LlamaKVError(f"cannot read the image {path}: {error.strerror}; check the path") from error
    if not content:
        raise LlamaKVError(f"the image {path} is empty; give a PNG, JPEG, BMP or GIF file")
    media_type = mimetypes.guess_type(path.name)[0] or "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def user_message(text: str, image_urls: Sequence[str] = (), carried: str = "") -> MessageDict:
    """Images go before the text, so that another question reuses their KV. So do documents `carried` past a cut."""
    lead = carried and carried + DOCUMENT_SEPARATOR
    if not image_urls:
        return {"role": "user", "content": lead + text}
    images = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
    return {
        "role": "user",
        "content": [{"type": "text", "text": lead}] * bool(lead) + [*images, {"type": "text", "text": text}],
    }


def system_messages(system: str | None) -> list[MessageDict]:
    return [{"role": "system", "content": system}] if system else []


def opening_messages(system: str | None, text: str, image_urls: Sequence[str] = ()) -> list[MessageDict]:
    """A first turn. With no text or image, just what comes before them."""
    return system_messages(system) + [user_message(text, image_urls)] * bool(text or image_urls or not system)
