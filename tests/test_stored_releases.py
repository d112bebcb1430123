"""What users stored with each release must open and go on. Never write a fixture again: add another.

Each `release-COMMIT.zip` was written by that commit's own code, on the tiny models. It holds a cache directory with a
pin, the pin's export, saved conversations, and jobs that were stopped after two of their three rows.
"""

import json
import os
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

import llamakv
from llamakv.cache.fingerprint import fingerprint_model
from llamakv.cli.main import main
from llamakv.conversations.folder import ConversationFolder
from llamakv.llamacpp.revision import llama_cpp_revision
from tests.cache.test_stored_fixture import REVISION
from tests.chat.test_chat import answer, invoke, reused, text_of
from tests.helpers.documents import block
from tests.helpers.support import cached
from tests.jobs.test_tables import read_any

FIXTURES = Path(__file__).parent / "fixtures"
PINNED_TOKENS = 25
each_release = pytest.mark.parametrize("release", ["6d09ff9", "c3d0abd"], indirect=True)
with_labels_and_files = pytest.mark.parametrize("release", ["c3d0abd"], indirect=True)


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(FIXTURES / f"release-{request.param}.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMAKV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("LLAMAKV_DATA_DIR", str(tmp_path / "data"))
    return request.param


def use_model(journal, model):
    """The tiny model's bytes depend on the version of the package that writes it, so the job is given today's hash."""
    with closing(sqlite3.connect(journal)) as database, database:
        (text,) = database.execute("SELECT description FROM job").fetchone()
        weights = json.loads(text)["fixed"]["model"]
        weights = weights if isinstance(weights, str) else weights[0]
        database.execute("UPDATE job SET description = ?", (text.replace(weights, fingerprint_model(model)),))


@pytest.fixture
def resume(models):
    def resume(source, output, *more):
        use_model(f"{output}.resume", models["lfm2"])
        job = ["batch", "-m", models["lfm2"], "-t", 1, "-n", 4, "--temp", 0, "--template", "Say {word}"]
        arguments = [*job, "-i", source, "-o", output, *more]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return resume


def assert_answers_as_without_a_cache(*arguments):
    """The prompt starts with the pinned system prompt."""
    expected = answer(*arguments, "--no-save", "--disk", 0, "--ram", 0, "--cache-dir", "unused")
    completion = answer(*arguments)
    assert text_of(completion) == text_of(expected)
    assert completion["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    # KV from another llama.cpp revision misses.
    assert (reused(completion) >= PINNED_TOKENS) == (llama_cpp_revision() == REVISION)


@each_release
def test_the_cache_directory_opens_whole_and_takes_more(release, models, caplog):
    directory, files = llamakv.CacheDirectory("cache"), list(Path("cache/store-v1/entries").glob("*/*"))
    kinds = {file.parent.name for file in files}
    assert kinds >= {"segment", "checkpoint", "result"} | ({"reply"} if release == "c3d0abd" else set())
    report = directory.verify()
    assert (report.problems, report.unchecked, report.entries) == ([], [], len(files))
    assert any("Be brief." in prefix.preview and prefix.pins == ["brief"] for prefix in directory.ls())
    assert_answers_as_without_a_cache("-m", models["lfm2"], "--system", "Be brief.", "How?")
    assert (directory.verify().problems, list(directory.stats().pins), caplog.text) == ([], ["brief"], "")


@each_release
def test_the_export_opens_and_can_be_exported_again(release, models):
    first, second = llamakv.CacheDirectory("first"), llamakv.CacheDirectory("second")
    assert first.import_pin("brief.llamakv") == "brief"
    first.export_pin("brief", "again.llamakv")
    assert second.import_pin("again.llamakv") == "brief"
    assert [("Be brief." in prefix.preview, prefix.pins) for prefix in second.ls()] == [(True, ["brief"])]
    assert second.verify().problems == []
    assert_answers_as_without_a_cache("-m", models["lfm2"], "--cache-dir", "second", "--system", "Be brief.", "How?")


@each_release
def test_a_conversation_goes_on(release, models):
    before = ConversationFolder().read("piped")
    assert [turn.text for turn in before.turns] == ["Café menu\n\nWhy?", "And?"]
    assert_answers_as_without_a_cache("-m", models["lfm2"], "--conversation", "piped", "More?")
    after = ConversationFolder().read("piped")
    assert (after.system, after.turns[:2], after.turns[2].user) == ("Be brief.", before.turns, "More?")


@with_labels_and_files
def test_a_conversation_about_a_windows_1252_file_goes_on(release, models):
    flags = ("-m", models["lfm2"], "--conversation", "attached")
    os.utime("menu.txt", (0, 0))
    assert invoke(*flags, "-q", "More?").stderr == ""
    Path("menu.txt").write_bytes("Thé menu".encode("cp1252"))
    answer(*flags, "-f", "menu.txt", "--encoding", "cp1252", "Now?")
    assert [turn.text for turn in ConversationFolder().read("attached").turns] == [
        block("menu.txt", "Café menu") + "Why?",
        "More?",
        block("menu.txt", "Thé menu") + "Now?",
    ]


@pytest.mark.parametrize(
    ("release", "output"),
    [(commit, name) for commit in ("6d09ff9", "c3d0abd") for name in ("out.csv", "out.json")]
    + [("c3d0abd", "out.parquet")],
    indirect=["release"],
)
def test_a_job_goes_on_and_ends_in_the_format_of_its_name(release, resume, output):
    finished = list(map(json.loads, Path(output).read_text().splitlines())) if ".json" in output else read_any(output)
    assert "1 answered, 2 kept" in resume("words.csv", output).stderr
    rows = read_any(output)
    assert (rows[:2], [row["word"] for row in rows]) == (finished, ["one", "two", "three"])


@each_release
@pytest.mark.parametrize(
    ("source", "output", "remedy", "words"),
    [
        ("cp1252.csv", "cp1252.jsonl", ("--encoding", "cp1252"), ["one", "café", "thé"]),
        ("quote.tsv", "quote.jsonl", ("--quoting", "csv"), ["a\n2\t27", "b", "c"]),
    ],
)
def test_a_job_whose_input_is_now_in_doubt_goes_on_with_the_flag_that_is_named(
    release, resume, source, output, remedy, words
):
    refusal = resume(source, output)
    assert (refusal.exit_code, " ".join(remedy) in refusal.stderr) == (1, True)
    assert "1 answered, 2 kept" in resume(source, output, *remedy).stderr
    assert [row["word"] for row in read_any(output)] == words


@each_release
@pytest.mark.parametrize("output", ["out.json", "out.yaml"])
def test_a_job_can_go_on_as_jsonl_under_any_name(release, resume, output):
    finished = Path(output).read_text()
    assert "1 answered, 2 kept" in resume("words.csv", output, "--output-format", "jsonl").stderr
    assert Path(output).read_text().startswith(finished)
    assert json.loads(Path(output).read_text().removeprefix(finished))["word"] == "three"


@each_release
def test_a_job_keeps_an_outputs_name_that_is_now_refused(release, resume):
    finished = Path("out.yaml").read_text()
    assert "1 answered, 2 kept" in resume("words.csv", "out.yaml").stderr
    assert "0 answered, 3 kept" in resume("words.csv", "out.yaml").stderr
    assert Path("out.yaml").read_text().startswith(finished)
    assert "cannot write .yaml" in resume("words.csv", "out.yaml", "--overwrite").stderr


@each_release
def test_a_refusal_or_a_dry_run_upgrades_nothing(release, resume, models):
    use_model("out.csv.resume", models["lfm2"])

    def stored():
        with closing(sqlite3.connect("out.csv.resume")) as database:
            return list(database.iterdump()), Path("out.csv").read_bytes()

    before = stored()
    assert "the seed changed" in resume("words.csv", "out.csv", "--seed", 1).stderr
    assert "2 more are done already" in resume("words.csv", "out.csv", "--dry-run").stdout
    assert stored() == before


@with_labels_and_files
def test_a_table_that_was_begun_on_a_llama_goes_on_with_its_path(release, models, decoded):
    use_model("frame.resume", models["lfm2"])
    job = {"template": "Say {word}", "max_tokens": 4, "temperature": 0, "resume": "frame.resume", "progress": False}
    table = llamakv.map_table(models["lfm2"], pd.DataFrame({"word": ["one", "two"]}), **job)
    assert (list(table["completion_tokens"]), decoded.take()) == ([4, 4], 0)


@with_labels_and_files
@pytest.mark.parametrize("output", ["labels.csv", "labels.xlsx"])
def test_label_rows_run_again_once(release, resume, caplog, output):
    assert "Rows: 3, of which 0 would fail\n" in resume("words.csv", output, "--labels", "yes,no", "--dry-run").stdout
    assert "3 answered, 0 failed" in resume("words.csv", output, "--labels", "yes,no").stderr
    assert "finished rows that run again: 2" in caplog.text
    assert [row["word"] for row in read_any(output)] == ["one", "two", "three"]
    assert "0 answered, 3 kept" in resume("words.csv", output, "--labels", "yes,no").stderr


@with_labels_and_files
def test_map_table_keeps_its_answers_but_not_its_labels(release, models, decoded, caplog):
    words = pd.DataFrame({"word": ["one", "two"]})
    with closing(cached(models["lfm2"])) as llm:

        def decodes(journal, **job):
            use_model(journal, models["lfm2"])
            decoded.take()
            table = llamakv.map_table(llm, words, template="Say {word}", resume=journal, progress=False, **job)
            assert table["answer"].notna().all()
            return decoded.take() > 0

        assert (decodes("frame.resume", max_tokens=4, temperature=0), caplog.text) == (False, "")
        assert [decodes("frame-labels.resume", labels=["yes", "no"]) for _ in range(2)] == [True, False]
    assert caplog.text.count("finished rows that run again: 2") == 1
