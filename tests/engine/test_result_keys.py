"""A stored result's key holds the `repr` of some types, so renaming one of them, or a field, would lose results."""

import hashlib
from contextlib import closing

import llamakv
from llamakv.engine.replay import StoredResult
from tests.helpers.support import cached
from tests.helpers.templates import template_source
from tests.tiny import write_model

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"name": "f", "description": "", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}]
# Each digest is of what version 1 of the cache directory has in that request's key. Only a change in what the
# model may write, as when a call's keys were allowed in any order, is a reason for a new one.
BODIES = {
    "5e52af2c9e34": {"prompt": "x", "grammar": "root ::= [a-z]+"},
    "100620c3d1ab": CHAT,
    "3785435a3018": CHAT | {"tools": TOOLS, "tool_choice": "required"},
    "d89e2021ad62": CHAT | {"response_format": {"type": "json_object"}},
}


def test_requests_keep_the_keys_that_their_results_are_stored_under(tmp_path, monkeypatch):
    digests = []

    def note(model, request, *scope, **options):
        digests.append(hashlib.sha256((request["sampling"] + request["reply"]).encode()).hexdigest()[:12])

    monkeypatch.setattr(StoredResult, "of", note)
    path = write_model(tmp_path / "m.gguf", chat_template=template_source("Qwen3-Coder"))
    with closing(cached(path, {"n_ctx": 2048}, results=True)) as llm, llamakv.Engine(llm) as engine:
        for body in BODIES.values():
            engine.create(temperature=0, max_tokens=1, **body)
    assert digests == list(BODIES)
