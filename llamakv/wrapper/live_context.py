"""What a `Llama`'s context really holds, and whether the cache can vouch for it.

Noticing cells that were removed or added behind the cache's back.

llama.cpp does not count a sequence's cells for us, but the size of its saved state does: each takes the same bytes.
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

ContextOrigin = Literal["ours", "loaded", "unknown", "stale"]
"""Where the context's KV came from. Only "ours" is ever saved.

"loaded" has true tokens from an unknown model, and "unknown" has not even those. "stale" was computed before the
program changed the context's adapters or positions, so it serves only a call that asks to continue it.
"""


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
        if not (wait or identities.is_worth_waiting_for):
            return None
        return identities.of_own_context(self.adapters, self.namespace)


class LiveContext:
    def __init__(self, handle: LlamaHandle, memory: SoleMemory | SharedMemory) -> None:
        self.memory = memory
        self.tokens = NO_TOKENS
        self.unchecked: deque[int] = deque()
        """A draft's tokens, which the context holds after `tokens`. All but generation drops them first."""
        self.origin: ContextOrigin = "ours"
        self.scored = 0
        """How many leading rows of `Llama.scores` were really computed."""
        self.restored = 0
        """How many leading tokens were loaded from the store into an empty context."""
        self.holds_private_tokens = False
        self.is_decoding = False
        self._is_unsettled = False
        self._handle = handle
        self._batch: tuple[ExactPadding | None, Batch] | None = None
        self._cells = CellCount(memory)
        self._watch = watch_of(handle.llm.ctx)
        self._known_calls = self._watch.counts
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
        """Take the `Llama`'s word for its tokens."""
        self.tokens, self.origin, self.scored = self._handle.listed_tokens(), origin, 0
        self._known_calls = self._watch.counts

    def clear(self) -> None:
        self._is_unsettled = True
        self.unchecked.clear()
        self._handle.list_tokens(NO_TOKENS)
        self.tokens, self.origin, self.scored, self.holds_private_tokens = NO_TOKENS, "ours", 0, False
        self.restored = 0
        self.memory.clear()
        self._cells.trust(0)
        self._known_calls = self._watch.counts
        self._is_unsettled = False

    def abandon(self) -> None:
        """Whatever was going on in the context will never finish."""
        self._is_unsettled = True

    @property
    def can_be_saved(self) -> bool:
        return self.origin == "ours" and not self._is_unsettled and self._watch.counts == self._known_calls

    def sync(self) -> None:
        """Catch up with whatever was done to the `Llama` or its context behind the cache's back."""
        self.drop_unchecked()
        listed, known = self._handle.listed_tokens(), self.tokens
        expected = known.clip(0) if self.origin == "ours" else known
        if self._is_unsettled or not len(listed):
            self.clear()
        elif self._was_only_reconfigured() and np.array_equal(listed, expected):
            self.adopt("loaded" if self.origin == "loaded" else "stale")
        elif not (np.array_equal(listed, expected[: len(listed)]) and self._has_its_cells()):
            self.adopt("unknown")
        elif len(listed) < len(known):
            self.follow_rewind()
            self._cells.trust(len(self.tokens))

    def check_cells(self) -> None:
        """For the middle of a call, where a subclass, a callback or a stream's reader may have edited the context."""
        self.drop_unchecked()
        if self.origin == "ours" and not self._has_its_cells():
            self.origin = "unknown"

    def accept(self, token: int, logits: Logits) -> None:
        """Of a token whose cell the context has already."""
        self.tokens = np.append(self.tokens, token)
        self._handle.list_decoded(self.tokens[-1:], logits)

    def drop_unchecked(self) -> None:
        if self.unchecked:
            if self.memory.length() != len(self.tokens) + len(self.unchecked):
                self.origin = "unknown"
            self.memory.take_back(len(self.tokens))
            self.unchecked.clear()

    def _was_only_reconfigured(self) -> bool:
        """Whether the program has changed the context through the C API, and has put nothing new into it."""
        now, known = self._watch.counts, self._known_calls
        return now != known and now._replace(changes=known.changes) == known

    def _has_its_cells(self) -> bool:
        """A shorter sequence may have lost its end or had its middle shifted out, and nothing tells which."""
        tokens = self.tokens
        if self._watch.counts != self._known_calls:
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
        """The context's tokens, if someone else has just decoded `prompt` into it."""
        if len(prompt) != self._handle.llm.n_tokens or not self._handle.has_fresh_logits:
            return None
        self.sync()
        return self.tokens if self.origin == "unknown" and self.tokens.tolist() == prompt else None

    def load(self, load_state: Callable[[], None]) -> None:
        def load_and_adopt() -> None:
            load_state()
            self.adopt("loaded")

        self.guarded(load_and_adopt)

    def rescore(self) -> None:
        """Decode the tokens again, for their logits. Media and foreign states cannot be."""
        tokens, was_private = self.tokens, self.holds_private_tokens
        if self.origin == "ours" and not (tokens < 0).any():
            self.clear()
            self.holds_private_tokens = was_private
            self.decode(tokens.tolist())

    def follow_rewind(self) -> None:
        """`n_tokens` was lowered: by the user, or because a draft was rejected."""
        length = self._handle.llm.n_tokens
        if self.memory.family.rewinds and self.memory.can_rewind(length) and edge_after(self.tokens, length) == length:
            self.memory.cut(length)
            self.tokens, self.scored = self.tokens[:length], min(self.scored, length)
            self.restored = min(self.restored, length)
        else:
            self.adopt("unknown")

    def keeps_foreign_state(self, prompt: Tokens, limit: int, *, continues: bool) -> bool:
        """Rewind a state that is not ours to go on with `prompt`, as a plain `Llama` would, or else drop it."""
        if self.origin == "ours":
            return False
        length, held = reusable_length(self.memory, self.tokens, prompt, limit), len(self.tokens)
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
        """Run something that relabels cells. Half of that leaves the context in no known state."""
        try:
            self._is_unsettled = True
            with self._watch.own_calls():
                result = action()
        except BaseException:
            self.clear()
            raise
        self._is_unsettled = False
        return result

    def move_to(self, prompt: Tokens, move: Callable[[], RestorePlan]) -> RestorePlan:
        """Run something that leaves the context holding a prefix of `prompt`."""

        def move_and_note() -> RestorePlan:
            plan = move()
            self.restored = min(self.restored, plan.kept)
            if not plan.kept == plan.length == len(self.tokens):
                self.tokens, self.scored = prompt[: plan.length], min(self.scored, plan.kept)
                self._handle.list_tokens(self.tokens)
                self._cells.trust(plan.length)
            return plan

        return self.guarded(move_and_note)

    def decode(self, tokens: Sequence[int], evaluate: Evaluate | None = None) -> None:
        """Append `tokens` through the `Llama`'s own `eval`, keeping every batch that finishes."""
        start, wanted = len(self.tokens), np.concatenate([self.tokens, as_tokens(tokens)])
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
        self.scored = len(wanted) if self.scored == start else self.scored

    def evaluate(self, stock_eval: Evaluate, tokens: Sequence[int]) -> None:
        with self._watch.own_calls():
            self._cells.decode_text(self._handle.llm.n_tokens, len(tokens), lambda: stock_eval(tokens))

    def decode_media(self, prompt: Prompt, namespace: str, writer: WriteOrigin | None) -> None:
        start = len(self.tokens)
        chunk = prompt.media[start]
        encoding = chunk.encode(namespace, writer)
        self.check_cells()

        def append() -> RestorePlan:
            chunk.decode(encoding, self._handle.llm.ctx, self.memory.sequence, start)
            return RestorePlan(start + len(chunk.tokens), kept=start)

        self.move_to(prompt.tokens, append)


class CellCount:
    def __init__(self, memory: ContextMemory) -> None:
        self._memory = memory
        self._length = self._bytes = 0
        self._bytes_per_token: float | None = None

    def trust(self, length: int) -> None:
        """The sequence is known to be sound now, with `length` positions."""
        self._length, self._bytes = length, self._size() if length else 0

    def decode_text(self, length: int, count: int, decode: Callable[[], None]) -> None:
        """Run a decode of `count` tokens after `length`. The first ones show how the size grows."""
        # Unfamiliar memory need not grow evenly.
        is_measured = self._bytes_per_token is None and length and count and not self._memory.family.is_opaque
        is_measured = is_measured and self._memory.length() == length
        before = self._size() if is_measured else 0
        decode()
        if is_measured:
            self._bytes_per_token = (self._size() - before) / count
        elif not length:
            self.trust(count)

    def is_as_expected(self, length: int) -> bool:
        trusted_length, trusted_bytes = self._length, self._bytes
        self.trust(length)
        if not trusted_length or (length != trusted_length and self._bytes_per_token is None):
            return True
        return self._bytes == trusted_bytes + (length - trusted_length) * (self._bytes_per_token or 0)

    def _size(self) -> int:
        return self._memory.sequence_bytes() - self._memory.window_bytes()
