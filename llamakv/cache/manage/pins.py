"""Makes pins from stored prefixes, and moves them between directories as ZIP files of entry files.

A pin has two lists of entries. Its *keys* are all that eviction must keep, including segments that lookups pass through
but that go on with other prompts' text. Its *chains* have, for each prefix, only entries that hold nothing else, and
are what an export carries. A chain ends with its `PinRecipe`, if it has one. An export has only the text of that,
in its manifest.
"""

import json
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from llamakv.cache import kinds
from llamakv.cache.manage.recipes import PinRecipe, owner_in, prompts_of
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import (
    Matcher,
    Piece,
    PrefixKeys,
    Segment,
    checkpoint_kind,
    matched_length,
    unshared_cover,
)
from llamakv.cache.prefix.memory import MAX_GRID, MemoryFamily
from llamakv.cache.prefix.packer import Packer
from llamakv.cache.prefix.packing import has_loss
from llamakv.cache.prefix.segment_header import SegmentHeader
from llamakv.cache.prefix.tokens import NO_TOKENS, Tokens, blocks, unpacked
from llamakv.cache.store.entry import (
    Entry,
    Record,
    bytes_on_disk,
    encode_header,
    is_packed,
    kind_of,
    make_key,
    parse,
)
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

EXPORT_VERSION = 1
PACKED_EXPORT_VERSION = 2
"""The version of an export that holds packed entries. Earlier releases refuse it, since they could not use those."""
_MANIFEST = "llamakv-pin.json"
# zipfile reports a damaged archive in all of these ways.
_DAMAGE = (
    DamagedError,
    zipfile.BadZipFile,
    zlib.error,
    LookupError,
    ValueError,
    TypeError,
    OSError,
    EOFError,
    RuntimeError,
)


class PinTarget(NamedTuple):
    """The pin that a prefix is to join, and what it replaces there. By default that is all of its own namespace."""

    name: str
    add: bool = False
    """Whether to replace nothing."""
    in_place_of: list[str] | None = None
    """The chain of the one prefix to replace."""
    recipe: PinRecipe | None = None

    def stub(self) -> tuple[list[str], Entry]:
        """Return a chain without KV that can stand in for `in_place_of`, and the recipe at its end."""
        chain = self.in_place_of or []
        recipe = (self.recipe or PinRecipe()).entry(owner_in(chain))
        return [*(key for key in chain if kind_of(key) in (kinds.FILE, kinds.MODEL)), recipe.record.key], recipe

    def replaces(self, disk: Store, chain: list[str], namespaces: Container[object]) -> bool:
        """Return whether new prefixes in these namespaces take the place of this one."""
        if self.in_place_of is not None:
            return chain == self.in_place_of or chain == self.stub()[0]
        identity = Identity.stored(disk, owner_in(chain))
        return not self.add and (identity is None or identity.settings.get("namespace") in namespaces)


def make_room(
    transaction: Transaction,
    disk: Store,
    target: PinTarget,
    namespaces: Container[object],
    needed_bytes: int,
    already_stored: Mapping[str, int],
) -> None:
    """Evict for a pin before it is written, so that its parts cannot evict each other. Raise if it cannot fit.

    `already_stored` has the sizes of those of its entries that need no more room. What the new prefixes replace stays
    until they are whole, unless there is no room for both.
    """
    name = target.name
    earlier = transaction.pins.get(name, Pin(name))
    if target.in_place_of is not None and target.in_place_of not in earlier.chains:
        raise LlamaKVError(f"the pin {name!r} was changed or removed meanwhile")
    stored = {key: size for key, size in already_stored.items() if transaction.has(key)}

    def fits_beside(pinned: set[str]) -> bool:
        newly_pinned = needed_bytes - sum(size for key, size in stored.items() if key in pinned)
        return _size_of(transaction, pinned) + newly_pinned + transaction.overhead_bytes <= transaction.budget

    if not fits_beside(transaction.pinned_keys()):
        others = {key for pin in transaction.pins.values() if pin.name != name for key in pin.keys}
        rest = _not_replaced(disk, earlier, target, namespaces)
        if not fits_beside(others.union(rest.keys)):
            raise _does_not_fit(transaction, name, needed_bytes)
        if target.in_place_of is not None:  # The recipe stays, so that work which is killed can be done again.
            stub, recipe = target.stub()
            transaction.add(recipe)
            if not transaction.has(recipe.record.key):
                raise _does_not_fit(transaction, name, needed_bytes)
            rest = rest.merged(Pin(name, stub, [stub]))
        transaction.set_pin(name, rest if rest.chains else None)
    transaction.shrink(transaction.budget - max(0, needed_bytes - sum(stored.values())), also_keep=stored.keys())


def pin_prefix(
    store: Store, target: PinTarget, identity: Identity, family: MemoryFamily, tokens: Tokens, needed_bytes: int
) -> None:
    """Pin `tokens`, which a `Recorder` has saved with `unshared`. Raise if the disk did not take all of them."""

    def change(transaction: Transaction) -> None:
        disk = store.disk_view()
        chains = transaction.pins.get(target.name, Pin(target.name)).chains
        if target.in_place_of is not None and not any(target.replaces(disk, chain, ()) for chain in chains):
            raise LlamaKVError(f"the pin {target.name!r} was changed or removed meanwhile")
        pin = _pin_of(disk, target.name, identity, family, tokens)
        if pin is None:
            raise _does_not_fit(transaction, target.name, needed_bytes)
        recipes = [target.recipe.entry(identity.key)] if target.recipe else []
        _save_pin(transaction, disk, target, pin, recipes, {identity.settings["namespace"]}, needed_bytes)

    store.transact(change)


def _pin_of(disk: Store, name: str, identity: Identity, family: MemoryFamily, tokens: Tokens) -> Pin | None:
    """Return a pin of the entries that hold `tokens`, or None if any is missing."""
    keys = PrefixKeys(identity.key, tokens)
    matcher = Matcher(disk, keys)
    chain = [*(entry.record.key for entry in identity.file_entries[:1]), identity.key]
    looked_up = []
    for start, line in blocks(tokens, family.grid):
        end = min(line, len(tokens))
        pieces = matcher.match_block(start, line)
        unshared = unshared_cover(pieces)
        if not unshared and (whole := matcher.best_piece(keys.key(kinds.BLOCK, end), start, end)):
            unshared = [whole]
        if matched_length(pieces) < end or not unshared:
            return None
        looked_up += [piece.key for piece in pieces]
        chain += [piece.key for piece in unshared]
    if not family.rewinds:
        kind = checkpoint_kind(family)
        at_most = len(tokens)
        if not matcher.find(keys.key(kind, at_most)):
            return None
        for _ in range(_PINNED_CHECKPOINTS):
            if checkpoint := matcher.last_checkpoint(kind, at_most, above=0):
                chain.append(checkpoint.found.record.key)
                at_most = checkpoint.position - 1
    return Pin(name, list(dict.fromkeys(chain + looked_up)), [chain])


def _save_pin(
    transaction: Transaction,
    disk: Store,
    target: PinTarget,
    pin: Pin,
    recipes: Sequence[Entry | None],
    namespaces: Container[object],
    needed_bytes: int,
) -> None:
    """Add `pin` to what stays of any of the same name. `recipes` go at the ends of its chains, in their order."""
    for chain, recipe in zip(pin.chains, recipes, strict=False):
        if recipe:
            transaction.shrink(transaction.budget - bytes_on_disk(recipe.record, len(recipe.payload)), pin.keys)
            transaction.add(recipe)
            chain.append(recipe.record.key)
            pin.keys.append(recipe.record.key)
    if not all(map(transaction.has, pin.keys)):
        transaction.remove({recipe.record.key for recipe in recipes if recipe} - transaction.pinned_keys())
        raise _does_not_fit(transaction, pin.name, needed_bytes)
    rest = _not_replaced(disk, transaction.pins.get(pin.name, Pin(pin.name)), target, namespaces)
    # A prefix that is added again replaces an earlier self that had no recipe.
    again = [_without_recipe(chain) for chain in pin.chains]
    rest = _with_only(disk, rest, [chain for chain in rest.chains if chain not in again])
    transaction.set_pin(pin.name, rest.merged(pin))


def _without_recipe(chain: list[str]) -> list[str]:
    return [key for key in chain if kind_of(key) != kinds.RECIPE]


def _not_replaced(disk: Store, pin: Pin, target: PinTarget, namespaces: Container[object]) -> Pin:
    return _with_only(disk, pin, [chain for chain in pin.chains if not target.replaces(disk, chain, namespaces)])


def _with_only(disk: Store, pin: Pin, chains: list[list[str]]) -> Pin:
    """Return the part of a pin that has these chains, with the entries through which lookups reach them."""
    if chains == pin.chains and chains:
        return pin
    needed = {key for chain in chains for key in chain}
    for prompt in prompts_of(disk, replace(pin, chains=chains)):
        matcher = Matcher(disk, PrefixKeys(prompt.identity.key, unpacked(prompt.packed_tokens)))
        needed.update(piece.key for piece in matcher.match(prompt.identity.settings.get("grid") or MAX_GRID))
    return Pin(pin.name, [key for key in pin.keys if key in needed], chains)


def _does_not_fit(transaction: Transaction, name: str, needed_bytes: int) -> LlamaKVError:
    """Return the error that refuses a pin for its size."""
    pinned_bytes = _size_of(transaction, transaction.pinned_keys())
    return LlamaKVError(
        f"the pin {name!r} needs {format_size(needed_bytes)} and does not fit: the disk budget is "
        f"{format_size(transaction.budget)}, of which pins take {format_size(pinned_bytes)} and the index "
        f"{format_size(transaction.overhead_bytes)}; raise the budget, free disk space or remove a pin"
    )


def _size_of(transaction: Transaction, keys: set[str]) -> int:
    return sum(usage.size for key in keys if (usage := transaction.index.rows.get(key)))


def copy_key(keys: PrefixKeys, start: int, end: int) -> str:
    """Return the key under which the tokens [start, end) of a pinned prefix are kept as a copy for exports."""
    return make_key(kinds.COPY, f"{start} {keys.key(kinds.BLOCK, end)}".encode())


def export_pin(store: Store, pin: Pin, path: Path, packers: Iterable[Packer] = ()) -> None:
    """Write a pin's chains to a ZIP file, with the ranges packed whose identity has one of `packers`.

    Raise if an entry is missing or damaged, and leave `path` as it was.
    """
    packer_by_owner = {packer.identity.key: packer for packer in packers}
    if not pin.chains:
        raise LlamaKVError(f"all of the pin {pin.name!r} has been forgotten; warm it again, or unpin it")
    disk = store.disk_view()
    prompts = prompts_of(disk, pin)
    if len(prompts) < len(pin.chains) or not all(prompt.is_whole for prompt in prompts):
        raise LlamaKVError(f"part of the pin {pin.name!r} is missing or damaged; warm it again")
    pin = replace(pin, chains=list(map(_without_recipe, pin.chains)))

    def entries() -> Iterator[Entry]:
        for key in dict.fromkeys(key for chain in pin.chains for key in chain):
            found = disk.first(key)
            if found is None or (payload := disk.read(found)) is None:
                raise LlamaKVError(f"part of the pin {pin.name!r} is missing or damaged; warm it again")
            packer = packer_by_owner.get(found.record.owner)
            if packer and kind_of(key) in kinds.RANGES and (header := SegmentHeader.unpack(found.record.note)):
                payload = packer.pack(payload, header.start)
            yield Entry(_without_source(found.record), payload)

    try:
        with atomic_writer(path) as file:
            write_export(file, pin, [prompt.recipe.for_export() for prompt in prompts], entries())
    except OSError as error:
        raise LlamaKVError(f"cannot write {path}: {error.strerror}") from error


def write_export(file: IO[bytes], pin: Pin, recipes: Sequence[PinRecipe | None], entries: Iterable[Entry]) -> None:
    """Write an export of `entries`. The pin's chains are read only afterwards, so they may grow meanwhile."""
    keys = []
    version = EXPORT_VERSION
    with zipfile.ZipFile(file, "w") as archive:
        for entry in entries:
            keys.append(entry.record.key)
            if is_packed(entry.payload):
                version = PACKED_EXPORT_VERSION
            with archive.open(entry.record.key, "w", force_zip64=True) as member:
                member.write(encode_header(entry.record, entry.payload))
                member.write(entry.payload)
        texts = [json.loads(recipe.encode()) if recipe else None for recipe in recipes]
        manifest = {"version": version, "pin": asdict(replace(pin, keys=keys)), "recipes": texts}
        archive.writestr(_MANIFEST, encode_document(manifest))


def _without_source(record: Record) -> Record:
    """Return a record without its source. The name of a job or a program on this machine is no part of the pin."""
    header = SegmentHeader.unpack(record.note) if kind_of(record.key) in kinds.RANGES else None
    return replace(record, note=header._replace(source=None).pack()) if header else record


def import_pin(store: Store, path: Path | IO[bytes]) -> str:
    """Add an exported pin in place of what its name had in the same namespaces, and return that name."""
    with _opened(path) as export:
        name = export.pin.name
        needed_bytes = sum(export.sizes.values())
        target, namespaces = PinTarget(name), {identity.settings.get("namespace") for identity, _ in export.prefixes}

        def change(transaction: Transaction) -> None:
            disk = store.disk_view()
            same = [key for key, record in export.records.items() if transaction.stored_record(key) == record]
            make_room(transaction, disk, target, namespaces, needed_bytes, {key: export.sizes[key] for key in same})
            pin = Pin(name)
            for chain, (identity, tokens) in zip(export.pin.chains, export.prefixes, strict=True):
                grafted = _graft(transaction, disk, export, chain, identity, tokens)
                if grafted is None:
                    raise _does_not_fit(transaction, name, needed_bytes)
                pin = Pin(name, list(dict.fromkeys(pin.keys + grafted.keys)), pin.chains + grafted.chains)
            owners = (identity for identity, _ in export.prefixes)
            recipes = [
                each.entry(owner.key) if each else None for each, owner in zip(export.recipes, owners, strict=False)
            ]
            _save_pin(transaction, disk, target, pin, recipes, namespaces, needed_bytes)
            transaction.enforce_budget()  # Whole ranges may have replaced packed ones.

        store.transact(change)
    return name


class _Export:
    """An export that has been read through once and found whole."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        manifest = decode_document(self._member(_MANIFEST))
        if manifest.get("version") not in (EXPORT_VERSION, PACKED_EXPORT_VERSION):
            raise LlamaKVError(
                f"{archive.filename} is in export format {manifest.get('version')} and this llamakv reads formats "
                f"{EXPORT_VERSION} and {PACKED_EXPORT_VERSION}; upgrade llamakv"
            )
        self.pin = Pin.from_document(manifest["pin"])
        # Whatever paths the file may name are dropped, since `warm --pins` would read them.
        texts = manifest.get("recipes") or ()
        self.recipes = [PinRecipe.decode(json.dumps(each).encode()).for_export() if each else None for each in texts]
        if any(kind_of(key) == kinds.RECIPE for key in self.pin.keys):
            raise DamagedError("it holds an entry of the wrong kind")
        self.records: dict[str, Record] = {}
        self.sizes: dict[str, int] = {}
        for key in self.pin.keys:
            entry = self.entry(key)
            self.records[key] = entry.record
            self.sizes[key] = bytes_on_disk(entry.record, len(entry.payload))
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
        """Return the identity and the tokens of a chain, or raise DamagedError if it is no prefix."""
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
def _opened(path: Path | IO[bytes]) -> Iterator[_Export]:
    """Open an export and check all of it. Raise LlamaKVError if it is damaged."""
    try:
        file = open(path, "rb") if isinstance(path, Path) else path  # noqa: SIM115
    except OSError as error:
        raise LlamaKVError(f"cannot read {path}: {error.strerror}") from error
    with file:
        try:
            export = _Export(zipfile.ZipFile(file))
        except LlamaKVError:
            raise
        except _DAMAGE as error:
            raise LlamaKVError(f"{path} is damaged or is no llamakv export ({error}); nothing was imported") from error
        yield export


def _graft(
    transaction: Transaction, disk: Store, export: _Export, chain: list[str], identity: Identity, tokens: Tokens
) -> Pin | None:
    """Store one prefix of an export, and return its pin, or None if it did not fit.

    This directory may hold other prompts under the same keys, so each range is keyed anew. An entry that it has already
    is replaced only if that is damaged, or has a loss that the export's has not.
    """
    # A view hides an entry that has proved damaged, and the matcher must still find it once it is replaced.
    payloads, family = disk.disk_view(), identity.settings["memory"]

    def is_better_in_export(exported_key: str, stored_key: str) -> bool:
        present = payloads.get(stored_key)  # Its mapping ends with this call, or Windows could not replace the file.
        if present is None:
            return True
        return has_loss(present, family) and not has_loss(export.entry(exported_key).payload, family)

    keys = PrefixKeys(identity.key, tokens)
    matcher = Matcher(disk, keys)
    grid = max(1, identity.settings["grid"])
    exported = []
    pieces = matcher.match(grid)
    for key in chain:
        record = export.records[key]
        if kind_of(key) in kinds.RANGES:
            segment = export.segment(key)
            if matched_length(pieces) < segment.start:
                return None
            record = _placed(record, segment, keys, pieces)
        elif kind_of(key) in kinds.CHECKPOINTS:
            parents = (piece.key for piece in pieces if piece.end >= export.segment(key).start)
            record = replace(record, parent=next(parents, identity.key))
        if not transaction.has(record.key):
            transaction.add(Entry(record, export.entry(key).payload))
            pieces = matcher.match(grid)
        elif is_better_in_export(key, record.key) and (stored := transaction.stored_record(record.key)):
            transaction.rewrite(stored, export.entry(key).payload)
        exported.append(record.key)
    if matched_length(pieces) < len(tokens):
        return None
    return Pin(export.pin.name, list(dict.fromkeys(exported + [piece.key for piece in pieces])), [exported])


def _placed(record: Record, segment: Segment, keys: PrefixKeys, pieces: list[Piece]) -> Record:
    """Return the record for an imported range, in a directory where `pieces` of its prefix match already."""
    if (position := matched_length(pieces)) < segment.end:
        parent = pieces[-1].key if pieces else keys.owner
        return replace(record, key=keys.key(kinds.SEGMENT, position + 1), parent=parent)
    for piece in pieces:
        if piece.segment.start == segment.start and piece.segment.end == piece.end == segment.end:
            return piece.found.record
    # Lookups find these tokens in segments of other bounds, so this range is kept only for exports.
    return replace(record, key=copy_key(keys, segment.start, segment.end), parent=keys.owner)
