"""Makes of an RTF file a copy that anydoc reads rightly, as `package` and `runs` do for the other office formats."""

import re

from llamakv.documents.runs import END, LOWER, RAISE
from llamakv.errors import LlamaKVError

_ESCAPED = re.compile(rb"\\[\\{}]")
_DELETED = re.compile(rb"\\deleted(?![a-z])")
_CHARACTER = rb"\\u-?\d+ ?|\\'\w\w|\\endash ?"
# A position, any other formatting, and then the text.
_SCRIPT = re.compile(
    rb"(\\(sub|super)\b(?:\s|\\(?!nosupersub|plain|par|u-?\d|endash)[a-z]+(?:-?\d+)?\b)*)((?=\S)(?:%s|[^\\{}])+)"
    % _CHARACTER
)


def prepared_rtf(data: bytes, source: str) -> bytes:
    """Return RTF with its tracked deletions struck out, and its raised and lowered text in the brackets of `runs`."""
    unescaped = _ESCAPED.sub(b"", data)
    # anydoc would read half a file without a word. The braces cannot tell where there is binary data.
    if unescaped.count(b"{") > unescaped.count(b"}") and not re.search(rb"\\bin\d", data):
        raise LlamaKVError(f"{source} is damaged or cut short; save or download it again")
    return _SCRIPT.sub(_bracketed, _DELETED.sub(rb"\\strike", data))


def _bracketed(run: re.Match[bytes]) -> bytes:
    opening, ending = (rb"{\uc0\u%d }" % ord(each) for each in (LOWER if run[2] == b"sub" else RAISE, END))
    return run[1] + opening + run[3] + ending
