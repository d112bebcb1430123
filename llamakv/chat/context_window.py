"""Makes a chat's prompt fit: grows the context for what is attached, and leaves out the oldest turns.

Cutting a turn shifts every position after the system prompt, so what is kept must be prefilled again. Turns are
therefore cut seldom and many at once, and each turn records its cut so that the next one starts from it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from llamakv.chat.prompts import UNCOUNTED, PromptWriter
from llamakv.conversations.conversation import Document, Turn, current_documents
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.fit import gpus
from llamakv.model import Model
from llamakv.process import available_memory
from llamakv.settings import MOST_CONTEXT_TOKENS, ModelSettings
from llamakv.units import format_size

# Growing costs a new context and a restore, so it goes in large steps, with this much left for the conversation.
_STEP_TOKENS = 4096
_SMALL_STEP_TOKENS = 256
# These are shares of the room that the system prompt and the documents leave: for the turns that a cut keeps, and at
# most for the reply.
_KEPT_SHARE = 1 / 3
_MOST_REPLY_SHARE = 1 / 4
_USUAL_REPLY_TOKENS = 1024
_LISTED_FILES = 5


class Fit(NamedTuple):
    """The size of a turn's context, and how many of the oldest turns its prompt leaves out."""

    context_tokens: int
    cut: int


class GpuFullError(LlamaKVError):
    """The prompt needs a context of this size, for which some of the model's layers would have to leave the GPUs."""

    def __init__(self, context_tokens: int) -> None:
        super().__init__(f"a context of {context_tokens:,} tokens does not fit beside the layers on the GPU")
        self.context_tokens = context_tokens


class ContextWindow:
    """Chooses the `Fit` of each turn on one model. The context never shrinks, and grows only if no -c was given.

    Nothing is changed here: the caller resizes the model's context. One that `may_reload` the model with fewer layers
    on the GPUs gets a `GpuFullError` where that would help.
    """

    def __init__(self, model: Model, settings: ModelSettings, *, may_reload: bool = False) -> None:
        self._model = model
        self.may_grow = settings.context_tokens is None
        self._fits_layers = settings.gpu_layers is None and model.modelfile.gpu_layers is None
        # In exact mode, results depend on where each layer runs, so that is never left to the size of a file.
        self._may_reload = may_reload and self._fits_layers and not model.is_exact
        self._ceiling = MOST_CONTEXT_TOKENS

    def note_failure(self, size: int) -> None:
        """Grow less far from now on, since llama.cpp could not make a context of this size."""
        self._ceiling = size - max(_SMALL_STEP_TOKENS, (size - self._model.context_tokens) // 4)

    def fit(self, writer: PromptWriter, turn: Turn, reply_tokens: int | None, length: int = UNCOUNTED) -> Fit:
        """Return the context and the cut that `turn` needs. Raise `LlamaKVError` if no cut makes it fit.

        `length` is that of the prompt with the previous cut in the present context, if the caller has rendered that.
        It usually shows that nothing must change, and then nothing is rendered here.
        """
        size = present = self._model.context_tokens
        # `size_for` goes by a part of the prompt, so it cannot ask for more than the whole prompt would.
        if length >= present or self._wanted_size(writer, turn, length) > present:
            size = self.size_for(writer, turn)
        cut = previous_cut(writer.history, size)
        reply_tokens = reply_tokens or _USUAL_REPLY_TOKENS
        # `_next_cut` never keeps more room than this for the reply.
        surely_fits = size == present and length <= size - min(reply_tokens, size * _MOST_REPLY_SHARE)
        if not surely_fits and cut < len(writer.history):
            cut = _next_cut(writer, turn, size, cut, reply_tokens)
        return Fit(size, cut)

    def size_before_question(self, writer: PromptWriter, documents: Sequence[Document] = ()) -> int:
        """Return `size_for` a turn that attaches these documents, and whose question is not known yet."""
        return self.size_for(writer, shortest_turn(documents), "the system prompt")

    def size_for(self, writer: PromptWriter, turn: Turn, subject: str = "the prompt") -> int:
        """Return the size of context for what no cut can drop: the system prompt, all documents, and `turn`.

        Raise `LlamaKVError` if the context cannot get that large. Without documents, the error blames `subject`.
        """
        length = writer.count_tokens(turn, len(writer.history))
        size = self._model.context_tokens
        if length != UNCOUNTED:
            sizes = range(size, self._wanted_size(writer, turn, length) + 1, _SMALL_STEP_TOKENS)
            first_blocked = bisect_left(sizes, True, lo=1, key=lambda each: self._obstacle(each) is not None)
            size = sizes[first_blocked - 1]
            if size < min(length + _SMALL_STEP_TOKENS, sizes[-1]) and length < sizes[-1]:
                self._ask_for_fewer_layers(sizes[-1])
        if length < size:
            return size
        if not _has_documents(writer, turn):
            count = "too many" if length == UNCOUNTED else f"{length:,}"
            raise LlamaKVError(f"{subject} has {count} tokens and the context holds {size:,}; shorten it or raise -c")
        opening = "with what is attached, the prompt has"
        other_ways = _other_ways(writer, turn)
        if length > writer.most_counted_tokens:
            raise LlamaKVError(f"{opening} too many tokens, over {writer.most_counted_tokens:,}. {other_ways}")
        excess = f"{length - size + 1:,} too many for a context of {size:,}"
        raise LlamaKVError(f"{opening} {length:,} tokens, {excess}; {self._remedy(length)}. {other_ways}")

    def _ask_for_fewer_layers(self, size: int) -> None:
        """Raise `GpuFullError` if only the GPUs' memory stands against this size, and the RAM can take the excess."""
        model = self._model
        if not (self._may_reload and model.llm.model_params.n_gpu_layers and gpus()):
            return
        excess = size * self._bytes_per_token - self._spare_bytes
        if model.can_resize_context(size) and excess <= available_memory() / 2:
            raise GpuFullError(size)

    def _wanted_size(self, writer: PromptWriter, turn: Turn, length: int) -> int:
        """Return the size for a prompt of this length, if memory were no limit.

        The context grows for documents, for a prompt that does not fit at all, and back to the conversation's size.
        """
        present, previous = self._model.context_tokens, previous_size(writer.history)
        has_reason = _has_documents(writer, turn) or length >= present or previous > present
        if not (self.may_grow and has_reason):
            return present
        wanted = max(_rounded_up(length + _STEP_TOKENS, _STEP_TOKENS), previous)
        return max(present, min(wanted, self._model.trained_context))

    def _remedy(self, length: int) -> str:
        """Say which -c would hold a prompt of this length, and what speaks against that."""
        most = self._model.trained_context
        enough = _rounded_up(length + _SMALL_STEP_TOKENS, _SMALL_STEP_TOKENS)
        obstacle: str | None = f"the model was trained for {most:,} at most, so attach less or choose another model"
        if length < most:
            enough = min(enough, most)
            obstacle = self._obstacle(enough) if self.may_grow else None
        return f"-c {enough} would hold it, but {obstacle}" if obstacle else f"-c {enough} would hold it"

    def _obstacle(self, size: int) -> str | None:
        """Say why the context should not grow to this size. None means that it may."""
        if not self._model.can_resize_context(size):
            return "this model computes differently at that size, so nothing cached so far would be reused"
        if size > self._ceiling:
            return "there was no memory for a context of about that size"
        needed = size * self._bytes_per_token
        if needed > self._spare_bytes:
            lack = f"it needs {format_size(needed)} of memory, where {format_size(self._spare_bytes)} can be spared"
            return f"{lack}, so some layers would leave the GPU" if self._fits_layers and gpus() else lack
        return None

    @cached_property
    def _spare_bytes(self) -> int:
        """The memory that a context may take. A present one is freed before the next is made."""
        present = self._model.context_tokens * self._bytes_per_token if self._model.has_open_context else 0
        return self._model.spare_memory() + present

    @cached_property
    def _bytes_per_token(self) -> int:
        """The KV that each further token of context takes. Sliding-window layers stay as they are, unless kept full."""
        size = self._model.measure_state()
        if self._model.context_params.swa_full:
            return size.bytes_per_token
        return size.bytes_per_token - size.window_bytes_per_token


def _other_ways(writer: PromptWriter, turn: Turn) -> str:
    """Say what to do about documents that do not fit, and list the largest files with their tokens."""
    in_parts = "`chat --in-parts` asks about one part at a time"
    files = [document for document in current_documents([*writer.history, turn]) if document.name]
    if len(files) < 2:
        return in_parts
    alone = replace(writer, system=None, history=())
    overhead = alone.count_tokens(shortest_turn([]), 0)
    # Tokens follow characters only roughly, so more files are counted than are listed.
    longest = sorted(files, key=lambda file: -len(file.text))[: 4 * _LISTED_FILES]
    counts = {file.name: alone.count_tokens(shortest_turn([file]), 0) - overhead for file in longest}
    most = writer.most_counted_tokens
    largest = ", ".join(
        f"{name} ({count:,} tokens)" if count <= most else f"{name} (over {most:,} tokens)"
        for name, count in sorted(counts.items(), key=lambda each: -each[1])[:_LISTED_FILES]
    )
    return f"The largest files are {largest}; --exclude GLOB leaves some out, and {in_parts}"


def _next_cut(writer: PromptWriter, turn: Turn, size: int, cut: int, reply_tokens: int) -> int:
    """Return `cut` if that leaves room for the reply, and otherwise a much later cut, which lasts for many turns."""
    end, shortest = len(writer.history), shortest_turn(turn.documents)
    fixed = writer.count_tokens(shortest, end)
    room = size - fixed
    limit = size - max(1, min(reply_tokens, int(room * _MOST_REPLY_SHARE)))
    if writer.count_tokens(turn, cut) <= limit:
        return cut
    # The first search goes without the new message, so that its result can be prefilled while the user types, and it
    # keeps the latest turn. The second cuts further if the message is too long for that.
    kept = fixed + room * _KEPT_SHARE
    cut = bisect_left(range(end - 1), True, lo=cut, key=lambda at: writer.count_tokens(shortest, at) <= kept)
    return bisect_left(range(end), True, lo=cut, key=lambda at: writer.count_tokens(turn, at) <= limit)


def previous_cut(history: Sequence[Turn], context_tokens: int) -> int:
    """Return the cut of the last answered turn. In a context of another size, the cut is chosen afresh from 0."""
    last = _last_answered(history)
    if last is None or last.context_tokens != context_tokens:
        return 0
    return min(last.dropped_turns, len(history))


def previous_size(history: Sequence[Turn]) -> int:
    """Return the size of context that the last answered turn had, or 0."""
    last = _last_answered(history)
    return last.context_tokens if last else 0


def shortest_turn(documents: Sequence[Document], images: Sequence[str] = ()) -> Turn:
    """Return a stand-in for a turn that is not typed yet. It asks "?", since some templates refuse an empty message."""
    return Turn("?", images=list(images), documents=list(documents))


def _last_answered(history: Sequence[Turn]) -> Turn | None:
    return next((turn for turn in reversed(history) if turn.is_answered), None)


def _has_documents(writer: PromptWriter, turn: Turn) -> bool:
    return any(each.documents for each in (*writer.history, turn))


def _rounded_up(tokens: int, step: int) -> int:
    return tokens + -tokens % step
