"""Jobs whose rows are documents: their text, `--raw`, `--exclude`, and resuming one that began with markup."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from llamakv.documents.extraction import Extracted
from tests.jobs.test_command import batch, read_rows  # noqa: F401
from tests.jobs.test_tables import run  # noqa: F401


def page(text):
    return f"<html>\n<body><p>{text}</p><script>track()</script></body>\n</html>"


@pytest.fixture(autouse=True)
def site(run):  # noqa: F811
    Path("site/old").mkdir(parents=True)
    for name in ("a.html", "b.html", "old/c.html"):
        Path("site", name).write_text(page(f"Page {name[-6]}"))


def texts(result):
    return [json.loads(line)["text"] for line in result.stdout.splitlines()]


def as_before_documents(output):
    """Make a journal's description say nothing of markup, as those of earlier releases do."""
    with closing(sqlite3.connect(f"{output}.resume")) as database, database:
        database.execute(
            "UPDATE job SET description = json_remove(description, '$.keeps_markup', '$.reads_markup_as_lines')"
        )


def test_a_document_is_a_row_of_its_text_unless_it_is_raw_or_excluded(run):  # noqa: F811
    assert texts(run("site")) == ["Page a", "Page b", "Page c"]
    assert texts(run("site/a.html")) == ["Page a"]
    assert texts(run("site/a.html", "--raw")) == [page("Page a")]
    assert texts(run("site/a.html", "--format", "text")) == page("Page a").splitlines()
    assert texts(run("site", "--exclude", "old", "--exclude", "a.*")) == ["Page b"]
    assert texts(run("site/a.html", "site/b.html", "--exclude", "b.html")) == ["Page a"]
    assert "leaves out every file" in run("site", "--exclude", "*.html", code=1).stderr
    assert "in.jsonl is none" in run("in.jsonl", "--exclude", "x", code=1).stderr
    Path("letter.rtf").write_text("{\\rtf1\\ansi\nDear all}")
    assert texts(run("letter.rtf")) == ["Dear all"]
    Path("letter.docx").write_bytes(b"PK\x03\x04 and no more")
    assert "line 1: letter.docx is damaged" in run("letter.docx", code=1).stderr


@pytest.mark.parametrize(("more", "is_stored"), [((), True), (("--dry-run",), False), (("--store", "none"), False)])
def test_extracted_text_is_cached_unless_the_job_stores_nothing(run, monkeypatch, more, is_stored):  # noqa: F811
    run("site/a.html", *more)
    monkeypatch.setattr("llamakv.documents.text.extract", lambda *_: Extracted("Extracted again", ""))
    assert texts(run("site/a.html")) == ["Page a" if is_stored else "Extracted again"]


@pytest.mark.parametrize("is_earlier_release", [True, False])
def test_a_job_that_began_with_markup_goes_on_with_it_and_says_so(run, caplog, is_earlier_release):  # noqa: F811
    run("site", "-o", "out", "--raw", "--limit", 1)
    if is_earlier_release:
        as_before_documents("out")
    for limit in (2, 3):
        caplog.clear()
        assert "1 answered" in run("site", "-o", "out", "--limit", limit).stderr
        assert "began with the markup" in caplog.text
    assert [row["text"] for row in read_rows(Path("out"))] == [page(f"Page {name}") for name in "abc"]
    run("site", "-o", "out", "--overwrite", "--limit", 1)
    assert read_rows(Path("out"))[0]["text"] == "Page a"
    assert "the flag --raw changed" in run("site", "-o", "out", "--raw", code=1).stderr


def test_a_job_that_read_one_page_as_lines_goes_on_so(run):  # noqa: F811
    run("site/a.html", "-o", "out", "--format", "text", "--limit", 1)
    as_before_documents("out")
    for limit in (2, 3):
        assert "1 answered" in run("site/a.html", "-o", "out", "--limit", limit).stderr
    assert [row["text"] for row in read_rows(Path("out"))] == page("Page a").splitlines()
