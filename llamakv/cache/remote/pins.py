"""Pushes pins to a remote, and pulls, lists and removes them.

A pin there is a *manifest*, which names the objects that hold its prompts, and is written after all of them.

Writers take no lock. Each first writes a *draft* of its own, which names the objects that it needs or will remove,
and only then reads what the others have written. So of a push and a removal, at least one sees the other: the removal
spares the objects, or the push waits and uploads them again. The draft of a writer that was killed says what it left.
"""

import base64
import json
import tempfile
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, NamedTuple

from llamakv.cache import kinds
from llamakv.cache.manage.pins import copy_key, import_pin, write_export
from llamakv.cache.manage.recipes import PinnedPrompt, PinRecipe, prompts_of
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.match import PrefixKeys, Segment
from llamakv.cache.prefix.packer import Packer
from llamakv.cache.prefix.packing import has_loss
from llamakv.cache.prefix.tokens import unpacked
from llamakv.cache.remote.bucket import Bucket, DamagedObjectError, all_at_once
from llamakv.cache.remote.objects import (
    PACKED,
    PINNED,
    ObjectPart,
    PrefixNames,
    Span,
    checkpoint_kind_of,
    decode,
    encode,
    spans_of,
    stored_parts,
)
from llamakv.cache.store.entry import Entry, Record, kind_of
from llamakv.cache.store.faults import logger
from llamakv.cache.store.pins import Pin
from llamakv.cache.store.store import Store
from llamakv.errors import LlamaKVError

Report = Callable[[int, int], None]
"""Hears how many tokens have been moved, and how many there are."""

PinDocument = dict[str, Any]

_DRAFT = "-draft-"
# A draft this old is taken to be that of a writer that was killed.
_ABANDONED_SECONDS = 24 * 3600
_LONGEST_REMOVAL_SECONDS = 60
_ASKED_AT_ONCE = 32


@dataclass(frozen=True)
class RemotePin:
    """A pin on a remote, as `ls --remote` shows it."""

    name: str
    models: list[str]
    tokens: int
    pushed_at: str
    """The time in ISO 8601."""


class Moved(NamedTuple):
    """What a push or a pull did. The other side had the rest of the blocks already."""

    blocks: int
    moved_blocks: int
    moved_bytes: int
    packing: tuple[str, ...] = ()
    """For each model of a packed push, a line with the ratio and the loss."""


def push(store: Store, bucket: Bucket, pin: Pin, packers: Sequence[Packer], report: Report) -> Moved:
    """Upload the objects of a pin that the remote lacks or has damaged, and put it in place of any of its name.

    The ranges of an identity that has one of `packers` are packed on the way.
    """
    packer_by_owner = {packer.identity.key: packer for packer in packers if not packer.obstacle}
    disk = store.disk_view()
    prompts = prompts_of(disk, pin)
    incomplete = LlamaKVError(f"part of the pin {pin.name!r} is missing, damaged or forgotten; warm it again")
    if not prompts or len(prompts) < len(pin.chains) or not all(prompt.is_whole for prompt in prompts):
        raise incomplete
    described = [_described(disk, bucket, prompt, packs=prompt.identity.key in packer_by_owner) for prompt in prompts]
    objects = {
        name: (prompt, Span(*span))
        for prompt, each in zip(prompts, described, strict=True)
        for name, *span in each["objects"]
    }
    place = _place_of(bucket, pin.name)
    draft = _write_draft(bucket, place + _DRAFT + uuid.uuid4().hex, needs=objects)
    bucket.mark_as_used()
    while any(_is_removing(document, objects) for document in _documents(bucket).values()):
        time.sleep(0.2)
    missing = _missing_or_damaged(bucket, list(objects))
    total, done, size = sum(objects[name][1].end - objects[name][1].start for name in missing), 0, 0
    for name in missing:
        report(done, total)
        prompt, span = objects[name]
        ranges = list(filter(None, (disk.first(key) for key in prompt.chain if kind_of(key) in kinds.RANGES)))
        parts = stored_parts(disk, prompt.identity, unpacked(prompt.packed_tokens), span, ranges)
        if parts is None:
            raise incomplete
        if packer := packer_by_owner.get(prompt.identity.key):
            parts = [
                part if part.is_checkpoint else part._replace(payload=packer.pack(part.payload, part.segment.start))
                for part in parts
            ]
        content = encode(parts)
        bucket.put(name, content)
        done, size = done + span.end - span.start, size + len(content)
    _write_indexes(bucket, set(objects))
    pushed_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
    tags = _tags_of(bucket, list(objects))
    manifest = {"name": pin.name, "pushed_at": pushed_at, "prompts": described, "objects": list(objects), "tags": tags}
    outdated = {
        name: document
        for name, document in _documents(bucket, place).items()
        if name == place or time.time() - document.get("at", 0) > _ABANDONED_SECONDS
    }
    bucket.put(place, json.dumps(manifest).encode())
    _remove_unused(bucket, draft, _named_by(outdated.values()) - objects.keys(), outdated.keys() - {place})
    return Moved(len(objects), len(missing), size, tuple(dict.fromkeys(each.description for each in packers)))


def pull(store: Store, bucket: Bucket, name: str, report: Report) -> Moved:
    """Fetch a pin, and add it as an import would. Blocks that the local store has are taken from there."""
    prompts = _manifest_of(bucket, name)["prompts"]
    total = sum(end - start for prompt in prompts for _, start, end, _ in prompt["objects"])
    pin, sizes, done = Pin(name), [], 0

    def entries_of(prompt: dict[str, Any]) -> Iterator[Entry]:
        nonlocal done
        identity, tokens = Identity(**prompt["identity"]), unpacked(base64.b64decode(prompt["tokens"]))
        keys = PrefixKeys(identity.key, tokens)
        yield Entry(Record(identity.key, "", identity.key, json.dumps(prompt["identity"]).encode()), b"")
        checkpoints = []
        for object_name, *fields in prompt["objects"]:
            report(done, total)
            span = Span(*fields)
            parts = stored_parts(store, identity, tokens, span)
            is_lossy = any(has_loss(part.payload, identity.settings["memory"]) for part in parts or ())
            if parts is None or (is_lossy and not object_name.startswith(PACKED)):
                content = bucket.get(object_name)
                if content is None:
                    raise LlamaKVError(f"part of the pin {name!r} is missing from {bucket.label}; push it again")
                sizes.append(len(content))
                parts = list(decode(content))
            done += span.end - span.start
            for part in parts:
                if part.is_checkpoint:
                    checkpoints.append(_as_entry(keys.key(checkpoint_kind_of(identity), span.end), keys, part))
                elif span.is_block or span.end == len(tokens):  # An earlier ending is there for its checkpoint alone.
                    yield _as_entry(copy_key(keys, part.segment.start, part.segment.end), keys, part)
        yield from checkpoints

    def all_entries() -> Iterator[Entry]:
        written = set()
        for prompt in prompts:
            pin.chains.append([])
            for entry in entries_of(prompt):
                pin.chains[-1].append(entry.record.key)
                if entry.record.key not in written:
                    written.add(entry.record.key)
                    yield entry

    recipes = [PinRecipe.decode(each["recipe"].encode()) if each["recipe"] else None for each in prompts]
    store.transact(lambda transaction: None)  # This makes the directory, or raises if that cannot be written.
    with tempfile.TemporaryFile(dir=store.layout.root) as file:
        write_export(file, pin, recipes, all_entries())
        import_pin(store, file)
    return Moved(sum(len(prompt["objects"]) for prompt in prompts), len(sizes), sum(sizes))


def list_pins(bucket: Bucket) -> list[RemotePin]:
    """Return the pins that the remote has under this secret, by name."""
    folder = _folder_of_pins(bucket)
    if reason := bucket.why_unused():
        raise LlamaKVError(reason)
    places = [f"{folder}/{name}" for name in bucket.read_index(folder) if _DRAFT not in name]
    pins = []
    for manifest in (each for place in places if (each := _read(bucket, place)) and "prompts" in each):
        models = sorted({prompt["identity"]["name"] for prompt in manifest["prompts"]})
        tokens = sum(len(unpacked(base64.b64decode(prompt["tokens"]))) for prompt in manifest["prompts"])
        pins.append(RemotePin(manifest["name"], models, tokens, manifest["pushed_at"]))
    return sorted(pins, key=lambda pin: pin.name)


def unpin(bucket: Bucket, name: str) -> int:
    """Remove a pin and the objects that no other pin uses, and return how many those were."""
    place = _place_of(bucket, name)
    documents = _documents(bucket, place)
    if not documents:
        raise _no_such_pin(bucket, name)
    return _remove_unused(bucket, place + _DRAFT + uuid.uuid4().hex, _named_by(documents.values()), documents)


def _described(disk: Store, bucket: Bucket, prompt: PinnedPrompt, *, packs: bool) -> dict[str, Any]:
    """Return a prompt's part of a manifest."""
    identity, tokens = prompt.identity, unpacked(prompt.packed_tokens)
    checkpoints = filter(None, (disk.first(key) for key in prompt.chain if kind_of(key) in kinds.CHECKPOINTS))
    endings = sorted(each.start for found in checkpoints if (each := Segment.unpack(found.record.note)))
    if endings:  # A pin that `forget` has cut can go on after its last checkpoint, with tokens that are of no use.
        tokens = tokens[: endings[-1]]
    spans = spans_of(tokens, identity.settings["grid"], endings or [len(tokens)])
    payloads = (disk.get(key) or b"" for key in prompt.chain if kind_of(key) in kinds.RANGES)
    area = PACKED if packs or any(has_loss(each, identity.settings["memory"]) for each in payloads) else PINNED
    names, recipe = PrefixNames(bucket, identity, tokens), prompt.recipe.for_export()
    return {
        "identity": {"name": identity.name, "settings": identity.settings},
        "tokens": base64.b64encode(tokens.tobytes()).decode(),
        "recipe": recipe.encode().decode() if recipe else None,
        "objects": [[f"{area}/{names.of(span)}", *span] for span in spans if endings or span.start < span.end],
    }


def _as_entry(key: str, keys: PrefixKeys, part: ObjectPart) -> Entry:
    return Entry(Record(key, keys.owner, keys.owner, part.segment._replace(source=None).pack()), part.payload)


def _missing_or_damaged(bucket: Bucket, names: list[str]) -> list[str]:
    """Return those of these objects that must be uploaded.

    Only a download can authenticate an object. It is spared if the object still has the tag that a push has recorded.
    """
    recorded = {pair for document in _documents(bucket).values() for pair in document.get("tags", {}).items()}
    tags = _tags_of(bucket, names)

    def is_sound(name: str) -> bool:
        if tags[name] and (name, tags[name]) in recorded:
            return True
        try:
            return tags[name] is not None and bucket.get(name) is not None
        except DamagedObjectError:
            return False

    return [name for name in names if not is_sound(name)]


def _tags_of(bucket: Bucket, names: list[str]) -> dict[str, str | None]:
    answers = []
    for start in range(0, len(names), _ASKED_AT_ONCE):
        answers += all_at_once(bucket.tag_of, names[start : start + _ASKED_AT_ONCE])
    return dict(zip(names, answers, strict=True))


def _remove_unused(bucket: Bucket, draft: str, objects: set[str], documents: Iterable[str]) -> int:
    """Remove these manifests and drafts, and those of `objects` that no other needs. Return how many those were."""
    _write_draft(bucket, draft, removes=objects)
    for name in documents:
        bucket.delete(name)
    # A push writes its manifest before it removes its draft, so a second look finds any that the first fell between.
    for _ in range(2 if objects else 0):
        objects = objects.difference(*(document["objects"] for document in _documents(bucket).values()))
    for name in objects:
        bucket.delete(name)
    _write_indexes(bucket, objects)
    bucket.delete(draft)
    bucket.write_index(_folder_of_pins(bucket))
    return len(objects)


def _write_draft(bucket: Bucket, name: str, *, needs: Iterable[str] = (), removes: Iterable[str] = ()) -> str:
    bucket.put(name, json.dumps({"at": time.time(), "objects": list(needs), "removes": list(removes)}).encode())
    return name


def _is_removing(document: PinDocument, objects: Container[str]) -> bool:
    """Return whether this is the draft of a removal that is under way, and may take any of these objects."""
    is_recent = abs(time.time() - document.get("at", 0)) < _LONGEST_REMOVAL_SECONDS
    return is_recent and any(name in objects for name in document.get("removes", ()))


def _named_by(documents: Iterable[PinDocument]) -> set[str]:
    return {name for document in documents for name in (*document["objects"], *document.get("removes", ()))}


def _write_indexes(bucket: Bucket, objects: set[str]) -> None:
    """Bring the index of each folder of endings among these objects up to date."""
    for folder in {name.rpartition("/")[0] for name in objects if name.count("/") > 1}:
        bucket.write_index(folder)


def _documents(bucket: Bucket, place: str = "") -> dict[str, PinDocument]:
    """Return the manifests and drafts by name, or only those of the pin at `place`."""
    folder = _folder_of_pins(bucket)
    names = [name for each in bucket.list_folder(folder) if (name := f"{folder}/{each}").startswith(place)]
    return {name: document for name in names if (document := _read(bucket, name))}


def _read(bucket: Bucket, name: str) -> PinDocument | None:
    """Return a manifest or a draft, or None if it has gone. A damaged one names nothing, so that it can be replaced."""
    try:
        content = bucket.get(name)
    except DamagedObjectError as error:
        logger.warning("%s", error)
        return {"objects": []}
    return dict(json.loads(content)) if content else None


def _manifest_of(bucket: Bucket, name: str) -> dict[str, Any]:
    content = bucket.get(_place_of(bucket, name))
    if content is None:
        raise _no_such_pin(bucket, name)
    return dict(json.loads(content))


def _no_such_pin(bucket: Bucket, name: str) -> LlamaKVError:
    names = ", ".join(pin.name for pin in list_pins(bucket))
    return LlamaKVError(f"{bucket.label} has no pin named {name!r}; its pins are: {names or 'none'}")


def _folder_of_pins(bucket: Bucket) -> str:
    return f"pins/{bucket.digest('pins')}"


def _place_of(bucket: Bucket, name: str) -> str:
    return f"{_folder_of_pins(bucket)}/{bucket.digest(f'pin {name}')}"
