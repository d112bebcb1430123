"""Deletes conversations and turns, with what only they had put in the cache and the input history."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from llamakv.cache import kinds
from llamakv.cache.manage.remove import KeptLengths, Remover, with_remover
from llamakv.cache.manage.search import Search, folded, limit_to_before, matches_in
from llamakv.cache.manage.stats import open_directory
from llamakv.cache.manage.tree import Node, Tree
from llamakv.cache.prefix.segment_header import split_source
from llamakv.cache.store.store import Store
from llamakv.conversations.conversation import Conversation, Turn
from llamakv.conversations.folder import ConversationFolder
from llamakv.conversations.input_history import HistoryEntry, InputHistory
from llamakv.files import default_cache_dir
from llamakv.settings import PromptSource

_SEARCHED_CHARACTERS = 200
_SourceTest = Callable[[PromptSource], bool]


def delete_conversations(
    folder: ConversationFolder, names: Sequence[str], cache_dir: Path | None = None, *, force: bool = False
) -> None:
    """Delete all of these conversations or none. Only `force` deletes a file that cannot be opened.

    The files go last, so that running this again finishes a deletion that was cut short.
    """
    conversations = folder.read_for_deletion(names, force=force)
    others = [conversation for name, conversation in folder.readable().items() if name not in names]
    remove_traces(conversations, others, [cache_dir or default_cache_dir()])
    folder.delete(names)


def remove_traces(deleted: Sequence[Conversation], others: Sequence[Conversation], cache_dirs: Iterable[Path]) -> None:
    """Remove what only the `deleted` conversations had stored. `others` are the saved ones that stay."""
    ids = {conversation.id for conversation in deleted}
    typed = {turn.user.strip() for conversation in deleted for turn in conversation.turns}
    typed |= {conversation.system.strip() for conversation in deleted if conversation.system}

    def was_typed_there(line: HistoryEntry) -> bool:
        return line.conversation in ids if line.conversation else line.message in typed

    InputHistory().remove(was_typed_there)
    texts = _texts_of(deleted) - _texts_of(others)
    search = _search_for(texts)
    for store in _stores(deleted, cache_dirs):
        _remove(store, lambda source: source.name in ids, _saved_in(others), search, {}, texts)


def remove_turn_traces(
    conversation: Conversation,
    turn: Turn,
    saved: Sequence[Conversation],
    store: Store,
    kept_keys: dict[str, int],
) -> None:
    """Remove what only `turn` had stored. `saved` are all conversations as they will be without it.

    `kept_keys` are the segments of `store` that the chat still needs, each with the position up to which it does.
    """
    typed_there = (conversation.id, "")
    InputHistory().remove(lambda line: line.conversation in typed_there and line.message == turn.user.strip(), most=1)
    alone = replace(conversation, system=None, turns=[turn])
    texts = _texts_of([alone]) - _texts_of(saved)
    search = _search_for(texts)

    def is_of_turn(source: PromptSource) -> bool:
        return (source.name, source.turn) == (conversation.id, turn.id)

    store.flush()
    for each in _stores([conversation], [store.layout.root]):
        _remove(each, is_of_turn, _saved_in(saved), search, kept_keys, texts)


def remove_unsent_traces(conversation: Conversation, store: Store, kept_keys: dict[str, int]) -> None:
    """Remove what was stored ahead of time for files that will not be sent after all.

    `kept_keys` are the segments that the chat still needs, each with the position up to which it does.
    """
    # That is stored under the last turn, or under one that has been undone since.
    earlier = {"", *(turn.id for turn in conversation.turns[:-1])} if conversation.turns else set()

    def is_later(source: PromptSource) -> bool:
        return source.name == conversation.id and source.turn not in earlier

    _remove(store, is_later, lambda source: not is_later(source), None, kept_keys)


def _stores(conversations: Sequence[Conversation], cache_dirs: Iterable[Path]) -> list[Store]:
    """Open each of `cache_dirs`, and each cache directory that the conversations have used."""
    used = (Path(directory) for conversation in conversations for directory in conversation.cache_dirs)
    directories = {directory.resolve() for directory in (*cache_dirs, *used)}
    return [open_directory(directory) for directory in sorted(directories)]


def _saved_in(conversations: Sequence[Conversation]) -> _SourceTest:
    """Return a test of whether a source is part of these conversations. A copy of a file has the same ids."""
    saved = {(each.id, turn_id) for each in conversations for turn_id in ("", *(turn.id for turn in each.turns))}
    return lambda source: (source.name, source.turn) in saved


def _remove(
    store: Store,
    is_deleted: _SourceTest,
    is_saved: _SourceTest,
    search: Search | None,
    kept_keys: dict[str, int],
    texts: Collection[str] = (),
) -> None:
    """Remove the entries that `_limits` chooses from one directory, but keep what pins and `kept_keys` need.

    The extracted text of a document among `texts` goes too, whoever had that file read first.
    """
    # A message can have other line breaks than the text had when it was extracted.
    folded_texts = [folded(text.encode(errors="replace")) for text in texts]

    def is_among_texts(node: Node) -> bool:
        extracted = folded(bytes(store.get(node.record.key) or b""))
        return any(extracted in text for text in folded_texts)

    def change(remover: Remover) -> None:
        claims = remover.pin_claims()
        for key, end in kept_keys.items():
            if node := remover.tree.nodes.get(key):
                claims[node] = max(claims.get(node, 0), min(end, node.header.end))
        limits = _limits(remover.tree, is_deleted, is_saved, search)
        if texts:
            limits |= {node: 0 for node in remover.tree.top_down if node.kind == kinds.TEXT and is_among_texts(node)}
        remover.carry_out(remover.plan(limits, claims), is_purge=False)

    with_remover(store, change)


def _limits(tree: Tree, is_deleted: _SourceTest, is_saved: _SourceTest, search: Search | None) -> KeptLengths:
    """Choose the entries whose source is deleted and saved nowhere else, and those without one that `search` finds."""
    limits = KeptLengths()
    sources = {node: _conversation_of(node) for node in tree.top_down}
    for node, source in sources.items():
        parent_source = sources[node.parent] if node.parent in limits else None
        # Another terminal may have added a turn on top of the one that goes.
        follows_deleted = source and parent_source and source.name == parent_source.name
        if source and ((is_deleted(source) and not is_saved(source)) or follows_deleted):
            limits[node] = 0
    if search:
        found = KeptLengths()
        for node, match in matches_in(tree, search, lambda node: node.header.source is None):
            limit_to_before(found, node, match)
        limits |= {node: limit for node, limit in found.items() if node.is_range and node.header.source is None}
    # What an earlier deletion had to leave for the sake of these prompts goes with them.
    for node in reversed(tree.top_down):
        if node in limits and node.parent and (source := sources[node.parent]) and not is_saved(source):
            limits[node.parent] = 0
    return limits


def _conversation_of(node: Node) -> PromptSource | None:
    """Return an entry's source if that is a conversation, or else None."""
    has_plain_note = node.kind in (kinds.RESULT, kinds.ENCODING, kinds.TEXT)
    source = split_source(node.record.note)[1] if has_plain_note else node.header.source
    return source if source and source.kind == "conversation" else None


def _texts_of(conversations: Sequence[Conversation]) -> set[str]:
    """Return the system prompts, users' messages and documents of these conversations."""
    texts = [conversation.system or "" for conversation in conversations]
    for turn in (turn for conversation in conversations for turn in conversation.turns):
        texts += [turn.user, *(document.text for document in turn.documents)]
    return {text.strip() for text in texts} - {""}


def _search_for(messages: set[str]) -> Search | None:
    """Return a search for these messages in the cache, or None if there are none.

    An entry that was stored without a source can only be told by its text: a whole message, or a long one's start.
    """
    if not messages:
        return None
    patterns = []
    for message in messages:
        ending = rb"(?:\n\n|\s{0,8}\x1f)" if len(message) <= _SEARCHED_CHARACTERS else b""
        patterns.append(re.escape(message[:_SEARCHED_CHARACTERS].encode(errors="replace")) + ending)
    pattern = re.compile(rb"(?:(?<=\x1f)|(?<=\n\n)|(?<=\x1f\s))(?:" + b"|".join(patterns) + b")")
    return Search(pattern, most_bytes=4 * _SEARCHED_CHARACTERS + 16, sees_template=False)
