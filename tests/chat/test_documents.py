"""Documents in a chat: `--raw`, `--exclude`, the cache of their text, and what a refusal says."""

import json
import re
from pathlib import Path

import pytest
import xxhash

from llamakv import CacheDirectory
from llamakv.cache.texts import TextCache
from llamakv.chat.files import read_files
from llamakv.conversations.conversation import Document, Turn
from llamakv.conversations.folder import ConversationFolder, Transcript
from llamakv.documents import text as text_module
from llamakv.documents.extraction import Extracted
from llamakv.documents.text import ReadSettings, read_text
from llamakv.settings import CacheSettings
from tests.chat.test_chat import answer, invoke, latest, recording
from tests.chat.test_files import in_an_empty_folder, write  # noqa: F401
from tests.helpers.documents import block, pdf
from tests.helpers.office import notebook, paragraph, word

SECRET = "the vault opens at nine"


@pytest.fixture
def extractions(monkeypatch):
    calls = []
    monkeypatch.setattr(text_module, "extract", recording(text_module.extract, calls))
    return calls


def stored_texts(cache_dir):
    return [path for path in cache_dir.rglob("*") if path.is_file() and "text" in path.relative_to(cache_dir).parts]


def read_with_cache(name, **settings):
    cache = TextCache(CacheSettings(**settings))
    text = read_text(Path(name), None, ReadSettings(cache=cache))
    cache._store.flush()
    return text


def test_a_folder_of_documents_goes_in_as_text_and_raw_keeps_the_markup(models, caplog):
    write({"d/a.docx": word(paragraph("Word")), "d/b.html": "<p>Page</p>", "d/c.ipynb": notebook("Note")})
    write({"d/old.doc": b"\xd0\xcf\x11\xe0\0", "d/pack.zip": word(paragraph("Zip"))})
    answer("-m", models["dense"], "-f", "d", "Why?", stdin="<html>Piped")
    texts = [each.text + "\n\n" for each in latest().turns[0].documents]
    assert sorted(texts) == [
        block("d/a.docx", "Word"),
        block("d/b.html", "Page"),
        block("d/c.ipynb", "Note"),
        "Piped\n\n",
    ]
    for words in ("d/old.doc is in Office's old", "as binary: d/pack.zip", "which --raw keeps: d/b.html"):
        assert words in caplog.text
    answer("-m", models["dense"], "-f", "d/[ab].*", "--raw", "Why?", stdin="<html>Piped")
    assert latest().turns[0].text == block("a.docx", "Word") + block("b.html", "<p>Page</p>") + "<html>Piped\n\nWhy?"


def test_an_edited_page_is_read_as_it_was_attached_also_in_a_conversation_of_the_release(models):
    write({"old.html": "<p>One</p>", "new.html": "<p>One</p>"})
    digest, path = xxhash.xxh3_128_hexdigest(b"<p>One</p>"), str(Path("old.html").absolute())
    saved = Document("old.html", block("old.html", "<p>One</p>").strip(), path=path, digest=digest)
    Transcript(ConversationFolder(), "saved").put(Turn("Hi", "Hello", "stop", documents=[saved]))
    assert "markup" not in ConversationFolder().file_of("saved").read_text()
    answer("-m", models["dense"], "--continue", "-f", "new.html", "And?")
    assert latest().turns[1].text == block("new.html", "One") + "And?"
    write({"old.html": "<p>Two</p>", "new.html": "<p>Two</p>"})
    answer("--continue", "Now?")
    assert sorted(each.text + "\n\n" for each in latest().turns[2].documents) == [
        block("new.html", "Two"),
        block("old.html", "<p>Two</p>"),
    ]


def test_exclude_applies_to_folders_globs_and_named_files(caplog):
    write(dict.fromkeys(("src/a.py", "src/a.lock", "src/tests/b.py", "c.lock", "docs/d.md", "docs/tests/e.md"), "x"))
    files = read_files(["src", "c.lock", "docs/**/*.md"], None, reading=ReadSettings(exclude=("*.lock", "tests")))
    assert [each.name for each in files] == ["src/a.py", "d.md"]
    assert "left out c.lock, which --exclude matches" in caplog.text


def test_a_refusal_lists_the_largest_files_and_names_both_ways_out(models):
    write({f"d/{size}.txt": "x" * size for size in (100, 200, 300, 400, 500, 600)} | {"d/wide.txt": "é" * 280})
    arguments = ("-m", models["dense"], "-c", 1024, "-f", "d")
    refusal = invoke(*arguments, "Hi").stderr
    tags = len(block("d/600.txt", ""))
    assert re.findall(r"d/(\w+)\.txt \((\d+) tokens\)", refusal) == [
        (name, str(size + tags)) for name, size in {"600": 600, "wide": 561, "500": 500, "400": 400, "300": 300}.items()
    ]
    assert ("--exclude GLOB" in refusal, "--in-parts" in refusal) == (True, True)
    assert answer(*arguments, "--exclude", "[3-6w]*", "Hi")
    assert "check --exclude" in invoke(*arguments, "--exclude", "*", "Hi").stderr


def test_text_is_extracted_once_for_its_content_and_its_remark_is_kept(extractions, caplog):
    write({"a.pdf": pdf("One", ""), "copy.pdf": pdf("One", "")})
    assert (read_with_cache("a.pdf"), read_with_cache("copy.pdf"), len(extractions)) == ("One", "One", 1)
    assert "copy.pdf has no text on 1 of its 2 pages" in caplog.text
    write({"a.pdf": pdf("Two", "")})
    assert read_with_cache("a.pdf") == "Two"


def test_a_damaged_entry_costs_only_an_extraction(cache_dir):
    write({"a.docx": word(paragraph(SECRET))})
    read_with_cache("a.docx")
    (entry,) = stored_texts(cache_dir)
    entry.write_bytes(entry.read_bytes().replace(b"nine", b"five"))
    assert read_with_cache("a.docx") == SECRET


def test_forget_and_clear_remove_extracted_text(cache_dir):
    write({"a.docx": word(paragraph(SECRET)), "b.html": "<p>Other"})
    for name in ("a.docx", "b.html"):
        read_with_cache(name)
    assert CacheDirectory().forget("VAULT  opens").entries == 1
    assert [b"Other" in entry.read_bytes() for entry in stored_texts(cache_dir)] == [True]
    CacheDirectory().clear()
    assert stored_texts(cache_dir) == []


def test_text_that_is_forgotten_while_it_is_extracted_is_not_stored(cache_dir):
    def extract():
        CacheDirectory().forget(SECRET)
        return Extracted(SECRET)

    cache = TextCache(CacheSettings())
    assert cache.text_of("html", b"x", extract).text == SECRET
    cache._store.flush()
    assert stored_texts(cache_dir) == []


def test_extracted_text_stays_within_its_share_of_the_budget(cache_dir):
    for number in range(8):
        write({"a.html": f"<p>{number}{'x' * 100_000}"})
        read_with_cache("a.html", disk_bytes=2**20)
    assert 100_000 < sum(entry.stat().st_size for entry in stored_texts(cache_dir)) <= 2**18


def test_a_chat_stores_the_text_unless_it_saves_nothing(models, cache_dir, extractions):
    write({"a.docx": word(paragraph(SECRET))})
    arguments = ("-m", models["dense"], "-f", "a.docx", "Hi")
    for flags in (["--no-save"], ["--disk", "0"]):
        answer(*arguments, *flags)
        assert stored_texts(cache_dir) == []
    answer(*arguments, "--disk", "1GiB")
    answer(*arguments, "--no-save")
    assert (len(stored_texts(cache_dir)), len(extractions)) == (1, 3)
    assert json.dumps(latest().id).encode() in stored_texts(cache_dir)[0].read_bytes()


def test_a_chat_that_is_refused_leaves_no_text_that_nothing_would_delete(models, cache_dir):
    write({"a.docx": word(paragraph(SECRET * 100))})
    arguments = ("-m", models["dense"], "-c", 1024, "-f", "a.docx")
    assert "too many for a context" in invoke(*arguments, "Hi").stderr
    assert "gone.txt" in invoke(*arguments, "-f", "gone.txt", "Hi").stderr
    assert stored_texts(cache_dir) == []
    answer(*arguments, "-c", 4096, "Hi")
    assert len(stored_texts(cache_dir)) == 1
