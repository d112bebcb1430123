"""Tells which files are documents, whose text must be extracted, by their first bytes and their names."""

import re
from pathlib import PurePath
from typing import Literal

DocumentFormat = Literal["pdf", "office", "html", "notebook"]
"""The office format is RTF, or any ZIP package of XML: Word's, PowerPoint's, Excel's, OpenDocument and EPUB."""

MARKUP_FORMATS = ("html", "notebook")
"""The formats that are also text as they stand."""
START_BYTES = 1024
"""How much of a file tells its format. PDF viewers look this far for their mark."""
OLE_MARK = b"\xd0\xcf\x11\xe0"
"""The start of Office's old binary files, and of the newer ones that have a password."""
ZIP_MARK = b"PK\x03\x04"
RTF_MARK = b"{\\rtf"

_PDF_MARK = b"%PDF-"
_OFFICE_SUFFIX = re.compile(r"\.((doc|dot|ppt|pps|pot|xls|xlt)[xm]?|xlsb|o[dt][tsp]|epub|rtf)")
_MARKUP_SUFFIXES: dict[str, DocumentFormat] = {".html": "html", ".htm": "html", ".xhtml": "html", ".ipynb": "notebook"}
_HTML_START = re.compile(r"\s*(<\?xml[^>]*>\s*|<!--[^>]*>\s*)*<(!doctype\s+html|html[\s>])", re.IGNORECASE)
_HTML_FRAGMENT_START = re.compile(r"\s*<(table|meta|head|body|style|div)\b", re.IGNORECASE)
# Websites also export web archives and Office 2003's XML as .doc and .xls.
_OTHER_OFFICE_MARK = re.compile(rb"Content-Type: multipart/related|<\?mso-application|com:office:spreadsheet")
_NOTEBOOK_START = re.compile(r'\s*\{\s*"(nbformat"\s*:\s*\d|cells"\s*:\s*\[\s*\{.*"cell_type")', re.DOTALL)


def format_of(start: bytes, name: str) -> DocumentFormat | None:
    """Return the format of the file that begins with `start`, or None for plain text and for other binary files.

    The content alone decides for a pipe, whose name has no suffix, and for Office's suffixes, which websites also give
    to HTML. Any other suffix is believed, so that a template or a PHP file stays source code.
    """
    if is_pdf(start, name):
        return "pdf"
    suffix = PurePath(name).suffix.lower()
    if suffix and not _OFFICE_SUFFIX.fullmatch(suffix):
        return _MARKUP_SUFFIXES.get(suffix)
    if start.startswith((ZIP_MARK, OLE_MARK, RTF_MARK)):
        return "office"
    opening = start[:START_BYTES].decode("utf-8-sig", "replace")
    if _HTML_START.match(opening) or (suffix and _HTML_FRAGMENT_START.match(opening)):
        return "html"
    if suffix and _OTHER_OFFICE_MARK.search(start, 0, START_BYTES):
        return "office"
    return "notebook" if _NOTEBOOK_START.match(opening) else None


def is_document_name(name: str) -> bool:
    """Return whether a file of this name is usually a document whose text is extracted as Markdown."""
    return format_of(ZIP_MARK, name) is not None


def is_pdf(start: bytes, name: str) -> bool:
    """Return whether a file that begins with `start` is a PDF.

    Viewers allow stray bytes before the mark. A text file may quote the mark too, so in that case the name must agree.
    """
    return start.startswith(_PDF_MARK) or (name.lower().endswith(".pdf") and _PDF_MARK in start[:START_BYTES])
