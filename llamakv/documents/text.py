"""Handles users' text at its two edges: reads it from text files and PDFs, and makes it safe to show in a terminal.

`read_text` opens a path, `read_stream` reads an open file, and `decode_text` decodes bytes. Each calls the next, and
their errors name the file and the line. `printable` is for the way out.
"""

import json
import logging
import re
from pathlib import Path
from typing import BinaryIO

from llamakv.errors import LlamaKVError

MAX_TEXT_BYTES = 16 * 2**20
# The encodings that a file can declare with a byte order mark.
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_PDF_MARK = b"%PDF-"
# How far into a file PDF viewers look for the mark.
_PDF_MARK_WITHIN = 1024
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class EncodingError(LlamaKVError):
    """The error for a file whose bytes are not text in the encoding that it was read with."""


def read_text(path: Path, encoding: str | None = "utf-8") -> str:
    """Return the text of the text file or PDF at `path`. `encoding` is as for `decode_text`."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), encoding)
    except OSError as error:
        raise LlamaKVError(f"cannot read {path}: {error.strerror}") from error


def read_stream(file: BinaryIO, source: str, encoding: str | None = "utf-8") -> str:
    """Return the text of an open text file or PDF, or raise if it has over `MAX_TEXT_BYTES`.

    `source` and `encoding` are as for `decode_text`.
    """
    data = file.read(MAX_TEXT_BYTES + 1)
    if is_pdf(data, source):
        data = _pdf_text(data + file.read(), source).encode(errors="replace")
        encoding = "utf-8"
    if len(data) > MAX_TEXT_BYTES:
        raise _too_long(source)
    return decode_text(data, source, encoding)


def is_pdf(start: bytes, name: str) -> bool:
    """Return whether a file that begins with `start` is a PDF.

    Viewers allow stray bytes before the mark. A text file may quote the mark too, so in that case the name must agree.
    """
    return start.startswith(_PDF_MARK) or (name.lower().endswith(".pdf") and _PDF_MARK in start[:_PDF_MARK_WITHIN])


def _pdf_text(data: bytes, source: str) -> str:
    """Return a PDF's pages with blank lines between them. Warn of pages without text, and raise if none has any."""
    from llamakv.documents.pdf import page_texts

    pages = []
    characters = 0
    for text in page_texts(data, source):
        pages.append(text)
        characters += len(text)
        if characters > MAX_TEXT_BYTES:
            raise _too_long(source)
    if not any(pages):
        raise LlamaKVError(f"{source} is a PDF without text, such as a scan; run OCR on it first")
    if blank := pages.count(""):
        note = f"{source} has no text on {blank:,} of its {len(pages):,} pages; pictures and scans are left out"
        logging.getLogger("llamakv").warning("%s", printable(note))
    return "\n\n".join(filter(None, pages))


def _too_long(source: str) -> LlamaKVError:
    return LlamaKVError(f"{source} has over {MAX_TEXT_BYTES >> 20} MiB, which no context holds; give a part of it")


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
