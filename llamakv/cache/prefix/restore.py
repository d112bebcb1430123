"""Bringing a sequence to the longest prefix of a prompt that needs no decoding."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from llamakv.cache.prefix.match import Checkpoint, Matcher, Piece, PrefixKeys, checkpoint_kind, matched_length
from llamakv.cache.prefix.memory import SequenceMemory
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, common_length, edge_before, splits_media
from llamakv.cache.store.entry import FoundEntry
from llamakv.cache.store.store import Store

# A failed load removes its entry, so the next plan is a shorter one.
_ATTEMPTS = 3


class Load(NamedTuple):
    found: FoundEntry
    start: int
    end: int


@dataclass
class RestorePlan:
    length: int
    """Where decoding starts."""
    kept: int
    """How many of the sequence's own positions stay."""
    loads: list[Load] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    pieces: list[Piece] = field(default_factory=list)
    """The whole stored match, used or not."""

    def tokens_from(self, tier: str) -> int:
        if self.checkpoint and not self.loads:
            return self.length - self.kept if self.checkpoint.found.tier == tier else 0
        return sum(load.end - load.start for load in self.loads if load.found.tier == tier)


def reusable_length(memory: SequenceMemory, live: Tokens, prompt: Tokens, limit: int) -> int:
    """How much of `prompt` the sequence can go on from by itself. Matching tokens alone are not enough."""
    common = edge_before(prompt, min(common_length(live, prompt), limit))
    return common if common == len(live) or (memory.family.rewinds and memory.can_rewind(common)) else 0


def plan_restore(memory: SequenceMemory, live: Tokens, store: Store, keys: PrefixKeys, limit: int) -> RestorePlan:
    """The best way to hold at most `limit` tokens of the prompt. Nothing is changed."""
    family, prompt = memory.family, keys.tokens
    matcher = Matcher(store, keys)
    pieces = matcher.match(family.grid)
    reusable = reusable_length(memory, live, prompt, limit)
    length = edge_before(prompt, min(matched_length(pieces), limit))
    checkpoint = None
    if not family.rewinds:
        checkpoint = matcher.last_checkpoint(checkpoint_kind(family), at_most=length, above=reusable)
        length = checkpoint.position if checkpoint else 0
    if length <= reusable:
        return RestorePlan(reusable, reusable, pieces=pieces)
    if not family.has_ranges:
        return RestorePlan(length, 0, [], checkpoint, pieces)
    kept = reusable if family.rewinds else min(common_length(live, prompt), length)
    loads = _loads(pieces, kept, length)
    if loads and loads[0].start < kept:
        # Loading a segment from its start keeps cells in position order, and so logits bit for bit the same.
        if memory.shares_cells or not memory.can_rewind(loads[0].start):
            loads[0] = loads[0]._replace(start=kept)
        kept = loads[0].start
    return RestorePlan(length, kept, loads, checkpoint, pieces)


def _loads(pieces: list[Piece], above: int, end: int) -> list[Load]:
    """Goes backwards, since a segment can start before the point where lookups enter it, and spare a load."""
    loads = []
    for piece in reversed(pieces):
        if end <= above:
            break
        if piece.start < end:
            loads.append(Load(piece.found, piece.segment.start, end))
            end = piece.segment.start
    return loads[::-1]


def rewind(memory: SequenceMemory, live: Tokens, length: int) -> RestorePlan:
    """Go back to a length that `reusable_length` allows."""
    if length == 0:
        memory.clear()
    elif length < len(live):
        memory.cut(length)
    return RestorePlan(length, length)


def restore(memory: SequenceMemory, live: Tokens, store: Store, keys: PrefixKeys, limit: int) -> RestorePlan:
    """Afterwards the sequence holds exactly the returned plan's `length` tokens of the prompt."""
    plan = _restore(memory, live, store, keys, limit)
    if plan.length and keys.tokens[plan.length - 1] >= 0 and memory.length() != plan.length:
        for found in [load.found for load in plan.loads] + ([plan.checkpoint.found] if plan.checkpoint else []):
            store.discard(found.record.key, "it does not hold the positions that it names")
        return rewind(memory, live, 0)
    return plan


def _restore(memory: SequenceMemory, live: Tokens, store: Store, keys: PrefixKeys, limit: int) -> RestorePlan:
    for _ in range(_ATTEMPTS):
        plan = plan_restore(memory, live, store, keys, limit)
        if not plan.loads and not plan.checkpoint:
            rewind(memory, live, plan.length)
            return plan
        checkpoint = plan.checkpoint and store.read(plan.checkpoint.found)
        if plan.checkpoint and checkpoint is None:
            continue
        done = _load_ranges(memory, store, plan)
        if plan.checkpoint is None or checkpoint is None:
            plan.loads = plan.loads[:done]
            plan.length = plan.loads[-1].end if done else plan.kept
            if not splits_media(keys.tokens, plan.length):
                return plan
            memory.clear()  # Part of an image is no use, and the window before it may be gone.
            live, limit = NO_TOKENS, plan.length
            continue
        if done == len(plan.loads):
            if memory.import_checkpoint(checkpoint):
                return plan
            store.discard(plan.checkpoint.found.record.key, "llama.cpp refused it")
        memory.clear()
        live = NO_TOKENS
    return rewind(memory, live, reusable_length(memory, live, keys.tokens, limit))


def _load_ranges(memory: SequenceMemory, store: Store, plan: RestorePlan) -> int:
    """Returns how many of the plan's loads succeeded."""
    if plan.kept:
        memory.cut(plan.kept)
    else:
        memory.clear()
    with closing(store.read_ahead([load.found for load in plan.loads])) as payloads:
        for done, (load, payload) in enumerate(zip(plan.loads, payloads, strict=True)):
            if payload is None:
                return done
            if not memory.import_range(payload, load.start, load.end):
                # With media, or in a shared or sliding cache, a lack of free cells is as likely a cause as the entry.
                has_media = any(piece.segment.tokens.min() < 0 for piece in plan.pieces)
                if not (has_media or memory.shares_cells or (load.start and memory.family.window)):
                    for suspect in plan.loads[done:]:
                        store.discard(suspect.found.record.key, "llama.cpp refused it")
                return done
    return len(plan.loads)
