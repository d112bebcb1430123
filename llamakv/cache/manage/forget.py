"""`forget`: removes a text from the cache, the saved conversations and the input history."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from llamakv.cache import kinds
from llamakv.cache.manage.recipes import text_in
from llamakv.cache.manage.remove import KeptLengths, Remover, with_remover
from llamakv.cache.manage.search import Patterns, Search, limit_to_before, matches_in, patterns_for
from llamakv.cache.manage.stats import is_bookkeeping, open_directory
from llamakv.cache.manage.tree import Node
from llamakv.cache.prefix.segment_header import split_source
from llamakv.cache.store.entry import kind_of
from llamakv.cache.store.store import Store
from llamakv.conversations.conversation import PLACEHOLDER, count_placeholders, redacted, texts_of
from llamakv.conversations.folder import ConversationFolder
from llamakv.conversations.input_history import InputHistory
from llamakv.errors import LlamaKVError


@dataclass
class Forgotten:
    """What held the text and was changed, or in a dry run, what would be."""

    entries: int = 0
    """How many cache entries were removed or cut."""
    size_bytes: int = 0
    pins: list[str] = field(default_factory=list)
    """The pins that now end before the text."""
    conversations: dict[str, int] = field(default_factory=dict)
    """By a conversation's name, in how many places it held the text."""
    input_lines: int = 0
    unsearchable: list[str] = field(default_factory=list)
    """What may still hold the text, each with the reason."""
    recipes: list[str] = field(default_factory=list)
    """The pins that no longer remember how one of their prompts was made, and so do not follow its files."""


def forget(store: Store, text: str, *, dry_run: bool) -> Forgotten:
    """Remove a text from the directory of `store`, the data folder, and every cache that a conversation has used."""
    patterns = patterns_for(text)
    report = Forgotten()
    forget_in_cache = partial(_forget_in_cache, search=patterns.in_cache, report=report, dry_run=dry_run)
    # Conversations go first, or a chat that is open could read the text again and store it anew.
    directories = _forget_in_conversations(patterns, report, dry_run=dry_run)
    report.input_lines = InputHistory().remove(
        lambda line: bool(patterns.in_strings.search(line.text)), dry_run=dry_run
    )
    if store.writes_disk and not dry_run:
        # A process that keeps its prompts only in RAM hears of this through the directory, so there must be one.
        store.layout.create(store.faults)
    with_remover(store, forget_in_cache)
    for directory in sorted(directories - {store.layout.root.resolve()}):
        if not directory.is_dir():
            report.unsearchable.append(f"the cache in {directory}, which a conversation has used, is not there now")
            continue
        try:
            with_remover(open_directory(directory), forget_in_cache)
        except OSError as error:
            report.unsearchable.append(f"the cache in {directory}, which a conversation has used: {error}")
    return report


def _forget_in_conversations(patterns: Patterns, report: Forgotten, *, dry_run: bool) -> set[Path]:
    """Replace the text with a placeholder in the saved conversations. Return the caches that they have used."""
    folder = ConversationFolder()
    directories: set[Path] = set()
    if not folder.path.is_dir():
        return directories
    with folder.locked():
        if not dry_run:
            folder.remove_leftovers()
        for name in folder.names():
            try:
                conversation = folder.read(name)
            except LlamaKVError as error:
                report.unsearchable.append(f"the conversation {name}: {error}")
                continue
            directories.update(Path(each).resolve() for each in conversation.cache_dirs)
            changed = redacted(conversation, patterns.in_strings)
            if patterns.in_strings.search(name):
                report.unsearchable.append(f"the conversation {name} has it in its name; delete or rename it")
            remaining = (part for text in texts_of(changed) for part in text.split(PLACEHOLDER))
            if any(map(patterns.inside_words.search, remaining)):
                report.unsearchable.append(f"the conversation {name} has it inside a longer word, which stays")
            if changed is not conversation:
                report.conversations[name] = count_placeholders(changed) - count_placeholders(conversation)
                if not dry_run:
                    folder.write(name, changed, keeps_place=True)
    return directories


def _forget_in_cache(remover: Remover, search: Search, report: Forgotten, *, dry_run: bool) -> None:
    """Remove the text from one cache directory, and add what was found to `report`."""
    tree = remover.tree
    limits = KeptLengths()
    matches = list(matches_in(tree, search, lambda node: not node.is_orphan))
    for node, match in matches:
        limit_to_before(limits, node, match)
    for node in tree.top_down:
        if limits.get(node) != 0 and _holds_elsewhere(remover, node, search):
            limits.update(dict.fromkeys((node, *node.descendants()), 0))
    holders = set(limits)
    # Nothing says what an orphan was computed from. A `forget` that was killed leaves such entries.
    limits.update({node: 0 for node in tree.top_down if node.is_orphan})

    # A pin keeps only what comes before the text.
    claims = remover.pin_claims(partial(_length_before_text, search))
    text_ends = {node: 0 for node, limit in limits.items() if not limit} | {node: match.end for node, match in matches}
    claims = {node: reach for node, reach in claims.items() if node not in text_ends or reach < text_ends[node]}
    removal = remover.plan(limits, claims, spares_pins=False)

    cut_keys = {node.record.key for node in removal.ends if node.kind != kinds.RECIPE}
    pins = remover.transaction.pins
    report.pins += [name for name, pin in pins.items() if any(cut_keys.intersection(chain) for chain in pin.chains)]
    lost = cut_keys | {node.record.key for node in removal.ends if node.kind == kinds.RECIPE}
    for name, pin in pins.items():
        if any(kind_of(chain[-1]) == kinds.RECIPE and lost.intersection(chain) for chain in pin.chains):
            report.recipes.append(name)
    # What only goes as housekeeping is not counted, or a mistyped text would look as if it had been found.
    held = (node for node in removal.ends if node in holders)
    counted = [node for node in held if node.kind == kinds.RECIPE or not is_bookkeeping(node.record.key)]
    report.entries += len(counted)
    report.size_bytes += sum(removal.freed_bytes[node] for node in counted)
    report.unsearchable += _doubts([node for node in tree.top_down if not removal.removes(node)], pins, search)
    if not dry_run:
        remover.carry_out(removal, is_purge=True, is_forgetting=True)


def _length_before_text(search: Search, ranges: list[Node]) -> int:
    """Return how many tokens of a pinned prefix come before the text, which is all of them if it has no match."""
    pieces: list[bytes] = []
    for header in (node.header for node in ranges):
        pieces[header.start :] = header.pieces_from(header.start) or [b""] * (header.end - header.start)
    match = search.first_in(pieces, 0, is_last=True)
    return match.start if match else len(pieces)


def _holds_elsewhere(remover: Remover, node: Node, search: Search) -> bool:
    """Return whether an entry has the text anywhere but in a spelling: in a preview, a note or a payload."""
    texts: list[bytes | memoryview] = [node.header.preview.encode()] if not node.header.spelling else []
    if node.kind == kinds.RESULT:
        texts.append(split_source(node.record.note)[0])
    if node.kind in (kinds.VALUE, kinds.TEXT) or (node.kind == kinds.RESULT and not node.record.note):
        texts.append(remover.payload_of(node) or b"")
    if node.kind == kinds.RECIPE:
        texts.append(text_in(remover.payload_of(node) or b""))
    return any(map(search.pattern.search, texts))


def _doubts(remaining: list[Node], pin_names: Iterable[str], search: Search) -> Iterator[str]:
    """Yield a sentence for each thing that stays but may hold the text: in its name, or where it cannot be searched."""
    for source in sorted({node.header.source for node in remaining if node.header.source}):
        if source.kind != "conversation" and search.pattern.search(source.name.encode(errors="replace")):
            yield f"the source '{source.kind} {source.name}' has it in its name; clear its lines in `llamakv ls`"
    for node in remaining:
        if node.kind in kinds.RANGES and not node.header.spelling:
            yield f"the entry {node.record.key}: it was stored with only the start of its text"
        elif node.kind == kinds.RESULT and not node.record.note:
            yield f"the entry {node.record.key}: it is a result that was stored without its prompt"
        elif node.kind == kinds.STATE:
            yield f"the entry {node.record.key}: it is a whole LlamaState, which has tokens but no text"
    for name in pin_names:
        if search.pattern.search(name.encode()):
            yield f"the pin {name} has it in its name; unpin it"
