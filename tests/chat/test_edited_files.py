"""A conversation whose files are edited between its turns."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import DummyInput

from llamakv.chat import files
from llamakv.chat.files import read_files
from llamakv.chat.terminal import Terminal
from llamakv.cli.sampling import ChatFlags
from llamakv.conversations.conversation import Document
from llamakv.conversations.folder import ConversationFolder
from tests.chat.test_chat import answer, invoke, latest, open_chat, recording, reused
from tests.helpers.documents import block
from tests.helpers.support import cached


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("a.txt").write_text("Old")


def rewrite_saved_documents(change):
    folder = ConversationFolder()
    file = folder.file_of(folder.latest())
    saved = json.loads(file.read_text())
    for turn in saved["turns"]:
        turn["documents"] = [change(document) for document in turn["documents"]]
    file.write_text(json.dumps(saved))


def test_an_edited_file_is_attached_again_from_any_folder(models):
    Path("b.txt").write_text("Same")
    answer("-m", models["dense"], "-f", ".", "One?")
    before = os.stat("a.txt")
    Path("a.txt").write_text("New")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.chdir("../other")
    Path("b.txt").write_text("Another project's")
    result = invoke("--continue", "-q", "Two?", stdin="Piped")
    assert result.stderr == "Changed on disk, so the new version is attached: project/a.txt.\n"
    assert latest().turns[-1].text == block("project/a.txt", "New") + "Piped\n\nTwo?"
    assert (invoke("--continue", "-q", "Three?").stderr, latest().turns[-1].text) == ("", "Three?")


@pytest.mark.parametrize(("question", "first_message"), [("One?", "One?"), ("", "(Files that have changed since.)")])
def test_the_model_sees_only_the_latest_version_of_a_file(models, question, first_message):
    with closing(cached(models["dense"])) as llm:
        chat = open_chat(llm)
        chat.ask(question, documents=read_files(["a.txt"], None))
        Path("a.txt").write_text("New")
        chat.ask("Two?")
        reply = chat.ask("Three?")
        asked = [first_message, block("a.txt", "New") + "Two?", "Three?"]
        messages = []
        for text, turn in zip(asked, latest().turns, strict=True):
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": turn.assistant}]
        expected = llm.create_chat_completion(messages[:-1], max_tokens=1)
    assert reply.stats.prompt_tokens == expected["usage"]["prompt_tokens"]
    assert latest().turns[0].documents[0].text == block("a.txt", "Old").strip()


def test_a_file_that_is_saved_with_the_same_text_or_is_gone_costs_nothing(models):
    first = answer("-m", models["dense"], "-f", "a.txt", "One?")
    Path("a.txt").write_text("Old\r\n")
    assert invoke("--continue", "-q", "Two?").stderr == ""
    Path("a.txt").unlink()
    result = invoke("--continue", "--json", "Three?")
    assert "a.txt is no longer at" in result.stderr
    assert reused(json.loads(result.stdout)) > first["usage"]["prompt_tokens"]
    assert [turn.text for turn in latest().turns[1:]] == ["Two?", "Three?"]


def test_two_files_of_one_name_are_both_followed(models):
    answer("-m", models["dense"], "-f", "a.txt", "One?")
    os.chdir("../other")
    Path("a.txt").write_text("Second")
    answer("--continue", "-f", "a.txt", "Two?")
    Path("../project/a.txt").write_text("New")
    answer("--continue", "Three?")
    assert latest().turns[-1].text == block("a.txt", "New") + "Three?"


def test_an_edit_that_cannot_be_read_stops_the_turn_until_its_encoding_is_given(models):
    Path("a.txt").write_bytes("Café".encode("cp1252"))
    answer("-m", models["dense"], "--encoding", "cp1252", "-f", "a.txt", "One?")
    answer("--continue", "Two?")
    Path("a.txt").write_bytes("Menu\nThé".encode("cp1252"))
    result = invoke("--continue", "Three?")
    assert (result.exit_code, len(latest().turns)) == (1, 2)
    assert all(words in result.stderr for words in ("has changed", "line 2", "--encoding"))
    answer("--continue", "--encoding", "cp1252", "Three?")
    assert latest().turns[-1].text == block("a.txt", "Menu\nThé") + "Three?"


def test_an_edited_system_file_changes_the_system_prompt(models):
    Path("b.txt").write_text("Rules\n")
    answer("-m", models["dense"], "--system-file", "a.txt", "--system-file", "b.txt", "--system", "Typed", "One?")
    Path("a.txt").write_text("Newer\n")
    assert "the system prompt has the new version: a.txt." in invoke("--continue", "Two?").stderr
    assert latest().system == "Newer\n\nRules\n\nTyped"
    Path("b.txt").write_text("")
    answer("--continue", "Three?")
    assert (invoke("--continue", "-q", "Four?").stderr, latest().system) == ("", "Newer\n\nTyped")
    answer("--continue", "--system", "Plain", "Five?")
    Path("a.txt").write_text("Newest")
    answer("--continue", "Six?")
    assert latest().system == "Plain"


def test_a_running_chat_follows_edits_before_a_message_and_a_retry(models):
    with closing(cached(models["dense"])) as llm:
        chat, waiting = open_chat(llm), read_files(["a.txt"], None)
        Path("a.txt").write_text("Second")
        chat.ask("One?", documents=waiting)
        assert latest().turns[0].text == block("a.txt", "Second") + "One?"
        Path("a.txt").write_text("Third")
        chat.retry()
        chat.ask("Two?")
        Path("a.txt").write_text("Fourth")
        chat.retry()
    assert [turn.text for turn in latest().turns] == [
        block("a.txt", "Third") + "One?",
        block("a.txt", "Fourth") + "Two?",
    ]


def test_the_terminal_checks_each_file_once_for_a_message_and_sends_the_edit_of_one_that_waits(models, monkeypatch):
    hashed = []
    with closing(cached(models["dense"])) as llm, create_app_session(input=DummyInput()):
        terminal = Terminal(open_chat(llm), ChatFlags(), None, [], read_files(["a.txt"], None))
        Path("a.txt").write_text("New")
        terminal._handle("One?")
        monkeypatch.setattr(files, "_file_digest", recording(files._file_digest, hashed))
        terminal._handle("Two?")
    assert ([turn.text for turn in latest().turns], len(hashed)) == ([block("a.txt", "New") + "One?", "Two?"], 1)


def test_without_saved_paths_an_absolute_name_is_followed_and_a_relative_one_is_left_to_the_user(models):
    whole = Path("b.txt").absolute()
    whole.write_text("Old")
    answer("-m", models["dense"], "-f", "a.txt", "-f", whole, "One?")
    names = {"a.txt": "a.txt", "b.txt": str(whole)}  # The first release kept each path as it was typed.
    rewrite_saved_documents(lambda document: {"name": names[document["name"]], "length": document["length"]})
    for path in (Path("a.txt"), whole):
        path.write_text("New")
        os.utime(path, (path.stat().st_mtime + 60,) * 2)
    assert "a.txt here is newer than the one attached" in invoke("--continue", "Two?").stderr
    assert latest().turns[-1].text == block(whole, "New") + "Two?"
    assert "newer" not in invoke("--continue", "-f", "a.txt", "Three?").stderr
    assert latest().turns[-1].text == block("a.txt", "New") + "Three?"


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_a_file_descriptor_is_not_read_again():
    with open("a.txt") as file:
        (document,) = read_files([f"/dev/fd/{file.fileno()}"], None)
    assert document.path is None


@pytest.mark.parametrize("name", ["README.md", "/dev/fd/63"])
def test_documents_of_one_name_and_no_path_are_all_in_the_prompt(models, name):
    with closing(cached(models["dense"])) as llm:
        chat = open_chat(llm)
        chat.ask("One?", documents=[Document(name, "Alpha's port")])
        chat.ask("Two?", documents=[Document(name, "Beta's port")])
        first, second = latest().turns
        messages = [
            {"role": "user", "content": "Alpha's port\n\nOne?"},
            {"role": "assistant", "content": first.assistant},
            {"role": "user", "content": second.text},
        ]
        usage = llm.create_chat_completion(messages, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
