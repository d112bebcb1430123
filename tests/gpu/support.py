"""Asking on a device, seeing where the work was done, and comparing the logits with an uncached run."""

import ctypes
import re
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import llama_cpp
import numpy as np

import llamakv
from tests.helpers.support import LogitSpy, cached, gap, plain, random_text

ROUTES = ("wrap", "engine")
REWINDING = ("dense", "swa")
"""The families that can resume at any token. The others resume at a checkpoint."""

ON_DEVICE = {"n_gpu_layers": -1, "n_ctx": 512, "n_ubatch": 128, "swa_full": False, "flash_attn": True}
NO_OFFLOAD = {"n_gpu_layers": 0, "offload_kqv": False, "op_offload": False}
ON_CPU = ON_DEVICE | NO_OFFLOAD

DOCUMENT = random_text(0, 90)
"""This is longer than the sliding window."""
QUESTION = " Which one?"

# Half precision moves these logits by about 0.1. Much more than that is a fault of the backend, and no yardstick.
_MOST_ROUNDING = 0.3
_STATE_BUFFER = re.compile(r"(\S+) (?:KV|RS) buffer size")


class DeviceMeter:
    """Counts the tokens at `llama_decode` by where the context's layers are: "device", "cpu" or "both".

    llama.cpp keeps a layer's KV or recurrent state where that layer runs, and logs the buffers as it makes a context.
    """

    def __init__(self, gpu_names, new_context, decode):
        self._gpu_names = gpu_names
        self._new_context = new_context
        self._decode = decode
        self._places = {}
        self._tokens = Counter()

    def new_context(self, model, params):
        with _llama_cpp_log() as lines:
            context = self._new_context(model, params)
        buffers = _STATE_BUFFER.findall("".join(lines))
        places = {"device" if buffer in self._gpu_names else "cpu" for buffer in buffers}
        self._places[context] = places.pop() if len(places) == 1 else "both" if places else "nowhere"
        return context

    def decode(self, context, batch):
        code = self._decode(context, batch)
        if code == 0:
            self._tokens[self._places[context]] += batch.n_tokens
        return code

    def reset(self):
        self._tokens.clear()

    def take(self, place="device"):
        """Return the tokens decoded since the last take or reset. There must be some, and all of them in `place`."""
        tokens, self._tokens = self._tokens, Counter()
        assert list(tokens) == [place], f"expected all layers on: {place}; decoded: {dict(tokens)}"
        return tokens[place]


@contextmanager
def _llama_cpp_log():
    """Collect llama.cpp's log, and pass it on to the callback that is set."""
    lines, before, user_data = [], llama_cpp.llama_log_callback(), ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.byref(before), ctypes.byref(user_data))

    @llama_cpp.llama_log_callback
    def collect(level, text, user_data):
        lines.append(text.decode(errors="replace"))
        before(level, text, user_data)

    llama_cpp.llama_log_set(collect, user_data)
    try:
        yield lines
    finally:
        llama_cpp.llama_log_set(before, user_data)


@dataclass
class Exchange:
    """A greedy completion, with the logits behind each of its tokens. The tiny models have a token for each byte."""

    prompt: str
    max_tokens: int = 3
    spy: LogitSpy = field(default_factory=LogitSpy)
    result: dict | None = None

    @property
    def body(self):
        sampling = {"temperature": 0, "logits_processor": self.spy.processors}
        return {"prompt": list(self.prompt.encode()), "max_tokens": self.max_tokens, **sampling}

    @property
    def reply(self):
        return self.result["choices"][0]["text"]

    @property
    def text(self):
        """The prompt and the reply. Every family can resume at the last token of this."""
        return self.prompt + self.reply

    @property
    def logits(self):
        return np.array(self.spy.seen)


class Client:
    """Asks through `create`, and keeps the exchanges so that their logits can be checked afterwards."""

    def __init__(self, create, meter, place="device"):
        self.create = create
        self.exchanges = []
        self._meter = meter
        self._place = place

    def ask(self, prompt, max_tokens=3, **arguments):
        """Return how many of the prompt's tokens were decoded."""
        self.exchanges.append(exchange := Exchange(prompt, max_tokens))
        self._meter.reset()
        exchange.result = self.create(**exchange.body, **arguments)
        assert len(exchange.reply) == max_tokens
        # The last token of a reply is never decoded.
        return self._meter.take(self._place) - (max_tokens - 1)


@contextmanager
def opened(route, path, meter, llama=ON_DEVICE, place="device", **settings):
    """Load a model as a new process would, with only the disk tier to go on, and yield its `Client`."""
    with closing(cached(path, llama, **settings)) as llm:
        if route == "wrap":
            yield Client(llm.create_completion, meter, place)
        else:
            with llamakv.Engine(llm, parallel=3) as engine:
                yield Client(engine.create, meter, place)


def tolerance_from(on_device, on_cpu):
    """Return how far a right answer may be from an uncached run, given the logits of one such run in each place.

    Devices differ a hundredfold in how they round, so no fixed number would suit them all. `test_yardstick.py` shows
    that a wrong cache exceeds this one.
    """
    rounding = gap(on_device, on_cpu)
    assert rounding < _MOST_ROUNDING, "the device and the CPU disagree without any cache"
    return 2 * rounding + 0.001


def uncached_logits(path, texts, llama):
    """Return for each text the logits after every token, from a plain `Llama` that decodes it afresh."""
    logits = []
    with closing(plain(path, **llama, logits_all=True)) as reference:
        for text in texts:
            reference.reset()
            reference.eval(list(text.encode()))
            logits.append(reference.scores[: len(text)].copy())
    return logits


def relative_error(path, exchanges, llama=ON_DEVICE):
    """Return how far the exchanges' logits are from an uncached run on the device. Below 1 is within the tolerance."""
    texts = [each.text[:-1] for each in exchanges]
    on_device, on_cpu = uncached_logits(path, texts, llama), uncached_logits(path, texts, llama | NO_OFFLOAD)
    expected = [rows[len(each.prompt) - 1 :] for each, rows in zip(exchanges, on_device, strict=True)]
    error = gap(np.vstack([each.logits for each in exchanges]), np.vstack(expected))
    return error / tolerance_from(np.vstack(on_device), np.vstack(on_cpu))
