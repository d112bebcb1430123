"""The prefix cache: restores the longest stored prefix of a prompt, and saves what the model then computes.

The engine and the wrapper both use it in this way:

    prefix = cache.open(memory, held, prompt, policy)   # The sequence now holds prefix.plan.length tokens.
    prefix.save_due(tokens)                             # After each decode: saves any block that is full.
    prefix.save_all(tokens)                             # At the end: saves the rest.

A sequence is cut into *blocks* on a fixed *grid* of 256 tokens, or fewer under a small sliding window. A *segment* is
the stored KV of a range of tokens inside one block, and storing never changes one. Its key is a hash of the model's
`Identity` and of all tokens up to the one at which lookups enter it, so a prompt that branches off in the middle of a
segment just adds another. Matching is thus exact to the token (see `match.py`), and recomputing one lost block leads
back to the blocks after it.

The state of a recurrent layer cannot be cut into ranges, so a model that has such layers resumes only from a
*checkpoint*, which is that state at one position. Prefill stops to save one where later prompts are likely to branch
(see `CheckpointSchedule`).

Flash attention changes only the layout of saved KV. So a prompt uses the entries of its identity's *twin*, which has
the other setting, if more of it is stored there. What it adds then goes there too, in its own layout, so that each tree
of prefixes has one owner. A restore converts any range that has the other layout.

Each segment names the *source* that stored it, such as a conversation. A prompt that ends inside another source's
segment leaves a *mark* there, an empty entry, so that deleting that source keeps the tokens that this prompt needs.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from llamakv.cache.prefix.identity import FLASH_ATTENTION, Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, matched_length
from llamakv.cache.prefix.memory import MAX_GRID, MemoryFamily, SequenceMemory
from llamakv.cache.prefix.packing import has_loss
from llamakv.cache.prefix.record import CheckpointSchedule, Recorder, WriteOrigin
from llamakv.cache.prefix.renewal import Renewal
from llamakv.cache.prefix.restore import LoadOptions, PrefillSpeed, RestorePlan, restore, reusable_length, rewind
from llamakv.cache.prefix.segment_header import TokenReader
from llamakv.cache.prefix.state_bytes import may_have_layout, with_layout
from llamakv.cache.prefix.stats import CallStats, Counters
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, edge_before
from llamakv.cache.remote.fetch import Transfer, Wanted
from llamakv.cache.remote.link import LEAST_FETCHED_TOKENS, Link, Offer
from llamakv.cache.store.entry import Payload
from llamakv.cache.store.store import Store

EVERYTHING = sys.maxsize


@dataclass(frozen=True)
class CachePolicy:
    """What one request may reuse, and what it stores."""

    identity: Callable[[bool], Identity | None]
    """Returns the model's identity, or None if it has none, and then nothing is cached.

    The argument says whether to wait for the weights to be hashed. If it is False, the result is None until they are.
    """
    reuse_limit: int
    """The most tokens that may skip prefill. KV has no logits, so this is usually all but the last."""
    origin: WriteOrigin
    """The call on whose behalf entries are stored."""
    reads: bool = True
    """Whether to look in the store. Otherwise only what the sequence already holds is reused."""
    is_private: bool = False
    """Whether to leave no trace in the store: no entry, and no count of a use."""
    store_limit: int = EVERYTHING
    """The most tokens to store. A batch sets this to the part that a prompt shares with others."""
    is_warming: bool = False
    """Whether no reply follows, so that later prompts will go on from this one's very end."""
    is_pinning: bool = False
    """Whether the prompt is to be pinned.

    Its entries then hold no other prompt's tokens, and each save waits for the disk.
    """
    is_scoring: bool = False
    """Whether the prompt's own tokens are scored. Later prompts then need the logits before their first new token."""
    counts_uses: bool = True
    """Whether the entries that it reuses count as used once more. Work that nobody has asked for must not do that."""
    loading: LoadOptions = field(default_factory=LoadOptions)
    from_remote: range = range(0)
    """The positions that were fetched from a remote for this request."""


class PrefixCache:
    """One model's access to the prefixes in a `Store`, shared by all of its sequences and requests.

    It holds no KV itself. Each request calls `open`, and then works with the `OpenPrefix` that this returns.
    `can_share` says whether the model can use what an identity's twin has stored. It is asked only when that matters.
    """

    def __init__(self, store: Store, reader: TokenReader, can_share: Callable[[Identity], bool]) -> None:
        self._can_share = can_share
        self.store = store
        self.reader = reader
        self.counters_by_identity: dict[str, Counters] = {}
        self.prefill_speed = PrefillSpeed()
        self.remote: Link | None = None
        self.renewal: Renewal | None = None

    @contextmanager
    def pinning_whole(self, renewal: Renewal | None) -> Iterator[None]:
        """Make the requests that pin a prompt inside the block compute again what its `renewal` covers, if any."""
        self.renewal = renewal
        try:
            yield
        finally:
            self.renewal = None

    def open(self, memory: SequenceMemory, held: Tokens, prompt: Tokens, policy: CachePolicy) -> "OpenPrefix":
        """Bring a sequence that holds the tokens `held` to the longest prefix of `prompt` that needs no prefill.

        That prefix comes from the sequence itself, from the store, or from both. Its length is the result's
        `plan.length`.
        """
        return OpenPrefix(self, memory, held, prompt, policy)

    def fetch_from_remote(
        self, family: MemoryFamily, held: int, prompt: Tokens, policy: CachePolicy
    ) -> Transfer | None:
        """Start to fetch what the store lacks of a prompt whose sequence can keep `held` tokens, before it is opened.

        The result is None if there is nothing to wait for. A private request never asks, since that leaves traces.
        """
        store, limit = self.store, min(policy.reuse_limit, policy.store_limit)
        may_ask = policy.reads and store.accepts_entries and not policy.is_private
        if self.remote is None or self.remote.is_paused or not may_ask or limit - held < LEAST_FETCHED_TOKENS:
            return None

        def find_wanted() -> Wanted | None:
            identity = policy.identity(True)
            have = max(held, self.stored_length(identity, family, prompt, limit))
            if identity is None or limit - have < LEAST_FETCHED_TOKENS:
                return None

            def can_load(payload: Payload) -> bool:
                if policy.is_pinning and self.renewal and has_loss(payload, family.name):
                    return False
                is_foreign = identity.twin and may_have_layout(
                    payload, is_transposed=identity.settings[FLASH_ATTENTION]
                )
                return not is_foreign or self._can_share(identity)

            return Wanted(self.owner_of(identity, family, prompt), family, prompt, have, limit, policy.origin, can_load)

        return self.remote.fetch(store, limit - held, find_wanted)

    def owner_of(self, identity: Identity, family: MemoryFamily, prompt: Tokens) -> Identity:
        """Return the identity under which `prompt` is looked up and stored: this one, unless its twin has more."""
        twin = identity.twin
        if twin is None or family.is_opaque:
            return identity
        own, other = (Matcher(self.store, PrefixKeys(each.key, prompt)) for each in (identity, twin))
        is_better = other.has_start(family.grid) and (
            not own.has_start(family.grid) or other.reach(family) > own.reach(family)
        )
        return twin if is_better and self._can_share(identity) else identity

    def keys_of(self, identity: Identity, family: MemoryFamily, prompt: Tokens) -> PrefixKeys:
        """Return the keys under which a model of this identity looks `prompt` up."""
        return PrefixKeys(self.owner_of(identity, family, prompt).key, prompt)

    def stored_length(self, identity: Identity | None, family: MemoryFamily, prompt: Tokens, at_most: int) -> int:
        """Return how many tokens of `prompt` could be restored into an empty sequence. Only headers are read."""
        if identity is None:
            return 0
        return Matcher(self.store, self.keys_of(identity, family, prompt)).resumable_length(family, at_most)

    def in_own_layout(self, identity: Identity, family: MemoryFamily, payload: Payload) -> Payload:
        """Return a stored range as a context of this identity takes it. llama.cpp refuses one that stays foreign."""
        if identity.twin is None:
            return payload
        has_flash_attention = identity.settings[FLASH_ATTENTION]
        if may_have_layout(payload, is_transposed=has_flash_attention) and self._can_share(identity):
            return with_layout(payload, family.name, is_transposed=not has_flash_attention) or payload
        return payload

    def count(self, identity_key: str, counters: Counters) -> None:
        """Add a call's counters to the statistics of this process and of the directory."""
        self.counters_by_identity.setdefault(identity_key, Counters()).add(counters)
        self.store.count(identity_key, vars(counters))


class OpenPrefix:
    """One request's handle on the cache. It restores the prompt when it is made, and saves the sequence as it grows.

    The caller has two duties. It ends each prefill batch at or before `next_stop`, so that checkpoints can be taken.
    And it calls `save_due` after each decode, before any other decode or restore in the context, because a sliding
    window recycles cells.

    No fault of the cache is raised. A failed restore is a miss. A failed save empties the sequence, and `save_due` or
    `close` then returns False, so that the caller prefills again.

    Attributes:
        plan: What was restored, and from where.
        is_storing: Whether anything more will be saved.
    """

    def __init__(self, cache: PrefixCache, memory: SequenceMemory, held: Tokens, prompt: Tokens, policy: CachePolicy):
        started = time.perf_counter()
        self._cache = cache
        self._store = cache.store
        self._reader = cache.reader
        self._memory = memory
        self._policy = policy
        self._prompt = prompt[: policy.store_limit]
        self._recorder: Recorder | None = None
        self._schedule: CheckpointSchedule | None = None
        self._owner: Identity | None = None
        self._checkpoints: list[int] = []
        self._renewal = cache.renewal if policy.is_pinning else None
        self.is_storing = not policy.is_private and self._store.accepts_entries
        self.plan = self._restore(held, prompt)
        if self.plan.length > policy.store_limit or not self._may_add_entries(self.plan):
            self.is_storing = False
        if self.is_storing and not memory.family.rewinds:
            # A repeat decodes its last token again. Another choice for a scored last token needs the one before too.
            may_repeat = policy.store_limit >= (EVERYTHING if policy.is_warming else len(prompt))
            self._schedule = CheckpointSchedule(
                memory,
                self._prompt,
                start=self.plan.length,
                diverged_at=matched_length(self.plan.pieces) - policy.is_scoring,
                message_starts=self._reader.message_starts(self._prompt),
                last_stop=len(self._prompt) - 1 - policy.is_scoring if may_repeat else len(self._prompt),
                required=self._renewal.checkpoints if self._renewal else (),
            )
        self._restore_seconds = time.perf_counter() - started

    def report(self, stats: CallStats) -> None:
        """Write into `stats` how many tokens were reused, and from where."""
        stats.cached_tokens, stats.live_tokens = self.plan.length, self.plan.kept
        stats.ram_tokens, stats.disk_tokens = self.plan.tokens_from("ram"), self.plan.tokens_from("disk")
        fetched = self._policy.from_remote
        stats.remote_tokens = len(range(max(fetched.start, self.plan.kept), min(fetched.stop, self.plan.length)))
        # What was fetched came last, and so is what the RAM tier is most likely to have.
        through_ram = min(stats.remote_tokens, stats.ram_tokens)
        stats.ram_tokens -= through_ram
        stats.disk_tokens -= stats.remote_tokens - through_ram
        stats.restore_seconds = self._restore_seconds

    def divergence(self) -> int | None:
        """Return the position at which the prompt leaves a stored one, if both go on for long, or else None.

        Only the last matched segment is known, so the stored prompt counts as long if it fills that block or goes on
        for half of one.
        """
        last = self.plan.pieces[-1] if self.plan.pieces else None
        if last is None or last.end == last.segment.end or len(self._prompt) - last.end < MAX_GRID:
            return None
        goes_on = last.segment.end % self._memory.family.grid == 0 or last.segment.end - last.end >= MAX_GRID // 2
        return last.end if goes_on and last.end >= self.plan.length else None

    def next_stop(self, position: int) -> int:
        """Return the next position after `position` at which a checkpoint is wanted, or `EVERYTHING`."""
        has_stops = self.is_storing and position < len(self._prompt)
        return self._schedule.next_stop(position) if self._schedule and has_stops else EVERYTHING

    def is_due(self, length: int) -> bool:
        """Return whether `save_due` has anything to save of a sequence of this length."""
        if not self.is_storing:
            return False
        if length >= self._policy.store_limit or self._wants_checkpoint(length) or self._is_before_image(length):
            return True
        family = self._memory.family
        # A dense context keeps all its cells, so its saves can wait until the weights are hashed.
        recorder = self._recorder_if_ready(wait=not family.forks_anywhere) if length >= family.grid else None
        return recorder is not None and recorder.has_full_block(length)

    def save_due(self, tokens: Tokens, *, checkpoint: bool = False) -> bool:
        """Save the full blocks of `tokens`, which the sequence holds, and a checkpoint if one is due or asked for.

        Return False if a fault has emptied the sequence.
        """
        if len(tokens) >= self._policy.store_limit:
            return self.save_all(tokens)
        if not (checkpoint or self.is_due(len(tokens))):
            return True
        checkpoint = checkpoint or self._wants_checkpoint(len(tokens))
        return self._save(tokens, tail=self._is_before_image(len(tokens)), checkpoint=checkpoint)

    def save_all(self, tokens: Tokens) -> bool:
        """Save all of `tokens`, the unfinished block included. Return False if a fault has emptied the sequence.

        The sequence may still grow afterwards.
        """
        limit = self._policy.store_limit
        # A repeat of this prompt resumes from the checkpoint one token earlier, so its very end needs none.
        has_checkpoint = len(tokens) == len(self._prompt) < limit and not self._policy.is_warming
        is_intact = self._save(tokens[:limit], tail=True, checkpoint=len(tokens) <= limit and not has_checkpoint)
        remote, owner = self._cache.remote, self._owner
        if self.is_storing and remote and remote.writes and owner and not owner.has_scores:
            remote.offer(Offer(self._store, owner, self._memory.family, tokens[:limit].copy(), self._checkpoints))
        if len(tokens) >= limit:
            self.is_storing = False
        return is_intact

    def _restore(self, held: Tokens, prompt: Tokens) -> RestorePlan:
        memory = self._memory
        policy = self._policy
        identity = policy.identity(policy.is_pinning)
        limit = min(policy.reuse_limit, self._renewal.whole_length if self._renewal else EVERYTHING)
        recorder = None
        try:
            owner = self._cache.owner_of(identity, memory.family, prompt) if identity else None
            # The recorder is made first, so that it notices the damage that the restore finds.
            recorder = self._new_recorder(owner) if owner and self.is_storing else None
            if recorder and identity and owner is not identity:
                identity.register(self._store)  # Its statistics and its drafts' history stay its own.
            if identity and owner and policy.reads:
                loading = policy.loading._replace(convert=partial(self._cache.in_own_layout, identity, memory.family))
                plan = restore(memory, held, self._store, PrefixKeys(owner.key, prompt), limit, loading)
            else:
                plan = rewind(memory, held, reusable_length(memory, held, prompt, limit))
        except Exception as error:
            self._warn("restore", error)
            plan = rewind(memory, held, 0)
        if recorder and self._may_add_entries(plan):
            recorder.start_from(plan, prompt)
        return plan

    def _may_add_entries(self, plan: RestorePlan) -> bool:
        """Return whether this request can have anything to store.

        It has not if the sequence already held everything up to the store limit. Whoever computed that shared part has
        stored it, so those who fork it leave the store alone.
        """
        return plan.kept < plan.length or plan.kept < self._policy.store_limit

    def _wants_checkpoint(self, length: int) -> bool:
        return self._schedule is not None and length < len(self._prompt) and self._schedule.is_due(length)

    def _is_before_image(self, length: int) -> bool:
        """Return whether the prompt goes on with an image that ends the block here, under a sliding window.

        Decoding the image may recycle the block's cells, so they must be saved now.
        """
        family = self._memory.family
        line = (length // family.grid + 1) * family.grid
        return bool(family.window) and length < len(self._prompt) and edge_before(self._prompt, line) == length

    def _new_recorder(self, identity: Identity) -> Recorder:
        self._owner = identity
        origin, fetched = self._policy.origin, self._policy.loading.fetched
        self._recorder = Recorder(
            self._memory,
            self._store,
            identity,
            self._reader,
            origin,
            unshared=self._policy.is_pinning,
            counts_uses=self._policy.counts_uses,
            damage_before=fetched.damage_before if fetched else None,
            renewal=self._renewal,
        )
        return self._recorder

    def _recorder_if_ready(self, *, wait: bool) -> Recorder | None:
        """Return the recorder, or None while there is no identity. With `wait`, wait for the weights' hash."""
        if self._recorder is None and (identity := self._policy.identity(wait)):
            owner = self._cache.owner_of(identity, self._memory.family, self._prompt)
            self._new_recorder(owner).start_from(RestorePlan(0, 0), NO_TOKENS)
        return self._recorder

    def _save(self, tokens: Tokens, *, tail: bool, checkpoint: bool) -> bool:
        """Save through the recorder. After a fault, stop storing, empty the sequence and return False."""
        recorder = self._recorder_if_ready(wait=True) if self.is_storing else None
        if recorder is None:
            self.is_storing = False
            return True
        try:
            recorder.save(tokens, tail=tail, checkpoint=checkpoint)
        except Exception as error:
            self._warn("save", error)
            self.is_storing = False
            self._memory.clear()
            return False
        if checkpoint and self._schedule:
            self._schedule.saved_at = len(tokens)
            self._checkpoints.append(len(tokens))
        if self._policy.is_pinning:
            self._store.flush()
        return True

    def _warn(self, step: str, error: Exception) -> None:
        self._store.faults.warn(step, f"could not {step} a prefix ({error!r}); decoding it instead")
