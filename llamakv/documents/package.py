"""Opens the ZIP package of an Office file or an EPUB, and makes of it a copy in which anydoc finds all the text.

anydoc passes over what it cannot parse or what is hidden, and gives a cell of its own to every place in a sheet up to
the last one in use. So the parts are checked here, and some are rewritten.
"""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.parsers import expat

from llamakv.documents.formats import OLE_MARK, ZIP_MARK
from llamakv.errors import LlamaKVError

Parts = dict[str, bytes]
"""The content of each file in a package, by its name."""

_MOST_UNPACKED_BYTES = 2**27
_MEDIA = re.compile(
    r"(word|ppt|xl)/(media|embeddings|fonts)/.*|.*\.(png|jpe?g|gif|webp|tiff?|bmp|[ew]mf|mp[34]|m4a|[ot]tf|woff2?)",
    re.IGNORECASE,
)
_XML_WITH_TEXT = re.compile(r"(word|ppt|xl)/.*\.xml|content\.xml")
_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")
_ENCRYPTED_CHAPTER = re.compile(rb'URI="[^"]*\.x?html?"')

_HIDING = re.compile(rb'(<(?:\w+:)?(?:row|col|sheet)\s[^<>]*?)\b(?:hidden|state)="\w+"')
_CELL = re.compile(rb'(<(?:\w+:)?c\s(?:[^<>]*?\s)?r=")([A-Z]{1,3})(\d+)("[^<>]*>)')
_MERGED_CELLS = re.compile(rb"<(?:\w+:)?mergeCell\s[^<>]*/>")
# A number format's section for positive numbers, and after any colour, that for negative ones.
_NEGATIVE_FORMAT = re.compile(rb'(formatCode="((?:&\w+;|[^";&])*);(?:\[[A-Za-z0-9 ]+\])?)((?:&\w+;|[^";&])*)')
_NEGATIVE_CELL = re.compile(rb'(office:value="-[^<>]*>\s*<text:p>)(.*?</text:p>)', re.DOTALL)
_SIGN = re.compile(rb"[-(]|\xe2\x88\x92|\xe2\x80\x93")  # The last two are a minus sign and a dash, in UTF-8.
# Excel spells a control character so, as in a cell that was pasted with Windows' line ends, and a "_" before the like.
_ESCAPE = re.compile(rb"_x00(?:[01][0-9A-F]|(5F))_")
_LEAST_SPARSE_PLACES = 100_000
_MOST_PLACES_PER_CELL = 4
_CHART = re.compile(r"\w+/charts/[^/]+\.xml")
# A chart's list of numbers, if its format has a day or a year outside of brackets and quotes.
_CHART_DATES = re.compile(
    rb'<c:formatCode>(?:\[[^]<]*]|"[^"<]*"|&quot;[^&<]*&quot;|\\.|[^<["&\\])*?[dy].*?</c:num(?:Cache|Lit)>', re.DOTALL
)
_SERIAL_DAY = re.compile(rb"(?<=<c:v>)\d{1,6}(?:\.\d+)?(?=</c:v>)")
_ANNOTATION = re.compile(rb"<office:annotation[ >].*?</office:annotation>", re.DOTALL)
_SLIDE_SHAPES = re.compile(rb"<p:grpSpPr/>|</p:grpSpPr>")
_SLIDE_LABEL = b"<p:sp><p:txBody><a:p><a:r><a:t>[Slide %d]</a:t></a:r></a:p></p:txBody></p:sp>"


def unpack(data: bytes, source: str) -> Parts:
    """Return a package's parts, without its pictures and other media. Raise if its text cannot all be read."""
    has_password = LlamaKVError(f"{source} has a password; save a copy without one")
    if data.startswith(OLE_MARK):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise has_password
        raise LlamaKVError(f"{source} is in Office's old binary format; save it as .docx, .pptx or .xlsx")
    if not data.startswith(ZIP_MARK):
        raise LlamaKVError(f"{source} is a web archive or in Office 2003's XML; open it, and save it as .docx or .xlsx")
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile:
        raise LlamaKVError(f"{source} is damaged or cut short; save or download it again") from None
    members = [member for member in archive.infolist() if not _MEDIA.fullmatch(member.filename)]
    if any(member.flag_bits & 1 for member in members):
        raise has_password
    if "xl/workbook.bin" in archive.namelist():
        raise LlamaKVError(f"{source} is a binary workbook; save it as .xlsx")
    if sum(member.file_size for member in members) > _MOST_UNPACKED_BYTES:
        raise LlamaKVError(f"{source} unpacks to over {_MOST_UNPACKED_BYTES >> 20} MiB; give a part of it")
    # Without a size, a member that is larger than it claims would be unpacked whole before that is noticed.
    parts = {member.filename: archive.open(member).read(member.file_size) for member in members}
    if b"encryption-data" in parts.get("META-INF/manifest.xml", b""):
        raise has_password
    if _ENCRYPTED_CHAPTER.search(parts.get("META-INF/encryption.xml", b"")):
        raise LlamaKVError(f"{source} is locked by its seller (DRM); give a copy that is not")
    if b"<w:altChunk " in parts.get("word/document.xml", b""):
        raise LlamaKVError(f"{source} has text that a program inserted as HTML or as a file; open and save it in Word")
    if damage := next(_damage_in(parts, set(archive.namelist())), None):
        raise LlamaKVError(f"{source} is damaged ({damage}); save it again")
    if "ppt/_rels/presentation.xml.rels" in parts and not _slide_numbers(parts):
        raise LlamaKVError(f"{source} has no slides, and so no text")
    return parts


def _damage_in(parts: Parts, names: set[str]) -> Iterator[str]:
    """Name each part with text that cannot be parsed, and each slide or chapter that is not among the `names`."""
    for name in filter(_XML_WITH_TEXT.fullmatch, parts):
        try:
            expat.ParserCreate().Parse(parts[name], True)
        except expat.ExpatError as error:
            yield f"{name}: {error}"
    yield from (f"{name} is missing" for name in (*_slide_numbers(parts), *_chapters(parts)) if name not in names)


def repack(parts: Parts) -> bytes:
    """Return the package for anydoc: with nothing hidden, slides numbered and sheets compact."""
    slide_numbers = _slide_numbers(parts)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in parts.items():
            if name == "xl/workbook.xml":
                content = _HIDING.sub(rb"\1", content)
            elif name == "xl/styles.xml":
                content = _NEGATIVE_FORMAT.sub(_with_minus, content)
            elif name == "xl/sharedStrings.xml":
                content = _unescaped(content)
            elif _CHART.fullmatch(name):
                content = _with_dates(content)
            elif _SHEET.fullmatch(name):
                content = _without_gaps(_HIDING.sub(rb"\1", _unescaped(content)))
            else:
                # anydoc would run a comment of OpenDocument's into the words that it is about.
                content = _ANNOTATION.sub(b"", content)
                content = _NEGATIVE_CELL.sub(_cell_with_minus, content)
            if name in slide_numbers:
                content = _SLIDE_SHAPES.sub(rb"\g<0>" + _SLIDE_LABEL % slide_numbers[name], content, count=1)
            archive.writestr(name, content)
    return packed.getvalue()


def _unescaped(cells: bytes) -> bytes:
    return _ESCAPE.sub(lambda found: b"_" if found[1] else b" ", cells)


def _with_minus(number_format: re.Match[bytes]) -> bytes:
    """Give negative numbers a sign where only their colour marks them, or where they are not shown at all."""
    start, positive, negative = number_format.groups()
    has_condition = re.search(rb"\[(&[lg]t;|[=>])", number_format[0])
    if has_condition or _SIGN.search(re.sub(rb"\[[^]]*]|_.", b"", negative)):
        return number_format[0]
    return start + b"-" + (negative or positive)


def _cell_with_minus(cell: re.Match[bytes]) -> bytes:
    """Do as `_with_minus` for a cell of OpenDocument's, which is saved as it is shown."""
    return cell[0] if _SIGN.search(re.sub(rb"<[^<>]*>", b"", cell[2])) else cell[1] + b"-" + cell[2]


def _with_dates(chart: bytes) -> bytes:
    """Write out a chart's dates, which are saved as counts of days."""
    start = (
        datetime(1904, 1, 1) if re.search(rb'<c:date1904(?: val="(?:1|true)")?/>', chart) else datetime(1899, 12, 30)
    )

    def as_date(days: re.Match[bytes]) -> bytes:
        moment = start + timedelta(minutes=round(float(days[0]) * 24 * 60))
        return moment.isoformat(" ", "minutes").removesuffix(" 00:00").encode()

    return _CHART_DATES.sub(lambda numbers: _SERIAL_DAY.sub(as_date, numbers[0]), chart)


def _slide_numbers(parts: Parts) -> dict[str, int]:
    """Return the number of each slide, by the name of its part. Other packages have none."""
    deck, links = parts.get("ppt/presentation.xml"), parts.get("ppt/_rels/presentation.xml.rels")
    if not (deck and links):
        return {}
    targets = {link.get("Id"): link.get("Target", "") for link in ElementTree.fromstring(links)}
    slides = ElementTree.fromstring(deck).iterfind(".//{*}sldId")
    ids = (value for slide in slides for key, value in slide.items() if key.endswith("}id"))
    return {f"ppt/{targets.get(each, '').removeprefix('/ppt/')}": number for number, each in enumerate(ids, start=1)}


def _chapters(parts: Parts) -> Iterator[str]:
    """Yield the name of each part that an EPUB's spine lists."""
    for name in (name for name in parts if name.endswith(".opf")):
        book = ElementTree.fromstring(parts[name])
        spine = {each.get("idref") for each in book.iterfind(".//{*}itemref")}
        links = (item.get("href", "") for item in book.iterfind(".//{*}item") if item.get("id") in spine)
        yield from (posixpath.normpath(posixpath.join(posixpath.dirname(name), unquote(link))) for link in links)


def _without_gaps(sheet: bytes) -> bytes:
    """Close up the empty rows and columns of a sheet that is mostly those, as one stray cell in its last row makes it.

    Any other sheet stays as it is, since its check boxes are placed by their rows and columns.
    """
    filled = [(_column_number(cell[2]), int(cell[3])) for cell in _CELL.finditer(sheet) if not cell[4].endswith(b"/>")]
    columns, rows = _ranks(column for column, _ in filled), _ranks(row for _, row in filled)
    places = max(columns, default=0) * max(rows, default=0)
    if places <= max(_LEAST_SPARSE_PLACES, _MOST_PLACES_PER_CELL * len(filled)):
        return sheet

    def moved(cell: re.Match[bytes]) -> bytes:
        if cell[4].endswith(b"/>"):
            return b""
        return b"%s%s%d%s" % (cell[1], _column_name(columns[_column_number(cell[2])]), rows[int(cell[3])], cell[4])

    return _CELL.sub(moved, _MERGED_CELLS.sub(b"", sheet))


def _ranks(numbers: Iterable[int]) -> dict[int, int]:
    return {number: rank for rank, number in enumerate(sorted(set(numbers)), start=1)}


def _column_number(letters: bytes) -> int:
    return 26 * _column_number(letters[:-1]) + letters[-1] - ord("A") + 1 if letters else 0


def _column_name(number: int) -> bytes:
    return _column_name((number - 1) // 26) + bytes([ord("A") + (number - 1) % 26]) if number else b""
