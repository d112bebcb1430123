"""Remembering the tokens of each reply, so that it need not be decoded again when a client sends it back.

A reply comes back as fields, which the template writes in its own way. Its sampled tokens take the place of that text
only if all before it is the same, and both read as the same reasoning, answer and calls.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from llamakv.caches.value_store import MISSING, ValueStore
from llamakv.conversation.marks import MEDIA, Protector, unbroken
from llamakv.conversation.messages import Call, Message, arguments_of
from llamakv.conversation.parsing import Parsed, ReplyFormat, parse
from llamakv.conversation.tokenizing import continuation_tokenizer, specials_of
from llamakv.llama.model import Model
from llamakv.prefix import kinds
from llamakv.prefix.tokens import Tokens
from llamakv.store.record import Record, make_key


def _meaning(parsed: Parsed) -> list[Any]:
    calls = [[call.name, arguments_of(call.arguments), call.labels] for call in parsed.calls]
    return [parsed.reasoning.strip(), parsed.content.strip(), calls]


def _canonical(value: object) -> str:
    """JavaScript writes 1.0 as 1."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


class Recall:
    """For one request. `setting` is all besides the messages that shapes its prompt."""

    def __init__(
        self, model: Model, namespace: str, setting: object, media_urls: Sequence[str], protect: Protector
    ) -> None:
        self._model = model
        self._values = ValueStore(model.store, kinds.REPLY)
        self._namespace = namespace
        self._chain = _digest(repr(setting))
        self._media_urls = media_urls
        self._protect = protect
        self._found: list[dict[str, Any]] = []
        self._head: tuple[int, bytes] = (0, b"")

    def complete(self, messages: Sequence[Message]) -> list[Message]:
        """Give replies the reasoning that the client did not send back. The template decides whether it shows."""
        completed = []
        for message in messages:
            self._chain = self._chain_with(message)
            reply = self._stored() if message.role == "assistant" else None
            if reply and unbroken(message.content) in (reply["content"], reply["content"].strip()):
                self._found.append(reply)
                if message.reasoning is None:
                    message = replace(message, reasoning=self._protect(reply["meaning"][0]))
            completed.append(message)
            # The replies that follow depend on these too.
            self._chain = _digest(
                repr([self._chain, message.reasoning or "", message.call_id, message.others.get("name")])
            )
        return completed

    def pieces(self, text: str, reply_format: ReplyFormat) -> Iterator[str | Tokens]:
        """The rendered `text`, with sampled tokens wherever they can stand for it."""
        position, ending = 0, specials_of(self._model).ending
        for reply in self._found:
            start, digest = reply["head"]
            end = ending.search(text, start)
            if end and position <= start and _digest(text[:start]) == digest:
                # A template may leave out the marker with which its own prompt opened the reply.
                formats = (replace(reply_format, opening=opening) for opening in {"", reply["opening"]})
                meanings = (_meaning(parse(each, unbroken(text[start : end.start()]))) for each in formats)
                if _canonical(reply["meaning"]) in map(_canonical, meanings):
                    yield from (text[position:start] + reply["opening"], reply["tokens"])
                    position = end.start()
        yield text[position:]

    def await_reply_to(self, head: str) -> None:
        """`head` is the rendered prompt, without what it holds of the reply."""
        self._head, self._found = (len(head), _digest(head)), []

    def remember(self, tokens: Tokens, reply_format: ReplyFormat, template_source: str, *, is_whole: bool) -> None:
        if self._model.padding:  # In exact mode, a prompt's tokens must not depend on what the cache holds.
            return
        text = self._text_of(tokens, reply_format, template_source)
        parsed = parse(reply_format, text or "")
        if text is None or not (parsed.content.strip() or parsed.calls) or (parsed.calls and not is_whole):
            return
        is_plain = text == parsed.content.strip() and not reply_format.opening
        if is_plain and continuation_tokenizer(self._model)(text) == tokens.tolist():
            return  # It will come back as the same tokens anyway.
        calls = tuple(Call("", *self._protect([call.name, arguments_of(call.arguments)])) for call in parsed.calls)
        chain = self._chain_with(Message("assistant", self._protect(parsed.content), calls=calls))
        if identity := self._model.identity(adapters=[], namespace=self._namespace):
            identity.register(self._values.store)
            reply = {"tokens": tokens, "head": self._head, "opening": reply_format.opening, "content": parsed.content}
            record = Record(make_key(kinds.REPLY, identity.key.encode() + chain), owner=identity.key)
            self._values.put(record, reply | {"meaning": _meaning(parsed)})

    def _text_of(self, tokens: Tokens, reply_format: ReplyFormat, template_source: str) -> str | None:
        """None if the tokens hold something that the client never saw."""
        specials, vocabulary = specials_of(self._model), self._model.vocabulary
        markers, ids = specials.controls_in(reply_format.markers), tokens.tolist()
        pieces = [vocabulary.piece(token, special=token in markers) for token in ids]
        if {token for token, piece in zip(ids, pieces, strict=True) if not piece} - specials.controls_in(
            template_source
        ):
            return None
        try:
            return b"".join(pieces).decode()
        except UnicodeDecodeError:
            return None

    def _chain_with(self, message: Message) -> bytes:
        """It leaves out what clients change or drop without meaning to: ids, reasoning, and the spelling of JSON."""
        calls = [[call.name, call.arguments] for call in message.calls]
        urls = [self._media_urls[int(index)] for index in MEDIA.findall(message.content)]
        return _digest(_canonical([self._chain.hex(), message.role, message.content.strip(), calls, urls]))

    def _stored(self) -> dict[str, Any] | None:
        identity = self._model.identity(wait=False, adapters=[], namespace=self._namespace)
        key = identity and make_key(kinds.REPLY, identity.key.encode() + self._chain)
        reply = self._values.get(key, touch=not self._model.is_private) if key else MISSING
        return None if reply is MISSING else reply
