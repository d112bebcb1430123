"""Extracts the text of a Jupyter notebook, with nbformat: its prose, its code, and what each cell put out."""

import json
import re
from collections.abc import Iterator
from typing import Any

import nbformat

from llamakv.documents.extraction import Extracted
from llamakv.documents.web import title_and_text
from llamakv.errors import LlamaKVError

_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_INLINE_DATA = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]*")
# Where an object can only be shown, its plain text is a stand-in such as <IPython.core.display.HTML object>.
_STAND_IN = re.compile(r"<[^<>]*>")


def notebook_text(content: str, source: str) -> Extracted:
    """Return a notebook of any version as Markdown. Pictures are left out. `source` names it in errors."""
    try:
        notebook = nbformat.convert(nbformat.reader.reads(content), 4)  # type: ignore[no-untyped-call]
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, json.JSONDecodeError) else error
        raise LlamaKVError(f"{source} is no readable notebook ({cause!s:.80}); --raw reads it as it is") from error
    language = notebook.metadata.get("language_info", {}).get("name", "")
    return Extracted("\n\n".join(piece for cell in notebook.cells for piece in _cell_pieces(cell, language, source)))


def _cell_pieces(cell: Any, language: str, source: str) -> Iterator[str]:
    if text := cell.get("source", "").strip("\n"):
        yield _fenced(text, language) if cell.cell_type == "code" else _INLINE_DATA.sub("", text)
    outputs = (_output_text(output, source).strip("\n") for output in cell.get("outputs", ()))
    if shown := _COLOUR.sub("", "\n".join(filter(None, outputs))):
        yield f"Output:\n{_fenced(shown, '')}"


def _output_text(output: Any, source: str) -> str:
    """Return one output as text. Of the forms that a result comes in, this takes the plainest that has its content."""
    if output.output_type == "stream":
        # A progress bar draws itself again after each carriage return.
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in output.text.split("\n"))
    if output.output_type == "error":
        return "\n".join(output.get("traceback") or [f"{output.ename}: {output.evalue}"])
    forms = output.get("data", {})
    plain: str = forms.get("text/plain", "")
    if plain and not _STAND_IN.fullmatch(plain.strip()):
        return plain
    if written := forms.get("text/markdown") or forms.get("text/latex"):
        return _INLINE_DATA.sub("", written)
    if "application/json" in forms:
        return json.dumps(forms["application/json"], ensure_ascii=False)
    return title_and_text(forms.get("text/html", ""), source)[1] or plain or "(a picture or other media)"


def _fenced(code: str, language: str) -> str:
    return f"```{language}\n{code}\n```"
