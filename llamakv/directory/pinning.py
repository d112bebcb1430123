"""Pinning a stored prefix."""

from collections.abc import Mapping

from llamakv.errors import LlamaKVError
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.prefix.matching import Matcher, PrefixKeys, checkpoint_kind, exact_cover, matched_length
from llamakv.prefix.memory import Family
from llamakv.prefix.tokens import Tokens, cells
from llamakv.store.edit import Edit
from llamakv.store.pins import Pin
from llamakv.store.store import Store
from llamakv.units import format_size

# The prefix's end, and the two places before it where a repeat or a new last turn would resume.
_PINNED_CHECKPOINTS = 3


def disk_view(store: Store) -> Store:
    """The same directory as any other process sees it."""
    return Store(store.layout.root, ram_bytes=0, read_only=True, even_without_budget=True)


def pinned_bytes(edit: Edit) -> int:
    return sum(usage.size for key in edit.pinned_keys() if (usage := edit.ledger.rows.get(key)))


def refusal(edit: Edit, name: str, needed_bytes: int) -> LlamaKVError:
    return LlamaKVError(
        f"the pin {name!r} needs {format_size(needed_bytes)} and does not fit: the disk budget is "
        f"{format_size(edit.budget)}, of which pins take {format_size(pinned_bytes(edit))} and the index "
        f"{format_size(edit.overhead_bytes)}; raise the budget, free disk space or remove a pin"
    )


def make_room(edit: Edit, name: str, needed_bytes: int, already_stored: Mapping[str, int]) -> None:
    """Evict for a pin before it is written, so that its parts cannot evict each other. Raises if it cannot fit."""
    pinned = edit.pinned_keys()
    stored = {key: size for key, size in already_stored.items() if edit.has(key)}
    newly_pinned = needed_bytes - sum(size for key, size in stored.items() if key in pinned)
    if pinned_bytes(edit) + newly_pinned + edit.overhead_bytes > edit.budget:
        raise refusal(edit, name, needed_bytes)
    edit.shrink(edit.budget - max(0, needed_bytes - sum(stored.values())), also_keep=stored.keys())


def add_to_pin(edit: Edit, pin: Pin, needed_bytes: int) -> None:
    if not all(map(edit.has, pin.keys)):
        raise refusal(edit, pin.name, needed_bytes)
    edit.set_pin(pin.name, edit.pins.get(pin.name, Pin(pin.name)).merged(pin))


def pin_prefix(store: Store, name: str, identity: Identity, family: Family, tokens: Tokens, needed_bytes: int) -> None:
    """Pin `tokens`, which a recorder has saved with `exact`."""

    def change(edit: Edit) -> None:
        pin = _describe(disk_view(store), name, identity, family, tokens)
        if pin is None:
            raise refusal(edit, name, needed_bytes)
        add_to_pin(edit, pin, needed_bytes)

    store.edit(change)


def _describe(disk: Store, name: str, identity: Identity, family: Family, tokens: Tokens) -> Pin | None:
    keys = PrefixKeys(identity.key, tokens)
    matcher = Matcher(disk, keys)
    chain = [*(entry.record.key for entry in identity.file_entries[:1]), identity.key]
    looked_up = []
    for start, line in cells(tokens, family.grid):
        end = min(line, len(tokens))
        pieces = matcher.match_cell(start, line)
        exact = exact_cover(pieces) or list(filter(None, [matcher.best_piece(keys.key(kinds.CELL, end), start, end)]))
        if matched_length(pieces) < end or not exact:
            return None
        looked_up += [piece.key for piece in pieces]
        chain += [piece.key for piece in exact]
    position = len(tokens)
    for _ in range(0 if family.rewinds else _PINNED_CHECKPOINTS):
        checkpoint = matcher.last_checkpoint(checkpoint_kind(family), at_most=position, above=0)
        if position == len(tokens) and (checkpoint is None or checkpoint.position < position):
            return None
        if checkpoint is None:
            break
        chain.append(checkpoint.found.record.key)
        position = checkpoint.position - 1
    return Pin(name, list(dict.fromkeys(chain + looked_up)), [chain])
