"""A random workload of branch, extend, shorten, repeat and reopen, checked against an uncached run."""

import random
from dataclasses import dataclass

from tests.helpers.edits import EDITS
from tests.helpers.support import cached, first_logits, fresh_logits, gap, plain
from tests.tiny import TEXT_TOKENS


@dataclass
class Outcome:
    worst_gap: float = 0.0
    prompt_tokens: int = 0
    decoded_tokens: int = 0
    reported_tokens: int = 0

    @property
    def reuse(self):
        return 1 - self.decoded_tokens / self.prompt_tokens


def run_workload(path, counter, *, seed, steps, llama=None, reply_tokens=4, compare=True, edits=False, **settings):
    """Prompts stay near 600 tokens. A branch leaves an earlier prompt anywhere, and adds a short new ending."""
    rng, outcome = random.Random(seed), Outcome()
    reference, llm = plain(path, **llama or {}), cached(path, llama, **settings)
    prompts = [rng.choices(TEXT_TOKENS, k=600)]
    prompt = prompts[0]
    for _ in range(steps):
        counter.take()
        logits = first_logits(llm, prompt, reply_tokens)
        last = llm.kv.last
        reply = llm.input_ids[len(prompt) : llm.n_tokens].tolist()
        outcome.decoded_tokens += counter.take() - len(reply)
        outcome.prompt_tokens += len(prompt)
        outcome.reported_tokens += last.prompt_tokens - last.cached_tokens
        if compare:
            outcome.worst_gap = max(outcome.worst_gap, gap(logits, fresh_logits(reference, prompt)))
        prompts += [whole for whole in (prompt, prompt + reply) if 500 <= len(whole) <= 750]
        move, base = rng.choice(["branch", "extend", "shorten", "repeat", "reopen"]), rng.choice(prompts)
        if move == "reopen":
            llm.close()
            llm = cached(path, llama, **settings)
        if edits and llm.n_tokens > 100 and rng.random() < 0.3:
            rng.choice(list(EDITS.values()))(llm)
            if rng.random() < 0.5:
                next(llm.generate(rng.choices(TEXT_TOKENS, k=40), reset=False))
            # The very tokens that it lists would go on from the edited context, as on a plain Llama.
            base = [*llm.input_ids[: min(llm.n_tokens, 750)].tolist(), 65]
        kept = {"branch": rng.randrange(len(base)), "shorten": len(base) - rng.randint(1, 150)}.get(move, len(base))
        prompt = base[:kept] + rng.choices(TEXT_TOKENS, k=rng.randint(1, 60) * (move in ("branch", "extend")))
    llm.close()
    return outcome
