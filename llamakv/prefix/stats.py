"""Running totals of what the cache has served."""

from collections.abc import Mapping
from dataclasses import dataclass, fields


@dataclass
class Counters:
    calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    ram_tokens: int = 0
    disk_tokens: int = 0
    restore_seconds: float = 0.0
    prefill_seconds: float = 0.0
    prefill_tokens: int = 0

    @classmethod
    def from_mapping(cls, amounts: Mapping[str, float]) -> "Counters":
        counters = cls()
        vars(counters).update({field.name: amounts.get(field.name, 0) for field in fields(cls)})
        return counters

    def add(self, other: "Counters") -> None:
        for name, amount in vars(other).items():
            setattr(self, name, getattr(self, name) + amount)

    @property
    def seconds_saved(self) -> float:
        """An estimate: the cached tokens at the average speed of the decoded ones, less the time to restore them."""
        seconds_per_token = self.prefill_seconds / self.prefill_tokens if self.prefill_tokens else 0.0
        return max(0.0, self.cached_tokens * seconds_per_token - self.restore_seconds)
