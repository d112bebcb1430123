"""How large a context a prompt gets when nobody has chosen a size, and what to say when it cannot fit.

Turns as messages, and which of them fit in the context.

Dropping a turn changes every position after the system prompt, so what is kept must be decoded again. Turns are
therefore dropped seldom and many at once, and each turn records its cut so that the next one starts from it. A dropped
turn's documents open the next message that stays, so those of the first turn keep their positions.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import llama_cpp

from llamakv.chat.messages import MessageDict, system_messages, user_message
from llamakv.conversations.conversation import Document, Turn, current_documents, message_text
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.prompts import Prompt
from llamakv.model import Model
from llamakv.output.tools import Toolset
from llamakv.prompt.messages import Messages
from llamakv.prompt.render import ChatInput, render_chat
from llamakv.settings import TemplateSettings
from llamakv.units import format_size

# Growing costs a new context and a restore, so it goes in large steps, with this much left for the conversation.
_STEP_TOKENS = 4096
_SMALL_STEP_TOKENS = 256
# The rest is for the cache's own copies, llama.cpp's buffers and other programs.
_MEMORY_SHARE = 1 / 2
_LEAST_COUNTED_TOKENS = 2**18


def _rounded_up(tokens: int, step: int) -> int:
    return tokens + -tokens % step


class ContextSizer:
    def __init__(self, model: Model, *, may_grow: bool) -> None:
        self._model = model
        self._may_grow = may_grow
        self._trained = model.trained_context

    @property
    def most_counted_tokens(self) -> int:
        return max(self._model.context_tokens, self._trained, _LEAST_COUNTED_TOKENS)

    def size_for(self, length: int, at_least: int = 0) -> int:
        """The context for a prompt of this length. It is never smaller than the present one."""
        present = self._model.context_tokens
        wanted = min(max(_rounded_up(length + _STEP_TOKENS, _STEP_TOKENS), at_least), self._trained)
        if not self._may_grow or wanted <= present:
            return present
        sizes = range(present, wanted + 1, _SMALL_STEP_TOKENS)
        return sizes[bisect_left(sizes, True, lo=1, key=lambda size: bool(self._obstacle(size))) - 1]

    def refusal(self, subject: str, length: int) -> LlamaKVError:
        """For a prompt with attachments that is too long even for `size_for` it."""
        if length > self.most_counted_tokens:
            return LlamaKVError(f"{subject} has too many tokens, over {self.most_counted_tokens:,}; attach less")
        size = self.size_for(length)
        problem = f"{subject} has {length:,} tokens, {length - size + 1:,} too many for a context of {size:,}"
        enough = _rounded_up(length + _SMALL_STEP_TOKENS, _SMALL_STEP_TOKENS)
        if length >= self._trained:
            return LlamaKVError(
                f"{problem}; -c {enough} would hold it, but the model was trained for {self._trained:,} at most, "
                "so attach less or choose another model"
            )
        enough = min(enough, self._trained)
        obstacle = self._obstacle(enough) if self._may_grow else None
        return LlamaKVError(f"{problem}; -c {enough} would hold it{f', but {obstacle}' if obstacle else ''}")

    def _obstacle(self, size: int) -> str | None:
        if not self._model.can_resize_context(size):
            return "this model computes differently at that size, so nothing cached so far would be reused"
        if (needed := size * self._bytes_per_token) > self._spare_bytes:
            return f"it needs {format_size(needed)} of memory, where {format_size(self._spare_bytes)} can be spared"
        return None

    @cached_property
    def _spare_bytes(self) -> int:
        import psutil

        # Mapped weights count as available, but every token reads them all.
        available = psutil.virtual_memory().available - llama_cpp.llama_model_size(self._model.llm.model)
        return max(0, int(available * _MEMORY_SHARE))

    @cached_property
    def _bytes_per_token(self) -> int:
        size = self._model.measure_state()
        if self._model.context_params.swa_full:
            return size.bytes_per_token
        return size.bytes_per_token - size.window_bytes_per_token


_KEPT_SHARE = 1 / 3
_MOST_REPLY_SHARE = 1 / 4
_USUAL_REPLY_TOKENS = 1024
_UNCOUNTED = sys.maxsize
_ONLY_OLD_FILES = "(Files that have changed since.)"


class ChatFormat:
    def __init__(
        self, model: Model, settings: Callable[[], TemplateSettings], most_tokens: int, tools: Toolset
    ) -> None:
        self.model = model
        self._tools = tools
        self._settings = settings
        self._most_tokens = most_tokens

    def messages(
        self, system: str | None, history: Sequence[Turn], turn: Turn, cut: int = 0, *, text: str | None = None
    ) -> list[MessageDict]:
        """Return the prompt that asks for the reply to `turn`, without the oldest `cut` turns.

        `text` replaces that of `turn`. Of each file only the latest version is there, since a model that sees two
        answers from either.
        """
        messages, current = system_messages(system), set(map(id, current_documents([*history, turn])))
        followed = {document.name for each in (*history, turn) for document in each.documents if document.path}
        carried: list[Document] = []
        for index, each in enumerate(history):
            if index < cut or not each.is_answered:
                carried += [document for document in each.documents if id(document) in current]
                continue
            # Where no path was recorded, two documents of one name may well be different files.
            documents = [
                document
                for document in each.documents
                if id(document) in current or not (document.path or document.name in followed)
            ]
            asked = message_text(documents, each.user)
            if each.documents and not asked:  # Some templates refuse an empty message.
                asked = _ONLY_OLD_FILES
            reply = {"role": "assistant", "content": each.assistant, "reasoning_content": each.reasoning}
            messages += [user_message(asked, each.images, message_text(carried, "")), reply]
            carried = []
        return [*messages, user_message(turn.text if text is None else text, turn.images, message_text(carried, ""))]

    def count_tokens(self, messages: list[MessageDict]) -> int:
        try:
            return self.render(messages).cells
        except ContextLengthError:
            return _UNCOUNTED

    def render(self, messages: Messages) -> Prompt:
        chat = ChatInput(messages, self._settings(), self._tools, most_tokens=self._most_tokens)
        with self.model.in_use():
            return render_chat(self.model, chat).prompt


class Fitted(NamedTuple):
    context_tokens: int
    dropped_turns: int


def _shortest_turn(documents: Sequence[Document]) -> Turn:
    return Turn("?", documents=list(documents))


def _last_answered(history: Sequence[Turn]) -> Turn | None:
    return next((turn for turn in reversed(history) if turn.is_answered), None)


def last_cut(history: Sequence[Turn], context_tokens: int) -> int:
    last = _last_answered(history)
    return min(last.dropped_turns, len(history)) if last and last.context_tokens == context_tokens else 0


class ContextWindow:
    def __init__(
        self,
        model: Model,
        settings: Callable[[], TemplateSettings],
        *,
        may_grow: bool,
        tools: Sequence[Any] | None = None,
    ) -> None:
        self._sizer = ContextSizer(model, may_grow=may_grow)
        self.template = ChatFormat(model, settings, self._sizer.most_counted_tokens, Toolset.of(tools))

    def fit(self, system: str | None, history: Sequence[Turn], turn: Turn, reply_tokens: int | None = None) -> Fitted:
        """The context that the turn needs, and how many turns must go to make room in that."""

        def length(cut: int, last: Turn = turn) -> int:
            return self.template.count_tokens(self.template.messages(system, history, last, cut))

        size = self._size_for(system, history, turn, "the prompt")
        end, cut = len(history), last_cut(history, size)
        if cut < end:
            shortest = _shortest_turn(turn.documents)
            fixed = length(end, shortest)
            room = size - fixed
            limit = size - max(1, min(reply_tokens or _USUAL_REPLY_TOKENS, int(room * _MOST_REPLY_SHARE)))
            if length(cut) > limit:
                # Measured without the new message, so that the cut can be prepared while the user types it.
                kept = fixed + room * _KEPT_SHARE
                cut = bisect_left(range(end - 1), True, lo=cut, key=lambda at: length(at, shortest) <= kept)
                cut = bisect_left(range(end), True, lo=cut, key=lambda at: length(at) <= limit)
        return Fitted(size, cut)

    def size_for(self, system: str | None, history: Sequence[Turn] = (), documents: Sequence[Document] = ()) -> int:
        """The context for all that no cut can drop, before there is a question. It raises if there is none."""
        return self._size_for(system, history, _shortest_turn(documents), "the system prompt")

    def _size_for(self, system: str | None, history: Sequence[Turn], turn: Turn, subject: str) -> int:
        length = self.template.count_tokens(self.template.messages(system, history, turn, len(history)))
        size, last = self.template.model.context_tokens, _last_answered(history)
        has_documents = any(each.documents for each in (*history, turn))
        earlier = last.context_tokens if last else 0
        if length != _UNCOUNTED and (has_documents or length >= size or earlier > size):
            size = self._sizer.size_for(length, at_least=earlier)
        if length < size:
            return size
        if has_documents:
            raise self._sizer.refusal("with what is attached, the prompt", length)
        count = "too many" if length == _UNCOUNTED else f"{length:,}"
        raise LlamaKVError(f"{subject} has {count} tokens and the context holds {size:,}; shorten it or raise -c")
