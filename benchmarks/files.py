"""Questions about files: after edits, with retrieved documents, and as a whole process."""

import compileall
import json
import os
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import llama_cpp

import llamakv
from benchmarks.harness import Bench, document, parser, question, require, stopwatch

_FILES, _FILE_TOKENS, _EDITED = 20, 150, 7
_QUESTIONS, _DOCUMENTS, _DRAWN, _DOCUMENT_TOKENS = 200, 10, 3, 100


def _write_notes(bench):
    (bench.folder / "notes").mkdir()
    paths = [bench.folder / "notes" / f"{number:02}.txt" for number in range(_FILES)]
    with closing(bench.plain(n_ctx=256)) as llm:
        for number, path in enumerate(paths):
            path.write_text(document(llm, number, _FILE_TOKENS))
    return paths


def _ask(bench, number, *flags):
    """One new process and one token of reply, so that all it decodes is prompt."""
    options = bench.options
    command = [sys.executable, "-m", "benchmarks.metered", "chat", "-m", options.model.absolute(), "--json", "-n", 1]
    command += ["-fa", options.flash_attn, "-ngl", options.gpu_layers, *flags, question(number)]
    places = {"LLAMAKV_CACHE_DIR": "cache", "LLAMAKV_DATA_DIR": "data", "PYTHONPATH": str(Path(__file__).parent.parent)}
    with stopwatch() as watch:
        done = subprocess.run(
            list(map(str, command)),
            cwd=bench.folder,
            env=os.environ | places,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    require(not done.returncode, done.stderr)
    spent = json.loads(done.stderr.splitlines()[-1])
    return spent | {"whole": watch.seconds, "prompt": json.loads(done.stdout)["usage"]["prompt_tokens"]}


def edits(bench):
    """the share of the prompt that is reused, for a folder of 20 files of which one is edited twice"""
    edited = _write_notes(bench)[_EDITED]
    for number, case in enumerate(("first question", "second question", "after the first edit", "after the second")):
        if number > 1:
            edited.write_text(f"Revision {number}. {edited.read_text()}")
        run = _ask(bench, number, "-f", "notes")
        bench.figure(f"{case}, {run['tokens']:,} of {run['prompt']:,} decoded", 1 - run["tokens"] / run["prompt"])
    require(run["tokens"] <= 0.1 * run["prompt"], "under 90% was reused after the second edit")


def watched(bench):
    """the share that the next question reuses, once `warm --watch` has seen one of the 20 files saved"""
    edited, options = _write_notes(bench)[_EDITED], bench.options
    command = [sys.executable, "-m", "llamakv", "warm", "-m", options.model.absolute(), "-fa", options.flash_attn]
    command += ["-ngl", options.gpu_layers, "--cache-dir", "cache", "-f", "notes", "--pin", "notes", "--watch"]
    with subprocess.Popen(map(str, command), cwd=bench.folder, stdout=subprocess.PIPE, text=True) as watcher:
        lines = iter(watcher.stdout)
        require(any("up to date" in line for line in lines), "the watcher stopped")
        edited.write_text(f"Revision 1. {edited.read_text()}")
        print(f"  {next(lines).strip()}")
        watcher.terminate()
    run = _ask(bench, 0, "-f", "notes")
    bench.figure(f"{run['tokens']:,} of {run['prompt']:,} decoded", 1 - run["tokens"] / run["prompt"])


def _draw(rng):
    """The n-th document is drawn 1/n as often as the first. A retriever's ranking is as good as random to a cache."""
    drawn = set()
    while len(drawn) < _DRAWN:
        drawn.update(rng.choices(range(_DOCUMENTS), [1 / rank for rank in range(1, _DOCUMENTS + 1)]))
    return rng.sample(sorted(drawn), _DRAWN)


def rag(bench):
    """the share of prompt tokens that is reused, for 200 questions that each draw 3 of 10 documents"""
    system = {"role": "system", "content": "Answer from the reports."}
    for name in ("as retrieved", "with order"):
        rng, prompt_tokens, decoded = random.Random(0), 0, []

        def decode(context, batch, work=llama_cpp.llama_cpp.llama_decode, decoded=decoded):
            decoded.append(batch.n_tokens)
            return work(context, batch)

        with closing(bench.on_disk(cache=name)) as llm, mock.patch.object(llama_cpp.llama_cpp, "llama_decode", decode):
            texts = [document(llm, number, _DOCUMENT_TOKENS).strip() for number in range(_DOCUMENTS)]
            for number in range(_QUESTIONS):
                found = [texts[index] for index in _draw(rng)]
                found = llm.kv.order(found, [system]) if name == "with order" else found
                user = {"role": "user", "content": "\n\n".join([*found, question(number)])}
                prompt_tokens += llm.create_chat_completion([system, user], max_tokens=1)["usage"]["prompt_tokens"]
        bench.figure(f"{name}, {sum(decoded):,} of {prompt_tokens:,} decoded", 1 - sum(decoded) / prompt_tokens)


def overhead(bench):
    """a whole `llamakv chat` on a hit, less importing llama_cpp, loading the model and decoding"""
    _write_notes(bench)
    compileall.compile_dir(Path(llamakv.__file__).parent, quiet=1)  # As installing does.

    def side(*flags):
        def beyond(number):
            run = _ask(bench, number, *flags)
            require(not number or run["tokens"] < 40, "a question missed")
            return run["whole"] - run["import"] - run["load"] - run["decode"]

        return beyond

    bench.interleave({"one file": side("-f", "notes/00.txt"), "20 files": side("-f", "notes")})


if __name__ == "__main__":
    Bench(parser(__doc__, rounds=9).parse_args()).run(edits, watched, rag, overhead)
