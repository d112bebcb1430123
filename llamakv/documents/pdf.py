"""Extracts the text of a PDF: what its pages print, and what was typed into their form fields and annotations.

pypdf extracts only what a page prints. Each field or annotation is added here in square brackets, after the printed
text that is nearest to it, which is usually its label.
"""

import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import pypdf

from llamakv.documents.extraction import MAX_TEXT_BYTES, Extracted, too_long
from llamakv.errors import LlamaKVError

# Bits of an annotation's /F and of a field's /Ff, from ISO 32000.
_HIDDEN = 1 << 1 | 1 << 5
_PASSWORD = 1 << 13
_RADIO = 1 << 15
_PUSH_BUTTON = 1 << 16
_MOST_PARENTS = 64


class _TextRun(NamedTuple):
    """A run of printed text: where it starts on the page, and where it ends in the page's text."""

    x: float
    y: float
    end: int


class _Box(NamedTuple):
    """An annotation's rectangle. On a PDF's page, y grows upwards."""

    left: float
    bottom: float
    right: float
    top: float


def pdf_text(data: bytes, source: str) -> Extracted:
    """Return a PDF's pages with blank lines between them. Raise if none has text. `source` names it in errors."""
    pages = []
    characters = 0
    for text in _page_texts(data, source):
        pages.append(text)
        characters += len(text)
        if characters > MAX_TEXT_BYTES:
            raise too_long(source)
    if not any(pages):
        raise LlamaKVError(f"{source} is a PDF without text, such as a scan; run OCR on it first")
    blank = pages.count("")
    remark = f"has no text on {blank:,} of its {len(pages):,} pages; pictures and scans are left out" if blank else ""
    return Extracted("\n\n".join(filter(None, pages)), remark)


def _page_texts(data: bytes, source: str) -> Iterator[str]:
    """Yield the text of each page, which is empty for one that has none."""
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if _is_true(_entry(reader.root_object, "/NeedsRendering")):
            raise LlamaKVError(f"{source} is an XFA form, whose pages hold none of its text; print it to a PDF first")
        # An appearance is a field's own drawing of its value. This flag says that it may show an older value.
        has_stale_appearances = _is_true(_entry(_entry(reader.root_object, "/AcroForm"), "/NeedAppearances"))
        for page in reader.pages:
            yield _page_text(page, has_stale_appearances).replace("\0", "").strip()
    except LlamaKVError:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise LlamaKVError(f"{source} is a PDF with a password; save a copy without one") from None
    except Exception as error:  # A damaged file can make pypdf raise anything.
        raise LlamaKVError(f"{source} is a PDF that cannot be read ({error!s:.80}); save it again") from error


def _page_text(page: pypdf.PageObject, has_stale_appearances: bool) -> str:
    """Return a page's printed text, with the words of each annotation inserted after its label."""
    additions = []
    for annotation in _items(_entry(page, "/Annots")):
        if words := _annotation_text(page, annotation, has_stale_appearances):
            additions.append((_box(annotation), _inherited(annotation, "/FT") == "/Btn", words))
    if not additions:
        return page.extract_text()
    text, printed = _text_with_positions(page)
    # Where several follow the same text, they go from the top of the page down, and from left to right.
    additions.sort(key=lambda addition: (-addition[0].top, addition[0].left))
    placed = [(_label_end(box, is_button, printed, len(text)), words) for box, is_button, words in additions]
    parts = []
    start = 0
    for end, words in sorted(placed, key=lambda each: each[0]):
        parts += [text[start:end], f" [{words}]"]
        start = end
    return "".join([*parts, text[start:]])


def _text_with_positions(page: pypdf.PageObject) -> tuple[str, list[_TextRun]]:
    """Return a page's printed text, and the runs that it consists of."""
    runs = []

    def note_run(run: str, page_matrix: list[float], text_matrix: list[float], font: object, size: object) -> None:
        if run.strip():
            x, y = pypdf.mult(text_matrix, page_matrix)[4:]
            runs.append((x, y, run.strip()))

    text = page.extract_text(visitor_text=note_run)
    printed = []
    end = 0
    for x, y, run in runs:
        if (start := text.find(run, end)) >= 0:
            end = start + len(run)
            printed.append(_TextRun(x, y, end))
    return text, printed


def _label_end(box: _Box, is_button: bool, printed: list[_TextRun], default: int) -> int:
    """Return where in the page's text the label of a field ends, or `default` if the page prints nothing.

    A label is on the field's own line, to its left, or for a check box often to its right. Failing that it is above.
    """
    beside = [run for run in printed if box.bottom - 2 <= run.y <= box.top and (is_button or run.x <= box.right)]
    above = [run for run in printed if run.y > box.top]
    candidates = beside or above or printed
    nearest = min(candidates, key=lambda run: math.hypot(run.x - box.left, run.y - box.top), default=None)
    return nearest.end if nearest else default


def _annotation_text(page: pypdf.PageObject, annotation: Any, has_stale_appearances: bool) -> str:
    """Return the words for an annotation or a form field (a "widget"), or "" if it is hidden or has none."""
    kind = _entry(annotation, "/Subtype")
    if kind in ("/Link", "/Popup") or int(_entry(annotation, "/F") or 0) & _HIDDEN:
        return ""
    drawn = _drawn_text(page, annotation)
    if kind == "/Widget":
        value = _field_value(annotation, drawn, has_stale_appearances)
        name = _text(_inherited(annotation, "/TU")) or _text(_inherited(annotation, "/T"))
        return f"{name.rstrip(':')}: {value}" if name and value else value
    contents = _text(_entry(annotation, "/Contents"))
    if kind == "/FreeText":
        return contents or drawn
    if contents and not _is_alike(contents, drawn):
        return f"{drawn} comment: {contents}".strip()
    return drawn


def _field_value(widget: Any, drawn: str, has_stale_appearances: bool) -> str:
    """Return a form field's value in words, and nothing for a password. `drawn` is the text of its appearance."""
    kind = _inherited(widget, "/FT")
    flags = int(_inherited(widget, "/Ff") or 0)
    if kind == "/Sig" or (kind == "/Btn" and flags & _PUSH_BUTTON):
        return drawn
    if kind == "/Btn":
        return _button_state(widget, is_radio=bool(flags & _RADIO))
    if flags & _PASSWORD:
        return ""
    # A choice can be stored as a code, with the words for it among the options.
    options = [_items(option) for option in _items(_inherited(widget, "/Opt"))]
    words = {_text(option[0]): _text(option[-1]) for option in options if option}
    value = ", ".join(words.get(each, each) for each in map(_text, _items(_inherited(widget, "/V"))))
    # A list draws all its options, chosen or not.
    if kind == "/Ch" or not drawn or (value and has_stale_appearances) or _is_alike(value, drawn):
        return value
    # A form may format what was typed, as by showing 0.15 as 15%.
    return f"{value}, shown as {drawn}" if value else drawn


def _button_state(widget: Any, *, is_radio: bool) -> str:
    """Return in words whether a check box or a radio button is on."""
    state = _text(_entry(widget, "/AS"))
    if not state:
        # The buttons of a group share one value, which selects the button that has an appearance of that name.
        value = _inherited(widget, "/V")
        own_states = _entry(_entry(widget, "/AP"), "/N")
        state = _text(value) if not own_states or value in own_states else ""
    state = state.removeprefix("/")
    if state in ("", "Off"):
        return "not selected" if is_radio else "not checked"
    return f"selected ({state})" if is_radio else "checked"


def _drawn_text(page: pypdf.PageObject, annotation: Any) -> str:
    """Return the text in an annotation's own drawing, such as a stamp's or a signature's."""
    drawing = _entry(_entry(annotation, "/AP"), "/N")
    if not isinstance(drawing, pypdf.generic.StreamObject):
        drawing = _entry(drawing, _entry(annotation, "/AS"))
    if not isinstance(drawing, pypdf.generic.StreamObject):
        return ""
    return page.extract_xform_text(cast(Any, drawing)).strip()


def _is_alike(first: str, second: str) -> bool:
    """Return whether two texts differ only in white space."""
    return "".join(first.split()) == "".join(second.split())


def _box(annotation: Any) -> _Box:
    """Return an annotation's rectangle. A file may give any two opposite corners."""
    corners = _items(_entry(annotation, "/Rect"))
    x0, y0, x1, y1 = map(float, corners) if len(corners) == 4 else (0, 0, 0, 0)
    return _Box(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))


def _inherited(field: Any, key: str) -> Any:
    """Return a form field's value for `key`, or else that of its nearest parent that has one.

    A field takes what it lacks from its parents, which a damaged file can link in a ring.
    """
    for _ in range(_MOST_PARENTS):
        if field is None:
            break
        if (value := _entry(field, key)) is not None:
            return value
        field = _entry(field, "/Parent")
    return None


def _entry(dictionary: Any, key: str) -> Any:
    """Return the object under `key`, or None if it is absent or null."""
    if not isinstance(dictionary, dict) or key not in dictionary:
        return None
    value = dictionary[key]
    return None if isinstance(value, pypdf.generic.NullObject) else value


def _items(value: Any) -> list[Any]:
    """Return the members of an array, or a single value as the only member."""
    if value is None:
        return []
    return [item.get_object() for item in value] if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    """Return a string, a name, a number or a stream as stripped text, and "" for any other object."""
    if isinstance(value, pypdf.generic.StreamObject):
        value = pypdf.generic.create_string_object(value.get_data())
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    # PDF 2.0 allows UTF-8 after a byte order mark, which pypdf reads as single bytes.
    if isinstance(value, pypdf.generic.TextStringObject) and value.startswith("ï»¿"):
        value = value.original_bytes.decode("utf-8-sig", "replace")
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _is_true(value: Any) -> bool:
    """Return whether a value is PDF's true. A plain `if` cannot tell, since pypdf's false is a truthy object."""
    return isinstance(value, pypdf.generic.BooleanObject) and bool(value.value)
