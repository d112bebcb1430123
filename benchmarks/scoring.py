"""Five-shot multiple choice through /v1/completions, as lm-evaluation-harness sends it."""

import random

from benchmarks.harness import Bench, parser, question, sentence, stopwatch
from benchmarks.serve import ours

QUESTIONS = 4
LETTERS = "ABCD"
BODY = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}


def item(rng):
    choices = "".join(f"{letter}. {sentence(rng)}\n" for letter in LETTERS)
    return f"{sentence(rng)} {question(rng.randrange(60)).splitlines()[0]}\n{choices}Answer:"


def multiple_choice(bench):
    """four questions under the same five shots, with a request for each choice, from an empty cache"""
    llm, scores = bench.plain(), {}

    def prompts(number):
        rng = random.Random(number)
        shots = f"Test {number}.\n\n" + "".join(f"{item(rng)} {rng.choice(LETTERS)}\n\n" for _ in range(5))
        contexts = [shots + item(rng) for _ in range(QUESTIONS)]
        return [llm.tokenize(f"{context} {letter}".encode()) for context in contexts for letter in LETTERS]

    def run(number, *, reuses):
        # A salt of its own leaves a request nothing to reuse.
        salts = (None if reuses else f"{number} {index}" for index in range(QUESTIONS * len(LETTERS)))
        bodies = [BODY | {"prompt": [each], "cache_salt": next(salts)} for each in prompts(number)]
        with stopwatch() as watch:
            answers = [server.post("/v1/completions", body) for body in bodies]
        lists = (answer["choices"][0]["logprobs"]["token_logprobs"] for answer in answers)
        scores[number, reuses] = [each[len(body["prompt"][0]) - 1] for each, body in zip(lists, bodies, strict=True)]
        return watch.seconds

    with ours(bench, "4") as server:
        sides = {"reusing": lambda n: run(n, reuses=True), "reusing nothing": lambda n: run(n, reuses=False)}
        bench.ratio(bench.interleave(sides, warm_up=0), "reusing nothing", "reusing")
    bench.figure("tokens in a prompt", len(prompts(0)[0]))
    pairs = (pair for number, _ in scores for pair in zip(scores[number, True], scores[number, False], strict=True))
    bench.figure("the largest difference of a choice's log probability", max(abs(a - b) for a, b in pairs))


if __name__ == "__main__":
    Bench(parser(__doc__, rounds=3).parse_args()).run(multiple_choice)
