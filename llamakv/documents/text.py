"""Handles users' text at its two edges: reads it from files and documents, and makes it safe to show in a terminal.

`read_text` opens a path, `read_stream` reads an open file, and `decode_text` decodes bytes. Each calls the next, and
their errors name the file and the line. `printable` is for the way out.
"""

import codecs
import io
import json
import logging
import re
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from llamakv.documents.extraction import MAX_TEXT_BYTES, Extracted, extract, too_long
from llamakv.documents.formats import MARKUP_FORMATS, START_BYTES, DocumentFormat, format_of
from llamakv.errors import LlamaKVError

MAX_DOCUMENT_BYTES = 2**30
_CHUNK_BYTES = 2**20
# The encodings that a file can declare with a byte order mark.
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_HTML_CHARSET = re.compile(rb"""<(?:meta|\?xml)[^<>]{0,200}(?:charset|encoding)=["']?([\w-]+)""", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class EncodingError(LlamaKVError):
    """The error for a file whose bytes are not text in the encoding that it was read with."""


class TextMemo(Protocol):
    """Remembers what was extracted from documents. `cache/texts.py` provides one."""

    def text_of(self, document_format: DocumentFormat, data: bytes, extract: Callable[[], Extracted]) -> Extracted:
        """Return the text of the document with these bytes. If that is not known, `extract` gives it."""

    def keep(self, texts: Container[str]) -> None:
        """Store these stripped texts, if they have been waiting for a saved conversation to own them."""


@dataclass(frozen=True)
class ReadSettings:
    """How a command reads the files that the user asks about."""

    is_raw: bool = False
    """Whether HTML and notebooks keep their markup."""
    exclude: tuple[str, ...] = ()
    """The globs of `--exclude`, which `folders.Exclusions` applies."""
    cache: TextMemo | None = None

    def format_to_extract(self, start: bytes, name: str) -> DocumentFormat | None:
        """Return the format of the file that begins with `start`, or None if it is read as plain text."""
        found = format_of(start, name)
        return None if self.is_raw and found in MARKUP_FORMATS else found


AS_TEXT = ReadSettings()
"""How files are attached by default."""
AS_WRITTEN = ReadSettings(is_raw=True)
"""How a prompt, a template or a file of settings is read."""


def read_text(path: Path, encoding: str | None = "utf-8", reading: ReadSettings = AS_WRITTEN) -> str:
    """Return the text of the text file or the document at `path`. `encoding` is as for `decode_text`."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), encoding, reading)
    except OSError as error:
        raise LlamaKVError(f"cannot read {path}: {error.strerror}") from error


def read_stream(file: BinaryIO, source: str, encoding: str | None = "utf-8", reading: ReadSettings = AS_WRITTEN) -> str:
    """Return the text of an open text file or document, or raise if it has over `MAX_TEXT_BYTES`.

    `source` and `encoding` are as for `decode_text`. The suffix of `source` helps to tell the format.
    """
    start = file.read(START_BYTES)
    document_format = reading.format_to_extract(start, source)
    if document_format is None:
        data = start + file.read(MAX_TEXT_BYTES + 1 - len(start))
        if len(data) > MAX_TEXT_BYTES:
            raise too_long(source)
        return decode_text(data, source, encoding)
    data = _whole_document(start, file, source)
    if document_format in MARKUP_FORMATS:
        data = _decode_markup(data, source, encoding).encode()

    def extract_now() -> Extracted:
        text, remark = extract(document_format, data, source)
        return Extracted(_plain_newlines(text), remark)

    text, remark = reading.cache.text_of(document_format, data, extract_now) if reading.cache else extract_now()
    if remark:
        logging.getLogger("llamakv").warning("%s", printable(f"{source} {remark}"))
    return text


def _whole_document(start: bytes, file: BinaryIO, source: str) -> bytes:
    """Return all of a document, whose `start` has been read. Its pictures can make it far larger than its text."""
    data = io.BytesIO()
    size = 0
    if file.seekable():
        position, size = file.tell(), file.seek(0, io.SEEK_END)
        file.seek(position)
    chunk = start
    while chunk:
        data.write(chunk)
        if max(size, data.tell()) > MAX_DOCUMENT_BYTES:
            raise LlamaKVError(f"{source} has over {MAX_DOCUMENT_BYTES >> 30} GiB; save it without its pictures")
        chunk = file.read(_CHUNK_BYTES)
    return data.getvalue()


def _decode_markup(data: bytes, source: str, encoding: str | None) -> str:
    """Decode as `decode_text` does, or failing that, in the encoding that a web page declares.

    The declaration comes second, since an editor that saves a page as UTF-8 leaves it as it was.
    """
    try:
        return decode_text(data, source, encoding)
    except EncodingError:
        if declared := _HTML_CHARSET.search(data, 0, _CHUNK_BYTES):
            with suppress(LookupError, LlamaKVError):
                codec = codecs.lookup(declared[1].decode()).name
                # Browsers read both of these as Windows' superset.
                return decode_text(data, source, "cp1252" if codec in ("iso8859-1", "ascii") else codec)
        raise


def decode_text(data: bytes, source: str, encoding: str | None = "utf-8") -> str:
    """Return `data` as text with plain newlines. `source` names it in errors.

    `encoding` is the value of `--encoding`, which is None if the user gave none. Leave it out for a file that the flag
    does not apply to, so that an error does not advise it.
    """
    codec = codec_for(data, encoding)
    try:
        text = _plain_newlines(data.decode(codec))
    except UnicodeDecodeError as error:
        if codec == "utf-8" and b"\0" in data:
            raise LlamaKVError(nul_problem(source, data.count(b"\n", 0, data.index(b"\0")) + 1, encoding)) from None
        before = _plain_newlines(error.object[: error.start].decode(codec, "ignore"))
        raise encoding_error(source, before.count("\n") + 1, codec, encoding) from None
    except UnicodeError:  # Codecs that are not for files, such as punycode, give no position.
        raise encoding_error(source, 1, codec, encoding) from None
    if "\0" in text:
        raise LlamaKVError(nul_problem(source, text.count("\n", 0, text.index("\0")) + 1, encoding))
    return text


def codec_for(start: bytes, encoding: str | None) -> str:
    """Return the codec that the byte order mark in `start` declares, or else `encoding`, or else UTF-8."""
    marked = json.detect_encoding(start)  # This reads the byte order mark of any text, JSON or not.
    return marked if marked in _MARKED_ENCODINGS else encoding or "utf-8"


def _plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_error(source: str, line: int, codec: str, encoding: str | None) -> EncodingError:
    """Return the error for a line that `codec` cannot read. `encoding` is as for `decode_text`."""
    if codec in _MARKED_ENCODINGS and codec != encoding:
        problem = f"damaged {codec.removesuffix('-sig').upper()} text; correct it"
    elif encoding is None:
        problem = (
            "not UTF-8 text; save it as UTF-8, or name its encoding, as in --encoding cp1252 for Western European text "
            "or --encoding cp1251 for Cyrillic"
        )
    elif encoding == "utf-8":
        problem = "not UTF-8 text; save it as UTF-8"
    else:
        problem = f"not {encoding} text; save it as UTF-8, or correct --encoding"
    return EncodingError(f"{source}, line {line}: {problem}")


def nul_problem(source: str, line: int, encoding: str | None) -> str:
    """Return the message for a line with NUL bytes, as binary files have, and UTF-16 without a byte order mark."""
    flag = ", or if it is UTF-16, add --encoding utf-16-le" if encoding is None else ""
    return f"{source}, line {line}: not text, since it holds NUL bytes; save it as UTF-8 plain text{flag}"


def printable(text: str) -> str:
    """Return `text` with its control characters spelled out, except newline and tab.

    This prevents escape-sequence injection: text from a file, a model or a client could otherwise control the terminal.
    """
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
