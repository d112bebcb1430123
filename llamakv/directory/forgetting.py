"""`forget`: removes a text from the cache, the saved conversations and the input history."""

import json
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from llamakv.directory.inventory import is_bookkeeping
from llamakv.directory.removing import Limits, Remover, with_remover
from llamakv.directory.searching import Search, limit_to_before, matches_in
from llamakv.directory.tree import Node
from llamakv.errors import LlamaKVError
from llamakv.prefix import kinds
from llamakv.prefix.segment_note import BOILERPLATE, split_source
from llamakv.saved.folder import ConversationFolder
from llamakv.saved.input_history import InputHistory
from llamakv.saved.redacting import redacted
from llamakv.store.store import Store

# The cache is searched for this much of a text, since all that follows it goes too.
_SEARCHED_CHARACTERS = 500
_MOST_SPACES = 64
_SPACES = re.compile(r"[ \t\r\n]+")


@dataclass
class Forgotten:
    """What held the text and was changed, or in a dry run, what would be."""

    entries: int = 0
    """The cache entries that were removed or cut."""
    size_bytes: int = 0
    pins: list[str] = field(default_factory=list)
    """The pins that now end before the text."""
    conversations: list[str] = field(default_factory=list)
    input_lines: int = 0
    unsearchable: list[str] = field(default_factory=list)
    """What may still hold the text, each with the reason."""


def forget(store: Store, text: str, *, dry_run: bool) -> Forgotten:
    """Searches the directory of `store`, the data folder, and every other directory that a conversation has used."""
    pattern, search = _patterns(text)
    report = Forgotten()
    # Conversations go first, or a chat that is open could read the text again and store it anew.
    directories = _forget_in_conversations(pattern, report, dry_run=dry_run)
    report.input_lines = InputHistory().remove(lambda line: bool(pattern.search(line.text)), dry_run=dry_run)
    with_remover(store, lambda remover: _forget_in_cache(remover, search, report, dry_run=dry_run))
    for directory in sorted(directories - {store.layout.root.resolve()}):
        other = Store(directory, rules=kinds.RULES, even_without_budget=True)
        try:
            with_remover(other, lambda remover: _forget_in_cache(remover, search, report, dry_run=dry_run))
        except OSError as error:
            report.unsearchable.append(f"the cache in {directory}, which a conversation has used: {error}")
    return report


def _patterns(text: str) -> tuple[re.Pattern[str], Search]:
    """Returns what finds the text in a string, and what finds it in the cache.

    A reply often repeats a text in another letter case, and a tool's arguments hold it as JSON, so both find those too.
    Any white space counts as the text's own.
    """
    if not isinstance(text, str) or not text.replace(BOILERPLATE.decode(), "").strip():
        raise LlamaKVError("the text to forget is empty; give some")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LlamaKVError("the text to forget is not valid Unicode; type it again") from None
    text = text.strip()
    start = _spellings(text.replace(BOILERPLATE.decode(), "")[:_SEARCHED_CHARACTERS].strip())
    most_bytes = max(len(each.encode()) + _MOST_SPACES * len(_SPACES.findall(each)) for each in start)
    in_strings = re.compile(_any_of(_spellings(text)), re.IGNORECASE)
    return in_strings, Search(re.compile(_any_of(start).encode(), re.IGNORECASE), most_bytes)


def _spellings(text: str) -> list[str]:
    # A pattern of bytes ignores the case of ASCII letters only.
    forms = [text, text.lower(), text.upper(), text.capitalize(), text.title()]
    forms += [unicodedata.normalize(kind, form) for form in forms for kind in ("NFC", "NFD")]
    forms += [json.dumps(form, ensure_ascii=is_ascii)[1:-1] for form in forms for is_ascii in (False, True)]
    return list({form.encode().lower(): form for form in forms}.values())


def _any_of(texts: list[str]) -> str:
    spaces = rf"[ \t\r\n]{{1,{_MOST_SPACES}}}"
    return "|".join(spaces.join(map(re.escape, _SPACES.split(text))) for text in texts)


def _forget_in_conversations(pattern: re.Pattern[str], report: Forgotten, *, dry_run: bool) -> set[Path]:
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
            if pattern.search(name):
                report.unsearchable.append(f"the conversation {name} has it in its name; delete or rename it")
            if (changed := redacted(conversation, pattern)) is not conversation:
                report.conversations.append(name)
                if not dry_run:
                    folder.write(name, changed, keeps_place=True)
    return directories


def _forget_in_cache(remover: Remover, search: Search, report: Forgotten, *, dry_run: bool) -> None:
    tree, limits, doubts = remover.tree, Limits(), dict[Node, str]()
    matches = list(matches_in(tree, search, lambda node: not node.is_orphan))
    for node, match in matches:
        limit_to_before(limits, node, match)
    for node in tree.top_down:
        # Nothing says what an orphan was computed from. A `forget` that was killed leaves such entries.
        if node not in limits or limits[node]:
            if node.is_orphan or _holds_elsewhere(remover, node, search):
                limits.update(dict.fromkeys((node, *node.descendants()), 0))
            elif reason := _why_unsearchable(node):
                doubts[node] = reason

    def length_before_text(ranges: list[Node]) -> int:
        pieces: list[bytes] = []
        for node in ranges:
            spelled = node.note.pieces_from(node.note.start)
            pieces[node.note.start :] = spelled or [b""] * (node.note.end - node.note.start)
        match = search.first_in(pieces, 0)
        return match.start if match else len(pieces)

    claims = remover.pin_claims(length_before_text)
    text_ends = {node: 0 for node, limit in limits.items() if not limit} | {node: match.end for node, match in matches}
    claims = {node: reach for node, reach in claims.items() if reach < text_ends.get(node, reach + 1)}
    removal = remover.plan(limits, claims, spares_pins=False)
    pins = remover.transaction.pins
    cut_keys = {node.record.key for node in removal.ends}
    report.pins += [name for name, pin in pins.items() if any(cut_keys.intersection(chain) for chain in pin.chains)]
    report.entries += sum(not is_bookkeeping(key) for key in cut_keys)
    report.size_bytes += sum(removal.freed_bytes.values())
    report.unsearchable += [
        f"the entry {node.record.key}: {why}" for node, why in doubts.items() if not removal.removes(node)
    ]
    report.unsearchable += [
        f"the pin {name} has it in its name; unpin it" for name in pins if search.pattern.search(name.encode())
    ]
    if not dry_run:
        remover.carry_out(removal, is_purge=True)


def _holds_elsewhere(remover: Remover, node: Node, search: Search) -> bool:
    """Returns whether an entry has the text anywhere but in a spelling: in a preview, a result or a source's name."""
    texts: list[bytes | memoryview] = [node.note.preview.encode()] if not node.note.spelling else []
    source = node.note.source
    if node.kind in (kinds.RESULT, kinds.ENCODING):
        text, source = split_source(node.record.note)
        texts.append(text)
    if node.kind == kinds.VALUE or (node.kind == kinds.RESULT and not node.record.note):
        texts.append(remover.payload_of(node) or b"")
    if source and source.kind != "conversation":
        texts.append(source.name.encode(errors="replace"))
    return any(map(search.pattern.search, texts))


def _why_unsearchable(node: Node) -> str | None:
    if node.kind in kinds.RANGES and not node.note.spelling:
        return "it was stored with only the start of its text"
    if node.kind == kinds.RESULT and not node.record.note:
        return "it is a result that was stored without its prompt"
    if node.kind == kinds.STATE:
        return "it is a whole LlamaState, which has tokens but no text"
    return None
