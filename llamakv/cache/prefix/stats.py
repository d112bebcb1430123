"""Counts of what the cache served: to one call, and in total."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass
class CallStats:
    """The tokens and times of one call.

    `cached_tokens` is the part of the prompt that skipped prefill. `live_tokens`, `ram_tokens`, `disk_tokens` and
    `remote_tokens` say whether those were in the context already, came from a tier of the store, or were fetched.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    live_tokens: int = 0
    ram_tokens: int = 0
    disk_tokens: int = 0
    completion_tokens: int = 0
    replayed: bool = False
    """Whether the whole result came from the result cache."""
    restore_seconds: float = 0.0
    prefill_seconds: float = 0.0
    first_token_seconds: float = 0.0
    save_seconds: float = 0.0
    total_seconds: float = 0.0
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    draft_seconds_saved: float = 0.0
    """The time that speculative decoding saved, estimated from the measured time of a step without a draft.

    It is negative where drafts cost time.
    """
    remote_tokens: int = 0


@dataclass
class Counters:
    """Sums over the calls of one identity. The directory stores them under these names."""

    calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    ram_tokens: int = 0
    disk_tokens: int = 0
    restore_seconds: float = 0.0
    prefill_seconds: float = 0.0
    prefill_tokens: int = 0
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    draft_seconds_saved: float = 0.0
    remote_tokens: int = 0

    @classmethod
    def from_mapping(cls, amounts: Mapping[str, Any]) -> "Counters":
        """Return the counters in `amounts`. A missing name counts as 0, and an unknown one is ignored."""
        return cls(**{field.name: amounts.get(field.name, 0) for field in fields(cls)})

    @classmethod
    def of_call(cls, stats: CallStats, prefill_tokens: int, *, is_warming: bool = False) -> "Counters":
        """Return what one call adds. Warming answers no one, so it counts only towards the speed of prefill."""
        speed = {"prefill_tokens": prefill_tokens, "prefill_seconds": stats.prefill_seconds}
        return cls.from_mapping(speed if is_warming else vars(stats) | speed | {"calls": 1})

    def add(self, other: "Counters") -> None:
        for name, amount in vars(other).items():
            setattr(self, name, getattr(self, name) + amount)

    @property
    def seconds_saved(self) -> float:
        """An estimate: the cached tokens at the average speed of prefill, less the time to restore them."""
        seconds_per_token = self.prefill_seconds / self.prefill_tokens if self.prefill_tokens else 0.0
        return max(0.0, self.cached_tokens * seconds_per_token - self.restore_seconds)
