"""The work of `llamakv warm` and `llamakv explain`: both pass the prompt that `chat` would send to `reuse`."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llamakv.cache.prefix.stats import CallStats
from llamakv.chat.context_window import ContextWindow
from llamakv.chat.files import document_text, listed, read_files
from llamakv.chat.prompts import FileOrder, PromptWriter
from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, Document, Turn
from llamakv.documents.text import read_text
from llamakv.engine.scheduler import STEP_SECONDS, Scheduler
from llamakv.errors import LlamaKVError
from llamakv.loader import load_model
from llamakv.output.tools import Toolset
from llamakv.reuse.explain import Explanation, explain
from llamakv.reuse.preview import Preview
from llamakv.reuse.warm import EngineWarmContext, check_on_disk, warm
from llamakv.settings import CacheSettings, ModelSettings, PromptSource

ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""Opens a bar for a label and a number of tokens. It yields a function that takes how many of those are done."""


def turns_to_warm(files: Sequence[Path], patterns: Sequence[str], encoding: str | None) -> list[tuple[str, Turn]]:
    """Read the files, and return a label and a turn without a question for each prompt to warm.

    All that `patterns` name makes one prompt, as with -f. Each of `files` makes one of its own, as if it were piped.
    """
    if attached := read_files(patterns, encoding):
        if files:
            raise LlamaKVError(f"{files[0]} has no -f before it; put a glob after -f in quotes, or warm FILES apart")
        return [(listed(patterns), Turn("", documents=attached))]
    turns = []
    for path in files:
        if os.path.isdir(path):
            raise LlamaKVError(f"{path} is a folder; put -f before it to warm its files as one prompt")
        text = document_text(read_text(path, encoding))
        if not text:
            raise LlamaKVError(f"{path} is empty; there is nothing in it to warm")
        turns.append((str(path), Turn("", documents=[Document(None, text)])))
    return turns or [("system prompt", Turn(""))]


@dataclass(frozen=True)
class ChatSetup:
    """All that decides the prompt of a chat's first turn, apart from the turn itself."""

    settings: ModelSettings
    cache: CacheSettings
    system: str | None
    tools: list[Any] | None

    def warm(
        self, turns: Sequence[tuple[str, Turn]], progress_bar: ProgressBar, pin: str | None, *, add: bool
    ) -> list[tuple[str, CallStats]]:
        """Load the model, and store each labelled turn's prompt up to its question. Return the figures by label.

        With `pin`, the prompts are pinned under that name, in place of what it had unless `add` is set. Raise
        `LlamaKVError` unless all of them are on disk in the end.
        """
        # No reply follows, and for speculative decoding a hybrid model would keep copies of its state.
        with closing(load_model(self.settings, replace(self.cache, drafts=False))) as model:
            # Elsewhere a disk that refuses is only a warning, but here storing is the whole job.
            model.store.transact(lambda transaction: None)
            writer = PromptWriter(model, self.settings.template, self.system, tools=Toolset.of(self.tools))
            window = ContextWindow(model, self.settings)
            for _, turn in turns:
                if window.may_grow or any(document.name for document in turn.documents):
                    model.resize_context(window.size_before_question(writer, turn.documents))
            prompts, reports = [], []
            with closing(Scheduler(model, 1, step_seconds=STEP_SECONDS)) as scheduler:
                for label, given in turns:
                    order = FileOrder(writer, given)
                    turn = order.ordered()
                    preview = self._preview(writer, turn, continued=True)
                    source = PromptSource("files", label if turn.documents else "")
                    with progress_bar(label, len(preview.rendered.tokens)) as report:
                        context = EngineWarmContext(model, scheduler, source, order.branches(turn.documents), report)
                        reports.append((label, warm(preview, context, pin, add=add)))
                    prompts.append(preview.rendered)
                    add = True  # The later prompts join the first in its pin.
            for prompt in prompts:
                check_on_disk(model, prompt)
        return reports

    def explain(self, turn: Turn) -> Explanation:
        """Load the model, and work out how much of this turn's prompt would be reused. Nothing is prefilled."""
        with closing(load_model(self.settings, self.cache)) as model:
            # Chat's context may grow this far. No context is made here, so memory is no limit.
            largest = max(model.context_tokens, model.trained_context)
            if self.settings.context_tokens is None and model.can_resize_context(largest):
                model.resize_context(largest)
            writer = PromptWriter(model, self.settings.template, self.system, tools=Toolset.of(self.tools))
            if turn.documents:  # This raises as chat does, if they cannot fit.
                window = ContextWindow(model, replace(self.settings, context_tokens=model.context_tokens))
                window.size_before_question(writer, turn.documents)
            return explain(self._preview(writer, FileOrder(writer, turn).ordered(), continued=False), model.identity())

    def _preview(self, writer: PromptWriter, turn: Turn, *, continued: bool) -> Preview:
        """Return the prompt of `turn`. With `continued`, a question will follow its documents."""
        text = turn.text + DOCUMENT_SEPARATOR if continued and turn.text else turn.text
        messages = writer.messages(turn, text=text)
        if self.system and not (text or turn.images):
            return Preview(writer.model, messages[:-1], writer.template, self.tools)
        return Preview(writer.model, messages, writer.template, self.tools, continued=continued)
