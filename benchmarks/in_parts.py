"""Whether `chat --in-parts` finds a fact that is planted in one part, and how much of the parts it reuses."""

import json
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from click.testing import CliRunner

from benchmarks.harness import Bench, counting_decodes, require
from benchmarks.page import table
from llamakv.cli.main import main

_CONTEXT_TOKENS = 512
_FILE_CHARACTERS = 1150


class Fact(NamedTuple):
    sentence: str
    key: str
    """What a right answer contains."""
    question: str
    in_other_words: str = ""


FACTS = [
    Fact("The alarm code is 7305.", "7305", "What is the alarm code?", "Which number turns the siren off?"),
    Fact("The boiler was replaced in 2016.", "2016", "When was the boiler replaced?"),
    Fact("Our uniforms are washed by Clearwater.", "Clearwater", "Who washes our uniforms?"),
    Fact("The chess club meets in the attic.", "attic", "Where does the chess club meet?", "Where can I play a game?"),
    Fact("A museum pass costs 27 pounds.", "27", "How much is a museum pass?", "What is the entry fee?"),
    Fact("Parcels are left at the pharmacy.", "pharmacy", "Where are parcels left?"),
    Fact("The captain's parrot is named Mango.", "Mango", "What is the parrot's name?", "What is the bird called?"),
    Fact("The market is held on Saturdays.", "Saturday", "When is the market held?", "Which day are the stalls up?"),
    Fact("The new curtains will be made of linen.", "linen", "What will the curtains be made of?"),
    Fact("The garage holds 85 cars.", "85", "How many cars does the garage hold?"),
]


def _write_notes(folder: Path, facts: list[Fact]) -> None:
    """Write a file for each fact, which stands at a random place among sentences from Python's reference."""
    folder.mkdir()
    prose = iter(" ".join(topics["types"].split()).split(". "))
    for number, fact in enumerate(facts):
        sentences: list[str] = []
        while sum(map(len, sentences)) < _FILE_CHARACTERS:
            sentences.append(f"{next(prose)}.")
        sentences.insert(random.Random(number).randrange(len(sentences) + 1), fact.sentence)
        (folder / f"{number}.txt").write_text(" ".join(sentences), "utf-8")


def measure(bench: Bench) -> Iterator[str]:
    facts, notes = FACTS[: bench.size(len(FACTS), 2)], bench.folder / "notes"
    _write_notes(notes, facts)
    flags = ["-m", bench.model, "-t", bench.options.threads, "-c", bench.size(_CONTEXT_TOKENS, 1536), "-f", notes]
    flags += ["--in-parts", "--json", "--temp", 0, "-n", bench.size(40, 2), "--no-drafts"]
    reused = []

    def finds(fact: Fact, question: str) -> bool:
        with counting_decodes() as decoded:
            result = CliRunner().invoke(main, ["chat", *map(str, flags), question], input="")
        require(not result.exit_code, result.output)
        completion = json.loads(result.stdout)
        usage, answer = completion["usage"], completion["choices"][0]["message"]["content"]
        # Generated tokens count as not reused, so this is a little below the share that `chat` reports.
        reused.append(1 - decoded.take() / usage["prompt_tokens"])
        print(f"  {question} {answer!r} {result.stderr!r}", flush=True)
        return fact.key in answer

    direct = [finds(fact, fact.question) for fact in facts]
    later = reused[1:]
    reworded = [finds(fact, fact.in_other_words) for fact in facts if fact.in_other_words]
    edited = notes / "1.txt"
    edited.write_text(f"This is the second draft. {edited.read_text('utf-8')}", "utf-8")
    finds(facts[0], "Which code does the alarm have?")
    yield table(
        ["Question", "Answers that have the fact"],
        ["In the fact's own words", f"{sum(direct)} of {len(direct)}"],
        ["In other words", f"{sum(reworded)} of {len(reworded)}"],
    )
    yield table(
        ["Question", "Reused"],
        ["Each after the first, as a median", f"{statistics.median(later):.0%}, and {min(later):.0%} at least"],
        ["After one file was edited", f"{reused[-1]:.0%}"],
    )
