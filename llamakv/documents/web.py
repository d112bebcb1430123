"""Extracts the text of HTML as Markdown, with html-to-markdown."""

import re

import html_to_markdown

from llamakv.documents.extraction import Extracted
from llamakv.errors import LlamaKVError

_OPTIONS = html_to_markdown.ConversionOptions(
    # The library's own cleaning guesses what is navigation, and drops that and every form.
    preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),
    hidden_content="reachable",  # Such as the tabs of a page that are not in front.
    # Addresses take more tokens than the words that link to them, and emphasis would hide a phrase from `forget`.
    strip_tags=["a", "b", "strong", "i", "em"],
    inline_data_media="alt_text_only",
    compact_tables=True,
    br_in_tables=True,  # Otherwise the lines of a cell, and the rows of a table in it, would run together.
    sup_symbol="^",
    sub_symbol="~",
)
# The metadata that the library puts first. A rule of the page's own has a blank line after it, and so does not match.
_FRONT_MATTER = re.compile(r"\A---\n[^\s:][^\n]*:.*?\n---\n", re.DOTALL)
_CODE_OR_IMAGE = re.compile(r"(```.*?```|`[^`\n]*`)|!\[([^\[\]]*)\]\([^()\n]*\)", re.DOTALL)
# Forums keep whole posts in this element, which the library drops. A short one only asks for scripts to be turned on.
_LONG_NOSCRIPT = re.compile(r"<noscript\b[^<>]*>((?:(?!</?noscript).){300,})</noscript>", re.DOTALL | re.IGNORECASE)
# XHTML closes an empty element so. As HTML, these would stay open, and take all the rest of the page for their content.
_EMPTY_RAW_ELEMENT = re.compile(r"<(?:script|style|title|textarea|iframe)(?:\s[^<>]*)?/>", re.IGNORECASE)


def page_text(markup: str, source: str) -> Extracted:
    """Return the title and the text of a web page. Raise if it has no text. `source` names it in errors."""
    title, text = title_and_text(markup, source)
    if not text:
        raise LlamaKVError(f"{source} is HTML without text, as when scripts fill it in; --raw reads its markup")
    return Extracted(text if title in text else f"{title}\n\n{text}")


def title_and_text(markup: str, source: str) -> tuple[str, str]:
    """Return the title and the text of some HTML. Either may be empty."""
    markup = _LONG_NOSCRIPT.sub(r"<div>\1</div>", _EMPTY_RAW_ELEMENT.sub("", markup))
    result = html_to_markdown.convert(markup, _OPTIONS)
    if any(str(warning.kind) == "depth_limit_exceeded" for warning in result.warnings):
        raise LlamaKVError(f"{source} has HTML that is nested too deeply to read; --raw reads its markup")
    text = _CODE_OR_IMAGE.sub(r"\1\2", _FRONT_MATTER.sub("", result.content or ""))
    return result.metadata.document.title or "", text.strip()
