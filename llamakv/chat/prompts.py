"""Builds the prompt of a chat turn. `chat`, `warm` and `explain` all do that here, so that their tokens agree.

A `cut` is the number of oldest turns that a prompt leaves out. `context_window` chooses it.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, Document, Turn, current_documents, message_text
from llamakv.errors import ContextLengthError
from llamakv.llamacpp.prompts import Prompt
from llamakv.model import Model
from llamakv.output.tools import Toolset
from llamakv.prompt.messages import Messages
from llamakv.prompt.render import ChatInput, render_chat
from llamakv.reuse.order import DocumentPrompts
from llamakv.settings import TemplateSettings

UNCOUNTED = sys.maxsize
"""The length of a prompt that is so long that counting gave up."""
_LEAST_COUNTED_TOKENS = 2**18
_ONLY_OLD_FILES = "(Files that have changed since.)"
# A checkpoint is tens of MB on a real model. The last files get them, since those changed last and will change again.
_MOST_CHECKPOINTS = 32

MessageDict = dict[str, Any]


@dataclass(frozen=True)
class PromptWriter:
    """Writes the prompt of any turn that follows this system prompt and this history."""

    model: Model
    template: TemplateSettings
    system: str | None
    history: Sequence[Turn] = ()
    tools: Toolset = field(default_factory=Toolset)

    @property
    def most_counted_tokens(self) -> int:
        """Where counting may give up. This lies far past the context, so that an error can say which -c would do."""
        return max(self.model.context_tokens, self.model.trained_context, _LEAST_COUNTED_TOKENS)

    def messages(self, turn: Turn, cut: int = 0, *, text: str | None = None) -> list[MessageDict]:
        """Return the messages that ask for the reply to `turn`. `text`, if given, replaces the turn's own.

        Turns that are cut or were never answered are left out, but their documents move to the start of the next
        message that stays, so those of the first turn keep their positions. Only the latest version of each file is
        included, since a model that sees two versions answers from either.
        """
        turns = [*self.history, turn]
        current = {id(document) for document in current_documents(turns)}
        names_with_path = {document.name for each in turns for document in each.documents if document.path}

        def stays_in_its_turn(document: Document) -> bool:
            # Where no path was recorded, two documents of one name may well be different files.
            return id(document) in current or not (document.path or document.name in names_with_path)

        messages = [{"role": "system", "content": self.system}] if self.system else []
        carried: list[Document] = []
        for index, past in enumerate(self.history):
            if index < cut or not past.is_answered:
                carried += [document for document in past.documents if id(document) in current]
                continue
            asked = message_text(list(filter(stays_in_its_turn, past.documents)), past.user)
            if past.documents and not asked:  # Some templates refuse an empty message.
                asked = _ONLY_OLD_FILES
            reply: MessageDict = {"role": "assistant", "content": past.assistant, "reasoning_content": past.reasoning}
            messages += [user_message(asked, past.images, carried), reply]
            carried = []
        return [*messages, user_message(turn.text if text is None else text, turn.images, carried)]

    def count_tokens(self, turn: Turn, cut: int) -> int:
        """Render the prompt of `turn`, and return how many KV cells it takes, or `UNCOUNTED`."""
        try:
            return self.render(self.messages(turn, cut)).cells
        except ContextLengthError:
            return UNCOUNTED

    def render(self, messages: Messages) -> Prompt:
        """Apply the chat template and tokenize. The result need not fit in the context."""
        chat = ChatInput(messages, self.template, self.tools, most_tokens=self.most_counted_tokens)
        with self.model.in_use():
            return render_chat(self.model, chat).prompt


@dataclass(frozen=True)
class FileOrder:
    """Orders the files of one turn so that the most KV is reused, and finds where later prompts will branch off."""

    writer: PromptWriter
    turn: Turn
    cut: int = 0
    namespace: str | None = None
    """Where to look for cached files. None means the model's own namespace."""

    def ordered(self) -> Turn:
        """Return the turn with its documents in order.

        First comes the longest run of files that is cached, then the other files from the oldest modification time to
        the newest, and then piped text.
        """
        model, documents = self.writer.model, self.turn.documents
        files = sorted((each for each in documents if each.name), key=lambda file: file.changed_at)
        if len(files) < 2:
            return self.turn
        if model.is_exact:  # In exact mode, the prompt must not depend on the cache or on clocks.
            files.sort(key=lambda file: file.name or "")
        else:
            identity = model.identity(wait=False, namespace=self.namespace)
            order = self._prompts.cached_first(model, identity, [file.text for file in files])
            files = [files[index] for index in order]
        piped = [each for each in documents if not each.name]
        return replace(self.turn, documents=files + piped)

    def branches(self, documents: Sequence[Document]) -> tuple[int, ...]:
        """Return the token position at which each of the turn's documents ends, if they come in this order.

        The engine stores a checkpoint at each, so that an edit of one file keeps the KV of those before it. A model
        that can rewind its KV needs none.
        """
        family = self.writer.model.family
        if not documents or family is None or family.rewinds:
            return ()
        ends = self._prompts.ends([document.text for document in documents])
        return tuple(ends[-_MOST_CHECKPOINTS:])

    @cached_property
    def _prompts(self) -> DocumentPrompts:
        writer, turn, cut = self.writer, self.turn, self.cut
        return DocumentPrompts(
            lambda text: writer.render(writer.messages(turn, cut, text=text)).tokens,
            lambda text: writer.render([user_message(text)]).tokens,
            DOCUMENT_SEPARATOR,
        )


def user_message(text: str, image_urls: Sequence[str] = (), carried: Sequence[Document] = ()) -> MessageDict:
    """Return a user's message: the documents `carried` over from turns that are left out, the images, and the text.

    In this order, another question reuses the KV of the documents and the images.
    """
    lead = message_text(carried, "")
    if lead:
        lead += DOCUMENT_SEPARATOR
    if not image_urls:
        return {"role": "user", "content": lead + text}
    parts: list[dict[str, Any]] = [{"type": "text", "text": lead}] if lead else []
    parts += [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
