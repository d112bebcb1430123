"""An input file as numbered lines of text, readable several times in bounded memory."""

import codecs
from collections.abc import Iterator
from typing import IO, NamedTuple, cast

from llamakv.documents.text import codec_for, encoding_error, is_pdf, nul_problem
from llamakv.errors import LlamaKVError

MAX_ROW_CHARS = 8_000_000
MAX_ROW_LINES = 200_000
TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARS:,} characters; split it"

# A file is decoded a block at a time, so an exception could not say which line was at fault. This mark can.
_UNDECODABLE = "\udcff"
_MARK_UNDECODABLE = "llamakv.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))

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
        self._encoding = encoding
        self._codec = codec_for(head, encoding)
        try:
            first_line = head.decode(self._codec, "replace").partition("\n")[0]
        except UnicodeError as error:
            raise LlamaKVError(f"--encoding {encoding} is not for files; give a name such as cp1251") from error
        if "\0" in first_line:
            raise LlamaKVError(nul_problem(name, 1, encoding))

    def __iter__(self) -> Iterator[Line]:
        return self.read(MAX_ROW_CHARS)

    def read(self, most_chars: int) -> Iterator[Line]:
        """Yield each line. One that is not in the file's encoding raises, since no other line can then be trusted."""
        with open(self._file.fileno(), encoding=self._codec, errors=_MARK_UNDECODABLE, closefd=False) as file:
            file.seek(0)
            number = 0
            try:
                while text := file.readline(most_chars + 1):
                    number += 1
                    if len(text) <= most_chars or text.endswith("\n"):
                        yield self._checked(number, text)
                        continue
                    yield Line(number, text[:100], TOO_LONG)
                    while text and not text.endswith("\n"):
                        text = file.readline(MAX_ROW_CHARS)
            except UnicodeError:  # Such as --encoding utf-16 for a file without a byte order mark.
                raise encoding_error(self.name, number + 1, self._codec, self._encoding) from None

    def _checked(self, number: int, text: str) -> Line:
        if _UNDECODABLE in text:
            raise encoding_error(self.name, number, self._codec, self._encoding)
        # Joined files have byte order marks in the middle, and DOS tools end a file with Ctrl-Z.
        text = text.removeprefix("\ufeff").removesuffix("\x1a")
        if "\0" in text:
            return Line(number, text.replace("\0", "\ufffd"), "the row is not text: it holds NUL bytes; remove them")
        return Line(number, text)
