"""Keeps warmed prompts up to date by itself: when one of their files is saved, and at midnight.

A file's events only wake the watcher. What is due is then decided by reading the files, so a missed or a needless event
does no harm.
"""

import datetime
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import watchfiles

from llamakv.cache.manage.recipes import PinnedPrompt, PinRecipe, prompts_of
from llamakv.cache.store.layout import CacheLayout
from llamakv.cache.store.pins import read_pins
from llamakv.cache.store.store import Store
from llamakv.chat.files import base_of
from llamakv.documents.text import printable
from llamakv.engine.loop import EngineLoop
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.files import default_cache_dir
from llamakv.model import Model
from llamakv.settings import CacheSettings
from llamakv.warming.files import read_again
from llamakv.warming.refresh import described, refresh_when_idle

# The date, and paths that have come to exist, are looked at this often.
_POLL_MILLISECONDS = 1000
# An editor may write a file in several steps, so a change counts once its files have been quiet for this long.
_QUIET_MILLISECONDS = 200

_Watched = TypeVar("_Watched", PinnedPrompt, PinRecipe)


def due_prompts(
    current: Callable[[], Sequence[_Watched]],
    stop: threading.Event,
    *,
    also_watch: Sequence[Path] = (),
    occasion: Callable[[], object] = lambda: None,
) -> Iterator[list[_Watched]]:
    """Yield the prompts that need to be warmed again, as that happens, until `stop` is set.

    Args:
        current: Returns the prompts as they were last warmed.
        also_watch: Paths whose changes may change what `current` returns.
        occasion: Whenever the result of this or the date changes, all prompts are due. So they are at the start.
    """
    last_occasion: object = None
    tried: set[bytes] = set()
    while not stop.is_set():
        recipes = [_recipe_of(each) for each in current()]
        paths = _existing(recipes, also_watch)
        with suppress(FileNotFoundError), closing(_changes(paths, stop)) as changes:
            # The first look comes once the paths are being watched, so that no edit falls between the two.
            for count, has_changed in enumerate(changes):
                now = (datetime.date.today(), occasion())
                if count == 0 or has_changed or now != last_occasion:
                    states = [(each, _state_of(_recipe_of(each))) for each in current()]
                    is_new_occasion, last_occasion = now != last_occasion, now
                    due = [each for each, state in states if is_new_occasion or (state and state not in tried)]
                    # A prompt that cannot be warmed is tried again only when its files change again.
                    tried = {state for _, state in states if state}
                    if due:
                        yield due
                # A file that was replaced, as most editors save one, must be watched anew.
                if has_changed or paths != _existing(recipes, also_watch):
                    break


def _recipe_of(watched: PinnedPrompt | PinRecipe) -> PinRecipe:
    return watched if isinstance(watched, PinRecipe) else watched.recipe


def _state_of(recipe: PinRecipe) -> bytes | None:
    """Return what tells this state of a recipe's files from others, or None if they still have the recipe's text."""
    try:
        now = read_again(recipe)
    except LlamaKVError as error:
        return recipe.encode() + str(error).encode(errors="replace")
    return None if now == recipe else now.encode()


def _existing(recipes: Sequence[PinRecipe], more: Sequence[Path]) -> list[Path]:
    """Return those of the recipes' files and folders that exist."""
    paths = set(more)
    for recipe in recipes:
        if origin := recipe.origin:
            paths.update(filter(None, (*origin.system_files, origin.text_file, origin.tools_file)))
            paths.update(base_of(pattern, origin.folder) for pattern in origin.patterns)
            # A link in a folder does not change when its target does.
            paths.update(
                Path(each.path).resolve() for each in recipe.documents if each.path and os.path.islink(each.path)
            )
    return sorted(filter(os.path.exists, paths))


def _changes(paths: Sequence[Path], stop: threading.Event) -> Generator[bool, None, None]:
    """Yield True after each change to these paths, and False every second without one."""
    if not paths:
        while not stop.wait(_POLL_MILLISECONDS / 1000):
            yield False
        return
    changes = watchfiles.watch(
        *paths,
        watch_filter=None,
        step=_QUIET_MILLISECONDS,
        stop_event=stop,
        rust_timeout=_POLL_MILLISECONDS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    try:
        yield from map(bool, changes)
    except RuntimeError:  # watchfiles gives up at an event that it cannot report, as for a name that is not UTF-8.
        if not stop.wait(_POLL_MILLISECONDS / 1000):
            yield True


def due_pins(
    cache: CacheSettings, stop: threading.Event, name: str | None = None, occasion: Callable[[], object] = lambda: None
) -> Iterator[list[PinnedPrompt]]:
    """Yield the pinned prompts that are due, as `due_prompts` does: those of all pins, or of the one with this name."""
    layout = CacheLayout(cache.cache_dir or default_cache_dir())

    def current() -> list[PinnedPrompt]:
        store = Store(layout.root, ram_bytes=0, read_only=True, even_without_budget=True)
        pins = [pin for pin in read_pins(layout)[0].values() if name in (None, pin.name)]
        return [prompt for pin in pins for prompt in prompts_of(store, pin)]

    return due_prompts(current, stop, also_watch=[layout.pins], occasion=occasion)


@contextmanager
def watching_for_server(cache: CacheSettings, engine: Callable[[], tuple[Model, EngineLoop] | None]) -> Iterator[None]:
    """Keep the pins of a server's loaded model up to date during the block. `engine` returns that, if there is one."""
    stop, log = threading.Event(), logging.getLogger("llamakv.requests")

    def work() -> None:
        try:
            for due in due_pins(cache, stop, occasion=engine):
                with suppress(UnavailableError):  # All pins are due again when the next model has been loaded.
                    for refreshed in refresh_when_idle(*loaded, due) if (loaded := engine()) else ():
                        log.info("%s", printable(described(refreshed)))
        except OSError as error:
            log.error("cannot watch the files of the pins any more: %s", error)

    thread = threading.Thread(target=work, name="llamakv-watcher", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        if loaded := engine():
            loaded[1].close()  # The watcher may be waiting for its prefill.
        thread.join()
