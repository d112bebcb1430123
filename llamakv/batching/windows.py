"""Reading requests a window at a time."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from llamakv.batching.limits import WINDOW_ROWS, WINDOW_TOKENS
from llamakv.batching.row import Result, Row, error_result, prepare_row
from llamakv.llama.handle import current_seed
from llamakv.wrapper.llama import CachedLlama, session_of

Requests = Iterable[tuple[int, object]]


@dataclass
class Window:
    rows: list[Row] = field(default_factory=list)
    errors: list[tuple[int, Result]] = field(default_factory=list)
    tokens: int = 0

    @property
    def is_full(self) -> bool:
        return len(self.rows) + len(self.errors) >= WINDOW_ROWS or self.tokens >= WINDOW_TOKENS

    def by_adapters(self) -> list[list[Row]]:
        groups = defaultdict(list)
        for row in self.rows:
            groups[frozenset((adapter.content, adapter.scale) for adapter in row.adapters)].append(row)
        return list(groups.values())


def read_windows(llm: CachedLlama, requests: Requests) -> Iterator[Window]:
    session, window = session_of(llm), Window()
    # As on a plain Llama, unseeded rows follow from the model's seed, and the next job gets other seeds.
    job_seed = random.Random(current_seed(llm)).randrange(2**32)
    for index, request in requests:
        seed = (job_seed + index * 2_654_435_761) % (2**32 - 1)
        session.check_open()
        try:
            window.rows.append(session.locked(partial(prepare_row, session, index, request, seed), queue=False))
            window.tokens += len(window.rows[-1].tokens)
        except Exception as error:
            window.errors.append((index, error_result(error)))
        if window.is_full:
            yield window
            window = Window()
    if window.rows or window.errors:
        yield window
