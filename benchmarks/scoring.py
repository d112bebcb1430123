"""Five-shot multiple choice through /v1/completions, as lm-evaluation-harness sends it."""

import random
from collections.abc import Iterator

from benchmarks.harness import Bench, duration, ratio, stopwatch
from benchmarks.page import table
from benchmarks.peer import Server, our_server
from benchmarks.texts import question, sentence

LETTERS = "ABCD"
BODY = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}


def item(rng: random.Random) -> str:
    choices = "".join(f"{letter}. {sentence(rng)}\n" for letter in LETTERS)
    return f"{sentence(rng)} {question(rng.randrange(60)).splitlines()[0]}\n{choices}Answer:"


def score(server: Server, prompts: list[list[int]], *, reuses: bool) -> tuple[list[float], list[float]]:
    """Return the seconds of the one round, and the log probability of each prompt's last token."""
    scores = []
    with stopwatch() as watch:
        for number, prompt in enumerate(prompts):
            # A salt of its own leaves a request nothing to reuse.
            body = BODY | {"prompt": [prompt], "cache_salt": None if reuses else str(number)}
            logprobs = server.post("/v1/completions", body)["choices"][0]["logprobs"]
            scores.append(logprobs["token_logprobs"][len(prompt) - 1])
    return [watch.seconds], scores


def measure(bench: Bench) -> Iterator[str]:
    llm, rng = bench.plain(), random.Random(0)
    shots = "".join(f"{item(rng)} {rng.choice(LETTERS)}\n\n" for _ in range(bench.size(5, 0)))
    contexts = [shots + item(rng) for _ in range(bench.size(3, 1))]
    prompts = [llm.tokenize(f"{context} {letter}".encode()) for context in contexts for letter in LETTERS]
    with our_server(bench) as server:
        reusing, scores = score(server, prompts, reuses=True)
        anew, fresh_scores = score(server, prompts, reuses=False)
    difference = max(abs(first - second) for first, second in zip(scores, fresh_scores, strict=True))
    yield table(
        ["Reusing", "Reusing nothing", "Ratio", "Largest difference of a log probability"],
        [duration(reusing), duration(anew), ratio(anew, reusing), f"{difference:.2f}"],
    )
