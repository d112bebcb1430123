"""`CacheDirectory`, the Python twin of the commands that manage a cache directory."""

import os
from pathlib import Path

from llamakv.cache.manage.clear import Cleared, Selection, clear
from llamakv.cache.manage.forget import Forgotten, forget
from llamakv.cache.manage.listing import Order, StoredPrefix, list_prefixes
from llamakv.cache.manage.recipes import PinnedPrompt, prompts_of
from llamakv.cache.manage.stats import Stats, current_pins, gather_stats, open_directory, owners_named
from llamakv.cache.manage.verify import Verification, verify
from llamakv.cache.prefix.packer import Packer
from llamakv.cache.prefix.stats import Counters
from llamakv.cache.store.layout import Budgets, CacheLayout, read_budgets, read_settings
from llamakv.cache.store.pins import Pin, pin_named
from llamakv.cache.store.store import Store
from llamakv.cache.store.transaction import Transaction
from llamakv.errors import LlamaKVError
from llamakv.files import StrPath, default_cache_dir
from llamakv.settings import ModelSettings
from llamakv.units import parse_age, parse_size


class CacheDirectory:
    """A cache directory, with no model. `llm.kv` has all these methods too, and there they cover its RAM tier."""

    def __init__(self, cache_dir: StrPath | None = None) -> None:
        self._root = default_cache_dir() if cache_dir is None else Path(cache_dir)

    def _open(self) -> Store:
        """Return the store to work on. `llm.kv` overrides this to give its model's."""
        return open_cache_directory(self._root)

    def _own_counters(self) -> dict[str, Counters]:
        """Return this process's statistics by identity, for when the directory keeps none."""
        return {}

    def stats(self) -> Stats:
        """Return the sizes against the budgets, and how much the cache has saved."""
        return gather_stats(self._open(), self._own_counters(), installed_revision)

    def ls(self, *, model: str | None = None, sort: Order = "size") -> list[StoredPrefix]:
        """Return the stored prefixes, as a tree in depth-first order.

        Args:
            model: Only those of this model, by file name or by the id that `stats` gives.
            sort: "size" puts the largest branches first, and "used" those that were used last.
        """
        store = self._open()
        return list_prefixes(store, None if model is None else owners_named(store, str(model)), sort)

    def clear(
        self,
        *ids: str,
        model: str | None = None,
        older_than: float | str | None = None,
        to_size: int | str | None = None,
        dry_run: bool = False,
    ) -> Cleared:
        """Remove all entries but pinned ones, or only some.

        Args:
            ids: Only the lines of `ls` that have these ids, with their branches.
            model: Only those of this model, by file name or by the id that `stats` gives.
            older_than: Only those unused for this long: seconds, or text such as "30d".
            to_size: Evict until the directory takes at most this much.
            dry_run: Only say what would go.
        """
        store = self._open()
        owners = None if model is None else owners_named(store, str(model))
        max_idle = None if older_than is None else parse_age(older_than)
        selection = Selection(owners, max_idle, None if to_size is None else parse_size(to_size), ids)
        return clear(store, selection, dry_run=dry_run)

    def forget(self, text: str, *, dry_run: bool = False) -> Forgotten:
        """Remove a text, and all that was computed after it, from the cache, conversations and the input history.

        What came before the text stays cached. The result's `unsearchable` names whatever may still hold it.
        """
        return forget(self._open(), text, dry_run=dry_run)

    def budget(self, *, ram_bytes: int | str | None = None, disk_bytes: int | str | None = None) -> Budgets:
        """Set the budgets that users of this directory get unless they ask for others, and return them."""
        given = {"ram_bytes": ram_bytes, "disk_bytes": disk_bytes}
        sizes = {name: parse_size(size) for name, size in given.items() if size is not None}
        store = self._open()

        def change(transaction: Transaction) -> None:
            if sizes.get("disk_bytes"):  # First, since the settings need room too.
                transaction.shrink(sizes["disk_bytes"])
            transaction.update_settings(**sizes)
            transaction.enforce_budget()

        if sizes.get("disk_bytes"):
            store.pack_down_to(sizes["disk_bytes"])
        if sizes:
            store.free_room(change)
        return read_budgets(store.layout)

    @property
    def is_packing(self) -> bool:
        """Whether cold entries are packed before any is evicted."""
        return bool(read_settings(self._open().layout).get("pack"))

    def set_packing(self, is_on: bool, *, model: StrPath | None = None) -> list[Packer]:
        """Choose whether cold entries are packed, with a small loss, before any is evicted.

        Only a calibrated model's entries are packed. So turning this on calibrates `model`, and each model that has
        entries here and can be found. The `description` of each result says how that went.
        """
        store = self._open()
        packers = []
        if is_on:
            from llamakv.calibration import calibrate_directory  # It loads llama.cpp.

            packers = calibrate_directory(store, _model_settings_of(model))
        store.transact(lambda transaction: transaction.update_settings(pack=is_on))
        return packers

    def verify(self, *, repair: bool = False) -> Verification:
        """Check every entry and the accounting. All is well if the result has no `problems`."""
        return verify(self._open(), installed_revision, repair=repair)

    def pinned_prompts(self, name: str | None = None) -> list[PinnedPrompt]:
        """Return the prompts of the pin with this name, or of all pins, each with how it was made."""
        store = self._open()
        pins = current_pins(store)
        chosen = pins.values() if name is None else [pin_named(pins, name)]
        return [prompt for pin in chosen for prompt in prompts_of(store, pin)]

    def unpin(self, name: str) -> None:
        """Remove a pin. Its entries stay until they are evicted."""
        self._open().free_room(lambda transaction: transaction.set_pin(pin_named(transaction.pins, name).name, None))

    def export_pin(
        self, name: str, path: StrPath, *, overwrite: bool = False, pack: bool = False, model: StrPath | None = None
    ) -> list[Packer]:
        """Write a pin to a file for `import_pin`. The file reveals the pinned text.

        Args:
            pack: Pack the KV, with a small loss. The `description` of each result then gives the ratio and the loss.
            model: The model to measure that loss on, if it has not been measured and the pin does not know its model.
        """
        from llamakv.cache.manage import pins  # It loads numpy, which the other commands do without.

        if os.path.lexists(path) and not overwrite:
            raise LlamaKVError(f"{path} exists; give another name, or ask to overwrite it")
        store = self._open()
        pin = pin_named(current_pins(store), name)
        packers = packers_for(store, pin, model) if pack else []
        pins.export_pin(store, pin, Path(path), packers)
        return packers

    def import_pin(self, path: StrPath) -> str:
        """Add an exported pin, and return its name. The whole file is checked before anything changes."""
        from llamakv.cache.manage import pins

        return pins.import_pin(self._open(), Path(path))


def open_cache_directory(root: Path) -> Store:
    """Return the store of a cache directory. Raise if it is a file, or is in a newer format."""
    CacheLayout(root).stated_format()
    if root.exists() and not root.is_dir():
        raise LlamaKVError(f"{root} is a file; give a cache directory")
    return open_directory(root, installed_revision)


def packers_for(store: Store, pin: Pin, model: StrPath | None) -> list[Packer]:
    """Return a packer for each prompt of a pin. A model that is not calibrated yet is loaded for that."""
    from llamakv.calibration import packer_for  # It loads llama.cpp.

    return [packer_for(store, prompt, _model_settings_of(model)) for prompt in prompts_of(store, pin)]


def _model_settings_of(model: StrPath | None) -> ModelSettings | None:
    """Return the settings that choose a GGUF file, or a model of Ollama's."""
    if model is None:
        return None
    from llamakv.hub.resolve import with_ollama_name

    return with_ollama_name(ModelSettings(Path(model)))


def installed_revision() -> str | None:
    """Return the revision of the installed llama.cpp. A cache can be managed even where that does not load."""
    try:
        from llamakv.llamacpp.revision import llama_cpp_revision
    except (ImportError, RuntimeError, OSError):
        return None
    return llama_cpp_revision()
