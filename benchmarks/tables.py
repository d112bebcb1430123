"""Several questions for each row of a table, against one."""

from contextlib import closing

import pyarrow as pa

import llamakv
from benchmarks.harness import Bench, document, parser, require, stopwatch

CONTEXT_TOKENS = 8192
QUESTIONS = {
    "topic": ("What is it about?", ["Trade", "Repair", "Storage"]),
    "tone": ("What is its tone?", ["Formal", "Casual"]),
    "urgent": ("Is it urgent?", ["Yes", "No"]),
}


def questions(bench):
    """rows of 200 tokens, each with three questions that have labels, against the first question alone"""
    with closing(bench.plain()) as llm:
        table = pa.table({"body": [document(llm, row, 200) for row in range(bench.options.rows)]})

    def mapped(names, cache):
        ask, labels = ({name: QUESTIONS[name][part] for name in names} for part in range(2))
        llm = llamakv.wrap(bench.plain(n_ctx=CONTEXT_TOKENS), bench.folder / cache)
        with closing(llm), stopwatch() as watch:
            answered = llamakv.map_table(llm, table, template="{body}", ask=ask, labels=labels, progress=False)
            llm.kv.flush()
        require(not any(answered[name].null_count for name in names), "a question has no answer")
        return watch.seconds

    sides = {
        "one question": lambda number: mapped(list(QUESTIONS)[:1], f"one {number}"),
        "three questions": lambda number: mapped(list(QUESTIONS), f"three {number}"),
    }
    bench.ratio(bench.interleave(sides, warm_up=0), "three questions", "one question")


if __name__ == "__main__":
    arguments = parser(__doc__, rounds=3)
    arguments.add_argument("--rows", type=int, default=48)
    Bench(arguments.parse_args()).run(questions)
