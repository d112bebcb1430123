"""`llamakv.batch`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llama_cpp import Llama

from llamakv.batching.limits import DEFAULT_PARALLEL
from llamakv.batching.row import Result
from llamakv.batching.runner import run_unordered
from llamakv.batching.task import Storing
from llamakv.errors import LlamaKVError
from llamakv.wrapper.llama import CachedLlama, wrap


def batch(
    llm: Llama, requests: Iterable[Mapping[str, Any]], parallel: int = DEFAULT_PARALLEL, *, store: Storing = "shared"
) -> Iterator[Result]:
    """Answer many requests together, and yield the results in input order.

    Args:
        llm: It is wrapped with the default settings if it is not wrapped yet.
        requests: Dicts of `create_completion` or `create_chat_completion` arguments. One that fails yields
            `{"error": {"message": ..., "type": ...}}`, and the rest go on.
        parallel: How many rows decode at once.
        store: What goes into the cache: the prefixes that rows share, "all" rows, or "none".
    """
    if isinstance(requests, Mapping | str):
        raise LlamaKVError(f"requests is one {type(requests).__name__}; give a list of dicts")
    wrapped = llm if isinstance(llm, CachedLlama) else wrap(llm)
    return _in_order(run_unordered(wrapped, enumerate(requests), parallel=parallel, store=store))


def _in_order(results: Iterator[tuple[int, Result]]) -> Iterator[Result]:
    early: dict[int, Result] = {}
    due = 0
    for index, result in results:
        early[index] = result
        while due in early:
            yield early.pop(due)
            due += 1
