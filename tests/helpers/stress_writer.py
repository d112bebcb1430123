"""Writes to a shared cache until it is killed. It exits by itself only if a logit is wrong or something is logged."""

import logging
import os
import random

import numpy as np

from llamakv.cache.store import transaction
from tests.helpers.support import cached, first_logits, fresh_logits, gap, plain, random_tokens

PROMPTS = [random_tokens(n % 6, 150 + 90 * (n % 5)) + random_tokens(100 + n, 5 + n) for n in range(36)]


def expected_logits(path):
    reference = plain(path)
    return np.array([fresh_logits(reference, prompt) for prompt in PROMPTS])


class ExitOnWarning(logging.Handler):
    def emit(self, record):
        os.write(2, f"{record.getMessage()}\n".encode())
        os._exit(4)


def write_until_killed(path, expected, cache_dir, cap, seed, progress):
    logging.getLogger("llamakv").addHandler(ExitOnWarning(logging.WARNING))
    # On a busy machine, three writers that never pause can keep the lock from the fourth for the usual few seconds.
    transaction.LOCK_TIMEOUT_SECONDS = 60
    rng, llm = random.Random(seed), cached(path, cache_dir=cache_dir, ram_bytes=0, disk_bytes=cap)
    while True:
        number = rng.randrange(len(PROMPTS))
        if gap(first_logits(llm, PROMPTS[number]), expected[number]) > 0.01:
            os._exit(3)
        progress.calls += 1
        progress.disk_tokens += llm.kv.last.disk_tokens
