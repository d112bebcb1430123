"""Spells out what anydoc would drop from a run of text, where that changes the meaning.

Word keeps some characters, and the values of its older form fields, as elements. Those become text.

anydoc knows no raised or lowered text, so a thousand, as a power of ten, would read as 103. Such text gets brackets
before anydoc reads it, and `with_scripts` turns those into `^` and `_` afterwards.
"""

import re
from html import escape
from string import ascii_letters

# The brackets are among the code points that Unicode keeps for a program's own use.
RAISE, LOWER, END = "\ufdd0", "\ufdd1", "\ufdd2"
_BRACKETED = re.compile(f"([{RAISE}{LOWER}])((?:[^{RAISE}-{END}\n]|{END}\\1)*){END}(?=(\\d?))")
_NEEDS_NO_PARENTHESES = re.compile(r"[-+\u2212\u2013]?\d+|\w")

# A run's position in Word, Excel or PowerPoint, up to its text. A paragraph's mark has a position too, but no text.
_OFFICE_SCRIPT = re.compile(
    rb'(<(?:(?:\w+:)?vertAlign (?:\w+:)?val="(sub|super)|a:rPr [^<>]*baseline="(-?)[1-9])[^<>]*>'
    rb"(?:\s*<(?!(?:\w+:)?t[ >]|/(?:\w+:)?(?:r|pPr|font)>)[^<>]*>)*\s*<(?:\w+:)?t(?: [^<>]*)?>)([^<]+)"
)
_EARLIER_FORMAT = re.compile(rb"<w:rPrChange\b[^<>]*(?<!/)>.*?</w:rPrChange>", re.DOTALL)
_EPUB_SCRIPT = re.compile(rb"(<(sub|sup)\b[^<>]*>)(.{1,1000}?)(?=</\2>)", re.DOTALL)
# OpenDocument has named styles for it.
_SCRIPT_STYLE = re.compile(
    rb'style:name="(\w+)"[^<>]*>\s*<style:text-properties [^<>]*text-position="(sub|super|-|[1-9])'
)
_SPAN = re.compile(rb'(<text:span text:style-name="(\w+)">)([^<]+)')

_HYPHEN = re.compile(rb"<w:noBreakHyphen ?/>")
_RUBY = re.compile(rb"<w:ruby>.*?<w:rubyBase>(.*?)</w:rubyBase>\s*</w:ruby>", re.DOTALL)
_FORM_FIELD = re.compile(rb"<w:fldChar [^<>]*>\s*<w:ffData>(.*?)</w:ffData>", re.DOTALL)
_SYMBOL = re.compile(rb'<w:sym (?=[^<>]*w:font="([^"]*)")(?=[^<>]*w:char="[0-9a-fA-F]*([0-9a-fA-F]{2})")[^<>]*/>')
# These fonts have pictures of their own in the places of Latin-1's characters.
_SYMBOLS = {
    b"Symbol": {
        **{ord(each): each for each in " !#%&()*+,-./0123456789:;<=>?[]"},
        **dict(zip(ascii_letters.encode(), "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", strict=True)),
        **dict(enumerate("′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…", start=0xA2)),  # noqa: RUF001
    },
    b"Wingdings": dict(zip(b"\x6f\xa8\xdf\xe0\xfb\xfc\xfd\xfe", "☐☐←→✗✓☒☑", strict=True)),
}


def spelled_out(content: bytes) -> bytes:
    """Return a part of a package with all that its runs show as text, and with raised and lowered text in brackets."""
    content = _HYPHEN.sub(b"<w:t>-</w:t>", content)
    content = _RUBY.sub(rb"</w:r>\1<w:r>", content)  # These are words with their pronunciation above them.
    content = _SYMBOL.sub(_symbol_as_text, content)
    content = _FORM_FIELD.sub(lambda field: b"<w:t>%s</w:t>%s" % (_value_of(field[1]), field[0]), content)
    positions = dict(_SCRIPT_STYLE.findall(content))
    content = _EARLIER_FORMAT.sub(b"", content)
    content = _OFFICE_SCRIPT.sub(lambda run: run[1] + _bracketed(run[4], run[2] or run[3]), content)
    content = _EPUB_SCRIPT.sub(lambda run: run[1] + _bracketed(run[3], run[2]), content)
    return _SPAN.sub(
        lambda run: run[1] + _bracketed(run[3], positions[run[2]]) if run[2] in positions else run[0], content
    )


def _symbol_as_text(symbol: re.Match[bytes]) -> bytes:
    character = _SYMBOLS.get(symbol[1], {}).get(int(symbol[2], 16), "(symbol)")
    return b"<w:t>%s</w:t>" % _as_xml(character)


def _value_of(field: bytes) -> bytes:
    """Return what a form's check box or list shows. What is typed into a text field is in ordinary runs."""
    settings = dict(re.findall(rb'<w:(checked|default|result)(?: w:val="(\w*)")? ?/>', field))
    if b"<w:checkBox>" in field:
        is_off = settings.get(b"checked", settings.get(b"default", b"0")) in (b"0", b"false", b"off")
        return b"[ ]" if is_off else b"[x]"
    if entries := re.findall(rb'<w:listEntry w:val="([^"]*)"', field):
        chosen = int(settings.get(b"result") or settings.get(b"default") or 0)
        return b"".join(entries[chosen : chosen + 1])
    return b""


def _bracketed(text: bytes, position: bytes) -> bytes:
    return _as_xml(LOWER if position in (b"sub", b"-") else RAISE) + text + _as_xml(END)


def _as_xml(characters: str) -> bytes:
    return escape(characters).encode("ascii", "xmlcharrefreplace")


def with_scripts(text: str) -> str:
    """Return a document's text with what is in brackets written as in 10^3, x_i and 2^(n+1)."""
    return re.sub(f"[{RAISE}-{END}]", "", _BRACKETED.sub(_script, text))


def _script(found: re.Match[str]) -> str:
    opening, content, next_digit = found.groups()
    content = content.replace(END + opening, "")  # An editor may split a word into several runs.
    words = content.strip()
    is_ordinal = opening == RAISE and len(words) > 1 and words.isalpha()
    if is_ordinal or not re.search(r"[-+\w]", words):
        return content
    sign = "^" if opening == RAISE else "_"
    is_clear = _NEEDS_NO_PARENTHESES.fullmatch(words) and not next_digit
    return content.replace(words, f"{sign}{words}" if is_clear else f"{sign}({words})")
