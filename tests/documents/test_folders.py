import os
from pathlib import Path

import pytest

from llamakv.documents.folders import Exclusions, IgnoreRules, glob_files, walk_files


@pytest.fixture
def top(tmp_path):
    top = tmp_path / ".top"
    for name in ("z.txt", "a.log", "b/c.txt", "b/.secret", "b/a/d.txt", "b.txt", ".hidden/e.txt", "build/f.txt"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(name)
    (top / ".gitignore").write_text("*.log\n!\nbuild/\n")
    (top / "file-link").symlink_to("z.txt")
    (top / "folder-link").symlink_to("b")
    (top / "broken-link").symlink_to("gone")
    os.mkfifo(top / "pipe")
    return top


def walked(top, *rules):
    return [path.relative_to(top).as_posix() for path in walk_files(top, *rules)]


def test_a_folders_own_files_come_first_and_hidden_ones_pipes_and_linked_folders_are_left_out(top):
    assert walked(top) == ["a.log", "b.txt", "file-link", "z.txt", "b/c.txt", "b/a/d.txt", "build/f.txt"]


def test_ignore_rules_apply_only_when_given(top):
    assert walked(top, IgnoreRules(top)) == ["b.txt", "file-link", "z.txt", "b/c.txt", "b/a/d.txt"]


def test_a_folder_that_cannot_be_read_is_skipped_with_a_warning(tmp_path, caplog):
    assert walked(tmp_path / "gone") == []
    assert f"skipped a folder: cannot read {tmp_path / 'gone'}" in caplog.text


def matched(top, pattern, *rules):
    files = glob_files(top, Path(pattern), *rules)
    return files and [path.relative_to(top).as_posix() for path in files]


def test_a_glob_matches_as_in_a_shell_and_a_folder_gives_its_files(top):
    assert matched(top, "**/*.txt", IgnoreRules(top)) == ["b.txt", "b/a/d.txt", "b/c.txt", "z.txt"]
    assert matched(top, "**") == walked(top)
    assert matched(top, "[b]/**/a") == ["b/a/d.txt"]
    assert matched(top, "folder-*/c.txt") == ["folder-link/c.txt"]
    assert matched(top, "*/.secret") == ["b/.secret", "folder-link/.secret"]
    assert (matched(top, "*.log", IgnoreRules(top)), matched(top, "*.md")) == ([], None)


def test_a_recursive_glob_ends_where_folders_link_to_each_other(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text(name)
        for other in "abc":
            (tmp_path / name / f"to-{other}").symlink_to(f"../{other}")
    assert matched(tmp_path, "**/*.md") == ["a/README.md", "b/README.md", "c/README.md"]


@pytest.mark.parametrize(
    ("glob", "left_out"),
    [
        ("*.log", {"a.log"}),
        ("a", {"b/a/d.txt"}),
        ("b/", {"b/c.txt", "b/a/d.txt"}),
        ("b/*.txt", {"b/c.txt"}),
        ("./.top/b/a", {"b/a/d.txt"}),
        (".top/**/?.log", {"a.log"}),
        ("{top}/build/", {"build/f.txt"}),
        (".top", set()),
        ("!z.txt", set()),
    ],
)
def test_an_excluded_glob_starts_at_the_folder_or_as_a_shell_would_take_it(top, monkeypatch, glob, left_out):
    monkeypatch.chdir(top.parent)
    typed = Path(".top")
    assert set(walked(typed)) - set(walked(typed, Exclusions([glob.format(top=top)], typed))) == left_out
