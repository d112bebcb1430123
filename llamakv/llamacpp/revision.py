"""Tells which revision of llama.cpp is loaded, and whether `memory.py` can be trusted on it.

llama.cpp does not promise that ranges of KV can be moved as `memory.py` moves them. So on a revision that llamakv was
not tested with, `trusted_family` runs a self-test once for each architecture. A wrong try can abort, so the test
(`main` and `_Trial`) runs in a child process.
"""

import ctypes
import functools
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import Llama, _internals, _logger

from llamakv.cache import kinds
from llamakv.cache.fingerprint import fingerprint_model
from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.store.entry import Entry, Record, make_key
from llamakv.cache.store.store import Store
from llamakv.llamacpp.handle import Logits, logits_at
from llamakv.llamacpp.memory import SharedMemory, SoleMemory, family_of
from llamakv.llamacpp.metadata import architecture, ggml_function

STARTED, PASSED = "started", "passed"
# The model's own window is overridden, so that a few tokens pass through it.
_WINDOW = 16
# Odd lengths, for memory that works in groups of tokens.
_RANGES = ((0, 13), (13, 24), (24, 39))
_LENGTH = _RANGES[-1][1]
_SEQUENCES = 4
# Both sides decode the same batches, so they normally agree to the bit.
_TOLERANCE = 1e-3

TESTED_COMMITS = ("f5e6915",)
_SELF_TEST_SECONDS = 600
# The child imports from where this process does, and not from the working directory.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from llamakv.llamacpp.revision import main; main(sys.argv[1])"
# These say that the machine or its user ended the test, and nothing about llama.cpp.
_INTERRUPTIONS = {-each for each in signal.Signals if each.name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")}
_verdicts: dict[str, bool] = {}
"""This process's verdicts, for stores that cannot remember them and for tests that came to no end."""
_log = logging.getLogger("llamakv")


@functools.cache
def llama_cpp_revision() -> str:
    """Return text that identifies the loaded llama.cpp: its commit, or else a hash of the library.

    `llama_version()` and the Python package's state version stay the same across changes to the state's layout.
    """
    try:
        commit = str(ggml_function("ggml_commit", ctypes.c_char_p)().decode())
    except (AttributeError, OSError):
        commit = "unknown"
    if commit.startswith("unknown"):
        return "library " + fingerprint_model(_library())
    # Source packages lack a few tracked files, so every build from one calls itself dirty.
    return f"{commit.removesuffix('-dirty')} in llama-cpp-python {llama_cpp.__version__}"


def _library() -> Path:
    return Path(llama_cpp.llama_cpp._lib._name)


def trusted_family(llm: Llama, store: Store) -> MemoryFamily | None:
    """Return the model's memory family, or the snapshot family if an untested llama.cpp fails the self-test."""
    family, revision = family_of(llm), llama_cpp_revision()
    if family is None or family.is_opaque or revision.startswith(TESTED_COMMITS):
        return family
    key = make_key(kinds.FILE, f"self-test {revision} {architecture(llm)} {family.name}".encode())
    if key not in _verdicts:
        remembered = store.first(key)
        passed = remembered.record.note == PASSED.encode() if remembered else _self_test(llm, family)
        _verdicts[key] = bool(passed)
        if remembered:
            store.touch([key])
        elif passed is not None:
            store.put(Entry(Record(key, note=PASSED.encode() if passed else b"failed"), b""))
            store.flush()
        if not passed:
            outcome = "could not run its self-test" if passed is None else "failed its self-test"
            advice = "so whole sequences are stored, which is safe but slower; a newer llamakv may support it"
            _log.warning("llamakv %s for %s on llama.cpp %s, %s", outcome, architecture(llm), revision, advice)
    return family if _verdicts[key] else MemoryFamily("snapshot")


def _self_test(llm: Llama, family: MemoryFamily) -> bool | None:
    """Run the self-test in a child process, and return whether it passed. None means that it came to no verdict."""
    if getattr(sys, "frozen", False):  # `sys.executable` is then the user's own program.
        return None
    _log.info("testing llama.cpp %s on %s, once", llama_cpp_revision(), architecture(llm))
    arguments = json.dumps([os.path.abspath(llm.model_path), architecture(llm), family.name, family.window])
    try:
        child = subprocess.run(
            [sys.executable, "-c", _CHILD, arguments, *sys.path],
            env=os.environ | {"LLAMA_CPP_LIB_PATH": str(_library().parent)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SELF_TEST_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    said = child.stdout.decode(errors="replace").split()
    _log.debug("the self-test ended with %s: %r", child.returncode, child.stderr[-2000:])
    return None if STARTED not in said or child.returncode in _INTERRUPTIONS else PASSED in said


def main(arguments: str) -> None:
    """Run the self-test in the child process. It prints `STARTED` once the model decodes, and `PASSED` at the end."""
    path, architecture, family_name, window = json.loads(arguments)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["GGML_NO_BACKTRACE"] = "1"  # Or an abort would start a debugger.
    _logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    model = _load(path, architecture, has_window=window > 0)
    family = MemoryFamily(family_name, llama_cpp.llama_model_n_swa(model.model))
    sole = _Trial(model, family, is_shared=False)
    print(STARTED, flush=True)
    if sole.passes() and _Trial(model, family, is_shared=True).passes():
        print(PASSED, flush=True)


def _load(path: str, architecture: str, *, has_window: bool) -> _internals.LlamaModel:
    """Load the model mapped and on the CPU, so that it takes no memory beside the parent's copy."""
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers, params.use_extra_bufts = 0, False
    overrides = (llama_cpp.llama_model_kv_override * 2)()
    if has_window:
        window: Any = overrides[0]
        window.key = f"{architecture}.attention.sliding_window".encode()
        window.tag, window.value.val_i64 = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, _WINDOW
    params.kv_overrides = ctypes.cast(overrides, ctypes.POINTER(llama_cpp.llama_model_kv_override))
    return _internals.LlamaModel(path_model=path, params=params, verbose=False)


class _Trial:
    """One run of the self-test: decodes some tokens plainly, and compares that with saving and restoring them.

    `is_shared` chooses a context like an engine's, and otherwise it is like a `Llama`'s.
    """

    def __init__(self, model: _internals.LlamaModel, family: MemoryFamily, *, is_shared: bool) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch, params.swa_full = 256, 32, 32, False
        params.n_seq_max, params.kv_unified = _SEQUENCES if is_shared else 1, is_shared
        params.n_threads = params.n_threads_batch = max(1, (os.cpu_count() or 1) // 2)
        params.offload_kqv = params.op_offload = False
        self._context = _internals.LlamaContext(model=model, params=params, verbose=False)
        self._vocabulary_size = model.n_vocab()
        pointer = self._context.ctx
        self._batch = _internals.LlamaBatch(n_tokens=params.n_batch, embd=0, n_seq_max=1, verbose=False)
        self._memory = SharedMemory(pointer, family, 0) if is_shared else SoleMemory(pointer, family, long_from=0)
        self._fork = SharedMemory(pointer, family, 1) if is_shared else None
        for start, end in _RANGES:
            self._decode(start, end)
        self._state = bytes(self._memory.export_whole())
        self._logits = self._decode(_LENGTH, _LENGTH + 2)

    def passes(self) -> bool:
        """Return whether the sequence is unchanged by saving it, rewinding it, restoring it and forking it."""
        memory, family = self._memory, self._memory.family
        memory.clear()
        ranges = []
        for start, end in _RANGES:
            self._decode(start, end)
            with memory.exporting():
                if family.has_ranges:
                    ranges.append((memory.export_range(start, end), start, end))
                checkpoint = None if family.rewinds else memory.export_checkpoint()
        checks = [self._goes_on_alike()]
        if family.rewinds:
            memory.cut(_LENGTH)
            checks.append(self._goes_on_alike())
        memory.clear()
        checks += [memory.import_range(*each) for each in ranges]
        checks.append(checkpoint is None or memory.import_checkpoint(checkpoint))
        if self._fork and isinstance(memory, SharedMemory):
            self._fork.fork_from(memory, _LENGTH)
            memory.fork_from(self._fork, _LENGTH)
            self._fork.clear()
        return all(checks) and self._goes_on_alike()

    def _goes_on_alike(self) -> bool:
        """Return whether the state, and the logits of two more tokens, are those of the plain decode.

        The state is compared too, since some of it may matter only to far longer sequences.
        """
        has_same_state = self._memory.export_whole() == self._state
        return has_same_state and bool(np.abs(self._decode(_LENGTH, _LENGTH + 2) - self._logits).max() <= _TOLERANCE)

    def _decode(self, start: int, end: int) -> Logits:
        tokens = [(100 + 37 * position) % self._vocabulary_size for position in range(start, end)]
        self._batch.set_batch(tokens, start, logits_all=False)
        self._context.decode(self._batch)
        return logits_at(self._context.ctx, -1, self._vocabulary_size).copy()
