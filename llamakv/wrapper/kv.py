"""`llm.kv`."""

import datetime
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from llama_cpp import Llama

from llamakv.cache.manage.clear import Cleared
from llamakv.cache.manage.directory import CacheDirectory
from llamakv.cache.manage.forget import Forgotten
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.stats import CallStats, Counters
from llamakv.cache.prefix.tokens import NO_TOKENS
from llamakv.cache.store.store import Store
from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.llamacpp.context import StateSize
from llamakv.llamacpp.prompts import Prompt
from llamakv.prompt.messages import Messages
from llamakv.prompt.template import checked_template_settings
from llamakv.reuse.explain import Explanation, HeldPrefix, explain
from llamakv.reuse.order import order
from llamakv.reuse.preview import Preview, Promptable
from llamakv.reuse.warm import warm
from llamakv.settings import ReasoningMode, TemplateSettings
from llamakv.wrapper.call import LlamaCall
from llamakv.wrapper.runner import CallRunner

_Document = TypeVar("_Document")


class KVCache(CacheDirectory):
    """The cache of one wrapped `Llama`."""

    def __init__(self, llm: Llama, runner: CallRunner) -> None:
        self._llm = llm  # Keeps `wrap(Llama(...)).kv` alive.
        self._runner = runner
        self._model = runner.model

    def _open(self) -> Store:
        self.flush()
        return self._model.store

    def _own_counters(self) -> dict[str, Counters]:
        return self._model.cache.counters_by_identity

    @property
    def last(self) -> CallStats | None:
        """The latest call of this thread or task, streamed or not. One that has made none sees anyone's latest."""
        stats = self._runner.last_calls.seen_from_here()
        return stats and replace(stats)

    def flush(self) -> None:
        """Wait until everything computed so far is on disk. `close()` and a normal exit do this too."""
        self._runner.flush()

    def clear(
        self,
        *ids: str,
        model: str | None = None,
        older_than: float | str | None = None,
        to_size: int | str | None = None,
        dry_run: bool = False,
    ) -> Cleared:
        """As `CacheDirectory.clear`. The RAM tier and the context are emptied too."""
        cleared = super().clear(*ids, model=model, older_than=older_than, to_size=to_size, dry_run=dry_run)
        if not dry_run:
            is_everything = (ids, model, older_than, to_size) == ((), None, None, None)
            self._drop_held(is_purge=is_everything)
            if is_everything:
                self._model.cache.counters_by_identity.clear()
        return cleared

    def forget(self, text: str, *, dry_run: bool = False) -> Forgotten:
        """As `CacheDirectory.forget`. The RAM tier and the context are emptied too."""
        if self._model.settings.read_only and not dry_run:
            raise LlamaKVError("this Llama's cache is read-only; use llamakv.CacheDirectory().forget to change it")
        # The directory is searched even if this model has its disk tier off.
        forgotten = CacheDirectory(self._open().layout.root).forget(text, dry_run=dry_run)
        if not dry_run:
            self._drop_held(is_purge=True)
        return forgotten

    def _drop_held(self, *, is_purge: bool) -> None:
        self._model.store.drop_held(is_purge=is_purge)
        self._runner.between_calls(self._runner.forget_context)

    def warm(
        self,
        prompt: Promptable | os.PathLike[str],
        pin: str | None = None,
        *,
        add: bool = False,
        continued: bool = False,
        should_stop: Callable[[], bool] | None = None,
        tools: Sequence[Any] | None = None,
        reasoning: ReasoningMode | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        date: datetime.date | None = None,
    ) -> CallStats:
        """Compute and store a prefix ahead of time.

        Args:
            prompt: Text, the `Path` of a text file, token ids or chat messages. Messages that end with the system's or
                the assistant's are rendered as they will be when a user's message follows.
            pin: Keep the prefix from eviction under this name, in place of what the name had.
            add: Add the prefix to the pin, and keep what it had.
            continued: More text will follow in the last message, or in the plain prompt.
            should_stop: Asked about ten times a second. True ends the work early, and keeps what is done.
            tools: As in a chat request.
            reasoning, chat_template_kwargs, chat_template, date: As for `Engine`.
        """
        runner, template = self._runner, self._template(tools, reasoning, chat_template_kwargs, chat_template, date)
        preview = Preview(self._model, _loaded(prompt), template, tools, continued)
        return runner.locked(lambda: warm(preview, _OwnContext(runner, should_stop), pin, add=add))

    def explain(
        self,
        prompt: Promptable | os.PathLike[str],
        *,
        tools: Sequence[Any] | None = None,
        reasoning: ReasoningMode | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        date: datetime.date | None = None,
    ) -> Explanation:
        """What a call with this prompt would reuse, and where it leaves what is stored. Nothing is decoded."""
        runner, template = self._runner, self._template(tools, reasoning, chat_template_kwargs, chat_template, date)
        preview = Preview(self._model, _loaded(prompt), template, tools)
        self.flush()
        runner.between_calls(runner.honour_removals)
        return runner.locked(lambda: explain(preview, runner.scope.identity(), self._held_prefix()))

    def order(
        self,
        documents: Iterable[_Document],
        after: str | Messages = (),
        *,
        separator: str = "\n\n",
        key: Callable[[_Document], str] | None = None,
        continued: bool = False,
        tools: Sequence[Any] | None = None,
        reasoning: ReasoningMode | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        date: datetime.date | None = None,
    ) -> list[_Document]:
        """The documents with the longest run that is cached first, and the others as given. Nothing is decoded.

        Args:
            after: The text or the chat messages before them. They go on in a last message that is the user's, and
                otherwise open a new one.
            separator: What comes between two of them.
            key: Gives a document's text, as the prompt will have it.
            continued: They go on in the last message, whoever's it is.
            tools, reasoning, chat_template_kwargs, chat_template, date: As for `warm`.
        """
        template = self._template(tools, reasoning, chat_template_kwargs, chat_template, date)
        preview = Preview(self._model, after, template, tools, continued)
        runner = self._runner
        return runner.between_calls(lambda: order(preview, runner.scope.identity(False), documents, separator, key))

    def _held_prefix(self) -> HeldPrefix | None:
        live = self._runner.live
        if live is None:
            return None
        live.sync()
        tokens = live.tokens if live.origin == "ours" else NO_TOKENS
        return HeldPrefix(live.memory, tokens, self._model.handle.has_fresh_logits)

    def _template(self, tools: object, *choices: Any) -> TemplateSettings | None:
        """None if nothing says that the prompts will go through an engine, and not the `Llama`'s own handler."""
        names = ("reasoning", "variables", "source", "date")
        given = {name: choice for name, choice in zip(names, choices, strict=True) if choice is not None}
        usual = next(reversed(list(self._runner.engine_templates.values())), None)
        return checked_template_settings(replace(usual or TemplateSettings(), **given)) if given or tools else usual

    def set_adapters(self, adapters: Mapping[StrPath, float]) -> None:
        """Use these LoRA files at these scales from now on, in place of any others. `{}` is none."""
        self._runner.set_adapters(adapters)

    def private(self) -> AbstractContextManager[None]:
        """Calls made inside, on any thread, read the cache and store nothing."""
        return self._model.private()

    @contextmanager
    def progress(self, report: Callable[[int, int], None]) -> Iterator[None]:
        """Inside, `report(done, total)` hears of the prompt tokens that must be decoded, around each batch."""
        prefiller = self._runner.prefiller
        if prefiller is None:
            yield
            return
        before, prefiller.report_progress = prefiller.report_progress, report
        try:
            yield
        finally:
            prefiller.report_progress = before


class _OwnContext:
    """Lets `warm` prefill in the `Llama`'s own context, so that it needs no memory for another."""

    def __init__(self, runner: CallRunner, should_stop: Callable[[], bool] | None) -> None:
        self._runner = runner
        self._should_stop = should_stop

    def identity(self) -> Identity | None:
        self._runner.probe_once()
        return self._runner.scope.identity()

    def measure_state(self) -> StateSize:
        def measure() -> StateSize:
            try:
                return self._runner.model.measure_state()
            finally:
                self._runner.forget_context()

        return self._runner.between_calls(measure)

    def prefill(self, prompt: Prompt, *, is_pinning: bool) -> CallStats:
        runner, prefiller = self._runner, self._runner.prefiller
        assert prefiller
        call = LlamaCall(runner.model.is_private, is_warming=True, is_pinning=is_pinning, should_stop=self._should_stop)
        runner.run(call, lambda: prefiller.prepare(call, prompt, len(prompt.tokens)))
        return replace(call.stats)


def _loaded(prompt: Promptable | os.PathLike[str]) -> Promptable:
    return read_text(Path(prompt)) if isinstance(prompt, os.PathLike) else prompt
