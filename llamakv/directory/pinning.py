"""Pinning a stored prefix."""

from collections.abc import Mapping

from llamakv.errors import LlamaKVError
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.prefix.matching import Matcher, PrefixKeys, checkpoint_kind, exact_cover, matched_length
from llamakv.prefix.memory import MemoryFamily
from llamakv.prefix.tokens import Tokens, blocks
from llamakv.store.pins import Pin
from llamakv.store.record import kind_of, make_key
from llamakv.store.store import Store
from llamakv.store.transaction import Transaction
from llamakv.units import format_size

# The prefix's end, and the two places before it where a repeat or a new last turn would resume.
_PINNED_CHECKPOINTS = 3


def disk_view(store: Store) -> Store:
    """The same directory as any other process sees it."""
    return Store(store.layout.root, ram_bytes=0, read_only=True, even_without_budget=True)


def copy_key(keys: PrefixKeys, start: int, end: int) -> str:
    return make_key(kinds.COPY, f"{start} {keys.key(kinds.BLOCK, end)}".encode())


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
    transaction: Transaction, name: str, needed_bytes: int, already_stored: Mapping[str, int], *, replaced: set[object]
) -> None:
    """Evicts for a pin before it is written, so that its parts cannot evict each other. Raises if it cannot fit.

    What the pin has in the `replaced` namespaces stays until the new part is whole, unless there is no room for both.
    """
    stored = {key: size for key, size in already_stored.items() if transaction.has(key)}

    def fits_beside(pinned: set[str]) -> bool:
        newly_pinned = needed_bytes - sum(size for key, size in stored.items() if key in pinned)
        return _size_of(transaction, pinned) + newly_pinned + transaction.overhead_bytes <= transaction.budget

    if not fits_beside(transaction.pinned_keys()):
        others = {key for pin in transaction.pins.values() if pin.name != name for key in pin.keys}
        rest = _outside(transaction, transaction.pins.get(name, Pin(name)), replaced)
        if not (replaced and fits_beside(others.union(rest.keys))):
            raise refusal(transaction, name, needed_bytes)
        transaction.set_pin(name, rest if rest.chains else None)
    transaction.shrink(transaction.budget - max(0, needed_bytes - sum(stored.values())), also_keep=stored.keys())


def set_pin(transaction: Transaction, pin: Pin, needed_bytes: int, *, replaces: bool) -> None:
    """Writes `pin`, in place of what a pin of the same name has in its namespaces, or else added to it."""
    if not all(map(transaction.has, pin.keys)):
        raise refusal(transaction, pin.name, needed_bytes)
    earlier = transaction.pins.get(pin.name, Pin(pin.name))
    if replaces:
        earlier = _outside(transaction, earlier, {_namespace_of(transaction, chain) for chain in pin.chains})
    transaction.set_pin(pin.name, earlier.merged(pin))


def _namespace_of(transaction: Transaction, chain: list[str]) -> object:
    records = filter(None, (transaction.stored_record(key) for key in chain if kind_of(key) == kinds.MODEL))
    identity = next(map(Identity.from_record, records), None)
    return identity and identity.settings.get("namespace")


def _outside(transaction: Transaction, pin: Pin, namespaces: set[object]) -> Pin:
    """Returns the part of a pin that belongs to other namespaces, such as other API keys."""
    chains = [chain for chain in pin.chains if _namespace_of(transaction, chain) not in {*namespaces, None}]
    in_chains, rows = {key for chain in chains for key in chain}, transaction.accounts.rows
    keys = [key for key in pin.keys if key in in_chains or (key in rows and rows[key].owner in in_chains)]
    return Pin(pin.name, keys, chains)


def pin_prefix(
    store: Store,
    name: str,
    identity: Identity,
    family: MemoryFamily,
    tokens: Tokens,
    needed_bytes: int,
    *,
    replaces: bool,
) -> None:
    """Pin `tokens`, which a recorder has saved with `exact`."""

    def change(transaction: Transaction) -> None:
        pin = _describe(disk_view(store), name, identity, family, tokens)
        if pin is None:
            raise refusal(transaction, name, needed_bytes)
        set_pin(transaction, pin, needed_bytes, replaces=replaces)

    store.transact(change)


def _describe(disk: Store, name: str, identity: Identity, family: MemoryFamily, tokens: Tokens) -> Pin | None:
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
