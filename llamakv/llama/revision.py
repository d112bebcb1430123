"""Which llama.cpp is loaded, and whether token ranges can be moved on it, which it does not promise."""

import ctypes
import functools
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import llama_cpp
from llama_cpp import Llama

from llamakv.llama.family import architecture, family_of
from llamakv.llama.fingerprint import fingerprint_model
from llamakv.llama.header import ggml_function
from llamakv.llama.self_test import PASSED, STARTED
from llamakv.prefix import kinds
from llamakv.prefix.memory import MemoryFamily
from llamakv.store.record import Entry, Record, make_key
from llamakv.store.store import Store

TESTED_COMMITS = ("f5e6915",)
_SELF_TEST_SECONDS = 600
# It imports from where this process does, and not from the working directory.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from llamakv.llama.self_test import main; main(sys.argv[1])"
# These say that the machine or its user ended the test, and nothing about llama.cpp.
_INTERRUPTIONS = {-each for each in signal.Signals if each.name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")}
_verdicts: dict[str, bool] = {}
"""For stores that cannot remember them, and for tests that came to no end."""
_log = logging.getLogger("llamakv")


def _library() -> Path:
    return Path(llama_cpp.llama_cpp._lib._name)


@functools.cache
def llama_cpp_revision() -> str:
    """`llama_version()` and the Python package's state version stay the same across changes to the state's layout."""
    try:
        commit = str(ggml_function("ggml_commit", ctypes.c_char_p)().decode())
    except (AttributeError, OSError):
        commit = "unknown"
    if commit.startswith("unknown"):
        return "library " + fingerprint_model(_library())
    # Source packages lack a few tracked files, so every build from one calls itself dirty.
    return f"{commit.removesuffix('-dirty')} in llama-cpp-python {llama_cpp.__version__}"


def trusted_family(llm: Llama, store: Store) -> MemoryFamily | None:
    """The model's family, or whole-sequence snapshots if an untested llama.cpp fails the self-test for it."""
    family, revision = family_of(llm), llama_cpp_revision()
    if family is None or family.name == "snapshot" or revision.startswith(TESTED_COMMITS):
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
    """In a child process, since a wrong try aborts. None: the test did not come to a verdict."""
    if getattr(sys, "frozen", False):  # `sys.executable` is then the user's own program.
        return None
    _log.info("testing llama.cpp %s on %s, once", llama_cpp_revision(), architecture(llm))
    arguments = json.dumps([os.path.abspath(llm.model_path), architecture(llm), family.name])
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
