"""Chats, pins, jobs and a running server share a cache, while their prompts are removed in every way."""

import random
import time
from contextlib import closing
from dataclasses import dataclass

import pytest

import llamakv
from llamakv.cache.manage.delete_conversations import delete_conversations
from llamakv.chat.chat import Chat
from llamakv.chat.display import Display
from llamakv.conversations.folder import ConversationFolder, Transcript
from llamakv.conversations.input_history import InputHistory
from llamakv.reuse.preview import Preview
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests.helpers.serving import serving
from tests.helpers.support import cached, clear_before, first_logits, fresh_logits, gap, plain, random_text
from tests.helpers.traces import holders
from tests.tiny import FAMILIES

LLAMA = {"n_ctx": 2048, "flash_attn": True, "swa_full": False}
SYSTEMS = [random_text(100, 20), random_text(101, 300), random_text(101, 300)[:270] + " Or so."]


@dataclass(eq=False)
class Sent:
    kind: str
    secret: str
    tokens: list
    time: float
    name: str = ""
    reusable: int = 0


class Mix:
    def __init__(self, path, server, home, seed):
        self.rng, self.server, self.home, self.path = random.Random(seed), server, home, path
        self.llm, self.reference = cached(path, LLAMA, results=True), plain(path, **LLAMA)
        self.directory, self.sent, self.chats, self.removed = llamakv.CacheDirectory(), [], {}, 0

    def new_message(self):
        secret = f"Z{self.rng.randrange(16**12):012X}"
        before, after = (random_text(self.rng.random(), self.rng.choice([2, 30, 120])) for _ in range(2))
        return secret, f"{before} {secret} {after}"

    def note(self, kind, secret, messages, started, name=""):
        self.llm.kv.flush()
        model = model_of(self.llm)
        tokens = Preview(model, messages, TemplateSettings()).rendered.tokens.tolist()
        sent = Sent(kind, secret, tokens, started, name)
        deadline = time.monotonic() + 30
        # The server writes in the background.
        while (reusable := self.reusable(sent)) < len(tokens) - 12:
            assert kind == "server"
            assert time.monotonic() < deadline
            time.sleep(0.02)
        time.sleep(0.1 if kind == "server" else 0)
        sent.reusable = reusable
        self.sent.append(sent)

    def reusable(self, sent):
        with closing(cached(self.path, LLAMA, read_only=True)) as reader:
            return reader.kv.explain(sent.tokens).cached_tokens

    def add(self):
        kind, (secret, text), started = (
            self.rng.choice(["chat", "chat", "pin", "job", "server"]),
            self.new_message(),
            time.time(),
        )
        system = self.rng.choice(SYSTEMS)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        name = self.rng.choice("ab") if kind == "chat" else secret[1:5] if kind == "pin" else ""
        if kind == "chat":
            if name not in self.chats:
                self.chats[name] = Chat(
                    model_of(self.llm),
                    Transcript(ConversationFolder(), name),
                    {"max_tokens": 5, "temperature": 0},
                    Display(is_quiet=True),
                )
                self.chats[name].set_system(system)
            chat = self.chats[name]
            conversation = chat.transcript.conversation
            if len(conversation.turns) > 3:
                return
            with chat.preparing() as thread:
                thread.join()
            conversation = chat.transcript.conversation
            messages = [{"role": "system", "content": conversation.system}]
            for turn in conversation.turns:
                messages += [{"role": "user", "content": turn.user}, {"role": "assistant", "content": turn.assistant}]
            messages.append({"role": "user", "content": text})
            InputHistory().add(text, conversation.id)
            chat.ask(text)
            with chat.preparing() as thread:
                thread.join()
        elif kind == "pin":
            self.llm.kv.warm(messages, pin=name)
        elif kind == "job":
            list(llamakv.batch(self.llm, [{"messages": messages}], store="all", max_tokens=5, temperature=0))
        else:
            self.server.client.chat.completions.create(model="any", messages=messages, max_tokens=5)
        self.note(kind, secret, messages, started, name)

    def with_later_turns(self, sent):
        return [
            each
            for each in self.sent
            if each is sent or (sent.kind == each.kind == "chat" and each.name == sent.name and each.time > sent.time)
        ]

    def forget(self, sent):
        forgotten = self.directory.forget(sent.secret)
        assert (forgotten.unsearchable, forgotten.pins) == ([], [sent.name] if sent.kind == "pin" else [])
        with closing(cached(self.path, LLAMA, read_only=True)) as reader:
            assert reader.kv.explain(sent.tokens).matched_tokens == bytes(token % 256 for token in sent.tokens).index(
                sent.secret.encode()
            )
        self.check([sent], self.home, self.with_later_turns(sent))

    def delete(self, sent):
        turns = [each for each in self.sent if (each.kind, each.name) == ("chat", sent.name)]
        delete_conversations(ConversationFolder(), [sent.name])
        del self.chats[sent.name]
        self.check(turns, self.home, turns)

    def undo(self, sent):
        undone = self.chats[sent.name].undo()
        gone = [each for each in self.sent if each.secret in undone.user]
        self.check(gone, self.home, gone)

    def clear_line(self, sent):
        """Its line is the first whose prompt alone goes through the secret."""
        ids = [line.id for line in self.directory.ls() if not self.directory.clear(line.id, dry_run=True).kept_by_pins]
        position = bytes(token % 256 for token in sent.tokens).index(sent.secret.encode())
        start = bytes(token % 256 for token in sent.tokens).rindex(b"user\n") + 5
        lines = [line for line in self.directory.ls() if line.id in ids and start <= line.start <= position < line.end]
        opening = bytes(token % 256 for token in sent.tokens[start:]).decode("latin-1")
        for line in lines:
            if " ".join(opening[line.start - start :].split()).startswith(line.preview[:12]) and len(line.preview) > 12:
                self.directory.clear(line.id)
                self.check([sent], self.home / "cache", [sent])
                return

    def clear_older(self, sent):
        """A later turn keeps the earlier ones of its conversation."""
        kept_chats = {each.name for each in self.sent if each.kind == "chat" and each.time >= sent.time}
        older = [each for each in self.sent if each.time < sent.time and each.kind != "pin"]
        clear_before(self.directory, sent.time - 0.02)
        gone = [each for each in older if not (each.kind == "chat" and each.name in kept_chats)]
        self.check(gone, self.home / "cache", older)

    def unpin_and_clear(self, sent):
        self.directory.unpin(sent.name)
        self.directory.clear()
        gone = [each for each in self.sent if each is sent or each.kind != "pin"]
        self.check(gone, self.home / "cache", gone)

    def remove(self):
        sent = self.rng.choice(self.sent)
        ways = {"chat": [self.delete, self.undo], "pin": [self.unpin_and_clear]}.get(sent.kind, [self.clear_line])
        self.rng.choice([self.forget, self.clear_older, *ways])(sent)

    def check(self, gone, folder, no_longer_cached):
        self.sent = [each for each in self.sent if each not in no_longer_cached]
        self.removed += len(gone)
        # Both running processes store again, through the segments that were cut.
        short = [{"role": "system", "content": SYSTEMS[1][:9]}]
        self.server.client.chat.completions.create(model="any", messages=short, max_tokens=1)
        self.llm.create_chat_completion(short, max_tokens=1)
        self.llm.kv.flush()
        time.sleep(0.1)
        assert [(each.secret, found) for each in gone if (found := holders(folder, each.secret))] == []
        assert self.directory.verify().problems == []
        with closing(cached(self.path, LLAMA, read_only=True, ram_bytes=0)) as reader:
            for each in [*self.sent, *gone]:
                reader.reset()
                assert gap(first_logits(reader, each.tokens), fresh_logits(self.reference, each.tokens)) < 0.05
                assert each in gone or reader.kv.last.disk_tokens >= each.reusable


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.one_in(2)
def test_what_is_removed_is_gone_and_the_rest_still_hits(models, own_directories, long_mode, caplog, family):
    for seed in range(6) if long_mode else [FAMILIES.index(family)]:
        with serving(own_directories, "-m", models[family], "-t", 1, "-c", 2048) as server:
            mix = Mix(models[family], server, own_directories, seed)
            with closing(mix.llm):
                for step in range(60 if long_mode else 12):
                    if step % 4 == 3 and mix.sent:
                        mix.remove()
                    else:
                        mix.add()
                    time.sleep(0.05)
                # A short run may not draw this way of removing.
                if chat := next((each for each in mix.sent if each.kind == "chat"), None):
                    mix.delete(chat)
        assert mix.removed
        delete_conversations(ConversationFolder(), ConversationFolder().names())
        for name in mix.directory.stats().pins:
            mix.directory.unpin(name)
        mix.directory.clear()
    assert caplog.text == ""
