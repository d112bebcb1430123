"""The child process of `extraction`: reads documents from its standard input, and answers with their text.

A request is a line of JSON, with a format, a name and a size, and then that many bytes. An answer is a line of JSON.
Each format's library is imported with its first file.
"""

import json
import sys

from llamakv.documents.extraction import MAX_TEXT_BYTES, Extracted, too_long
from llamakv.documents.formats import DocumentFormat
from llamakv.errors import LlamaKVError


def serve() -> None:
    """Answer requests until standard input ends."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr  # Nothing that a library prints may pass for an answer.
    while line := requests.readline():
        document_format, source, size = json.loads(line)
        try:
            answer = convert(document_format, requests.read(size), source)._asdict()
        except LlamaKVError as error:
            answer = {"error": str(error)}
        answers.write(json.dumps(answer).encode() + b"\n")
        answers.flush()


def convert(document_format: DocumentFormat, data: bytes, source: str) -> Extracted:
    """Return a document's text, or raise an error that names `source` and the cause."""
    try:
        text, remark = _converted(document_format, data, source)
    except LlamaKVError:
        raise
    except ImportError as error:
        raise LlamaKVError(f"{source} needs a library that does not load ({error}); install llamakv again") from error
    except RecursionError:
        raise LlamaKVError(f"{source} is nested too deeply to read; save it as plain text") from None
    except MemoryError:
        raise LlamaKVError(f"{source} takes more memory to read than there is; save a part of it") from None
    except Exception as error:  # A damaged file can make a library raise anything.
        raise LlamaKVError(f"{source} is damaged ({error!s:.80}); save it again") from error
    if len(text) > MAX_TEXT_BYTES or len(encoded := text.encode(errors="replace")) > MAX_TEXT_BYTES:
        raise too_long(source)
    return Extracted(encoded.decode().replace("\0", ""), remark)


def _converted(document_format: DocumentFormat, data: bytes, source: str) -> Extracted:
    if document_format == "pdf":
        from llamakv.documents.pdf import pdf_text

        return pdf_text(data, source)
    if document_format == "office":
        from llamakv.documents.office import office_text

        return office_text(data, source)
    if document_format == "html":
        from llamakv.documents.web import page_text

        return page_text(data.decode(), source)
    from llamakv.documents.notebook import notebook_text

    return notebook_text(data.decode(), source)
