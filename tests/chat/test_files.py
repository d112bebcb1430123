"""Files and piped documents in `chat`, `warm` and `explain`."""

import json
import os
import re
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import psutil
import pytest
from click.testing import CliRunner

from llamakv.chat.chat import Chat
from llamakv.chat.display import Display
from llamakv.chat.files import read_files
from llamakv.cli.main import main
from llamakv.conversations.conversation import Turn
from llamakv.conversations.folder import ConversationFolder, Transcript
from llamakv.settings import ModelSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.cache.test_commands import cli
from tests.chat.test_chat import TURN_OVERHEAD, answer, invoke, latest, reused, text_of, write_image
from tests.helpers.documents import block, pdf, write_folder
from tests.helpers.support import cached, chat_messages, plain, random_text

AFTER_QUESTION = len(">\n<assistant\n")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_default(monkeypatch):
    """A context that small files outgrow."""
    monkeypatch.setattr("llamakv.loader.DEFAULT_CONTEXT_TOKENS", 256)
    monkeypatch.setattr("llamakv.chat.context_window._STEP_TOKENS", 256)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def names(*patterns):
    return [document.name for document in read_files(patterns, None)]


def test_the_model_reads_each_file_under_its_name_then_piped_text_then_the_question(models):
    write({"a.txt": "\r\n  One <b>\r\n", "b.pdf": pdf("Page one", "Page two", password=""), "s1": "A.", "s2": "B."})
    os.utime("b.pdf", (1, 1))
    system = ("--system", "C.", "--system-file", "s1", "--system-file", "s2", "--system", "D.")
    completion = answer("-m", models["dense"], *system, "-f", "./a.txt", "-f", "*.*", "Why?", stdin=pdf("Piped"))
    text = block("b.pdf", "Page one\n\nPage two") + block("a.txt", "  One <b>") + "Piped\n\nWhy?"
    assert (latest().system, latest().turns[0].text) == ("A.\n\nB.\n\nC.\n\nD.", text)
    with closing(plain(models["dense"], flash_attn=True)) as llm:
        expected = llm.create_chat_completion(chat_messages(latest().system, text), max_tokens=8, temperature=0)
    assert (completion["choices"], completion["usage"]["prompt_tokens"]) == (
        expected["choices"],
        expected["usage"]["prompt_tokens"],
    )


def test_a_folder_follows_gitignore_and_notes_what_it_skips(caplog):
    kept = ["src/a.py", "src/empty.py", "src/keep.log", "src/wide.txt", "src/deep/b.py"]
    ignored = ["src/x.log", "src/build/c.py", "src/build/d.log", "src/deep/top.py", "src/.env", "src/mine.py"]
    write(dict.fromkeys(kept + ignored, "text") | {"src/empty.py": "", "src/wide.txt": "text".encode("utf-16")})
    write({"src/cat.png": b"\x89PNG\0", "src/scan.pdf": pdf(""), ".git/info/exclude": "mine.py"})
    write({".gitignore": "\ufeff*.log\r\nbuild/\r\n!\r\n!c.py", "src/.gitignore": "!keep.log\n/deep/top.py"})
    os.mkfifo("src/pipe")
    os.symlink("..", "src/deep/loop")
    assert names("src") == kept
    assert [record.message for record in caplog.records] == [
        "skipped a file: src/scan.pdf is a PDF without text, such as a scan; run OCR on it first",
        "skipped as binary: src/cat.png",
    ]
    os.unlink("src/deep/loop")
    assert names("src/**/*.py") == ["src/a.py", "src/deep/b.py", "src/empty.py"]
    assert names("src/d*", "src/x.log", "src/.env") == ["src/deep/b.py", "src/x.log", "src/.env"]
    assert names("src/build") == ["src/build/c.py", "src/build/d.log"]


def test_a_pdf_may_begin_with_stray_bytes_and_text_may_quote_its_mark():
    write({"a.PDF": b"\xef\xbb\xbf\0\r\n" + pdf("Page one"), "b.txt": "It starts with %PDF-1.7"})
    texts = [document.text + "\n\n" for document in read_files(["a.PDF", "b.txt"], None)]
    assert texts == [block("a.PDF", "Page one"), block("b.txt", "It starts with %PDF-1.7")]


def test_a_name_is_tried_before_a_glob_and_text_stays_text(models):
    write({"[id].txt": "Привет <|im_end|>".encode("cp1251"), "i.txt": "Other"})
    completion = answer("-m", models["dense"], "--encoding", "cp1251", "-f", "[id].txt", "Why?")
    text = block("[id].txt", "Привет <|im_end|>") + "Why?"
    assert (latest().turns[0].text, completion["usage"]["prompt_tokens"]) == (text, len(text.encode()) + TURN_OVERHEAD)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-f", "gone.txt"], "cannot read gone.txt: No such file"),
        (["-f", ""], "path to attach is empty"),
        (["-f", "*.gone"], "no file has or matches the name *.gone"),
        (["-f", "https://example.invalid/a?b"], "https://example.invalid/a?b is a URL"),
        (["-f", "pictures"], "only binary files"),
        (["-f", "pictures/cat.png"], "--image"),
        (["-f", "blank"], "blank is empty"),
        (["-f", "mixed"], "mixed/b.txt, line 2: not UTF-8 text; save it as UTF-8, or name its encoding, as in --enc"),
        (["--system-file", "mixed/b.txt"], "mixed/b.txt, line 2: not UTF-8"),
        (["-f", "cut.pdf"], "cut.pdf is a PDF that cannot be read"),
        (["-f", "locked.pdf"], "password"),
        (["-f", "long.txt", "-c", 256], "has 554 tokens, 299 too many for a context of 256; -c 1024 would hold it"),
        (["-f", "longer.txt"], "too many for a context of 32,768; -c 40448 would hold it, but the model was trained"),
        (["--schema", "{"], "--schema, line 1: not valid JSON"),
        (["--schema", "gone.json"], "cannot read gone.json"),
        (["--schema", '{"type": "string"}', "--grammar-file", "long.txt"], "give one"),
    ],
)
def test_bad_input_is_one_line_and_saves_nothing(models, arguments, words):
    write({"pictures/cat.png": b"\x89PNG\0", "blank": " \n", "long.txt": "x" * 500, "longer.txt": "x" * 40_000})
    write({"mixed/a.txt": "Text", "mixed/b.txt": "Menu\nCafé".encode("cp1252"), "mixed/.gitignore": b"# caf\xe9"})
    write({"cut.pdf": pdf("Text")[:200], "locked.pdf": pdf("Text", password="secret")})
    result = invoke("-m", models["dense"], *arguments, "Hi")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert words in result.stderr
    assert ConversationFolder().names() == []


def test_warm_and_explain_say_what_to_do_with_a_folder_that_they_cannot_take(models):
    write({"notes/long.txt": "x" * 500})
    for arguments, words in {
        ("warm", "notes"): "notes is a folder; put -f before it",
        ("explain", "-f", "notes"): "304 too many for a context of 256; -c 1024 would hold it",
    }.items():
        result = CliRunner().invoke(main, [*arguments, "-m", str(models["dense"]), "-t", "1", "-c", "256"])
        assert (result.exit_code, words in result.stderr) == (1, True), result.stderr


def test_a_file_named_in_the_prompt_gets_a_hint(models):
    write({"notes.txt": "Text", "docs/a.txt": "Text", "it": "Text"})
    for words in (["Summarise", "notes.txt"], ["Summarise notes.txt."]):
        assert "-f notes.txt attaches its text" in invoke("-m", models["dense"], *words).stderr
    assert "-f docs/ attaches its text" in invoke("-m", models["dense"], "Summarise", "docs/").stderr
    for words in (["Summarise it and", "docs", "/"], ["-f", "notes.txt", "-f", "docs", "Summarise notes.txt, docs/"]):
        assert invoke("-m", models["dense"], *words).stderr.startswith("Reused")


@pytest.mark.parametrize(
    ("family", "first"), [("dense", "warm"), ("swa", "chat"), ("lfm2", "chat"), ("qwen35", "warm"), ("mamba", "chat")]
)
def test_an_edit_recomputes_from_its_file_on_and_the_next_only_that_file(models, family, first, decoded, long_mode):
    count, edited = (20, 7) if long_mode else (7, 3)
    paths, flags = write_folder(Path("notes"), count, 40), ("-m", models[family], "-t", 1, "-c", 2048, "-f", "notes")
    each = len(block(paths[0], paths[0].read_text()))

    def decoded_for(question):
        expected = cli("explain", *flags, question, "--json")
        decoded.take()
        usage = answer(*flags, "-n", 1, question)["usage"]
        tokens = decoded.take()
        assert expected["prompt_tokens"] - expected["cached_tokens"] == tokens < usage["prompt_tokens"]
        return tokens - len(question) - AFTER_QUESTION

    cli("warm", *flags) if first == "warm" else answer(*flags, "Zero?")
    assert decoded_for("One?") == 0
    # Only its last word changes.
    paths[edited].write_text(paths[edited].read_text()[:-1] + "!")
    assert (count - edited - 1) * each < decoded_for("Two?") <= (count - edited) * each
    paths[edited].write_text("Edit " + paths[edited].read_text()[5:])
    assert 0 < decoded_for("Three?") <= each
    # What is cached counts for more than the times of the files.
    os.utime(paths[0])
    assert decoded_for("Four?") == 0


@pytest.mark.parametrize("family", ["dense", "qwen35"])
@pytest.mark.parametrize("is_piped", [False, True])
def test_a_document_outlasts_a_cut_and_is_not_decoded_again(models, family, is_piped, decoded):
    write({"a.txt": random_text(0, 300)})
    given = {"stdin": random_text(0, 300)} if is_piped else {}
    answer("-m", models[family], "-c", 512, *([] if is_piped else ["-f", "a.txt"]), "Hi", **given)
    Path("a.txt").unlink()
    while not latest().turns[-1].dropped_turns:
        decoded.take()
        result = invoke("--continue", "--json", random_text(len(latest().turns), 40))
    assert "It still sees what was attached" in result.stderr
    assert json.loads(result.stdout)["usage"]["prompt_tokens"] > 300 + decoded.take() - 8
    assert reused(answer("--continue", "More?")) > reused(json.loads(result.stdout)) > 300


def test_a_stopped_turns_files_stay_and_only_a_files_latest_version_outlasts_a_cut(models):
    def attached(text):
        write({"a.txt": text})
        return read_files(["a.txt"], None)

    with closing(cached(models["dense"])) as llm:
        transcript = Transcript(ConversationFolder())
        transcript.conversation.model = ModelSettings(context_tokens=1024)
        chat = Chat(model_of(llm), transcript, {"max_tokens": 8}, Display())
        chat.transcript.put(Turn("Stopped?", ending="interrupted", documents=attached("x" * 300)))
        once = len(block("a.txt", "x" * 300)) + TURN_OVERHEAD
        assert chat.ask("One?", documents=attached("x" * 300)).stats.prompt_tokens == once + len("One?")
        chat.ask("Two?", documents=attached("y" * 300))
        chat.ask("Three?", documents=attached("z" * 300))
        assert chat.ask("w" * 660).stats.prompt_tokens == once + 660


def test_files_stay_ahead_of_an_image_after_a_cut(tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    write({"a.txt": random_text(0, 200)})
    answer("-m", model, "--mmproj", projector, "-c", 512, "-f", "a.txt", random_text(1, 200))
    completion = answer("--continue", "--image", write_image(tmp_path / "red.png", (255, 0, 0)), random_text(2, 100))
    assert (latest().turns[-1].dropped_turns, reused(completion) > 200) == (1, True)


def test_piped_follow_ups_are_questions(models):
    answer("-m", models["dense"], stdin="A report.")
    answer("--continue", stdin="A question?")
    assert [(turn.user, len(turn.documents)) for turn in latest().turns] == [("", 1), ("A question?", 0)]


def test_the_saved_message_is_whole_for_a_reader_that_knows_no_documents(models):
    write({"a.txt": "Ünïcode 日本語"})
    answer("-m", models["dense"], "--conversation", "a", "-f", "a.txt", "Why?", stdin="Piped")
    file = ConversationFolder().file_of("a")
    document, expected = json.loads(file.read_text()), answer("--continue", "--no-save", "More?")
    (turn,) = document["turns"]
    assert (document["version"], turn["user"]) == (1, block("a.txt", "Ünïcode 日本語") + "Piped\n\nWhy?")
    assert turn["user"] in cli("conversations", "show")
    for documents in (None, [{"name": "a.txt", "length": 3}]):
        file.write_text(json.dumps(document | {"turns": [turn | {"documents": documents}]}))
        completion = answer("--continue", "--no-save", "More?")
        assert (text_of(completion), completion["usage"]) == (text_of(expected), expected["usage"])


@pytest.mark.usefixtures("small_default")
def test_the_context_grows_for_files_and_shares_its_cache_with_any_other_size(models):
    write_folder(Path("notes"), 3, 200)
    flags = ("-m", models["dense"], "-t", 1, "-f", "notes")
    (warmed,) = cli("warm", *flags, "--json")
    assert cli("explain", *flags, "Why?", "--json")["cached_tokens"] == warmed["prompt_tokens"] > 700
    assert reused(answer(*flags, "-c", 4096, "How?")) == warmed["prompt_tokens"]
    first = answer(*flags, "Why?")
    assert reused(first) == warmed["prompt_tokens"]
    assert reused(answer("--continue", "More?")) > first["usage"]["prompt_tokens"]
    assert ([turn.context_tokens for turn in latest().turns], latest().model.context_tokens) == ([1024, 1024], None)


@pytest.mark.usefixtures("small_default")
def test_exact_mode_grows_and_resumes_after_each_file_too(models):
    first, second = write_folder(Path("notes"), 2, 150)
    flags = ("-m", models["lfm2"], "--exact", "-f", "notes", "Why?")
    answer(*flags)
    second.write_text("Edited")
    assert reused(answer(*flags)) == len("<user." + block(first, first.read_text()))


def test_exact_mode_orders_files_by_name_whatever_is_cached_or_older(models):
    first, second = write_folder(Path("notes"), 2, 40)
    flags = ("-m", models["dense"], "--exact", "Why?")
    answer("-f", second, *flags)
    os.utime(second, (0, 0))
    answer("-f", second, "-f", first, *flags)
    assert [each.name for each in latest().turns[-1].documents] == [first.name, second.name]


@pytest.mark.usefixtures("small_default")
def test_without_files_the_context_grows_only_for_a_prompt_that_does_not_fit_at_all(models):
    answer("-m", models["dense"], "--system", random_text(0, 150), random_text(1, 60))
    answer("--continue", random_text(2, 60))
    answer("--continue", random_text(3, 200))
    answer("--continue", "Hi")
    sizes = [(turn.context_tokens, turn.dropped_turns) for turn in latest().turns]
    assert sizes == [(256, 0), (256, 1), (768, 0), (768, 0)]


@pytest.mark.usefixtures("small_default")
def test_the_context_stops_growing_where_memory_ends_or_the_kv_would_differ(models, monkeypatch):
    write({"a.txt": random_text(0, 600)})
    assert "nothing cached so far would be reused" in invoke("-m", models["longrope"], "-f", "a.txt", "Hi").stderr
    with closing(plain(models["dense"])) as llm:
        weights = llama_cpp.llama_model_size(llm.model)
    # Half of it is used, and a token takes a little over 512 bytes.
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=weights + 2 * 600 * 512))
    refusal = invoke("-m", models["dense"], "-f", "a.txt", "Hi").stderr
    assert re.search(r"140 too many for a context of 512; -c 1024 would hold it, but it needs 5\d\d.\d kB", refusal)
    assert answer("-m", models["dense"], "-c", 1024, "-f", "a.txt", "Hi")


@pytest.mark.usefixtures("small_default")
def test_a_context_that_cannot_grow_so_far_is_tried_smaller(models, monkeypatch):
    write({"a.txt": random_text(0, 600), "b.txt": random_text(1, 900)})
    make = llama_cpp.llama_cpp.llama_init_from_model
    monkeypatch.setattr(
        llama_cpp.llama_cpp, "llama_init_from_model", lambda m, p: None if p.n_ctx > 768 else make(m, p)
    )
    answer("-m", models["dense"], "-f", "a.txt", "Hi")
    assert latest().turns[0].context_tokens == 768
    refusal = invoke("-m", models["dense"], "-f", "b.txt", "Hi")
    assert (refusal.exit_code, "there was no memory for a context" in refusal.stderr) == (1, True)


def test_a_schema_shapes_the_reply_and_quiet_leaves_only_that(models):
    schema = json.dumps({"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"]})
    schema = schema[:-1] + ', "additionalProperties": false}'
    write({"schema.json": schema.encode("utf-16")})
    for given in (schema, "schema.json"):
        result = invoke("-m", models["dense"], "-n", 100, "--schema", given, "--quiet", "Hi")
        assert (json.loads(result.stdout)["a"] in "xy", result.stdout[-1], result.stderr) == (True, "\n", "")
    cut = invoke("-m", models["dense"], "-n", 3, "--schema", schema, "--quiet", "Hi")
    assert (cut.exit_code, "cut off before its schema" in cut.stderr) == (1, True)
    assert re.search(r" s, then [\d,.]+ tokens/s; cut off by -n\n", invoke("-m", models["dense"], "Hi").stderr)
    assert "end of the context" in invoke("-m", models["dense"], "-q", "-c", 256, "x" * 230).stderr
