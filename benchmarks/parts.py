"""The parts of a run, in the order in which they run. Each has a block of its name in docs/benchmarks.md."""

from typing import NamedTuple


class Part(NamedTuple):
    measure: str
    """Names a function that takes a `Bench` and yields Markdown tables. Only the part's own process imports it."""
    minutes: float
    """About how long the part takes on two cores."""
    needs: tuple[str, ...]
    """The options that name its inputs. A model among them comes first, and is the one that `Bench` loads."""


PARTS = {
    "first-token": Part("benchmarks.first_token:measure", 23, ("large_model", "llama_server")),
    "hit": Part("benchmarks.calls:hit", 2.3, ("small_model", "llama_server")),
    "server": Part("benchmarks.serve:measure", 3.3, ("small_model", "llama_server")),
    "batch": Part("benchmarks.batch:jobs", 2.2, ("small_model", "llama_server")),
    "labelling": Part("benchmarks.batch:labelling", 1.3, ("small_model", "llama_server")),
    "idle-work": Part("benchmarks.turns:measure", 1.1, ("small_model", "llama_server")),
    "drafts": Part("benchmarks.drafts:rewriting", 1.5, ("large_model", "llama_server")),
    "miss": Part("benchmarks.calls:miss", 1.3, ("small_model",)),
    "banking": Part("benchmarks.labels:banking", 2, ("medium_model", "large_model", "banking")),
    "label-sets": Part("benchmarks.labels:built_in", 1.3, ("medium_model",)),
    "questions": Part("benchmarks.batch:several_questions", 1.2, ("small_model",)),
    "in-parts": Part("benchmarks.in_parts:measure", 7, ("large_model",)),
    "steps": Part("benchmarks.steps:measure", 1.3, ("vocabulary", "llama_server")),
    "memory": Part("benchmarks.memory:measure", 1.3, ("llama_server",)),
    "packing": Part("benchmarks.packing:measure", 1.2, ("small_model",)),
    "exact": Part("benchmarks.exact:measure", 0.7, ("small_model",)),
    "agent-drafts": Part("benchmarks.drafts:prose_and_agent", 1.5, ("medium_model", "conversations")),
    "eviction": Part("benchmarks.eviction:measure", 0.3, ("trace",)),
    "files": Part("benchmarks.files:measure", 0.3, ("small_model",)),
    "flash-attention": Part("benchmarks.calls:flash_attention", 0.4, ("small_model",)),
    "scoring": Part("benchmarks.scoring:measure", 0.5, ("small_model",)),
    "saving": Part("benchmarks.saving:measure", 0.4, ()),
}
