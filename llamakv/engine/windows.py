"""A batch's rows, checked and rendered a window at a time, which bounds memory whatever the length of the job."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llamakv.api.bodies import ChatBody, CompletionBody, parse_body
from llamakv.api.completions import Json
from llamakv.api.requests import PreparedRequest, prepare
from llamakv.conversation.checking import InvalidAnswerError
from llamakv.engine.own_handler import needs_own_handler
from llamakv.errors import LlamaKVError
from llamakv.llama.adapters import adapter_settings
from llamakv.request import Request
from llamakv.settings import WINDOW_ROWS, TemplateSettings
from llamakv.wrapper.llama import CachedLlama, model_of

Rows = Iterable[tuple[int, object]]

_WINDOW_TOKENS = 4 * 2**20
# A rendered image keeps its pixels, which take about 50 KB for each cell.
_WINDOW_MEDIA_CELLS = 8192


@dataclass(eq=False)
class PreparedRow:
    index: int
    body: ChatBody | CompletionBody
    exchange: PreparedRequest | None
    """None for a chat that needs the model's own handler."""
    has_failed: bool = False


@dataclass
class Window:
    rows: list[PreparedRow] = field(default_factory=list)
    errors: list[tuple[int, Json]] = field(default_factory=list)
    _tokens: int = 0
    _media_cells: dict[int, int] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        is_heavy = self._tokens >= _WINDOW_TOKENS or sum(self._media_cells.values()) >= _WINDOW_MEDIA_CELLS
        return is_heavy or len(self.rows) + len(self.errors) >= WINDOW_ROWS

    def add(self, row: PreparedRow) -> None:
        self.rows.append(row)
        for request in row.exchange.requests if row.exchange else ():
            self._tokens += len(request.prompt.tokens)
            self._media_cells |= {id(chunk): chunk.cells for chunk in request.prompt.media.values()}

    def by_adapters(self) -> list[list[tuple[PreparedRow, int, Request]]]:
        """Each request with its row and the number of its choice."""
        groups = defaultdict(list)
        for row in self.rows:
            for choice, request in enumerate(row.exchange.requests if row.exchange else ()):
                groups[repr(adapter_settings(request.adapters))].append((row, choice, request))
        return list(groups.values())


def error_result(error: Exception) -> Json:
    kind = "invalid_request_error" if isinstance(error, LlamaKVError) else "server_error"
    if isinstance(error, InvalidAnswerError):
        kind = "invalid_answer"
    message = str(error) if isinstance(error, LlamaKVError) else f"{type(error).__name__}: {error}"
    return {"error": {"message": message, "type": kind}}


def read_windows(llm: CachedLlama, rows: Rows) -> Iterator[Window]:
    window, template = Window(), model_of(llm).template.dated()
    for index, fields in rows:
        model_of(llm).check_open()
        try:
            window.add(_prepared(llm, index, fields, template))
        except Exception as error:
            window.errors.append((index, error_result(error)))
        if window.is_full:
            yield window
            window = Window()
    if window.rows or window.errors:
        yield window


def _prepared(llm: CachedLlama, index: int, fields: object, template: TemplateSettings) -> PreparedRow:
    body = parse_body(fields)
    if body.stream:
        raise LlamaKVError("`stream` is not supported in a batch; leave it out")
    exchange = None if needs_own_handler(llm, body, template) else prepare(model_of(llm), body, template)
    return PreparedRow(index, body, exchange)
