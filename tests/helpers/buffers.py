"""The sizes of llama.cpp's buffers, as its own log gives them."""

import re
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import llama_cpp

from llamakv.llamacpp.log import _listener

_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|output) buffer size = +([\d.]+) MiB")


def buffers_in(log):
    """Return the MiB in buffers by (device, kind). Of a compute buffer that is logged again, the last size counts."""
    sizes = Counter()
    for device, kind, size in _BUFFER.findall(log):
        sizes[device, kind] = float(size) + (sizes[device, kind] if kind in ("model", "KV", "RS") else 0)
    return sizes


class LiveBuffers:
    """The buffers of the models and contexts that llamakv has made and not freed."""

    def __init__(self):
        self._by_owner = {}

    def mebibytes(self, *kinds, device=None):
        sizes = sum(self._by_owner.values(), Counter())
        return sum(size for (name, kind), size in sizes.items() if kind in (kinds or [kind]) and device in (None, name))

    def making(self, make):
        def noted(*arguments):
            log = _listener.collecting.get()
            start = len(log.whole_log) if log else 0
            pointer = make(*arguments)
            if log and pointer:
                self._by_owner[pointer] = buffers_in(log.whole_log[start:])
            return pointer

        return noted

    def freeing(self, free):
        def noted(pointer):
            self._by_owner.pop(pointer, None)
            free(pointer)

        return noted


@contextmanager
def live_buffers():
    buffers, api = LiveBuffers(), llama_cpp.llama_cpp
    makers = {
        name: buffers.making(getattr(api, name)) for name in ("llama_model_load_from_file", "llama_init_from_model")
    }
    freers = {name: buffers.freeing(getattr(api, name)) for name in ("llama_model_free", "llama_free")}
    with mock.patch.multiple(api, **makers, **freers):
        yield buffers
