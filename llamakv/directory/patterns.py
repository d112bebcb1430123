"""The regular expressions that find a text as users and models really write it.

A reply often repeats a text in another letter case, a tool's arguments hold it as JSON, and a file may wrap it.
"""

import json
import re
import unicodedata
from typing import NamedTuple

from llamakv.directory.searching import Search
from llamakv.errors import LlamaKVError
from llamakv.prefix.segment_note import BOILERPLATE

MOST_CHARACTERS = 10_000
# A shorter text, such as "Ann", is part of too many other words.
_WHOLE_WORD_BELOW_CHARACTERS = 8
_MOST_SPACES = 64
_SPACES = re.compile(r"[ \t\r\n]+")


class Patterns(NamedTuple):
    in_strings: re.Pattern[str]
    in_cache: Search
    inside_words: re.Pattern[str]
    """This also finds a short text inside a longer word."""


def patterns_for(text: str) -> Patterns:
    if not isinstance(text, str) or not text.replace(BOILERPLATE.decode(), "").strip():
        raise LlamaKVError("the text to forget is empty; give some")
    if len(text) > MOST_CHARACTERS:
        raise LlamaKVError(f"the text to forget has over {MOST_CHARACTERS:,} characters; give a part that only it has")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LlamaKVError("the text to forget is not valid Unicode; type it again") from None
    text = text.strip()
    anywhere, spelled = _any_of(_forms(text)), _forms(text.replace(BOILERPLATE.decode(), ""))
    # A token has at least a byte, and mostly several, so this leaves room for wider white space.
    most_bytes = max(len(form.encode()) for form in spelled) + 2 * _MOST_SPACES
    return Patterns(
        re.compile(_as_word(anywhere, text), re.IGNORECASE),
        Search(re.compile(_as_word(_any_of(spelled), text).encode(), re.IGNORECASE), most_bytes),
        re.compile(anywhere, re.IGNORECASE),
    )


def _forms(text: str) -> list[str]:
    # A pattern of bytes ignores the case of ASCII letters only.
    forms = [text, text.lower(), text.upper(), text.capitalize(), text.title()]
    forms += [unicodedata.normalize(kind, form) for form in forms for kind in ("NFC", "NFD")]
    forms += [json.dumps(form, ensure_ascii=is_ascii)[1:-1] for form in forms for is_ascii in (False, True)]
    return list({form.encode().lower(): form for form in forms}.values())


def _any_of(texts: list[str]) -> str:
    spaces = rf"[ \t\r\n]{{1,{_MOST_SPACES}}}"
    return "|".join(spaces.join(map(re.escape, _SPACES.split(text))) for text in texts)


def _as_word(pattern: str, text: str) -> str:
    """Keeps a short text from matching where a letter continues its letters, or a digit its digits."""
    if len(text) >= _WHOLE_WORD_BELOW_CHARACTERS:
        return pattern
    before = after = ""
    for kind in ("[a-z]", "[0-9]"):
        if re.fullmatch(kind, text[0].lower()):
            before = rf"(?:(?<!{kind})|(?<=\\[nrt]))"  # In JSON, a line break ends with a letter.
        if re.fullmatch(kind, text[-1].lower()):
            after = f"(?!{kind})"
    return f"{before}(?:{pattern}){after}"
