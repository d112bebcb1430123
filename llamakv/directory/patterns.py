"""The regular expressions that find a text as users and models really write it.

A reply often repeats a text in another letter case, a tool's arguments hold it as JSON, and a file may wrap it.
"""

import json
import re
import unicodedata
from typing import NamedTuple

from llamakv.directory.searching import PartialMatch, Search, folded
from llamakv.errors import LlamaKVError
from llamakv.prefix.segment_note import BOILERPLATE

MOST_CHARACTERS = 10_000
# A shorter text, such as "Ann", is part of too many other words.
_WHOLE_WORD_BELOW_CHARACTERS = 8
# A prompt that breaks off after this much of the text holds a part of it.
_OPENING_CHARACTERS = 16
_MOST_SPACES = 64
_SPACES = re.compile("[ \t\r\n\xa0]+")
_SPACE = r"(?:[ \t\r\n]|\\[nrt]|" + "\xa0)"
# The Latin, Greek and Cyrillic letters. Many other scripts put no spaces between words.
_LETTER = "[a-z\u00c0-\u04ff]"
_NOT_WITHIN_LETTERS = f"(?<!{_LETTER})", f"(?!{_LETTER})"
_NOT_WITHIN_UTF8_LETTERS = r"(?<![a-z])(?<![\xc3-\xd3][\x80-\xbf])", r"(?![a-z\xc3-\xd3])"
# An escape of JSON or of a URL ends with a letter or a digit that is no part of the next word.
_AFTER_AN_ESCAPE = r"(?<=\\[nrt])|(?<=\\u[0-9a-f]{4})|(?<=%[0-9a-f]{2})"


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
    in_cache = _as_word(_any_of(spelled), text, _NOT_WITHIN_UTF8_LETTERS)
    opening = None
    if len(text) > _OPENING_CHARACTERS:
        start = _any_of(_forms(text[:_OPENING_CHARACTERS].rstrip()))
        opening = PartialMatch(re.compile(start.encode(), re.IGNORECASE), [folded(form.encode()) for form in spelled])
    return Patterns(
        re.compile(_as_word(anywhere, text, _NOT_WITHIN_LETTERS), re.IGNORECASE),
        Search(re.compile(in_cache.encode(), re.IGNORECASE), most_bytes, opening=opening),
        re.compile(anywhere, re.IGNORECASE),
    )


def _forms(text: str) -> list[str]:
    # JSON's escapes for a letter's two cases have nothing in common.
    forms = [text, text.lower(), text.upper(), text.capitalize(), text.title()]
    forms += [unicodedata.normalize(kind, form) for form in forms for kind in ("NFC", "NFD")]
    forms += [json.dumps(form, ensure_ascii=is_ascii)[1:-1] for form in forms for is_ascii in (False, True)]
    return list({form.lower(): form for form in reversed(forms)}.values())


def _any_of(texts: list[str]) -> str:
    most_spaces = max([_MOST_SPACES, *(len(run) for text in texts for run in _SPACES.findall(text))])
    spaces = f"{_SPACE}{{1,{most_spaces}}}"
    return "|".join(spaces.join("".join(map(_in_any_case, word)) for word in _SPACES.split(text)) for text in texts)


def _in_any_case(character: str) -> str:
    """Returns a pattern for a character in either letter case.

    A pattern of bytes ignores the case of ASCII letters only, so other letters' cases are spelled out.
    """
    cases = dict.fromkeys((character, character.lower(), character.upper()))
    if character.isascii() or len(cases) == 1:
        return re.escape(character)
    return f"(?:{'|'.join(cases)})"


def _as_word(pattern: str, text: str, not_within_letters: tuple[str, str]) -> str:
    """Keeps a short text from matching where a letter continues its letters, or a digit its digits."""
    if len(text) >= _WHOLE_WORD_BELOW_CHARACTERS:
        return pattern
    before = after = ""
    for kind, (not_after, not_before) in ((_LETTER, not_within_letters), ("[0-9]", ("(?<![0-9])", "(?![0-9])"))):
        if re.fullmatch(kind, text[0], re.IGNORECASE):
            before = f"(?:{not_after}|{_AFTER_AN_ESCAPE})"
        if re.fullmatch(kind, text[-1], re.IGNORECASE):
            after = not_before
    return f"{before}(?:{pattern}){after}"
