"""`llm.kv`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from llama_cpp import Llama

from llamakv.directory.cache_directory import CacheDirectory
from llamakv.directory.clearing import Cleared
from llamakv.files import StrPath
from llamakv.prefix.stats import Counters
from llamakv.store.store import Store
from llamakv.wrapper import explaining, warming
from llamakv.wrapper.call import CallStats
from llamakv.wrapper.explaining import Explanation
from llamakv.wrapper.rendering import Promptable, render_opening
from llamakv.wrapper.session import Session


class KVCache(CacheDirectory):
    """The cache of one wrapped `Llama`."""

    def __init__(self, llm: Llama, session: Session) -> None:
        self._llm = llm  # Keeps `wrap(Llama(...)).kv` alive.
        self._session = session

    def _open(self) -> Store:
        self.flush()
        return self._session.store

    def _own_counters(self) -> dict[str, Counters]:
        return self._session.counters_by_model

    @property
    def last(self) -> CallStats | None:
        """The latest call, streamed or not. None before the first."""
        call = self._session.last
        return call.report() if call else None

    def flush(self) -> None:
        """Wait until everything computed so far is on disk. `close()` and a normal exit do this too."""
        self._session.flush()

    def clear(
        self, *, model: str | None = None, older_than: float | str | None = None, to_size: int | str | None = None
    ) -> Cleared:
        """As `CacheDirectory.clear`, for both tiers. The context is emptied too, so the next call starts cold."""
        cleared = super().clear(model=model, older_than=older_than, to_size=to_size)
        self._session.between_calls(self._session.forget_context)
        if (model, older_than, to_size) == (None, None, None):
            self._session.counters_by_model.clear()
        return cleared

    def warm(
        self,
        prompt: Promptable,
        pin: str | None = None,
        *,
        continued: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> CallStats:
        """Compute and store a prefix ahead of time.

        Args:
            prompt: Text, token ids or chat messages. Messages that end with the system's or the assistant's are
                rendered as they will be when a user's message follows.
            pin: Add the prefix to the pin of this name, which is never evicted.
            continued: More text will follow in the last message, or in the plain prompt.
            should_stop: Asked about ten times a second. True ends the work early, and keeps what is done.
        """
        session = self._session
        return session.locked(
            lambda: warming.warm(session, render_opening(session, prompt, continued=continued), pin, should_stop)
        )

    def explain(self, prompt: Promptable) -> Explanation:
        """What a call with this prompt would reuse, and where it leaves what is stored. Nothing is decoded."""
        session = self._session
        self.flush()
        return session.locked(
            lambda: explaining.explain(session, render_opening(session, prompt, continued=False).tokens)
        )

    def set_adapters(self, adapters: Mapping[StrPath, float]) -> None:
        """Use these LoRA files at these scales from now on, in place of any others. `{}` is none."""
        self._session.set_adapters(adapters)

    @contextmanager
    def private(self) -> Iterator[None]:
        """Calls made inside, on any thread, read the cache and store nothing."""
        blocks, block = self._session.private_blocks, object()
        blocks.append(block)
        try:
            yield
        finally:
            blocks.remove(block)

    @contextmanager
    def progress(self, report: Callable[[int, int], None]) -> Iterator[None]:
        """Inside, `report(done, total)` hears of the prompt tokens that must be decoded, around each batch."""
        before, self._session.progress = self._session.progress, report
        try:
            yield
        finally:
            self._session.progress = before
