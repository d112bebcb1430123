"""Users' text on its way in from files and out to a terminal."""

import codecs
import io
import logging
import re
from pathlib import Path
from typing import BinaryIO

from llamakv.errors import LlamaKVError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
MAX_TEXT_BYTES = 16 * 2**20
_PDF_MARK = b"%PDF-"
_PDF_MARK_WITHIN = 1024
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def marked_encoding(data: bytes) -> str | None:
    return next((each for mark, each in _BYTE_ORDER_MARKS if data.startswith(mark)), None)


def decode_text(data: bytes, source: str, encoding: str | None = None, *, notes: bool = False) -> str:
    """Text with plain newlines. A byte order mark decides; then `encoding`; then UTF-8, and last Windows-1252."""
    known = marked_encoding(data) or encoding
    for each in [known] if known else ["utf-8", "cp1252"]:
        try:
            text = data.decode(each)
        except UnicodeError:
            continue
        if "\0" in text:
            raise LlamaKVError(f"{source} is not text: it holds NUL bytes; remove them, or save it as UTF-8 plain text")
        if notes and each == "cp1252" != encoding:
            note_assumed_encoding(source, text)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    expected = encoding or "a known encoding"
    raise LlamaKVError(f"{source} is not text in {expected}; save it as UTF-8, or name its own with --encoding")


def note_assumed_encoding(source: str, text: str) -> None:
    """Only a person can tell whether the guess was right."""
    start = next(index for index, character in enumerate(text) if not character.isascii())
    line = text[max(text.rfind("\n", 0, start) + 1, start - 40) : start + 60].partition("\n")[0].strip()
    note = f"{source} is not Unicode, so it is read as Windows-1252: {line!r}; if that is wrong, give --encoding NAME"
    logging.getLogger("llamakv").warning("%s", printable(note))


def is_pdf(start: bytes, name: str) -> bool:
    """Viewers allow stray bytes before the mark. Text may quote it too, so then the name must agree."""
    return start.startswith(_PDF_MARK) or (name.lower().endswith(".pdf") and _PDF_MARK in start[:_PDF_MARK_WITHIN])


def read_stream(file: BinaryIO, source: str, encoding: str | None = None) -> str:
    data = file.read(MAX_TEXT_BYTES + 1)
    if is_pdf(data, source):
        data, encoding = _pdf_text(data + file.read(), source).encode(errors="replace"), "utf-8"
    if len(data) > MAX_TEXT_BYTES:
        raise LlamaKVError(f"{source} has over {MAX_TEXT_BYTES >> 20} MiB, which no context holds; give a part of it")
    return decode_text(data, source, encoding, notes=True)


def _pdf_text(data: bytes, source: str) -> str:
    import pypdf

    # It logs each flaw that it works around.
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        pages = [page.extract_text().replace("\0", "").strip() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise LlamaKVError(f"{source} is a PDF with a password; save a copy without one") from None
    except Exception as error:  # A damaged file can make it raise anything.
        raise LlamaKVError(f"{source} is a PDF that cannot be read ({error!s:.80}); save it again") from error
    if not any(pages):
        raise LlamaKVError(f"{source} is a PDF without text, such as a scan; run OCR on it first")
    if blank := pages.count(""):
        note = f"{source} has no text on {blank:,} of its {len(pages):,} pages; pictures and scans are left out"
        logging.getLogger("llamakv").warning("%s", printable(note))
    return "\n\n".join(filter(None, pages))


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), encoding)
    except OSError as error:
        raise LlamaKVError(f"cannot read {path}: {error.strerror}") from error


def printable(text: str) -> str:
    """`text` with its control characters spelled out, except newline and tab."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
