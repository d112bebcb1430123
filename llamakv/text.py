"""Users' text on its way in from files and out to a terminal."""

import codecs
import re
from pathlib import Path
from typing import BinaryIO

from llamakv.errors import LlamaKVError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MAX_TEXT_BYTES = 16 * 2**20
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def decode_text(data: bytes, source: str) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or -32 with a byte order mark, or Windows-1252."""
    marked = [encoding for mark, encoding in _BYTE_ORDER_MARKS if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" in text:
            raise LlamaKVError(f"{source} is not text: it holds NUL bytes; remove them, or save it as UTF-8 plain text")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    raise LlamaKVError(f"{source} is not text in a known encoding; save it as UTF-8")


def read_stream(file: BinaryIO, source: str) -> str:
    data = file.read(_MAX_TEXT_BYTES + 1)
    if len(data) > _MAX_TEXT_BYTES:
        raise LlamaKVError(f"{source} has over {_MAX_TEXT_BYTES >> 20} MiB, which no context holds; give a part of it")
    return decode_text(data, source)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise LlamaKVError(f"cannot read {path}: {error.strerror}") from error


def printable(text: str) -> str:
    """`text` with its control characters spelled out, except newline and tab."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
