"""A job that version 1 of the resume format left unfinished must resume in every later release."""

import json
import zipfile
from pathlib import Path

from click.testing import CliRunner

from llamakv.cli.main import main

FIXTURE = Path(__file__).parents[1] / "fixtures" / "job-v1.zip"


def run_job(model, folder, *flags):
    files = ["-i", folder / "in.csv", "-o", folder / "out.jsonl"]
    arguments = ["batch", "-m", model, "-t", 1, "-n", 4, "--seed", 1, "--template", "Say {word}", *files, *flags]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_the_stored_job_resumes(models, tmp_path, monkeypatch, decoded):
    # The tiny model's bytes depend on the version of the package that writes it.
    monkeypatch.setattr("llamakv.cache.fingerprint.fingerprint_model", lambda path: "the same model")
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(tmp_path)
    finished = (tmp_path / "out.jsonl").read_text()
    run_job(models["dense"], tmp_path)
    output = (tmp_path / "out.jsonl").read_text()
    rows = [json.loads(line) for line in output.splitlines()]
    assert (finished.count("\n"), output.startswith(finished)) == (2, True)
    assert [row["word"] for row in rows] == ["one", "two", "three"]
    assert decoded.take() < rows[2]["usage"]["total_tokens"]


def test_a_new_job_in_the_stored_ones_place_gets_the_present_columns(models, tmp_path):
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(tmp_path)
    (tmp_path / "out.jsonl").unlink()
    schema = {"type": "object", "properties": {"kind": {"const": 1}}, "required": ["kind"]}
    run_job(models["dense"], tmp_path, "--schema", json.dumps(schema), "-n", 99, "--limit", 1)
    assert json.loads((tmp_path / "out.jsonl").read_text())["kind"] == 1
