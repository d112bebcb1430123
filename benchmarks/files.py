"""How much of a prompt is reused after edits to attached files, and with retrieved documents.

Only tokens are counted, so the model has one narrow layer under a real tokenizer and chat template.
"""

import json
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from click.testing import CliRunner

from benchmarks.harness import Bench, counting_decodes, require
from benchmarks.page import table
from benchmarks.texts import document, question
from llamakv.cli.main import main
from tests.tiny import shaped

_FILES, _EDITED = 20, 7
_DOCUMENTS, _DRAWN = 10, 3


def _row(name: str, decoded: int, prompt_tokens: int) -> list[str]:
    return [name, f"{decoded:,} of {prompt_tokens:,}", f"{1 - decoded / prompt_tokens:.1%}"]


def _write_notes(bench: Bench, name: str) -> tuple[Path, list[str]]:
    """Return the file to edit, and the flags that attach its folder with a cache of its own."""
    notes = bench.folder / name
    notes.mkdir()
    paths = [notes / f"{number:02}.txt" for number in range(_FILES)]
    with closing(bench.plain()) as llm:
        for number, path in enumerate(paths):
            path.write_text(document(llm, number, bench.size(150, 20)))
    flags = ["-m", bench.model, "-t", bench.options.threads, "--cache-dir", bench.folder / f"{name} cache", "-f", notes]
    return paths[_EDITED], list(map(str, flags))


def _ask(flags: list[str], number: int) -> tuple[int, int]:
    """Run `llamakv chat` for one token, so that all it decodes is prompt. Return that, and the prompt's length."""
    with counting_decodes() as decoded:
        result = CliRunner().invoke(main, ["chat", *flags, "--json", "-n", "1", question(number)], input="")
    require(not result.exit_code, result.output)
    return decoded.take(), json.loads(result.stdout)["usage"]["prompt_tokens"]


def _edit(path: Path, number: int) -> None:
    path.write_text(f"Revision {number}. {path.read_text()}")


def edits(bench: Bench) -> Iterator[list[str]]:
    edited, flags = _write_notes(bench, "notes")
    _ask(flags, 0)
    yield _row("A second question", *_ask(flags, 1))
    for number, name in enumerate(("After the first edit", "After the second edit"), 2):
        _edit(edited, number)
        yield _row(name, *_ask(flags, number))


def watched(bench: Bench) -> list[str]:
    edited, flags = _write_notes(bench, "watched")
    command = [sys.executable, "-m", "llamakv", "warm", *flags, "--pin", "notes", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        require(any("up to date" in line for line in watcher.stdout), "the watcher stopped")
        _edit(edited, 1)
        watcher.stdout.readline()
        watcher.terminate()
    return _row("After the first edit, once `warm --watch` has seen it", *_ask(flags, 0))


def _draw(rng: random.Random) -> list[int]:
    """The n-th document is drawn 1/n as often as the first. A retriever's ranking is as good as random to a cache."""
    drawn: set[int] = set()
    while len(drawn) < _DRAWN:
        drawn.update(rng.choices(range(_DOCUMENTS), [1 / rank for rank in range(1, _DOCUMENTS + 1)]))
    return rng.sample(sorted(drawn), _DRAWN)


def retrieved(bench: Bench, name: str, *, reorders: bool) -> list[str]:
    system = {"role": "system", "content": "Answer from the reports."}
    rng, prompt_tokens = random.Random(0), 0
    with closing(bench.on_disk(cache=f"retrieved {reorders}")) as llm, counting_decodes() as decoded:
        texts = [document(llm, number, 100).strip() for number in range(_DOCUMENTS)]
        for number in range(bench.size(200, 4)):
            found = [texts[index] for index in _draw(rng)]
            found = llm.kv.order(found, [system]) if reorders else found
            user = {"role": "user", "content": "\n\n".join([*found, question(number)])}
            prompt_tokens += llm.create_chat_completion([system, user], max_tokens=1)["usage"]["prompt_tokens"]
    return _row(name, decoded.take(), prompt_tokens)


def measure(bench: Bench) -> Iterator[str]:
    bench.model = shaped.write_one_layer(bench.folder / "model.gguf", bench.model)
    yield table(["Attached files", "Prefilled", "Reused"], *edits(bench), watched(bench))
    yield table(
        ["Retrieved documents", "Prefilled", "Reused"],
        retrieved(bench, "In the order of retrieval", reorders=False),
        retrieved(bench, "In the order of `llm.kv.order`", reorders=True),
    )
