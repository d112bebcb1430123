"""Output and resume, with a stand-in runner that answers out of order and can stop anywhere."""

import csv
import json
import sqlite3
import tracemalloc
from contextlib import closing, contextmanager
from itertools import islice

import pyarrow.parquet as pq
import pytest

from llamakv.errors import LlamaKVError
from llamakv.jobs import loop
from llamakv.jobs.columns import RowTemplate
from llamakv.jobs.job import Job, JobOptions, journal_path
from llamakv.jobs.journal import Journal, open_journal
from llamakv.jobs.loop import JobTotals
from llamakv.jobs.resume import ModelFingerprints
from llamakv.jobs.rows import JobInput
from llamakv.jobs.sources import InputSettings, open_source
from llamakv.jobs.spec import JobSpec
from llamakv.settings import ModelSettings

MODEL = ModelFingerprints("weights", {}, ModelSettings())
USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 3}}


class Bench:
    """A job's files, and a runner that echoes each window of four prompts backwards."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.write(*({"prompt": f"p{number}"} for number in range(10)))

    def write(self, *records):
        self.input.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in records))

    def run(
        self, *, meanwhile=None, stop_after=None, failing=(), cut=(), model=MODEL, limit=None, overwrite=False, **spec
    ):
        self.ran = []

        def runner(requests):
            requests = iter(requests)
            while window := list(islice(requests, 4)):
                for index, request in reversed(window):
                    if len(self.ran) == stop_after:
                        raise KeyboardInterrupt
                    if meanwhile and len(self.ran) == 1:
                        meanwhile()
                    self.ran.append(index)
                    text = request.get("prompt") or str(request["messages"][-1]["content"])
                    choice = {"text": text, "finish_reason": "length" if index in cut else "stop"}
                    error = {"error": {"message": "no luck", "type": "server_error"}}
                    yield index, error if index in failing else {"id": "cmpl", "choices": [choice], "usage": USAGE}

        @contextmanager
        def engine():
            if stop_after == "load":
                raise LlamaKVError("cannot load")
            yield runner

        with open_source([self.input], JobSpec(**spec).column_names, InputSettings()) as lines:
            options = JobOptions([self.input], self.output, JobSpec(**spec), limit=limit, overwrite=overwrite)
            return Job(options, JobInput(lines, options.spec), model).run(engine())

    def interrupt(self, stop_after, **arguments):
        with pytest.raises(KeyboardInterrupt):
            self.run(stop_after=stop_after, **arguments)

    def refused(self, message, **arguments):
        before = self.files()
        with pytest.raises(LlamaKVError, match=message):
            self.run(**arguments)
        assert self.files() == before

    def files(self):
        return {path.name: path.read_bytes() for path in self.output.parent.glob("out*")}

    def rows(self):
        return [json.loads(line) for line in self.output.read_text("utf-8").splitlines()]

    def answers(self):
        return [row["answer"] for row in self.rows()]


def make_old(path, *, edition=True):
    """Take from a description what c3d0abd did not store, or without `edition`, what 6d09ff9 did not."""
    newer = {"rules", "modelfile", "unrecorded", "data_keys", "format", "parses_json", "detects_by_first_line"}
    with closing(sqlite3.connect(path)) as database, database:
        stored = json.loads(database.execute("SELECT description FROM job").fetchone()[0])
        old = {key: value for key, value in stored.items() if key not in newer} | ({"edition": 2} if edition else {})
        database.execute("UPDATE job SET description = ?", (json.dumps(old),))


ALL = [f"p{number}" for number in range(10)]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_rows_keep_their_columns_and_ours_give_way(bench):
    record = {"prompt": "a\u2028\x9b\ud800", "answer": "gold", "llamakv_answer": 1}
    bench.write(record, "{broken")
    totals = bench.run()
    good, bad = bench.rows()
    ours = {"llamakv_llamakv_answer": record["prompt"], "finish_reason": "stop", "usage": USAGE, "error": None}
    assert good == record | ours
    assert bad["error"]["line"] == 2
    assert (totals.answered, totals.failed, totals.prompt_tokens, totals.cached_tokens) == (1, 1, 5, 3)


def test_openai_rows_get_the_openai_shape(bench):
    row = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "x"}}
    bench.write("{broken", row, row)
    bench.run()
    broken, good, duplicate = bench.rows()
    assert all(list(found) == ["id", "custom_id", "response", "error"] for found in bench.rows())
    assert (good["custom_id"], good["error"], good["response"]["status_code"]) == ("a", None, 200)
    assert good["response"]["body"]["choices"][0]["text"] == "x"
    assert (broken["custom_id"], broken["response"], broken["error"]["line"]) == (None, None, 1)
    assert duplicate["error"]["message"].startswith("line 3: the custom_id 'a' is already used on line 2")


def test_a_table_has_every_column_and_no_formulas(bench):
    bench.output = bench.output.with_suffix(".csv")
    prompts = ["=1+1", "+A1", "-A1", "@x", "\n=1", "-1.5", 'é,"\nx']
    bench.write(*({"prompt": prompt} for prompt in prompts), {"prompt": "z", "=late": [1]})
    bench.interrupt(5)
    bench.run()
    with bench.output.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [f"'{prompt}" for prompt in prompts[:5]] + prompts[5:] + ["z"]
    assert [row["answer"] for row in rows] == [row["prompt"] for row in rows] == expected
    assert (rows[-1]["'=late"], rows[-1]["cached_tokens"], rows[-1]["error"]) == ("[1]", "3", "")


@pytest.mark.parametrize("stop_after", range(10))
def test_no_finished_row_runs_twice(bench, stop_after):
    bench.interrupt(stop_after)
    first = bench.ran
    assert bench.run().kept == stop_after
    assert sorted(first + bench.ran) == list(range(10))
    assert bench.answers() == ALL


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_an_output_torn_anywhere_is_mended_without_a_model(bench, suffix):
    bench.output = bench.output.with_suffix(suffix)
    bench.write({"prompt": "é\nx"}, {"prompt": "b"})
    bench.run()
    whole = bench.output.read_bytes()
    for torn in [whole[:size] for size in range(0, len(whole), 7)] + [whole + b'{"prom', whole + b"\0" * 50]:
        bench.output.write_bytes(torn)
        bench.run(stop_after="load")
        assert bench.output.read_bytes() == whole


def test_failed_rows_are_retried_in_place(bench):
    assert bench.run(failing={2, 7}).failed == 2
    assert bench.rows()[2]["error"] == {"message": "line 3: no luck", "type": "server_error", "line": 3}
    bench.interrupt(1)
    assert bench.run().failed == 0
    assert (bench.ran, bench.answers()) == ([2], ALL)


def test_a_limit_can_grow_and_never_drops_rows(bench):
    bench.run(limit=3)
    assert bench.answers() == ALL[:3]
    bench.run(failing={4, 8})
    assert sorted(bench.ran) == list(range(3, 10))
    bench.run(limit=5)
    assert (bench.ran, bench.answers()) == ([4], [*ALL[:8], None, "p9"])


def test_a_higher_token_limit_reruns_only_what_was_cut_off(bench):
    assert bench.run(cut={1}, failing={5}, max_tokens=4).cut_off == 1
    bench.refused("token limit", max_tokens=3)
    bench.run(max_tokens=None)
    assert (sorted(bench.ran), bench.answers()) == ([1, 5], ALL)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model", {"model": ModelFingerprints("other", {}, ModelSettings())}),
        ("adapters", {"model": ModelFingerprints("weights", {"/a": "x"}, ModelSettings(adapters={"/a": 1.0}))}),
        ("KV cache types", {"model": ModelFingerprints("weights", {}, ModelSettings(key_type="q8_0"))}),
        ("template", {"template": RowTemplate("{prompt}?")}),
        ("system prompt", {"system": "Be brief."}),
        ("examples", {"examples": [{"role": "user", "content": "x"}]}),
        ("schema", {"schema": {"type": "object"}}),
        ("temperature", {"temperature": 0}),
        ("seed", {"seed": 1}),
    ],
)
def test_a_changed_job_is_named_and_nothing_is_touched(bench, name, change):
    bench.interrupt(2)
    bench.refused(f": the {name} changed", **change)
    assert bench.run(overwrite=True, **change).answered == len(bench.rows()) == 10


def test_a_changed_adapter_of_a_row_is_named(bench):
    bench.run(model=ModelFingerprints("weights", {"/a": "x"}, ModelSettings()))
    bench.refused("the file /a changed", model=ModelFingerprints("weights", {"/a": "y"}, ModelSettings()))


def test_only_unfinished_rows_of_the_input_may_change(bench, caplog):
    first, last = {"prompt": "a"}, {"prompt": "c"}
    bench.write(first, "{broken", last)
    bench.run()
    bench.write(first, "{broken", {"prompt": "changed"})
    bench.refused(r"the input \(.*in.jsonl, line 3\) changed")
    bench.write(first)
    bench.refused("fewer rows")
    bench.write(first, {"prompt": "b", "answer": 1}, last)
    bench.refused("the input's columns")
    bench.write(first, {"prompt": "b"}, last, {"prompt": "d"})
    bench.run()
    assert (sorted(bench.ran), bench.answers()) == ([1, 3], list("abcd"))
    assert "in.jsonl changed" in caplog.text


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("is_folder", [False, True])
def test_an_input_saved_during_the_job_changes_none_of_its_rows(bench, suffix, is_folder):
    texts = [f"{number} {'x' * 5000}" for number in range(10)]
    bench.output = bench.output.with_suffix(suffix)
    if is_folder:
        bench.input = bench.input.with_name("in")
        bench.input.mkdir()

    def save(texts):
        if not is_folder:
            bench.write(*({"text": text} for text in texts))
            return
        for number, text in enumerate(texts):
            (bench.input / f"{number}.txt").write_text(text)

    save(texts)
    bench.run(template=RowTemplate("{text}"), meanwhile=lambda: save(texts[::-1]))
    rows = pq.read_table(bench.output).to_pylist() if suffix == ".parquet" else bench.rows()
    assert [row["text"] for row in rows] == [row["answer"] for row in rows] == texts
    bench.refused("the input .* changed", template=RowTemplate("{text}"))


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_an_output_saved_during_the_job_is_reported_and_kept(bench, suffix):
    bench.output = bench.output.with_suffix(suffix)

    def save():
        bench.output.with_name("draft").write_text("precious\n")
        bench.output.with_name("draft").replace(bench.output)

    with pytest.raises(LlamaKVError, match="edited or replaced"):
        bench.run(meanwhile=save)
    assert bench.output.read_text() == "precious\n"
    bench.output.unlink()
    assert bench.run().kept == 10


def test_only_the_images_of_unfinished_rows_may_change(bench, tmp_path):
    images = [tmp_path / name for name in ("a cat.png", "b.png")]
    for image in images:
        image.write_bytes(b"first")
    parts = [{"type": "image_url", "image_url": {"url": image.as_uri()}} for image in images]
    bench.write(*({"messages": [{"role": "user", "content": [part]}]} for part in parts))
    bench.run(limit=1)
    images[0].write_bytes(b"other")
    bench.refused(r"an image of the input \(.*line 1\) changed")
    images[0].write_bytes(b"first")
    images[1].write_bytes(b"other")
    assert (bench.run().kept, bench.ran) == (1, [1])


def test_of_a_job_under_older_rules_only_the_rows_that_those_got_wrong_run_again(bench, caplog):
    bench.write({"prompt": "a"}, {"prompt": "b", "labels": ["x", "y"]}, {"prompt": "c"}, {"prompt": "d", "system": "s"})
    bench.run()
    make_old(journal_path(bench.output))
    assert (bench.run(limit=2).kept, bench.ran, bench.answers()) == (1, [1], list("abc"))
    assert caplog.text.count("finished rows that run again: 1") == 2
    assert (bench.run().kept, bench.ran, bench.answers()) == (3, [3], list("abcd"))


def test_a_job_with_no_answer_yet_may_change_freely(bench):
    bench.run(failing=range(10))
    bench.run(seed=1)
    assert bench.answers() == ALL


def test_an_unrelated_file_survives(bench):
    bench.output.write_text("precious")
    bench.refused("not from this job")
    bench.refused("cannot load", overwrite=True, stop_after="load")
    bench.run(overwrite=True)
    assert bench.answers() == ALL


@pytest.mark.parametrize(
    "edit", [lambda text: "precious", lambda text: text.replace("p9", "P9"), lambda text: text + "my note\n"]
)
def test_an_edited_output_survives_and_a_moved_one_is_rebuilt(bench, edit):
    bench.run(failing={0})
    bench.output.write_text(edit(bench.output.read_text()))
    bench.refused("edited or replaced")
    bench.output.unlink()
    bench.run()
    assert (bench.ran, bench.answers()) == ([0], ALL)


def test_a_resume_file_that_is_newer_foreign_or_in_use_is_left_alone(bench):
    bench.interrupt(5)
    path = journal_path(bench.output)
    with open_journal(path), pytest.raises(LlamaKVError, match="another job"):
        bench.run()
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    bench.refused("newer llamakv", overwrite=True)
    path.write_text("someone's résumé" * 100, "utf-8")
    bench.refused("not a llamakv resume file", overwrite=True)


def test_memory_and_work_per_row_do_not_grow_with_the_job(bench, long_mode, monkeypatch):
    steps = 0
    original = Journal.__init__

    def count_step():
        nonlocal steps
        steps += 1

    def counting(self, database):
        database.set_progress_handler(count_step, 100)
        original(self, database)

    monkeypatch.setattr(Journal, "__init__", counting)

    def measure(count):
        before = steps
        bench.write(*({"id": number, "prompt": "x" * 200} for number in range(count)))
        tracemalloc.start()
        try:
            bench.run(failing={0}, overwrite=True)
            bench.ran.clear()
            assert bench.run().kept == count - 1
            return tracemalloc.get_traced_memory()[1], steps - before
        finally:
            tracemalloc.stop()

    small = 10_000 if long_mode else 300
    (small_peak, small_steps), (large_peak, large_steps) = measure(small), measure(10 * small)
    # The stand-in runner's own list of rows takes about 40 bytes a row.
    assert large_peak - small_peak < 60 * 10 * small
    assert large_steps < 11 * small_steps


def test_a_log_gets_progress_lines_with_an_eta(monkeypatch, capsys):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_LOG_LINES", 0)
    with loop.progress_display(shown=True) as report:
        report(JobTotals(rows=2000, kept=1000, answered=3, failed=1))
    assert capsys.readouterr().err == "1,004 of 2,000 rows, 1 failed, ETA 0:00:00\n"
