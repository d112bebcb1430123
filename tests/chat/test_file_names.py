"""How a path is typed, and from where, does not change the prompt."""

import os
from pathlib import Path

import pytest

from llamakv.chat.files import read_files
from tests.chat.test_chat import answer, latest, reused


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "my [project]"
    for name in ("src/a.txt", "src/deep/b.txt", "docs/a.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"The text of {name}")
    (tmp_path / "link").symlink_to(root / "src")
    monkeypatch.chdir(root)
    return root


def names(*patterns, known=()):
    return [document.name for document in read_files(map(str, patterns), None, known)]


@pytest.mark.parametrize("in_repository", [True, False])
def test_every_spelling_gives_the_same_names(project, in_repository):
    if in_repository:
        (project / ".git").mkdir()
    for folder, prefix in (("", "src"), ("src", "."), ("src/deep", ".."), ("docs", "../src/"), ("..", "link")):
        os.chdir(project / folder)
        assert names(prefix) == names(project / "src") == ["src/a.txt", "src/deep/b.txt"]
        assert names(f"{prefix}/a.txt") == names(f"{prefix}/*.txt") == ["src/a.txt" if in_repository else "a.txt"]


def test_files_of_one_name_are_told_apart_and_keep_their_names_in_a_conversation(project):
    assert names("src/a.txt", "docs/a.txt") == ["src/a.txt", "docs/a.txt"]
    known = read_files(["src/a.txt"], None)
    assert names("docs/a.txt", known=known) == ["docs/a.txt"]
    assert names("src", known=known) == ["a.txt", "src/deep/b.txt"]


def test_a_chat_hits_however_the_folder_is_typed(project, models):
    first = answer("-m", models["dense"], "-f", "src/", "Why?")["usage"]["prompt_tokens"]
    os.chdir("src")
    for spelling in (".", Path.cwd()):
        assert reused(answer("-m", models["dense"], "-f", spelling, "Why?")) == first - 1


def test_a_conversation_follows_a_link_to_a_folder_when_that_is_pointed_elsewhere(project, models):
    Path("current").symlink_to("src")
    answer("-m", models["dense"], "-f", "current/a.txt", "Why?")
    Path("current").unlink()
    Path("current").symlink_to("docs")
    answer("--continue", "And now?")
    assert "The text of docs/a.txt" in latest().turns[-1].text
