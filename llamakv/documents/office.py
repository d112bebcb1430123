"""Extracts the text of Word, PowerPoint and Excel files, of OpenDocument's three, of RTF and of EPUB, with anydoc.

anydoc parses each into the same tree of blocks, which is written here as Markdown. Its own Markdown has escapes and
emphasis, which cost tokens and would hide a phrase from `forget`. What anydoc leaves out follows under headings:
headers, footers, comments, and the text boxes of sheets.
"""

import re
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

import anydoc

from llamakv.documents.extraction import Extracted
from llamakv.documents.formats import RTF_MARK
from llamakv.documents.package import Parts, repack, unpack
from llamakv.documents.rtf import prepared_rtf
from llamakv.documents.runs import spelled_out, with_scripts
from llamakv.errors import LlamaKVError

# For each heading, the parts that have such text, and the names of the elements that each hold one piece of it.
_MARGINS = {
    "Headers and footers": (r"word/(header|footer)\d*\.xml|styles\.xml", ("hdr", "ftr", "header", "footer")),
    "Text boxes": (r"xl/drawings/[^/]+\.xml", ("txBody",)),
    "Comments": (r"(word|xl|ppt)/comments[^.]*\.xml|content\.xml", ("comment", "cm", "annotation")),
}
# These elements hold a copy for older programs, a tracked deletion, a field's code, or a shape's coordinates.
_NO_WORDS = ("Fallback", "del", "moveFrom", "instrText", "posOffset", "align", "pctWidth", "pctHeight")
_DUBLIN_CORE = "{http://purl.org/dc/"  # This is the namespace of a comment's author and time.
_UNCALCULATED = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")
_EMPTY_TEXT_FORMULA = re.compile(rb'<c [^<>]*t="str"[^<>]*>.*?</c>', re.DOTALL)
_POINT_CHART = re.compile(rb"<(\w+:)?(scatter|bubble)Chart>")
_ROMAN = tuple(zip((100, 90, 50, 40, 10, 9, 5, 4, 1), ("c", "xc", "l", "xl", "x", "ix", "v", "iv", "i"), strict=True))


def office_text(data: bytes, source: str) -> Extracted:
    """Return the text of a package or of RTF as Markdown. Raise if it has none. `source` names it in errors."""
    parts: Parts = {}
    if data.startswith(RTF_MARK):
        data = prepared_rtf(data, source)
    else:
        parts = {name: spelled_out(content) for name, content in unpack(data, source).items()}
        data = repack(parts)
    try:
        # This call is native code alone. anydoc's other calls can be asked to upload a file.
        document = anydoc.to_document(data)
    except anydoc.UnsupportedError:
        raise LlamaKVError(f"{source} is a ZIP archive, and no document; unpack it") from None
    except anydoc.ResourceLimitError as error:
        raise LlamaKVError(f"{source} is too large or too deeply nested ({error!s:.120}); give a part of it") from None
    writer = _MarkdownWriter(document.notes)
    text = with_scripts("\n\n".join(filter(None, [writer.blocks(document.blocks), *writer.notes(), *_margins(parts)])))
    if not re.sub(r"\[Slide \d+\]", "", text).strip():
        raise LlamaKVError(f"{source} has no text; pictures and scans are not read, so run OCR on those first")
    return Extracted(text, _remark_on(parts))


def _remark_on(parts: Parts) -> str:
    """Return what the user must know that a package's text lacks, or "" if it lacks nothing."""
    sheets = (content for name, content in parts.items() if name.startswith("xl/worksheets/"))
    if any(_UNCALCULATED.search(_EMPTY_TEXT_FORMULA.sub(b"", sheet)) for sheet in sheets):
        return "has formulas without their results; open and save it in a spreadsheet to get those"
    # A workbook's charts are drawn from its sheets, so nothing of them is lost.
    charts = (content for name, content in parts.items() if name.startswith(("word/charts/", "ppt/charts/")))
    if any(map(_POINT_CHART.search, charts)):
        return "has a scatter or bubble chart, whose points are left out; attach its data as a table"
    embedded = (content for name, content in parts.items() if name.endswith("/content.xml"))
    if b"spreadsheet" not in parts.get("mimetype", b"") and any(b"<office:chart" in each for each in embedded):
        return "has a chart, whose data is left out; save it as .docx or .pptx, or attach the data as a table"
    return ""


class _MarkdownWriter:
    """Writes the blocks of one document, whose footnotes and endnotes are `notes`."""

    def __init__(self, notes: list[anydoc.Note]) -> None:
        self._notes = notes
        self._numbers: dict[str | None, int] = {note.id: number for number, note in enumerate(notes, start=1)}

    def blocks(self, blocks: Iterable[anydoc.Block], separator: str = "\n\n") -> str:
        return separator.join(filter(str.strip, map(self._block, blocks)))

    def notes(self) -> list[str]:
        return [f"[^{self._numbers[note.id]}]: {self.blocks(note.blocks, ' ')}" for note in self._notes]

    def _block(self, block: anydoc.Block) -> str:
        if items := block.list:
            return "\n".join(self._list_lines(items))
        if table := block.table:
            return "\n".join(self._table_lines(table))
        if block.kind == "block_quote":  # Speaker notes come as one.
            return "\n".join(f"> {line}" for line in self.blocks(block.blocks or (), "\n").splitlines())
        if block.kind == "code_block":
            return f"```\n{block.text}\n```"
        if block.kind == "math":
            return f"$${block.text}$$"
        text = self._inlines(block.content or ()).strip()
        return f"{'#' * (block.level or 1)} {text}" if text and block.kind == "heading" else text

    def _inlines(self, inlines: Iterable[anydoc.Inline]) -> str:
        return "".join(map(self._inline, inlines))

    def _inline(self, inline: anydoc.Inline) -> str:
        kind = inline.kind
        if kind == "link":
            words, target = self._inlines(inline.content or ()), inline.target
            if target and target.kind == "external" and target.value.removeprefix("mailto:") not in words:
                return f"[{words}]({target.value})"
            return words
        if kind == "note_ref":
            return f"[^{self._numbers.get(inline.note_id, '?')}]"
        if kind == "checkbox":
            return "[x] " if inline.checked else "[ ] "
        if kind == "image":
            return f"(picture: {inline.alt})" if inline.alt else ""
        if kind == "line_break":
            return "\n"
        if kind == "math":
            return f"${inline.text}$"
        text = inline.text or ""
        return f"~~{text}~~" if inline.style and inline.style.strike else text

    def _list_lines(self, items: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(items.items, start=items.start):
            label = item.marker_label or _list_label(items.marker, number)
            yield f"{label} " + self.blocks(item.blocks, "\n").replace("\n", "\n  ")

    def _table_lines(self, table: anydoc.Table) -> Iterator[str]:
        """Yield a line for each row that is not empty. Columns that are empty throughout are left out too."""
        rows = ([self.blocks(slot.cell.blocks) if slot.cell else "" for slot in row] for row in table.grid)
        filled = [row for row in rows if any(row)]
        if table.kind == "layout":
            yield from (cell for row in filled for cell in row if cell)
            return
        columns = sorted({column for row in filled for column, cell in enumerate(row) if cell})
        for row in filled:
            cells = (" ".join(row[column].split()).replace("|", "\\|") for column in columns if column < len(row))
            yield f"| {' | '.join(cells)} |"


def _list_label(marker: str, number: int) -> str:
    """Return what stands before an item of a list, as the text may refer to it."""
    if marker == "bullet":
        return "-"
    label = str(number)
    if marker.endswith("alpha") and 0 < number <= 26:
        label = chr(ord("a") + number - 1)
    elif marker.endswith("roman") and 0 < number < 400:
        label = ""
        for value, letters in _ROMAN:
            count, number = divmod(number, value)
            label += letters * count
    return f"{label.upper() if marker.startswith('upper') else label}."


def _margins(parts: Parts) -> Iterator[str]:
    """Yield a section for each kind of text that stands apart from the body, with each piece of it once."""
    for heading, (pattern, tags) in _MARGINS.items():
        roots = (ElementTree.fromstring(parts[name]) for name in sorted(parts) if re.fullmatch(pattern, name))
        pieces = (_margin_text(element) for root in roots for element in root.iter() if _tag(element) in tags)
        if lines := [piece for piece in dict.fromkeys(pieces) if piece]:
            yield f"## {heading}\n\n" + "\n".join(lines)


def _margin_text(element: ElementTree.Element) -> str:
    """Return an element's text on one line. A comment on a cell begins with that cell's name."""
    text = " ".join("".join(_words_in(element)).split())
    return f"{element.get('ref')}: {text}" if text and element.get("ref") else text


def _words_in(element: ElementTree.Element) -> Iterator[str]:
    tag = _tag(element)
    if tag not in _NO_WORDS and not element.tag.startswith(_DUBLIN_CORE):
        yield element.text or ""
        for child in element:
            yield from _words_in(child)
            yield child.tail or ""
        if tag in ("p", "tab", "br", "s"):
            yield " "


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]
