"""`llm.kv`, through which a program inspects and manages the cache of a wrapped `Llama`."""

import datetime
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from llama_cpp import Llama

from llamakv.cache.manage.clear import Cleared
from llamakv.cache.manage.forget import Forgotten
from llamakv.cache.manage.pins import PinTarget
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.stats import CallStats, Counters
from llamakv.cache.prefix.tokens import NO_TOKENS
from llamakv.cache.store.store import Store
from llamakv.directory import CacheDirectory
from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath
from llamakv.llamacpp.context import StateSize
from llamakv.llamacpp.prompts import Prompt
from llamakv.output.tools import Toolset, is_in_usual_order
from llamakv.prompt.messages import Messages
from llamakv.prompt.template import checked_template_settings
from llamakv.reuse.explain import Explanation, HeldPrefix, explain
from llamakv.reuse.order import order
from llamakv.reuse.preview import Preview, Promptable
from llamakv.reuse.warm import recipe_of, warm
from llamakv.settings import ReasoningMode, TemplateSettings
from llamakv.wrapper.call import LlamaCall
from llamakv.wrapper.runner import CallRunner

_Document = TypeVar("_Document")


class KVCache(CacheDirectory):
    """The cache of one wrapped `Llama`, which `llm.kv` gives.

    - `last` and `explain` tell what a call has reused, or would reuse.
    - `warm` and `order` prepare for later hits.
    - `set_adapters`, `private` and `progress` change how calls run.
    - `stats`, `ls`, `clear`, `forget`, `verify`, `budget` and the methods for pins manage the directory, which other
      models and processes may share.
    """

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
        """The tokens and times of this thread's or task's latest call, streamed or not. None before the first call.

        `cached_tokens` is the part of `prompt_tokens` that skipped prefill. A thread or task that has made no call sees
        anyone's latest. The result is a copy, so read `last` again to follow a stream.
        """
        stats = self._runner.last_calls.seen_from_here()
        return replace(stats) if stats else None

    def flush(self) -> None:
        """Wait until everything computed so far is on disk. `llm.close()` and a normal exit do this too."""
        self._runner.flush()

    def clear(
        self,
        *ids: str,
        model: str | None = None,
        older_than: float | str | None = None,
        to_size: int | str | None = None,
        dry_run: bool = False,
    ) -> Cleared:
        """Remove all entries but pinned ones from the directory, or only some, and return what went.

        This `Llama`'s RAM tier and its context are emptied in either case.

        Args:
            ids: Remove only the lines of `ls` that have these ids, with their branches.
            model: Remove only this model's entries. Give its file name, or the id that `stats` shows.
            older_than: Remove only entries that were unused for this long: seconds, or text such as "30d".
            to_size: Evict until the directory takes at most this much.
            dry_run: Only report what would go.
        """
        cleared = super().clear(*ids, model=model, older_than=older_than, to_size=to_size, dry_run=dry_run)
        if not dry_run:
            is_everything = (ids, model, older_than, to_size) == ((), None, None, None)
            self._drop_held(is_purge=is_everything)
            if is_everything:
                self._model.cache.counters_by_identity.clear()
        return cleared

    def forget(self, text: str, *, dry_run: bool = False) -> Forgotten:
        """Remove a text, and all that was computed after it, from the cache, conversations and the input history.

        What came before the text stays in the directory, while this `Llama`'s RAM tier and its context are emptied. The
        result's `unsearchable` names whatever may still hold the text. With `dry_run`, nothing is removed.
        """
        if self._model.settings.read_only and not dry_run:
            raise LlamaKVError("this Llama's cache is read-only; use llamakv.CacheDirectory().forget to change it")
        # The directory is searched even if this model has its disk tier off.
        forgotten = CacheDirectory(self._open().layout.root).forget(text, dry_run=dry_run)
        if not dry_run:
            self._drop_held(is_purge=True)
        return forgotten

    def _drop_held(self, *, is_purge: bool) -> None:
        """Empty the RAM tier and the context. After a purge, work that is under way stores nothing either."""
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
        """Prefill and store a prefix ahead of time, so that calls that begin with it hit. Return the statistics.

        Args:
            prompt: Text, the `Path` of a text file, token ids or chat messages. Messages that end with the system's or
                the assistant's are rendered as they will be when a user's message follows.
            pin: Keep the prefix from eviction under this name, in place of whatever the name had.
            add: Add the prefix to the pin, and keep what the pin had.
            continued: More text will follow in the last message, or in the plain prompt.
            should_stop: A function that is asked about ten times a second. True ends the work early, and keeps what is
                done.
            tools: The tools that later chats will have, since a template writes them into the prompt.
            reasoning, chat_template_kwargs, chat_template, date: The template settings, as for `Engine`. The defaults
                are those of the latest `Engine` that is open on this `Llama`.
        """
        template = self._template(tools, reasoning, chat_template_kwargs, chat_template, date)
        preview = Preview(self._model, _read_if_path(prompt), template, tools, continued)

        def run() -> CallStats:
            file = Path(prompt) if isinstance(prompt, os.PathLike) else None
            target = None if pin is None else PinTarget(pin, add, recipe=recipe_of(preview, file))
            return warm(preview, _OwnContext(self._runner, should_stop), target)

        return replace(self._runner.locked(run))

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
        """Return how much a call with this prompt would reuse, and where it parts from what is stored.

        Nothing is decoded. The arguments are those of `warm`.
        """
        runner = self._runner
        template = self._template(tools, reasoning, chat_template_kwargs, chat_template, date)
        preview = Preview(self._model, _read_if_path(prompt), template, tools)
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
        """Return the documents in the order that reuses the most: the longest cached run, then the rest as given.

        A cache matches from the first token on, so the same documents in another order would miss. Nothing is decoded.

        Args:
            documents: The texts that the prompt will have one after another, or objects for `key`.
            after: The text or the chat messages before the documents. The documents go on in a last message that is the
                user's, and otherwise open a new one.
            separator: The text that the prompt will have between two documents.
            key: A function that gives a document's text, as the prompt will have it.
            continued: The documents go on in the last message, even if that is not the user's.
            tools, reasoning, chat_template_kwargs, chat_template, date: As for `warm`.
        """
        template = self._template(tools, reasoning, chat_template_kwargs, chat_template, date)
        preview = Preview(self._model, after, template, tools, continued)
        runner = self._runner
        return runner.between_calls(
            lambda: order(preview, runner.scope.identity(wait=False), documents, separator, key)
        )

    def _held_prefix(self) -> HeldPrefix | None:
        """Return what the context holds that a call could reuse, or None if the model has no prefixes."""
        live = self._runner.live
        if live is None:
            return None
        live.sync()
        tokens = live.tokens if live.origin == "ours" else NO_TOKENS
        return HeldPrefix(live.memory, tokens, self._model.handle.has_fresh_logits)

    def _template(self, tools: Sequence[Any] | None, *choices: Any) -> TemplateSettings | None:
        """Return the settings with which an engine would render the prompts.

        None means that nothing points to an engine, so that the `Llama`'s own chat handler renders them.
        """
        names = ("reasoning", "variables", "source", "date")
        given = {name: choice for name, choice in zip(names, choices, strict=True) if choice is not None}
        usual = next(reversed(list(self._runner.engine_templates.values())), None)
        if usual is None and self._runner.has_native_chat:
            usual = TemplateSettings()
        # An engine reorders the keys of tools, where the handler keeps them, as on a plain `Llama`.
        if given or (tools and Toolset.of(tools) and is_in_usual_order(tools)):
            return checked_template_settings(replace(usual or TemplateSettings(), **given))
        return usual

    def set_adapters(self, adapters: Mapping[StrPath, float]) -> None:
        """Use these LoRA adapters from now on, in place of any others, without reloading the model.

        `adapters` maps each file to its scale, such as `{"style.gguf": 0.8}`, and `{}` means none. Each set of adapters
        and scales has cache entries of its own, so going back to one hits again.
        """
        self._runner.set_adapters(adapters)

    def private(self) -> AbstractContextManager[None]:
        """Return a context manager inside which calls, on any thread, read the cache and store nothing."""
        return self._model.private()

    @contextmanager
    def progress(self, report: Callable[[int, int], None]) -> Iterator[None]:
        """Return a context manager inside which `report(done, total)` is called around each chunk of a prefill.

        The numbers count the prompt tokens that were not cached. Prefill runs in smaller chunks meanwhile.
        """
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
    """The `WarmContext` that prefills in the `Llama`'s own context, so that `warm` needs no memory for another."""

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
        if is_pinning and self._should_stop and runner.live and len(runner.live.tokens) < len(prompt.tokens):
            raise LlamaKVError("warming was stopped, so nothing is pinned; warm it again, which goes on from there")
        return call.stats


def _read_if_path(prompt: Promptable | os.PathLike[str]) -> Promptable:
    return read_text(Path(prompt)) if isinstance(prompt, os.PathLike) else prompt
