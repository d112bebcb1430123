"""Brings a sequence to the longest prefix of a prompt that needs no prefill.

`plan_restore` decides how much of the sequence to keep and what to load, and `restore` carries that out.
"""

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
    """A stored segment, of which the tokens [start, end) are to be copied into the sequence."""

    found: FoundEntry
    start: int
    end: int


@dataclass
class RestorePlan:
    """How a sequence gets to a prefix: keep its first `kept` tokens, append `loads`, and then load `checkpoint`."""

    length: int
    """The length of the prefix, which is where prefill starts."""
    kept: int
    """How many of the sequence's own tokens stay."""
    loads: list[Load] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    pieces: list[Piece] = field(default_factory=list)
    """The whole stored match, used or not."""

    def tokens_from(self, tier: str) -> int:
        """Return how many tokens come from one tier of the store."""
        if self.checkpoint and not self.loads:
            return self.length - self.kept if self.checkpoint.found.tier == tier else 0
        return sum(load.end - load.start for load in self.loads if load.found.tier == tier)


def restore(memory: SequenceMemory, held: Tokens, store: Store, keys: PrefixKeys, limit: int) -> RestorePlan:
    """Restore at most `limit` tokens of the prompt in `keys`, and return the plan that was carried out.

    Afterwards the sequence holds exactly `plan.length` tokens of the prompt. An entry that cannot be loaded only makes
    the prefix shorter.
    """
    plan = _restore(memory, held, store, keys, limit)
    # After media the last position says nothing, since under M-RoPE a chunk uses only its first.
    if plan.length and keys.tokens[plan.length - 1] >= 0 and memory.length() != plan.length:
        for part in filter(None, (*plan.loads, plan.checkpoint)):
            store.discard(part.found.record.key, "it does not hold the positions that it names")
        return rewind(memory, held, 0)
    return plan


def _restore(memory: SequenceMemory, held: Tokens, store: Store, keys: PrefixKeys, limit: int) -> RestorePlan:
    """Plan and load, and plan again where a failure has left the sequence with nothing to go on from."""
    for _ in range(_ATTEMPTS):
        plan = plan_restore(memory, held, store, keys, limit)
        if not plan.loads and not plan.checkpoint:
            rewind(memory, held, plan.length)
            return plan
        if plan.checkpoint is None:
            done = _load_ranges(memory, store, plan)
            plan.loads = plan.loads[:done]
            plan.length = plan.loads[-1].end if done else plan.kept
            if not splits_media(keys.tokens, plan.length):
                return plan
            limit = plan.length  # Part of an image is no use, and the window before it may be gone.
        elif (state := store.read(plan.checkpoint.found)) is None:
            continue
        elif _load_ranges(memory, store, plan) == len(plan.loads):
            if memory.import_checkpoint(state):
                return plan
            store.discard(plan.checkpoint.found.record.key, "llama.cpp refused it")
        memory.clear()
        held = NO_TOKENS
    return rewind(memory, held, reusable_length(memory, held, keys.tokens, limit))


def _load_ranges(memory: SequenceMemory, store: Store, plan: RestorePlan) -> int:
    """Cut the sequence back to `plan.kept` and append the plan's loads. Return how many of them succeeded."""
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


def plan_restore(memory: SequenceMemory, held: Tokens, store: Store, keys: PrefixKeys, limit: int) -> RestorePlan:
    """Return the best way to hold at most `limit` tokens of the prompt, without changing the sequence."""
    family = memory.family
    prompt = keys.tokens
    matcher = Matcher(store, keys)
    pieces = matcher.match(family.grid)
    reusable = reusable_length(memory, held, prompt, limit)
    length = edge_before(prompt, min(matched_length(pieces), limit))
    checkpoint = None
    if not family.rewinds:
        checkpoint = matcher.last_checkpoint(checkpoint_kind(family), at_most=length, above=reusable)
        length = checkpoint.position if checkpoint else 0
    if length <= reusable:
        return RestorePlan(reusable, reusable, pieces=pieces)
    if not family.has_ranges:
        return RestorePlan(length, 0, [], checkpoint, pieces)
    kept = reusable if family.rewinds else min(common_length(held, prompt), length)
    loads = _loads(pieces, kept, length)
    if loads and loads[0].start < kept:
        # Loading a segment from its start keeps cells in position order, and so logits bit for bit the same.
        if memory.shares_cells or not memory.can_rewind(loads[0].start):
            loads[0] = loads[0]._replace(start=kept)
        kept = loads[0].start
    return RestorePlan(length, kept, loads, checkpoint, pieces)


def _loads(pieces: list[Piece], above: int, end: int) -> list[Load]:
    """Return the loads that cover the positions from `above` to `end`.

    They are chosen from the last, since a segment can start before the point where lookups enter it, and so spare a
    load.
    """
    loads = []
    for piece in reversed(pieces):
        if end <= above:
            break
        if piece.start < end:
            loads.append(Load(piece.found, piece.segment.start, end))
            end = piece.segment.start
    return loads[::-1]


def reusable_length(memory: SequenceMemory, held: Tokens, prompt: Tokens, limit: int) -> int:
    """Return how many tokens of `prompt`, up to `limit`, a sequence that holds `held` can go on from by itself.

    Matching tokens are not enough: to go on from before its end, the sequence must be able to rewind that far.
    """
    common = edge_before(prompt, min(common_length(held, prompt), limit))
    return common if common == len(held) or (memory.family.rewinds and memory.can_rewind(common)) else 0


def rewind(memory: SequenceMemory, held: Tokens, length: int) -> RestorePlan:
    """Cut a sequence back to a length that `reusable_length` allows, and return that as a plan."""
    if length == 0:
        memory.clear()
    elif length < len(held):
        memory.cut(length)
    return RestorePlan(length, length)
