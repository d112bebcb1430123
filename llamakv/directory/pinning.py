"""Pinning a stored prefix."""

from collections.abc import Mapping

from llamakv.errors import LlamaKVError
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.prefix.matching import Matcher, PrefixKeys, checkpoint_kind, exact_cover, matched_length
from llamakv.prefix.memory import Family
from llamakv.prefix.tokens import Tokens, blocks
from llamakv.store.pins import Pin
from llamakv.store.store import Store
from llamakv.store.transaction import Transaction
from llamakv.units import format_size

# The prefix's end, and the two places before it where a repeat or a new last turn would resume.
_PINNED_CHECKPOINTS = 3


def disk_view(store: Store) -> Store:
    """The same directory as any other process sees it."""
    return Store(store.layout.root, ram_bytes=0, read_only=True, even_without_budget=True)


def _size_of(transaction: Transaction, keys: set[str]) -> int:
    return sum(usage.size for key in keys if (usage := transaction.accounts.rows.get(key)))


def refusal(transaction: Transaction, name: str, needed_bytes: int) -> LlamaKVError:
    pinned_bytes = _size_of(transaction, transaction.pinned_keys())
    return LlamaKVError(
        f"the pin {name!r} needs {format_size(needed_bytes)} and does not fit: the disk budget is "
        f"{format_size(transaction.budget)}, of which pins take {format_size(pinned_bytes)} and the index "
        f"{format_size(transaction.overhead_bytes)}; raise the budget, free disk space or remove a pin"
    )


def make_room(
    transaction: Transaction, name: str, needed_bytes: int, already_stored: Mapping[str, int], *, replaces: bool
) -> None:
    """Evicts for a pin before it is written, so that its parts cannot evict each other. Raises if it cannot fit.

    A pin that is being replaced stays until the new one is whole, unless there is room for only one of them.
    """
    stored = {key: size for key, size in already_stored.items() if transaction.has(key)}

    def fits_beside(pinned: set[str]) -> bool:
        newly_pinned = needed_bytes - sum(size for key, size in stored.items() if key in pinned)
        return _size_of(transaction, pinned) + newly_pinned + transaction.overhead_bytes <= transaction.budget

    if not fits_beside(transaction.pinned_keys()):
        others = {key for pin in transaction.pins.values() if pin.name != name for key in pin.keys}
        if not (replaces and fits_beside(others)):
            raise refusal(transaction, name, needed_bytes)
        transaction.set_pin(name, None)
    transaction.shrink(transaction.budget - max(0, needed_bytes - sum(stored.values())), also_keep=stored.keys())


def set_pin(transaction: Transaction, pin: Pin, needed_bytes: int, *, replaces: bool) -> None:
    """Writes `pin`, in place of a pin of the same name or else added to it."""
    if not all(map(transaction.has, pin.keys)):
        raise refusal(transaction, pin.name, needed_bytes)
    earlier = None if replaces else transaction.pins.get(pin.name)
    transaction.set_pin(pin.name, earlier.merged(pin) if earlier else pin)


def pin_prefix(
    store: Store, name: str, identity: Identity, family: Family, tokens: Tokens, needed_bytes: int, *, replaces: bool
) -> None:
    """Pin `tokens`, which a recorder has saved with `exact`."""

    def change(transaction: Transaction) -> None:
        pin = _describe(disk_view(store), name, identity, family, tokens)
        if pin is None:
            raise refusal(transaction, name, needed_bytes)
        set_pin(transaction, pin, needed_bytes, replaces=replaces)

    store.transact(change)


def _describe(disk: Store, name: str, identity: Identity, family: Family, tokens: Tokens) -> Pin | None:
    keys = PrefixKeys(identity.key, tokens)
    matcher = Matcher(disk, keys)
    chain = [*(entry.record.key for entry in identity.file_entries[:1]), identity.key]
    looked_up = []
    for start, line in blocks(tokens, family.grid):
        end = min(line, len(tokens))
        pieces = matcher.match_block(start, line)
        exact = exact_cover(pieces) or list(filter(None, [matcher.best_piece(keys.key(kinds.BLOCK, end), start, end)]))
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
