"""`llamakv batch` on the real engine."""

import csv
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from click.testing import CliRunner
from llama_cpp import Llama

from llamakv.cli.main import main
from llamakv.jobs.job import journal_path
from llamakv.jobs.journal import open_journal
from tests.tiny import write_lora, write_model


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def document_rows(documents, questions, length=300):
    """Questions on documents, interleaved, so that running them in input order would share nothing."""
    texts = ["".join(random.Random(number).choices("abcdefgh ", k=length)) for number in range(documents)]
    prompts = [f"{text} Q{question}?" for question in range(questions) for text in texts]
    return [{"id": number, "prompt": prompt} for number, prompt in enumerate(prompts)]


def flags(model, *more):
    return ["batch", "-m", str(model), "-t", "1", "-c", "1024", "--temp", "0", *map(str, more)]


def start(arguments):
    command = [sys.executable, "-m", "llamakv", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_writes(process, path, count):
    def stamp():
        with suppress(FileNotFoundError):
            return path.stat().st_mtime_ns

    for _ in range(count):
        before = stamp()
        while process.poll() is None and stamp() == before:
            time.sleep(0.001)


@pytest.fixture
def batch(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*more, stdin=None, model=models["dense"]):
        return CliRunner().invoke(main, flags(model, "-n", 4, *more), input=stdin, catch_exceptions=False)

    return run


def test_standard_input_to_standard_output_matches_the_plain_model(batch, models):
    result = batch("--system", "Be brief.", stdin="One?\r\n\r\nTwo?\r\n".encode("utf-16"))
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.exit_code, [row["text"] for row in rows]) == (0, ["One?", "Two?"])
    llm = Llama(str(models["dense"]), n_threads=1, n_threads_batch=1, verbose=False)
    for row in rows:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": row["text"]}]
        expected = llm.create_chat_completion(messages, max_tokens=4, temperature=0)
        assert row["answer"] == expected["choices"][0]["message"]["content"]
        assert row["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    llm.close()
    reused = sum(row["usage"]["prompt_tokens_details"]["cached_tokens"] for row in rows)
    assert reused > len("Be brief.")
    assert f"in prompts, {reused} (" in result.stderr


def test_a_table_is_labelled_under_a_schema(batch, tmp_path):
    (tmp_path / "in.csv").write_bytes("Reviews\nid;The Review\n1;Café\n2;=bad\n".encode("utf-16"))
    (tmp_path / "schema.json").write_text('{"enum": ["good", "bad"]}')
    write_rows(tmp_path / "shots.jsonl", [{"role": "user", "content": "x"}, {"role": "assistant", "content": '"bad"'}])
    job = ["-i", "in.csv", "-o", "out.csv", "--template", "R: {the review}", "--examples", "shots.jsonl"]
    job += ["--schema", "schema.json"]
    cut = batch(*job, "-n", 2)
    assert (cut.exit_code, "line 3: " in cut.stderr) == (1, True)
    assert batch(*job, "-n", 20).exit_code == 0
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["The Review"] for row in rows] == ["Café", "'=bad"]
    assert {row["answer"] for row in rows} <= {"good", "bad"}


def test_bad_rows_fail_alone(batch, tmp_path):
    chat = {"model": "any", "messages": [{"role": "user", "content": "x"}], "max_completion_tokens": 2}
    bodies = [chat, {"prompt": "x" * 2000}, {"prompt": "x", "n": 0}, {"prompt": "x", "max_tokens": "many"}]
    bodies += [{"messages": "x"}, {"prompt": "x", "adapters": {"absent.gguf": 1}}, {"prompt": "x"}]
    write_rows(tmp_path / "in", [{"custom_id": f"r{n}", "method": "POST", "body": b} for n, b in enumerate(bodies)])
    result = batch("-i", "in", "-o", "out")
    first, *bad, last = read_rows(tmp_path / "out")
    assert (result.exit_code, [row["error"]["line"] for row in bad]) == (1, [2, 3, 4, 5, 6])
    assert first["response"]["body"]["usage"]["completion_tokens"] == 2
    assert last["response"]["body"]["object"] == "text_completion"


def test_a_dry_run_predicts_the_job_and_writes_nothing(batch, tmp_path):
    rows = document_rows(2, 3)
    write_rows(tmp_path / "in", [*rows, {"prompt": "x" * 2000}, {"id": 0, "prompt": "x"}])
    whole, result = (batch("-i", "in", "-o", "out", "--dry-run", *more) for more in ([], ["--limit", 6]))
    assert (whole.exit_code, result.exit_code, list(tmp_path.glob("out*"))) == (1, 0, [])
    assert "Rows: 8, of which 2 would fail" in whole.stdout
    assert [line.split(":")[0] for line in whole.stderr.splitlines()] == ["  line 7", "  line 8"]
    assert rows[0]["prompt"] in result.stdout
    batch("-i", "in", "-o", "out", "--limit", 6)
    usages = [row["usage"] for row in read_rows(tmp_path / "out")]
    assert f"Prompt tokens: {sum(usage['prompt_tokens'] for usage in usages):,}\n" in result.stdout
    assert f"reuse: {sum(usage['prompt_tokens_details']['cached_tokens'] for usage in usages):,} (" in result.stdout


def test_a_changed_model_adapter_input_or_template_is_named(batch, tmp_path):
    model = tmp_path / "model.gguf"
    write_model(model)
    write_lora(tmp_path / "lora.gguf")
    (tmp_path / "in.csv").write_text("q\na\nb\n")

    def run(*more, model=model, template="{q}"):
        return batch("-i", "in.csv", "-o", "out", "--template", template, "--labels", "x,y", *more, model=model)

    assert run("--limit", 1).exit_code == 0
    before = (tmp_path / "out").read_bytes()
    write_model(tmp_path / "other.gguf", seed=1)
    assert "the model changed" in run(model="other.gguf").stderr
    assert "the adapters changed" in run("--lora", "lora.gguf").stderr
    assert "the template changed" in run(template="{q}!").stderr
    (tmp_path / "in.csv").write_text("q\nA\nb\n")
    assert "the input (in.csv, line 2) changed" in run().stderr
    assert (tmp_path / "out").read_bytes() == before
    (tmp_path / "in.csv").write_text("q\r\na\r\nb\r\n")
    model.rename("moved.gguf")
    assert "1 answered, 1 kept" in run(model="moved.gguf").stderr


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["-i", "absent"], "cannot read absent"),
        (["-o", "in", "--overwrite"], "also read by this job"),
        (["--system-file", "notes", "-o", "notes", "--overwrite"], "also read by this job"),
        (["--grammar-file", "notes", "-o", "notes", "--overwrite"], "also read by this job"),
        (["--chat-template-file", "notes", "-o", "./notes", "--overwrite"], "also read by this job"),
        (["--schema", "notes", "-o", "notes", "--overwrite"], "also read by this job"),
        (["--template", "A {text}", "--template=B {text}"], "--template is given 2 times"),
        (["--labels", "a,b", "--labels", "c,d"], "--labels is given 2 times"),
        (["--examples", "notes", "--examples", "in"], "--examples is given 2 times"),
        (["-o", "a.csv", "--output", "b.csv"], "--output is given 2 times"),
        (["-o", "out.yaml"], "cannot write .yaml"),
        (["-o", "out.HTML.gz"], "cannot write .html"),
        (["-o", "notes"], "--overwrite"),
        (["-o", "nowhere/out"], "folder that exists"),
        (["-o", "out.xls"], ".xlsx"),
        (["--system-file", os.devnull], "is empty"),
        (["--workers", 2], "--ray"),
        (["-n", 0], "-1"),
    ],
)
def test_a_bad_command_says_why_and_changes_nothing(batch, tmp_path, more, message):
    for name in ("in", "notes"):
        (tmp_path / name).write_text("text\n")
    result = batch("-i", "in", *more)
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr
    assert (tmp_path / "in").read_text() == (tmp_path / "notes").read_text() == "text\n"
    assert not list(tmp_path.glob("*.resume"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["chat", "--schema", "{}", "--schema", "{}"],
        ["chat", "--grammar-file", "a", "--grammar-file", "b"],
        ["chat", "--chat-template-kwargs", '{"a": 1}', "--chat-template-kwargs", '{"b": 1}'],
        ["warm", "--tools", "a", "--tools", "b"],
        ["warm", "--pin", "a", "--pin", "b"],
    ],
)
def test_no_command_drops_the_text_of_a_repeated_flag(arguments):
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, f"{arguments[1]} is given 2 times" in result.stderr) == (1, True)


def test_the_input_is_never_written_through_a_redirection(batch, models, tmp_path):
    path, content = tmp_path / "in.csv", "id,body\n1,first\n2,second\n"
    path.write_text(content)
    job = ["--template", "{body}", "--overwrite", "--limit", 1]
    command = [sys.executable, "-m", "llamakv", *flags(models["dense"], *job)]
    with path.open("rb") as read, path.open("ab") as appended:
        for more, streams in ((["-o", "in.csv"], {"stdin": read}), (["-i", "in.csv"], {"stdout": appended})):
            result = subprocess.run([*command, *more], stderr=subprocess.PIPE, text=True, **streams)
            assert (result.returncode, "also read by this job" in result.stderr) == (1, True)
    assert "also read by this job" in batch(*job, "-o", "in.csv", stdin=content).stderr
    assert path.read_text() == content


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_a_job_killed_at_random_points_has_every_row_once(models, tmp_path, long_mode):
    chance, kills = random.Random(5), 25 if long_mode else 1
    rows = sorted(document_rows(20 * kills + 200, 4, length=40), key=lambda row: row["prompt"])
    rows = [row | {"max_tokens": chance.randint(1, 24)} for row in rows]
    output = tmp_path / "out.jsonl"
    job = flags(models["dense"], "-i", write_rows(tmp_path / "in.jsonl", rows), "-o", output)
    snapshots = [b""]
    for stop in [signal.SIGKILL] * kills + [signal.SIGINT]:
        with start(job) as process:
            # Rows finish out of order, so it is the journal and not the output that shows progress.
            wait_for_writes(process, tmp_path / "out.jsonl.resume-wal", chance.randint(3, 12))
            time.sleep(chance.uniform(0, 0.01))
            process.send_signal(stop)
            _, errors = process.communicate()
        assert process.returncode == (130 if stop == signal.SIGINT else -stop), errors
        snapshots.append(output.read_bytes())
    if not long_mode:
        # Most rows were there only so that the job could not end before its signal.
        with open_journal(journal_path(output)) as journal:
            rows = rows[: max(index for index, _ in journal.outcomes()) + 20]
        write_rows(tmp_path / "in.jsonl", rows)
    result = CliRunner().invoke(main, job)
    assert (result.exit_code, "kept from an earlier run" in result.stderr) == (0, True)
    assert all(output.read_bytes().startswith(snapshot) for snapshot in snapshots)
    found = read_rows(output)
    assert [{key: row[key] for key in rows[0]} for row in found] == rows
    assert all(row["usage"]["completion_tokens"] <= row["max_tokens"] for row in found)


def test_a_terminal_shows_a_bar(models, tmp_path):
    pexpect = pytest.importorskip("pexpect")
    job = flags(models["dense"], "-n", 2, "-i", write_rows(tmp_path / "in", document_rows(2, 2)), "-o", tmp_path / "o")
    screen = pexpect.spawn(sys.executable, ["-m", "llamakv", *job], env=os.environ | {"TERM": "xterm"}, timeout=120)
    for text in ("4 of 4", "ETA 0:00:00", "4 answered", pexpect.EOF):
        screen.expect(text)
    screen.close()
    assert screen.exitstatus == 0


def test_a_schema_that_cannot_be_served_stops_the_job_before_it_starts(batch, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    (tmp_path / "schema.json").write_text('{"type": "string", "not": {"const": "x"}}')
    result = batch("-i", "in.txt", "-o", "out.jsonl", "--schema", "schema.json")
    assert (result.exit_code, result.stderr.count("`not`"), (tmp_path / "out.jsonl").exists()) == (1, 1, False)
