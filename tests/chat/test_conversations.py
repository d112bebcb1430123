"""Saved conversations, and `llamakv conversations`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from llamakv import CacheDirectory, LlamaKVError
from llamakv.cli.main import main
from llamakv.conversations.conversation import Turn, encode
from llamakv.conversations.folder import ConversationFolder, Transcript

VERSION_1 = (Path(__file__).parents[1] / "fixtures" / "conversation-v1.json").read_bytes()


@pytest.fixture
def folder():
    folder = ConversationFolder()
    folder.path.mkdir(parents=True)
    folder.file_of("old").write_bytes(VERSION_1)
    return folder


def invoke(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_version_1_opens_with_nothing_lost(folder):
    conversation = folder.read("old")
    assert (conversation.system, conversation.model.adapters) == ("Answer briefly.", {"/models/style.gguf": 0.5})
    assert [turn.assistant for turn in conversation.turns] == ["Red.", "Rouge, 赤", ""]
    assert json.loads(encode(conversation)) == json.loads(VERSION_1) | {"id": conversation.turns[0].id}


def test_fields_of_a_later_release_and_paths_that_are_not_utf_8_do_not_keep_a_file_from_opening(folder):
    document = json.loads(VERSION_1) | {"id": "0123"}
    document["model"] |= {"path": "/models/\udcff.gguf", "adapters": {"/models/\udcff.lora": 1}}
    later = document | {"title": "Colours", "model": document["model"] | {"draft": None}}
    later["turns"] = [turn | {"rating": 5} for turn in document["turns"]]
    folder.file_of("later").write_text(json.dumps(later))
    assert json.loads(encode(folder.read("later"))) == document


def test_list_show_and_delete(folder):
    Transcript(folder, "new one").put(Turn("Hi\x1b[2J", "Hello\x07", "stop"))
    listed = json.loads(invoke("conversations", "list", "--json").stdout)
    assert [(each["name"], each["turns"], each["model"]) for each in listed] == [
        ("new one", 1, "default"),
        ("old", 3, "vision.gguf"),
    ]
    assert json.loads(invoke("conversations", "--json", "list").stdout) == listed
    assert "Hi\\x1b[2J" in invoke("conversations").stdout
    assert "## Assistant\n\nHello\\x07\n" in invoke("conversations", "show").stdout
    assert "[image]\n\nWhat colour is this?" in invoke("conversations", "show", "old").stdout
    shown = json.loads(invoke("conversations", "show", "old", "--json").stdout)
    assert shown == {"name": "old", "id": folder.read("old").id} | json.loads(VERSION_1)

    assert "no conversation named 'typo'" in invoke("conversations", "delete", "old", "typo").stderr
    assert len(folder.names()) == 2
    (folder.path / ".old.json.killed.tmp").write_bytes(VERSION_1)
    assert invoke("conversations", "delete", "old", "new one").exit_code == 0
    assert {file.name for file in folder.path.iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "damaged"),
        (VERSION_1[:400], "damaged"),
        (b"\0" * 100, "damaged"),
        (b"[]", "damaged"),
        (VERSION_1.replace(b'"Red."', b"7"), '"assistant"'),
        (VERSION_1.replace(b"2026-12-25T09:03", b"today"), "damaged"),
        (VERSION_1.replace(b"data:image/png", b"red.png"), "data URL"),
        (VERSION_1.replace(b"2048", b"true"), '"model"."context_tokens": Input should be a valid integer'),
        (VERSION_1.replace(b'"ending": "pending",', b""), '"turns".2."ending": Field required'),
        (b'{"format": "another", "version": 2}', '"format"'),
        (b'{"format": "llamakv-conversation", "version": 2}', "upgrade llamakv"),
    ],
    ids=range(11),
)
def test_a_damaged_or_newer_file_is_named_and_left_untouched(folder, content, words):
    file = folder.file_of("bad")
    file.write_bytes(content)
    commands = (
        ["chat", "--conversation", "bad", "Hi"],
        ["conversations", "show", "bad"],
        ["conversations", "delete", "bad"],
    )
    for command in commands:
        result = invoke(*command)
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert str(file) in result.stderr
        assert words in result.stderr
    listing = invoke("conversations", "list")
    assert "vision.gguf" in listing.stdout
    assert str(file) in listing.stderr
    assert file.read_bytes() == content
    assert invoke("conversations", "delete", "--force", "bad").exit_code == 0
    assert folder.names() == ["old"]


def test_a_file_damaged_during_a_chat_is_not_overwritten_and_a_deleted_one_stays_deleted(folder):
    transcript, file = Transcript(folder, "old"), folder.file_of("old")
    file.write_text("{")
    with pytest.raises(LlamaKVError, match="damaged"):
        transcript.put(Turn("Lost?"))
    assert file.read_text() == "{"
    file.unlink()
    with pytest.raises(LlamaKVError, match="deleted in another terminal"):
        transcript.put(Turn("Back?"))
    assert folder.names() == []


def test_writers_at_once_lose_no_turn_and_no_system_prompt(folder):
    transcripts = [Transcript(folder, "shared") for _ in range(4)]
    transcripts[0].use_system("Kept.")

    def write(writer):
        for number in range(10):
            transcripts[writer].put(Turn(f"{writer} {number}"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    stored = folder.read("shared")
    assert (stored.system, len({turn.user for turn in stored.turns})) == ("Kept.", 40)


def test_clearing_a_cache_in_the_same_directory_leaves_conversations(folder):
    CacheDirectory(folder.path.parent).clear()
    assert folder.file_of("old").read_bytes() == VERSION_1


def test_listing_and_the_chats_flags_load_no_llama_cpp():
    code = "import sys, llamakv.cli.chat, llamakv.cli.conversations; print({'llama_cpp', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
