"""A llama.cpp that llamakv was not tested with."""

import subprocess
import sys

import llama_cpp
import pytest

from llamakv.llamacpp import revision
from llamakv.wrapper.llama import model_of
from tests.helpers.support import cached, tolerance
from tests.helpers.workload import run_workload

SEQ_CP = "import llama_cpp, os\ncopy = llama_cpp.llama_memory_seq_cp\nllama_cpp.llama_memory_seq_cp = "
FAULTS = {
    "aborts": SEQ_CP + "lambda *given: os.abort()",
    "loses a cell": SEQ_CP + "lambda m, a, b, start, end: copy(m, a, b, start + (start > 0), end)",
}


@pytest.fixture
def children(monkeypatch):
    """Makes this llama.cpp an untested one, and lists the self-tests that run."""
    runs, run = [], subprocess.run
    monkeypatch.setattr(revision, "TESTED_COMMITS", ())
    monkeypatch.setattr(revision, "_verdicts", {})
    monkeypatch.setattr(subprocess, "run", lambda *given, **options: (runs.append(1), run(*given, **options))[1])
    return runs


@pytest.fixture
def break_child(tmp_path, monkeypatch):
    def install(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


def family_in_a_new_process(path):
    revision._verdicts.clear()
    return model_of(cached(path)).family.name


@pytest.mark.parametrize(
    ("model", "family"),
    [("dense", "dense"), ("swa", "window"), ("lfm2", "hybrid"), ("qwen35", "hybrid"), ("mamba", "recurrent")],
)
def test_it_is_tested_once_and_then_keeps_the_fast_path(models, children, caplog, model, family):
    assert [family_in_a_new_process(models[model]) for _ in range(2)] == [family, family]
    assert (len(children), caplog.records) == (1, [])


@pytest.mark.parametrize(("model", "fault"), [("dense", "aborts"), ("swa", "loses a cell"), ("qwen35", "loses a cell")])
def test_a_failure_is_remembered_and_snapshots_take_over(
    models, children, break_child, decoded, monkeypatch, caplog, model, fault
):
    def forbidden(*arguments):
        raise AssertionError("the safe path must not copy between sequences")

    break_child(FAULTS[fault])
    monkeypatch.setattr(llama_cpp, "llama_memory_seq_cp", forbidden)
    outcome = run_workload(models[model], decoded, seed=3, steps=20, llama={"swa_full": False})
    assert outcome.worst_gap <= tolerance(model)
    assert outcome.reuse > 0.5
    assert ["failed its self-test" in record.message for record in caplog.records] == [True]
    assert (family_in_a_new_process(models[model]), len(children)) == ("snapshot", 1)


def test_it_runs_nothing_from_the_working_directory(models, children, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    assert family_in_a_new_process(models["dense"]) == "dense"


def test_a_test_that_was_killed_is_tried_again(models, children, break_child, caplog):
    break_child(SEQ_CP + "lambda *given: os.kill(os.getpid(), 9)")
    assert family_in_a_new_process(models["dense"]) == "snapshot"
    assert "could not run" in caplog.text
    break_child("")
    assert family_in_a_new_process(models["dense"]) == "dense"
