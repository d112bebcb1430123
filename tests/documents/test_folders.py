import os

import pytest

from llamakv.documents.folders import IgnoreRules, walk_files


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
