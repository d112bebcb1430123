"""The labels in a job's summary, `--truth` and `--calibrate`."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import llamakv
from llamakv.jobs.calibration import estimate_bias
from tests.helpers.support import cached
from tests.jobs.test_command import batch, write_rows  # noqa: F401
from tests.jobs.test_resume import USAGE
from tests.jobs.test_tables import read_any, run  # noqa: F401

LABELS = ["Billing", "Shipping", "=Other"]
JOB = ("-i", "in.jsonl", "--template", "{body}", "--labels", ",".join(LABELS))


@pytest.fixture
def scripted(monkeypatch):
    """Have the engine give each row the probabilities that its text spells, and return the indexes that it ran."""
    ran = []

    def run_unordered(model, rows, template, settings, on_miss):
        for index, request in rows:
            ran.append(index)
            shares = json.loads(request["messages"][-1]["content"].partition("\n")[0])
            probabilities = dict(zip(request["labels"], shares, strict=True))
            choice = {"message": {"content": max(probabilities, key=probabilities.get)}, "finish_reason": "stop"}
            choice |= {"probabilities": probabilities, "confidence": max(shares) / 2}
            yield index, {"id": "chat", "choices": [choice], "usage": USAGE}

    monkeypatch.setattr("llamakv.jobs.local.run_unordered", run_unordered)
    return ran


def simulated(counts, bias, seed=0):
    """Return the truths and the probabilities of a model that is right in nine rows of ten, but for its bias."""
    rng = np.random.default_rng(seed)
    truths = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    odds = np.exp(np.eye(len(counts))[truths] + rng.normal(0, 0.4, (len(truths), len(counts))) + bias)
    return truths, odds / odds.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx"])
def test_the_summary_counts_the_whole_jobs_labels_and_compares_them_with_the_truth(run, scripted, name):  # noqa: F811
    rows = [([0.9, 0.1, 0], "billing "), ([0.8, 0.2, 0], "\uff22illing."), ([0.6, 0.4, 0], "Shipping")]
    rows += [
        ([0.2, 0.3, 0.5], "Shipping"),
        ([0, 0.3, 0.7], "=other"),
        ([1, 0, 0], None),
        ([1, 0, 0], "Spam"),
        ("", "x"),
    ]
    write_rows(Path("in.jsonl"), [{"body": body, "Gold": truth} for body, truth in rows])
    run(*JOB, "-o", name, "--limit", 4)
    summary = run(*JOB, "-o", name, "--truth", "gold").stderr
    lines = [
        "Labels: Billing 5 (71%), =Other 2 (29%), Shipping 0 (0%)",
        "  Rows left out, since their truth is no label: 1, such as 'Spam'",
        "  Accuracy: 60% (3 of 5); always answering Billing would get 40%",
        "  With a confidence of 0.3 or more: 75% (3 of 4)",
        "  With a confidence of 0.35 or more: 100% (3 of 3)",
        "  With a confidence of 0.4 or more: 100% (2 of 2)",
        "  Shipping taken for Billing: 1",
        "  Shipping taken for =Other: 1",
    ]
    assert "\n".join(lines) in summary
    assert scripted == [0, 1, 2, 3, 4, 5]


def test_one_label_for_all_rows_is_pointed_out_for_its_question(run, scripted):  # noqa: F811
    write_rows(Path("in.jsonl"), [{"body": [0.6 + row / 100, 0.4 - row / 100], "gold": 1.0} for row in range(12)])
    asked = ("--ask", "a=A?", "--labels", "a=1,2", "--ask", "b=B?", "--labels", "b=x,y", "--truth", "a=gold")
    first, second = run(*JOB[:4], *asked).stderr.split("Labels of ")[1:]
    assert first.startswith("a: 1 12 (100%), 2 0 (0%)\n  Every row got the same label")
    assert ("Accuracy: 100% (12 of 12)" in first, "Accuracy" in second) == (True, False)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ((*JOB, "--truth", "gold"), "no column 'gold'; give --truth one of 'id', 'body'"),
        ((*JOB[:4], "--truth", "id"), "give --labels"),
        ((*JOB[:4], "--calibrate"), "give labels"),
    ],
)
def test_a_report_that_cannot_be_made_stops_the_job_before_it_runs(run, scripted, more, said):  # noqa: F811
    assert (said in run(*more, code=1).stderr, scripted) == (True, [])


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_calibration_takes_out_a_bias_that_gave_all_rows_one_label(run, scripted, models, name):  # noqa: F811
    truths, shares = simulated([30, 30, 30], [3.5, 0, 0])
    rows = [{"body": each.tolist(), "gold": LABELS[truth]} for truth, each in zip(truths, shares, strict=True)]
    write_rows(Path("in.jsonl"), [*rows, {"body": None}])
    assert "Every row got the same label" in run(*JOB).stderr
    job = (*JOB, "-o", name, "--truth", "gold", "--probabilities", "--no-formula-guard")
    assert "Calibration: it takes 15 different rows" in run(*job, "--calibrate", "--limit", 5).stderr
    assert "the calibration changed" in run(*job, code=1).stderr
    scripted.clear()
    summary = run(*job, "--calibrate").stderr
    assert scripted == list(range(5, 90))
    *written, empty = read_any(name)
    right = sum(row["answer"] == row["gold"] for row in written)
    assert (right > 80, f"({right} of 90)" in summary, empty["answer"] or None) == (True, True, None)
    for row in written:
        assert float(row["confidence"]) == pytest.approx(float(row[f"probability_{row['answer']}"]) / 2)
    with closing(cached(models["dense"])) as llm:
        table = llamakv.map_table(llm, pd.DataFrame(rows), template="{body}", labels=LABELS, calibrate=True)
    assert list(table["answer"]) == [row["answer"] for row in written]


@pytest.mark.parametrize("counts", [[90, 5, 5], [950, 50], [980, 10, 10], [50, 50, 0, 0], [400, 0, 0], [60, 0]])
def test_calibration_spares_labels_that_really_are_unequal(counts):
    for seed in range(5):
        truths, shares = simulated(counts, 0, seed)
        scores, offsets = np.log(shares), estimate_bias(shares, "abcd"[: len(counts)]).offsets
        plain, calibrated, centred = (
            np.mean((scores - each).argmax(1) == truths) for each in (0, offsets, scores.mean(0))
        )
        assert calibrated > plain - 0.05
        assert centred < plain - 0.1


def test_a_calibrated_job_estimates_no_label(run, decoded):  # noqa: F811
    job = ("-i", "in.jsonl", "--template", "{body}", "--labels", "1,2222222222", "--store", "none")
    decoded.take()
    run(*job)
    skipping = decoded.take()
    run(*job, "--calibrate")
    assert decoded.take() > skipping + 3 * 5
