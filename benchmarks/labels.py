"""How often labels are right, plain and calibrated, on public rows and on the sets of label_sets.json."""

import csv
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llama_cpp import Llama
from numpy.typing import NDArray

from benchmarks.harness import Bench, require
from benchmarks.page import table
from llamakv.client.batch import BatchSettings, run_unordered
from llamakv.jobs.calibration import estimate_bias
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of

BANKING_LABELS = ["Delivery", "Refund", "Exchange rate", "PIN"]
BANKING_TEMPLATE = f"Which topic is this message about: {', '.join(BANKING_LABELS)}?\nMessage: {{text}}"
DRAWS = 10
HEADER = ["Rows", "Chance", "Plain", "Calibrated", "Confidence when right", "When wrong"]


class Answers(NamedTuple):
    labels: list[str]
    probabilities: NDArray[np.float64]
    confidences: NDArray[np.float64]
    truths: NDArray[np.int64]

    def accuracies(self, rows: NDArray[np.int64] | slice = slice(None)) -> list[float]:
        """Return the share of right answers in a table of these rows, plain and calibrated."""
        probabilities = self.probabilities[rows]
        offsets = (0, estimate_bias(probabilities, self.labels).offsets)
        return [np.mean((np.log(probabilities) - each).argmax(axis=1) == self.truths[rows]) for each in offsets]

    def cells(self) -> list[object]:
        """Return the cells that go under `HEADER`."""
        is_right = self.probabilities.argmax(axis=1) == self.truths
        medians = (f"{np.median(self.confidences[rows]):.2f}" if rows.any() else "" for rows in (is_right, ~is_right))
        return [len(self.truths), *(f"{share:.0%}" for share in (1 / len(self.labels), *self.accuracies())), *medians]


def answer(llm: Llama, given: dict[str, Any], rows_per_label: int | None) -> Answers:
    """Label the first rows of each label. `given` is a set as label_sets.json has them."""
    template, labels = given["template"], list(given["rows"])
    rows = [(text, truth) for truth, texts in enumerate(given["rows"].values()) for text in texts[:rows_per_label]]
    earlier = [{"role": "system", "content": given["system"]}] if "system" in given else []
    bodies = [{"messages": [*earlier, {"role": "user", "content": template.format(text=text)}]} for text, _ in rows]
    requests = enumerate(body | {"labels": labels, "label_template": template.format(text="{}")} for body in bodies)
    # Every label is scored in full, as in a calibrated job, so that one run serves both figures.
    results = dict(run_unordered(model_of(llm), requests, TemplateSettings(), BatchSettings(scores_every_label=True)))
    choices = [results[index]["choices"][0] for index in range(len(rows))]
    probabilities = np.array([[choice["probabilities"][label] for label in labels] for choice in choices])
    confidences = np.array([choice["confidence"] for choice in choices])
    return Answers(labels, probabilities, confidences, np.array([truth for _, truth in rows]))


def unequal_tables(answers: Answers, kept: int) -> list[object]:
    """Measure tables in which each label in turn keeps all its rows, and the others a few that are drawn by chance."""
    rng = np.random.default_rng(0)
    groups = [np.flatnonzero(answers.truths == number) for number in range(len(answers.labels))]
    tables = [
        np.concatenate([group if group is common else rng.permutation(group)[:kept] for group in groups])
        for common in groups
        for _ in range(DRAWS)
    ]
    plain, calibrated = np.array([answers.accuracies(rows) for rows in tables]).T
    return [kept, f"{plain.mean():.0%}", f"{calibrated.mean():.0%}", f"{100 * (calibrated - plain).min():+.0f} points"]


def banking(bench: Bench) -> Iterator[str]:
    with bench.options.banking.open(encoding="utf-8", newline="") as file:
        every = list(csv.DictReader(file))
    texts = {label: [row["text"] for row in every if row["truth"] == label] for label in BANKING_LABELS}
    require(all(texts.values()), f"the file needs rows of each of {BANKING_LABELS}")
    given = {"template": BANKING_TEMPLATE, "rows": texts}
    with closing(bench.on_disk()) as llm:
        medium = answer(llm, given, bench.size(None, 1))
    with closing(bench.on_disk(bench.options.large_model)) as llm:
        large = answer(llm, given, bench.size(8, 1))
    yield table(["Model", *HEADER], ["360M", *medium.cells()], ["1.7B", *large.cells()])
    header = ["Rows of each other label", "Plain", "Calibrated", "Calibration's worst change"]
    yield table(header, *(unequal_tables(medium, kept) for kept in (8, 3, 0)))


def built_in(bench: Bench) -> Iterator[str]:
    """Measure the sets of label_sets.json, which a language model wrote and labelled."""
    sets = list(json.loads(Path(__file__).with_name("label_sets.json").read_text("utf-8")).items())
    with closing(bench.on_disk()) as llm:
        rows = [
            [name[0].upper() + name[1:], *answer(llm, given, bench.size(None, 1)).cells()]
            for name, given in bench.size(sets, sets[-3:])
        ]
    yield table(["Set", *HEADER], *rows)
