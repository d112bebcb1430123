"""How often `labels` gives the right answer, on the sets in label_sets.json or on a CSV file of your own."""

import argparse
import csv
import json
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

from llama_cpp import Llama

import llamakv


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
    results = llamakv.batch(llm, bodies, labels=settings["labels"], label_template=label_template)
    confidences = {True: [], False: []}
    for result, (_, truth) in zip(results, rows, strict=True):
        (choice,) = result["choices"]
        confidences[choice["message"]["content"] == truth].append(choice["confidence"])
    right, wrong = (f"{statistics.median(each):.2f}" if each else "-" for each in confidences.values())
    print(
        f"{name:<32} {len(confidences[True]):3} of {len(rows):3} right ({len(confidences[True]) / len(rows):4.0%}, "
        f"chance {1 / len(settings['labels']):.0%}); median confidence {right} when right, {wrong} when wrong",
        flush=True,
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
            measure(llm, name, settings, rows, tells_template=not options.bare)


if __name__ == "__main__":
    main()
