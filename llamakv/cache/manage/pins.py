"""Pinning a stored prefix.

Moving a pin between directories, as one ZIP file of entry files.
"""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import Matcher, PrefixKeys, Segment, checkpoint_kind, exact_cover, matched_length
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.segment_header import SegmentHeader
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, blocks
from llamakv.cache.store.entry import Entry, Record, bytes_on_disk, encode_header, kind_of, make_key, parse
from llamakv.cache.store.faults import DamagedError
from llamakv.cache.store.layout import decode_document, encode_document
from llamakv.cache.store.pins import Pin
from llamakv.cache.store.store import Store
from llamakv.cache.store.transaction import Transaction
from llamakv.errors import LlamaKVError
from llamakv.files import atomic_writer
from llamakv.units import format_size

# The prefix's end, and the two places before it where a repeat or a new last turn would resume.
_PINNED_CHECKPOINTS = 3


def disk_view(store: Store) -> Store:
    """The same directory as any other process sees it."""
    return Store(store.layout.root, ram_bytes=0, read_only=True, even_without_budget=True)


def copy_key(keys: PrefixKeys, start: int, end: int) -> str:
    return make_key(kinds.COPY, f"{start} {keys.key(kinds.BLOCK, end)}".encode())


def _size_of(transaction: Transaction, keys: set[str]) -> int:
    return sum(usage.size for key in keys if (usage := transaction.index.rows.get(key)))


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
    in_chains, rows = {key for chain in chains for key in chain}, transaction.index.rows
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


EXPORT_VERSION = 1
_MANIFEST = "llamakv-pin.json"


def export_pin(store: Store, pin: Pin, path: Path) -> None:
    if not pin.chains:
        raise LlamaKVError(f"all of the pin {pin.name!r} has been forgotten; warm it again, or unpin it")
    disk, keys = disk_view(store), list(dict.fromkeys(key for chain in pin.chains for key in chain))
    try:
        with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
            manifest = {"version": EXPORT_VERSION, "pin": asdict(replace(pin, keys=keys))}
            archive.writestr(_MANIFEST, encode_document(manifest))
            for key in keys:
                found = disk.first(key)
                if found is None or (payload := disk.read(found)) is None:
                    raise LlamaKVError(f"part of the pin {pin.name!r} is missing or damaged; warm it again")
                with archive.open(key, "w", force_zip64=True) as member:
                    member.write(encode_header(_without_source(found.record), payload))
                    member.write(payload)
    except OSError as error:
        raise LlamaKVError(f"cannot write {path}: {error.strerror}") from error


def _without_source(record: Record) -> Record:
    """Returns the record without the note of where its prompt came from.

    The name of a job or a program on this machine is no part of the pin.
    """
    note = SegmentHeader.unpack(record.note) if kind_of(record.key) in kinds.RANGES else None
    return replace(record, note=note._replace(source=None).pack()) if note else record


class _Export:
    """An export that has been read through once and found whole."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        manifest = decode_document(self._member(_MANIFEST))
        if manifest.get("version") != EXPORT_VERSION:
            raise LlamaKVError(
                f"{archive.filename} is in export format {manifest.get('version')} and this llamakv reads format "
                f"{EXPORT_VERSION}; upgrade llamakv"
            )
        self.pin = Pin.from_document(manifest["pin"])
        self.records: dict[str, Record] = {}
        self.sizes: dict[str, int] = {}
        for key in self.pin.keys:
            entry = self.entry(key)
            self.records[key], self.sizes[key] = entry.record, bytes_on_disk(entry.record, len(entry.payload))
        self.prefixes = [self._prefix_of(chain) for chain in self.pin.chains]

    def entry(self, key: str) -> Entry:
        record, payload = parse(memoryview(self._member(key)))
        if record.key != key:
            raise DamagedError("an entry is under another's name")
        return Entry(record, payload)

    def segment(self, key: str) -> Segment:
        segment = Segment.unpack(self.records[key].note)
        if segment is None:
            raise DamagedError("an entry has no tokens")
        return segment

    def _member(self, name: str) -> bytes:
        # Exports are not compressed, so no member can be larger than the file.
        if self._archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise DamagedError("it is compressed")
        return self._archive.read(name)

    def _prefix_of(self, chain: list[str]) -> tuple[Identity, Tokens]:
        models = [Identity.from_record(self.records[key]) for key in chain if kind_of(key) == kinds.MODEL]
        identity = models[0] if len(models) == 1 else None
        if identity is None or identity.key not in chain or not isinstance(identity.settings.get("grid"), int):
            raise DamagedError("it names no model")
        tokens = NO_TOKENS
        for key in (key for key in chain if kind_of(key) not in kinds.BOOKKEEPING):
            segment = self.segment(key)
            if self.records[key].owner != identity.key or segment.start > len(tokens):
                raise DamagedError("its entries do not form a prefix")
            if kind_of(key) in kinds.RANGES:
                tokens = np.concatenate([tokens[: segment.start], segment.tokens])
            elif kind_of(key) not in kinds.CHECKPOINTS:
                raise DamagedError("it holds an entry of the wrong kind")
        return identity, tokens


@contextmanager
def _opened(path: Path) -> Iterator[_Export]:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise LlamaKVError(f"cannot read {path}: {error.strerror}") from error
    with file:
        try:
            export = _Export(zipfile.ZipFile(file))
        except LlamaKVError:
            raise
        # zipfile reports a damaged archive in all of these ways.
        except (
            DamagedError,
            zipfile.BadZipFile,
            zlib.error,
            LookupError,
            ValueError,
            OSError,
            EOFError,
            RuntimeError,
        ) as error:
            raise LlamaKVError(f"{path} is damaged or is no llamakv export ({error}); nothing was imported") from error
        yield export


def import_pin(store: Store, path: Path) -> str:
    with _opened(path) as export:
        name, needed_bytes = export.pin.name, sum(export.sizes.values())

        replaced = {identity.settings.get("namespace") for identity, _ in export.prefixes}

        def change(transaction: Transaction) -> None:
            disk = disk_view(store)
            same = {
                key: size for key, size in export.sizes.items() if transaction.stored_record(key) == export.records[key]
            }
            make_room(transaction, name, needed_bytes, already_stored=same, replaced=replaced)
            pin = Pin(name)
            for chain, (identity, tokens) in zip(export.pin.chains, export.prefixes, strict=True):
                grafted = _graft(transaction, disk, export, chain, identity, tokens)
                if grafted is None:
                    raise refusal(transaction, name, needed_bytes)
                pin = pin.merged(grafted)
            set_pin(transaction, pin, needed_bytes, replaces=True)

        store.transact(change)
    return name


def _graft(
    transaction: Transaction, disk: Store, export: _Export, chain: list[str], identity: Identity, tokens: Tokens
) -> Pin | None:
    """Add one prefix. This directory may hold other prompts under the same keys, so each range is keyed anew."""
    keys = PrefixKeys(identity.key, tokens)
    matcher, grid = Matcher(disk, keys), max(1, identity.settings["grid"])
    exported = []
    pieces = matcher.match(grid)
    for key in chain:
        record = export.records[key]
        if kind_of(key) in kinds.RANGES:
            segment, position = export.segment(key), matched_length(pieces)
            if position < segment.start:
                return None
            if position < segment.end:
                parent = pieces[-1].key if pieces else identity.key
                record = replace(record, key=keys.key(kinds.SEGMENT, position + 1), parent=parent)
            elif same := [
                p.found.record
                for p in pieces
                if (p.segment.start, p.segment.end, p.end) == (segment.start, segment.end, segment.end)
            ]:
                record = same[0]
            else:
                record = replace(record, key=copy_key(keys, segment.start, segment.end), parent=identity.key)
        elif kind_of(key) in kinds.CHECKPOINTS:
            position = export.segment(key).start
            record = replace(
                record, parent=next((piece.key for piece in pieces if piece.end >= position), identity.key)
            )
        if not transaction.has(record.key):
            transaction.add(Entry(record, export.entry(key).payload))
            pieces = matcher.match(grid)
        exported.append(record.key)
    if matched_length(pieces) < len(tokens):
        return None
    return Pin(export.pin.name, list(dict.fromkeys(exported + [piece.key for piece in pieces])), [exported])
