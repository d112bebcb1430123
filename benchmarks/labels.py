"""How often `labels` gives the right answer, plain and calibrated, on the sets in label_sets.json or on a CSV file."""

import argparse
import csv
import json
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from llama_cpp import Llama

import llamakv
from llamakv.client.batch import BatchSettings, run_unordered
from llamakv.jobs.calibration import estimate_bias
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of

DRAWS = 10


def built_in_sets(rows_per_label):
    """Yield each set's name, settings and rows. A language model wrote and labelled them."""
    for name, given in json.loads(Path(__file__).with_name("label_sets.json").read_text("utf-8")).items():
        rows = [(text, label) for label, texts in given["rows"].items() for text in texts[:rows_per_label]]
        yield name, given | {"labels": list(given["rows"])}, rows


def measure(llm, name, settings, rows, *, tells_template):
    template, system = settings["template"], settings.get("system")
    earlier = [{"role": "system", "content": system}] if system else []
    bodies = [{"messages": [*earlier, {"role": "user", "content": template.format(text=text)}]} for text, _ in rows]
    label_template = template.format(text="{}") if tells_template else None
    labels = settings["labels"]
    requests = enumerate(body | {"labels": labels, "label_template": label_template} for body in bodies)
    # Every label is scored in full, as in a calibrated job, so that one run serves both figures.
    results = dict(run_unordered(model_of(llm), requests, TemplateSettings(), BatchSettings(scores_every_label=True)))
    choices = [results[index]["choices"][0] for index in range(len(rows))]
    probabilities = np.array([list(choice["probabilities"].values()) for choice in choices])
    truths = np.array([labels.index(truth) for _, truth in rows])
    confidences = {True: [], False: []}
    for choice, (_, truth) in zip(choices, rows, strict=True):
        confidences[choice["message"]["content"] == truth].append(choice["confidence"])
    right, wrong = (f"{statistics.median(each):.2f}" if each else "-" for each in confidences.values())
    plain, calibrated, _ = accuracies(probabilities, truths, labels)
    print(
        f"{name:<32} {len(rows):3} rows, chance {1 / len(labels):.0%}: plain {plain:4.0%}, "
        f"calibrated {calibrated:4.0%}; median confidence {right} when right, {wrong} when wrong",
        flush=True,
    )
    return probabilities, truths


def accuracies(probabilities, truths, labels):
    """Return the accuracy as it is, calibrated, and with each label's whole mean taken out."""
    scores = np.log(probabilities)
    offsets = (0, estimate_bias(probabilities, labels).offsets, scores.mean(axis=0))
    return [np.mean((scores - each).argmax(axis=1) == truths) for each in offsets]


def measure_unequal(probabilities, truths, labels):
    """Measure tables in which each label in turn keeps all its rows, and the others a few that are drawn by chance."""
    rng, groups = np.random.default_rng(0), [np.flatnonzero(truths == number) for number in range(len(labels))]
    for kept in (8, 3, 0):
        tables = [
            np.concatenate([group if group is common else rng.permutation(group)[:kept] for group in groups])
            for common in groups
            for _ in range(DRAWS)
        ]
        found = np.array([accuracies(probabilities[table], truths[table], labels) for table in tables])
        plain, calibrated, centred = found.mean(axis=0)
        print(
            f"  with {kept} rows of each other label: plain {plain:.0%}, calibrated {calibrated:.0%} "
            f"({100 * (found[:, 1] - found[:, 0]).min():+.0f} points at worst), whole mean taken out {centred:.0%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--csv", type=Path, help="a file with the columns text and truth, in place of the sets")
    parser.add_argument("--template", help="for --csv, with {text}")
    parser.add_argument("--labels", help="for --csv, as in a,b,c")
    parser.add_argument("--rows-per-label", type=int, help="take only the first rows of each label")
    parser.add_argument("--bare", action="store_true", help="send no label_template, like a plain request")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    sets = built_in_sets(options.rows_per_label)
    if options.csv:
        with options.csv.open(encoding="utf-8", newline="") as file:
            every = [(row["text"], row["truth"]) for row in csv.DictReader(file)]
        labels = options.labels.split(",")
        rows = [row for label in labels for row in [r for r in every if r[1] == label][: options.rows_per_label]]
        sets = [(options.csv.name, {"template": options.template, "labels": labels}, rows)]
    threads = {"n_threads": options.threads, "n_threads_batch": options.threads}
    plain = Llama(options.model, n_ctx=4096, flash_attn=True, verbose=False, **threads)
    with tempfile.TemporaryDirectory() as folder, closing(llamakv.wrap(plain, folder)) as llm:
        for name, settings, rows in sets:
            probabilities, truths = measure(llm, name, settings, rows, tells_template=not options.bare)
            if options.csv:
                measure_unequal(probabilities, truths, settings["labels"])


if __name__ == "__main__":
    main()
