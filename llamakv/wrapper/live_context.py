"""Tracks what a `Llama`'s own context really holds, and whether that KV may be stored.

The program shares the context with the cache, and can change it at any time. `LiveContext` notices, with the help of
`CellCount` and of `llamacpp/watch.py`. `ContextScope` gives the identity under which the KV is stored.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import llama_cpp
import numpy as np

from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.restore import RestorePlan, reusable_length, rewind
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, as_tokens, edge_after, edge_before
from llamakv.cache.store.entry import Payload
from llamakv.llamacpp.batch import Batch
from llamakv.llamacpp.exact import ExactPadding, new_batch
from llamakv.llamacpp.handle import LlamaHandle, Logits
from llamakv.llamacpp.log import FailedStepError
from llamakv.llamacpp.memory import ContextMemory, SharedMemory, SoleMemory
from llamakv.llamacpp.prompts import Prompt
from llamakv.llamacpp.watch import watch_of
from llamakv.model import Model
from llamakv.wrapper.state_caches import WORTH_KEEPING_TOKENS

_Result = TypeVar("_Result")
Evaluate = Callable[[Sequence[int]], None]
"""A function that appends tokens to the context, as `Llama.eval` does."""

ContextOrigin = Literal["ours", "loaded", "unknown", "stale"]
"""Where the KV in a context came from. See `LiveContext`."""


class LiveContext:
    """The cache's own record of the tokens in a `Llama`'s context.

    Three accounts of the context must agree: the KV cells in llama.cpp, the `Llama`'s `input_ids[:n_tokens]`, and
    `tokens` here. The program can change the first two at any time, with `load_state`, by setting `n_tokens`, or
    through the C API. So `sync` compares them before each use, and sets `origin` to one of four states:

    - "ours": the KV is what decoding `tokens` gives under the present identity. Only this state is ever stored.
    - "loaded": the KV came from `load_state`. The tokens are true, but another model may have computed it. A prompt
      that shares enough with it goes on from it.
    - "stale": the KV was computed before the program changed the adapters or moved positions. It serves only a call
      that asks to continue it.
    - "unknown": someone else has decoded or removed cells, so not even the tokens are certain. It serves only a call
      that continues it, or whose prompt is just those tokens.

    The last three are *foreign* states. The only way back to "ours" is `clear`.

    Invariants:

    - While the state is "ours", the context holds cells for `tokens` and then for `draft`, and for nothing else. The
      `Llama` lists only `tokens`, with token 0 for each position of an image.
    - `tokens` is replaced and never changed in place, so `is` tells whether anything has happened since a look at it.
    - Whatever moves cells in several steps runs inside `guarded`. If it is cut short, even by Ctrl-C, the context is
      cleared at once or by the next `sync`.
    - Only the holder of the runner's lock uses this object.
    """

    def __init__(self, handle: LlamaHandle, memory: SoleMemory | SharedMemory) -> None:
        self.memory = memory
        self.tokens = NO_TOKENS
        self.draft: deque[int] = deque()
        """Speculated tokens that the context holds after `tokens`. Everything but generation drops them first."""
        self.origin: ContextOrigin = "ours"
        self.scored_tokens = 0
        """How many leading rows of `Llama.scores` were really computed."""
        self.restored_tokens = 0
        """How many leading tokens were loaded from the store into an empty context."""
        self.holds_private_tokens = False
        """Whether any of `tokens` must not be stored. A call that continues them becomes private."""
        self.is_decoding = False
        """Whether the cache itself is calling `Llama.eval` just now."""
        self._is_mid_change = False
        self._handle = handle
        self._batch: tuple[ExactPadding | None, Batch] | None = None
        self._cells = CellCount(memory)
        self._watch = watch_of(handle.llm.ctx)
        self._known_counts = self._watch.counts
        if handle.llm.n_tokens:
            self.adopt("unknown")

    def batch(self, padding: ExactPadding | None) -> Batch:
        """Return a batch for decoding without `Llama.eval`, as drafts and exact mode must."""
        if self._batch is None or self._batch[0] != padding:
            llm = self._handle.llm
            size = min(llama_cpp.llama_n_ubatch(llm.ctx), llm.n_batch)
            self._batch = padding, new_batch(llm.ctx, size, llm.n_vocab(), padding)
        return self._batch[1]

    def adopt(self, origin: ContextOrigin) -> None:
        """Enter a foreign state, and take the `Llama`'s word for its tokens."""
        self.origin = origin
        self.tokens, self.scored_tokens = self._handle.listed_tokens(), 0
        self._known_counts = self._watch.counts

    def clear(self) -> None:
        """Empty the context and the `Llama`'s list of tokens, which makes the state "ours"."""
        self._is_mid_change = True
        self.draft.clear()
        self._handle.list_tokens(NO_TOKENS)
        self.tokens = NO_TOKENS
        self.origin = "ours"
        self.scored_tokens = self.restored_tokens = 0
        self.holds_private_tokens = False
        self.memory.clear()
        self._cells.trust(0)
        self._known_counts = self._watch.counts
        self._is_mid_change = False

    def abandon(self) -> None:
        """Have the next `sync` clear the context. After a fork, the thread that was using it is gone."""
        self._is_mid_change = True

    @property
    def can_be_saved(self) -> bool:
        """Whether the KV is known to be that of `tokens` under the present identity, so that it may be stored."""
        return self.origin == "ours" and not self._is_mid_change and self._watch.counts == self._known_counts

    def sync(self) -> None:
        """Catch up with whatever the program has done to the `Llama` or its context, and update `origin`."""
        self.drop_draft()
        listed = self._handle.listed_tokens()
        expected = self.tokens.clip(0) if self.origin == "ours" else self.tokens
        if self._is_mid_change or not len(listed):
            self.clear()
        elif self._was_only_reconfigured() and np.array_equal(listed, expected):
            self.adopt("loaded" if self.origin == "loaded" else "stale")
        elif not (np.array_equal(listed, expected[: len(listed)]) and self._cells_match_tokens()):
            self.adopt("unknown")
        elif len(listed) < len(expected):
            self.follow_rewind()
            self._cells.trust(len(self.tokens))

    def check_cells(self) -> None:
        """Make the state "unknown" if the context's cells no longer match `tokens`.

        This takes the place of `sync` in the middle of a call, where a subclass, a callback or a stream's reader may
        have edited the context.
        """
        self.drop_draft()
        if self.origin == "ours" and not self._cells_match_tokens():
            self.origin = "unknown"

    def accept(self, token: int, logits: Logits) -> None:
        """Append a token whose cell the context has already, as a draft's tokens do, and publish its logits."""
        self.tokens = np.append(self.tokens, token)
        self._handle.list_decoded(self.tokens[-1:], logits)

    def drop_draft(self) -> None:
        """Remove the cells of the speculated tokens that were not accepted."""
        if self.draft:
            if self.memory.length() != len(self.tokens) + len(self.draft):
                self.origin = "unknown"
            self.memory.take_back(len(self.tokens))
            self.draft.clear()

    def _was_only_reconfigured(self) -> bool:
        """Return whether the program has changed the context through the C API, but put no new KV into it."""
        now, known = self._watch.counts, self._known_counts
        return now != known and now._replace(changes=known.changes) == known

    def _cells_match_tokens(self) -> bool:
        """Return whether the context has the cells of `tokens`, no more and no fewer.

        A shorter sequence does not pass for a rewind: it may have lost its end or had its middle shifted out, and
        nothing tells which.
        """
        tokens = self.tokens
        if self._watch.counts != self._known_counts:
            return False
        if len(tokens) and tokens[-1] < 0:  # Under M-RoPE, a media chunk uses only its first position.
            has_its_end = edge_before(tokens, len(tokens) - 1) < self.memory.length() <= len(tokens)
        else:
            has_its_end = self.memory.length() == len(tokens)
        if not has_its_end or self.origin != "ours":
            return has_its_end
        # Decoding further and cutting that off again leaves the same cells, except in a sliding window.
        return self._cells.is_as_expected(len(tokens)) and self.memory.can_rewind(len(tokens))

    def decoded_by_handler(self, prompt: list[int]) -> Tokens | None:
        """Return the context's tokens if a chat handler has just decoded `prompt` by itself, and otherwise None."""
        if len(prompt) != self._handle.llm.n_tokens or not self._handle.has_fresh_logits:
            return None
        self.sync()
        return self.tokens if self.origin == "unknown" and self.tokens.tolist() == prompt else None

    def load(self, load_state: Callable[[], None]) -> None:
        """Run `load_state`, and enter the state "loaded"."""

        def load_and_adopt() -> None:
            load_state()
            self.adopt("loaded")

        self.guarded(load_and_adopt)

    def put_back(self, state: Payload, tokens: Tokens) -> bool:
        """Make the context hold what the cache itself had copied out of it. Return False if llama.cpp refuses that."""
        self.clear()
        if not self.guarded(lambda: self.memory.import_whole(state)):
            self.clear()
            return False
        self.move_to(tokens, lambda: RestorePlan(len(tokens), kept=0))
        return True

    def rescore(self) -> None:
        """Decode the tokens again, to fill `Llama.scores`. A context with media or a foreign state is left as it is."""
        tokens, was_private = self.tokens, self.holds_private_tokens
        if self.origin == "ours" and not (tokens < 0).any():
            self.clear()
            self.holds_private_tokens = was_private
            self.decode(tokens.tolist())

    def follow_rewind(self) -> None:
        """Cut the context back to `Llama.n_tokens`, which the program or a `draft_model`'s rejected draft has lowered.

        If the memory cannot rewind to there, the state becomes "unknown".
        """
        length = self._handle.llm.n_tokens
        if self.memory.family.rewinds and self.memory.can_rewind(length) and edge_after(self.tokens, length) == length:
            self.memory.cut(length)
            self.scored_tokens = min(self.scored_tokens, length)
            self.restored_tokens = min(self.restored_tokens, length)
            self.tokens = self.tokens[:length]
        else:
            self.adopt("unknown")

    def reuse_foreign_state(self, prompt: Tokens, limit: int, *, continues: bool) -> bool:
        """Return True if the context has a foreign state that `prompt` goes on from, as it would on a plain `Llama`.

        That state is rewound to what it shares with the prompt, which is at most `limit` tokens. Any other foreign
        state is cleared, so that caching can go on.
        """
        if self.origin == "ours":
            return False
        held = len(self.tokens)
        length = reusable_length(self.memory, self.tokens, prompt, limit)
        if self.origin == "loaded":
            is_useful = length >= min(held - 1, WORTH_KEEPING_TOKENS)
        elif self.origin == "stale":
            is_useful = length == held and continues
        else:
            # A custom vision handler decodes its prompt itself, then passes stale ids where the images are.
            is_useful = length == held and (continues or len(prompt) == held)
        if not (is_useful and length and self.memory.length() == held):
            self.clear()
            return False
        self.move_to(prompt, lambda: rewind(self.memory, self.tokens, length))
        return True

    def guarded(self, action: Callable[[], _Result]) -> _Result:
        """Run an action of the cache's own that moves or relabels cells. If it raises, clear the context.

        Half of such an action leaves the context in no known state. The watch does not count its calls as the
        program's.
        """
        try:
            self._is_mid_change = True
            with self._watch.own_calls():
                result = action()
        except BaseException:
            self.clear()
            raise
        self._is_mid_change = False
        return result

    def move_to(self, prompt: Tokens, move: Callable[[], RestorePlan]) -> RestorePlan:
        """Run `move`, which leaves the context holding a prefix of `prompt`, and update the records to match."""

        def move_and_note() -> RestorePlan:
            plan = move()
            self.restored_tokens = min(self.restored_tokens, plan.kept)
            if not plan.kept == plan.length == len(self.tokens):
                self.tokens = prompt[: plan.length]
                self.scored_tokens = min(self.scored_tokens, plan.kept)
                self._handle.list_tokens(self.tokens)
                self._cells.trust(plan.length)
            return plan

        return self.guarded(move_and_note)

    def decode(self, tokens: Sequence[int], evaluate: Evaluate | None = None) -> None:
        """Append `tokens` with `evaluate`, which by default is `llm.eval` with any override of a subclass.

        If that raises, every batch that it finished is kept. After a step that the device failed, the context is
        cleared.
        """
        start = len(self.tokens)
        wanted = np.concatenate([self.tokens, as_tokens(tokens)])
        try:
            self.is_decoding = True
            (evaluate or self._handle.llm.eval)(tokens)
        except FailedStepError:
            self.clear()
            raise
        except BaseException:
            # Ctrl-C surfaces just after llama_decode returns, before `Llama` has counted that batch.
            finished = self.memory.length()
            if start <= finished <= len(wanted):
                self.tokens = wanted[:finished]
                self._handle.list_tokens(self.tokens)
            else:
                self.clear()
            raise
        finally:
            self.is_decoding = False
        self.tokens = wanted
        if self.scored_tokens == start:
            self.scored_tokens = len(wanted)

    def evaluate(self, stock_eval: Evaluate, tokens: Sequence[int]) -> None:
        """Run `stock_eval` as a decode of the cache's own, which the watch does not count as the program's."""
        with self._watch.own_calls():
            self._cells.decode_text(self._handle.llm.n_tokens, len(tokens), lambda: stock_eval(tokens))

    def decode_media(self, prompt: Prompt, namespace: str, write_origin: WriteOrigin | None) -> None:
        """Append the image or audio clip that comes next in `prompt`.

        Without a `write_origin`, its encoding is not stored.
        """
        start = len(self.tokens)
        chunk = prompt.media[start]
        encoding = chunk.encode(namespace, write_origin)
        self.check_cells()

        def append() -> RestorePlan:
            chunk.decode(encoding, self._handle.llm.ctx, self.memory.sequence, start)
            return RestorePlan(start + len(chunk.tokens), kept=start)

        self.move_to(prompt.tokens, append)


class CellCount:
    """A check for cells that the program has removed from a sequence or added to it.

    llama.cpp has no call that counts a sequence's cells, but the size of its saved state does, since each cell takes
    the same number of bytes.
    """

    def __init__(self, memory: ContextMemory) -> None:
        self._memory = memory
        self._length = self._bytes = 0
        self._bytes_per_token: float | None = None

    def trust(self, length: int) -> None:
        """Take the sequence as it is now, with `length` positions, as the baseline for later checks."""
        self._length, self._bytes = length, self._size() if length else 0

    def decode_text(self, length: int, count: int, decode: Callable[[], None]) -> None:
        """Run `decode`, which appends `count` tokens to `length`. The first append gives the bytes per token."""
        memory = self._memory
        # Opaque memory need not grow evenly.
        is_measurable = self._bytes_per_token is None and length > 0 and count > 0 and not memory.family.is_opaque
        if is_measurable and memory.length() == length:
            before = self._size()
            decode()
            self._bytes_per_token = (self._size() - before) / count
        else:
            decode()
        if not length:
            self.trust(count)

    def is_as_expected(self, length: int) -> bool:
        """Return whether the state has the size that `length` positions should, or True if that cannot be told yet.

        The sequence becomes the new baseline in either case.
        """
        trusted_length, trusted_bytes = self._length, self._bytes
        self.trust(length)
        if not trusted_length or (length != trusted_length and self._bytes_per_token is None):
            return True
        return self._bytes == trusted_bytes + (length - trusted_length) * (self._bytes_per_token or 0)

    def _size(self) -> int:
        return self._memory.sequence_bytes() - self._memory.window_bytes()


class ContextScope:
    """The adapters and the namespace under which a `Llama`'s own context runs just now.

    These are the model's, except while an `Engine`'s request that names others runs on the `Llama`.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.adapters = model.identities.initial_adapters
        """The adapters that llamakv last applied to the context."""
        self.request_namespace: str | None = None
        """The namespace of the running request. None means that of the model's settings."""

    @property
    def namespace(self) -> str:
        return self.request_namespace or self._model.settings.namespace

    def identity(self, wait: bool = True) -> Identity | None:
        """Return the identity of the context's KV, with whatever the program has set on it through the C API.

        The result is None if the context runs uncached. Without `wait`, it is also None while the weights are hashed.
        """
        identities = self._model.identities
        if not (wait or identities.hash_is_worth_waiting_for):
            return None
        return identities.of_own_context(self.adapters, self.namespace)
