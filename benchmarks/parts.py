"""The parts of a run, in the order in which they run. Each has a block of its name in docs/benchmarks.md."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks import (
    batch,
    calls,
    drafts,
    eviction,
    exact,
    files,
    first_token,
    labels,
    memory,
    packing,
    saving,
    scoring,
    serve,
    steps,
    turns,
)
from benchmarks.harness import Bench


class Part(NamedTuple):
    measure: Callable[[Bench], Iterator[str]]
    """Yields Markdown tables, each of which is written to the page at once."""
    minutes: float
    """About how long the part takes on two cores."""
    needs: tuple[str, ...]
    """The options that name its inputs. A model among them comes first, and is the one that `Bench` loads."""


PARTS = {
    "first-token": Part(first_token.measure, 23, ("large_model", "llama_server")),
    "hit": Part(calls.hit, 2.5, ("small_model", "llama_server")),
    "server": Part(serve.measure, 3, ("small_model", "llama_server")),
    "batch": Part(batch.jobs, 2.5, ("small_model", "llama_server")),
    "labelling": Part(batch.labelling, 1.5, ("small_model", "llama_server")),
    "idle-work": Part(turns.measure, 1.5, ("small_model", "llama_server")),
    "drafts": Part(drafts.rewriting, 1.5, ("large_model", "llama_server")),
    "miss": Part(calls.miss, 1.5, ("small_model",)),
    "banking": Part(labels.banking, 2, ("medium_model", "large_model", "banking")),
    "label-sets": Part(labels.built_in, 1, ("medium_model",)),
    "questions": Part(batch.several_questions, 1, ("small_model",)),
    "steps": Part(steps.measure, 1, ("vocabulary", "llama_server")),
    "memory": Part(memory.measure, 1, ("llama_server",)),
    "packing": Part(packing.measure, 1, ("small_model",)),
    "exact": Part(exact.measure, 0.7, ("small_model",)),
    "agent-drafts": Part(drafts.prose_and_agent, 1.5, ("medium_model", "conversations")),
    "eviction": Part(eviction.measure, 0.8, ("trace",)),
    "files": Part(files.measure, 0.3, ("small_model",)),
    "flash-attention": Part(calls.flash_attention, 0.4, ("small_model",)),
    "scoring": Part(scoring.measure, 0.5, ("small_model",)),
    "saving": Part(saving.measure, 0.4, ()),
}
