"""Loading tiny models, and comparing their logits with an uncached run."""

import random
import subprocess
import sys
from unittest import mock

import numpy as np
from llama_cpp import Llama, LogitsProcessorList

import llamakv
from tests.tiny import TEXT_TOKENS


class DecodeCounter:
    def __init__(self, decode):
        self._decode = decode
        self.batches = []

    def __call__(self, context, batch):
        code = self._decode(context, batch)
        if code == 0:
            self.batches.append(batch.n_tokens)
        return code

    def take(self):
        """The tokens decoded since the last take."""
        total, self.batches = sum(self.batches), []
        return total


def plain(path, cls=Llama, **settings):
    return cls(str(path), **{"n_ctx": 1024, "n_threads": 1, "n_threads_batch": 1, "verbose": False} | settings)


def cached(path, llama=None, **settings):
    return llamakv.wrap(plain(path, **llama or {}), **settings)


def tolerance(family):
    return 0.0001 if family == "mamba" else 0.01


def random_tokens(seed, count):
    return random.Random(seed).choices(TEXT_TOKENS, k=count)


def random_text(seed, count):
    """One token for each character."""
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=count - 1)) + "."


class LogitSpy:
    """A logits processor that keeps what it sees."""

    def __init__(self):
        self.seen = []
        self.processors = LogitsProcessorList([self])

    def __call__(self, input_ids, scores):
        self.seen.append(np.array(scores))
        return scores


def first_logits(llm, prompt, max_tokens=1):
    spy = LogitSpy()
    arguments = {"max_tokens": max_tokens, "temperature": 0, "logits_processor": spy.processors}
    if isinstance(prompt, list) and isinstance(prompt[0], dict):
        llm.create_chat_completion(prompt, **arguments)
    else:
        llm.create_completion(prompt, **arguments)
    return spy.seen[0]


def fresh_logits(reference, prompt):
    """The logits of a plain `Llama` that reuses nothing."""
    reference.reset()
    return first_logits(reference, prompt)


def gap(first, second):
    return float(np.abs(first - second).max())


def assert_right(llm, reference, prompt, within=0.01, max_tokens=1):
    assert gap(first_logits(llm, prompt, max_tokens), fresh_logits(reference, prompt)) <= within


def chat_messages(system, *turns):
    roles = ["user", "assistant"] * len(turns)
    return [
        {"role": "system", "content": system},
        *({"role": r, "content": t} for r, t in zip(roles, turns, strict=False)),
    ]


def disk_use(directory):
    """As `du` counts it."""
    return sum(path.lstat().st_blocks * 512 for path in [directory, *directory.rglob("*")])


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "llamakv", *map(str, arguments)]
    options = options if "input" in options else {"stdin": subprocess.DEVNULL} | options
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def clear_before(cache, moment):
    """Clear what was last used before a time. An age would move that time by however long the call takes to start."""
    with mock.patch("llamakv.cache.manage.clear.time", time=lambda: moment + 1):
        cache.clear(older_than=1)
