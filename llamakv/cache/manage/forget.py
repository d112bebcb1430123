"""`forget`: removes a text from the cache, the saved conversations and the input history."""

from dataclasses import dataclass, field
from pathlib import Path

from llamakv.cache import kinds
from llamakv.cache.manage.remove import KeptLengths, Removal, Remover, with_remover
from llamakv.cache.manage.search import Patterns, Search, limit_to_before, matches_in, patterns_for
from llamakv.cache.manage.stats import is_bookkeeping
from llamakv.cache.manage.tree import Node, Tree
from llamakv.cache.prefix.segment_header import split_source
from llamakv.cache.store.store import Store
from llamakv.conversations.conversation import PLACEHOLDER, encode, redacted, texts_of
from llamakv.conversations.folder import ConversationFolder
from llamakv.conversations.input_history import InputHistory
from llamakv.errors import LlamaKVError


@dataclass
class Forgotten:
    """What held the text and was changed, or in a dry run, what would be."""

    entries: int = 0
    """The cache entries that were removed or cut."""
    size_bytes: int = 0
    pins: list[str] = field(default_factory=list)
    """The pins that now end before the text."""
    conversations: dict[str, int] = field(default_factory=dict)
    """In how many places each held it."""
    input_lines: int = 0
    unsearchable: list[str] = field(default_factory=list)
    """What may still hold the text, each with the reason."""


def forget(store: Store, text: str, *, dry_run: bool) -> Forgotten:
    """Searches the directory of `store`, the data folder, and every other directory that a conversation has used."""
    patterns, report = patterns_for(text), Forgotten()
    pattern, search = patterns.in_strings, patterns.in_cache
    # Conversations go first, or a chat that is open could read the text again and store it anew.
    directories = _forget_in_conversations(patterns, report, dry_run=dry_run)
    report.input_lines = InputHistory().remove(lambda line: bool(pattern.search(line.text)), dry_run=dry_run)
    if store.writes_disk and not dry_run:
        # A process that keeps its prompts only in RAM hears of this through the directory, so there must be one.
        store.layout.create(store.faults)
    with_remover(store, lambda remover: _forget_in_cache(remover, search, report, dry_run=dry_run))
    for directory in sorted(directories - {store.layout.root.resolve()}):
        if not directory.is_dir():
            report.unsearchable.append(f"the cache in {directory}, which a conversation has used, is not there now")
            continue
        other = Store(directory, rules=kinds.RULES, even_without_budget=True)
        try:
            with_remover(other, lambda remover: _forget_in_cache(remover, search, report, dry_run=dry_run))
        except OSError as error:
            report.unsearchable.append(f"the cache in {directory}, which a conversation has used: {error}")
    return report


def _forget_in_conversations(patterns: Patterns, report: Forgotten, *, dry_run: bool) -> set[Path]:
    """Returns the cache directories that the conversations have used."""
    folder, directories = ConversationFolder(), set[Path]()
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
            if any(
                patterns.inside_words.search(part) for text in texts_of(changed) for part in text.split(PLACEHOLDER)
            ):
                report.unsearchable.append(f"the conversation {name} has it inside a longer word, which stays")
            if changed is not conversation:
                before, after = (encode(each).count(PLACEHOLDER.encode()) for each in (conversation, changed))
                report.conversations[name] = after - before
                if not dry_run:
                    folder.write(name, changed, keeps_place=True)
    return directories


def _forget_in_cache(remover: Remover, search: Search, report: Forgotten, *, dry_run: bool) -> None:
    tree, limits, doubts = remover.tree, KeptLengths(), dict[Node, str]()
    matches = list(matches_in(tree, search, lambda node: not node.is_orphan))
    for node, match in matches:
        limit_to_before(limits, node, match)
    for node in tree.top_down:
        if node not in limits or limits[node]:
            if _holds_elsewhere(remover, node, search):
                limits.update(dict.fromkeys((node, *node.descendants()), 0))
            elif reason := _why_unsearchable(node):
                doubts[node] = reason

    holders = set(limits)
    # Nothing says what an orphan was computed from. A `forget` that was killed leaves such entries.
    limits.update({node: 0 for node in tree.top_down if node.is_orphan})

    def length_before_text(ranges: list[Node]) -> int:
        pieces: list[bytes] = []
        for node in ranges:
            spelled = node.note.pieces_from(node.note.start)
            pieces[node.note.start :] = spelled or [b""] * (node.note.end - node.note.start)
        match = search.first_in(pieces, 0, is_last=True)
        return match.start if match else len(pieces)

    claims = remover.pin_claims(length_before_text)
    text_ends = {node: 0 for node, limit in limits.items() if not limit} | {node: match.end for node, match in matches}
    claims = {node: reach for node, reach in claims.items() if reach < text_ends.get(node, reach + 1)}
    removal = remover.plan(limits, claims, spares_pins=False)
    pins = remover.transaction.pins
    cut_keys = {node.record.key for node in removal.ends}
    report.pins += [name for name, pin in pins.items() if any(cut_keys.intersection(chain) for chain in pin.chains)]
    # What only goes as housekeeping is not counted, or a mistyped text would look as if it had been found.
    counted = [node for node in removal.ends if node in holders and not is_bookkeeping(node.record.key)]
    report.entries += len(counted)
    report.size_bytes += sum(removal.freed_bytes[node] for node in counted)
    report.unsearchable += _sources_named_so(tree, removal, search)
    report.unsearchable += [
        f"the entry {node.record.key}: {why}" for node, why in doubts.items() if not removal.removes(node)
    ]
    report.unsearchable += [
        f"the pin {name} has it in its name; unpin it" for name in pins if search.pattern.search(name.encode())
    ]
    if not dry_run:
        remover.carry_out(removal, is_purge=True, is_forgetting=True)


def _holds_elsewhere(remover: Remover, node: Node, search: Search) -> bool:
    """Returns whether an entry has the text anywhere but in a spelling: in a preview, a result or a value."""
    texts: list[bytes | memoryview] = [node.note.preview.encode()] if not node.note.spelling else []
    if node.kind == kinds.RESULT:
        texts.append(split_source(node.record.note)[0])
    if node.kind == kinds.VALUE or (node.kind == kinds.RESULT and not node.record.note):
        texts.append(remover.payload_of(node) or b"")
    return any(map(search.pattern.search, texts))


def _sources_named_so(tree: Tree, removal: Removal, search: Search) -> list[str]:
    """Names the files, jobs and programs whose own names have the text. Their prompts do not, so they stay."""
    sources = {node.note.source for node in tree.top_down if not removal.removes(node)}
    return [
        f"the source '{source.kind} {source.name}' has it in its name; clear its lines in `llamakv ls`"
        for source in sorted(filter(None, sources))
        if source.kind != "conversation" and search.pattern.search(source.name.encode(errors="replace"))
    ]


def _why_unsearchable(node: Node) -> str | None:
    if node.kind in kinds.RANGES and not node.note.spelling:
        return "it was stored with only the start of its text"
    if node.kind == kinds.RESULT and not node.record.note:
        return "it is a result that was stored without its prompt"
    if node.kind == kinds.STATE:
        return "it is a whole LlamaState, which has tokens but no text"
    return None
