"""An input file as numbered lines of text, readable several times in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from llamakv.errors import LlamaKVError
from llamakv.text import decode_text, is_pdf, marked_encoding, note_assumed_encoding

MAX_ROW_CHARS = 8_000_000
MAX_ROW_LINES = 200_000
TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARS:,} characters; split it"

_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Line(NamedTuple):
    number: int
    text: str
    problem: str | None = None


class Lines:
    """Each iteration starts at the top. They share one file position, so only the latest may be continued."""

    def __init__(self, file: IO[bytes], name: str, encoding: str | None = None) -> None:
        self.name = name
        self._file = file
        file.seek(0)
        head = file.read(4096)
        if head.startswith(_WORKBOOK_SIGNATURES):
            raise LlamaKVError(f"{name} is a workbook or an archive, not text; leave out --format")
        if is_pdf(head, name):
            raise LlamaKVError(f"{name} is a PDF, which has no rows; give its path with --format files")
        # A byte order mark decides, as it does for the job's other files.
        encoding = None if marked_encoding(head) else encoding
        self._is_named = encoding is not None
        self._has_noted_encoding = False
        self._encoding = encoding or json.detect_encoding(head)
        try:
            first_line = head.decode(self._encoding, "replace").partition("\n")[0]
        except UnicodeError as error:
            raise LlamaKVError(f"--encoding {encoding} is not for files; give a name such as cp1251") from error
        if "\0" in first_line:
            raise LlamaKVError(f"{name} is not text in a known encoding; save it as UTF-8")

    def __iter__(self) -> Iterator[Line]:
        return self.read(MAX_ROW_CHARS)

    def read(self, most_chars: int) -> Iterator[Line]:
        with open(self._file.fileno(), encoding=self._encoding, errors="surrogateescape", closefd=False) as file:
            file.seek(0)
            number = 0
            try:
                while text := file.readline(most_chars + 1):
                    number += 1
                    if len(text) <= most_chars or text.endswith("\n"):
                        yield self._decoded(number, text)
                        continue
                    yield Line(number, text[:100], TOO_LONG)
                    while text and not text.endswith("\n"):
                        text = file.readline(MAX_ROW_CHARS)
            except UnicodeError as error:
                raise LlamaKVError(f"{self.name} is damaged {self._encoding} text; save it as UTF-8") from error

    def _decoded(self, number: int, text: str) -> Line:
        # Joined files have byte order marks in the middle, and DOS tools end a file with Ctrl-Z.
        text = text.removeprefix("\ufeff").removesuffix("\x1a")
        if not _NOT_UTF8.search(text):
            return Line(number, text)
        if self._is_named:
            return Line(
                number, _NOT_UTF8.sub("\ufffd", text), f"the row is not {self._encoding} text; check --encoding"
            )
        # Falling back line by line keeps one stray byte from garbling the rest of a UTF-8 file.
        try:
            text = decode_text(text.encode("utf-8", "surrogateescape"), "the row")
        except LlamaKVError as error:
            return Line(number, _NOT_UTF8.sub("\ufffd", text), str(error))
        if not self._has_noted_encoding:
            self._has_noted_encoding = True
            note_assumed_encoding(f"{self.name}, line {number},", text)
        return Line(number, text)
