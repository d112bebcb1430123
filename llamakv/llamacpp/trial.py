"""Asks llama.cpp whether it can load some GGUF files, without reading their weights.

llama.cpp aborts on some of the files that it does not understand, so this module runs itself in a child process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from llamakv.errors import LlamaKVError

_READY = "ready"


def load_problems(paths: Iterable[Path]) -> dict[Path, str]:
    """Return the files that llama.cpp cannot load, each with a clause that says so and gives its reason."""
    untried = list(dict.fromkeys(paths))
    problems: dict[Path, str] = {}
    while untried:
        # Run from its own package's parent, the child imports this copy of llamakv, and no file of the user's folder.
        child = subprocess.run(
            [sys.executable, "-m", __name__],
            input=json.dumps([str(path.absolute()) for path in untried]),
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # At an abort, ggml would run a debugger that prints.
            capture_output=True,
            encoding="ascii",
            errors="replace",
        )
        _, is_ready, output = child.stdout.partition(f"{_READY}\n")
        if not is_ready:
            cause = child.stderr.strip().rpartition("\n")[2]
            raise LlamaKVError(f"llama.cpp does not start ({cause}); install llama-cpp-python again")
        verdicts = [json.loads(line) for line in output.splitlines()]
        if len(verdicts) < len(untried):
            verdicts.append("llama.cpp crashes on it")
        problems |= {path: verdict for path, verdict in zip(untried, verdicts, strict=False) if verdict}
        untried = untried[len(verdicts) :]
    return problems


def _try_each(paths: list[str]) -> None:
    """Print a line of JSON for each file: its problem, or null."""
    import llama_cpp
    from llama_cpp import _internals

    from llamakv.llamacpp.log import logged_errors

    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_default_params()
    params.no_alloc, params.load_mode, params.n_gpu_layers = True, llama_cpp.LLAMA_LOAD_MODE_NONE, 0
    print(_READY, flush=True)
    for path in paths:
        problem = None
        with logged_errors(is_quiet=True) as reason:
            try:
                _internals.LlamaModel(path_model=path, params=params).close()
            except ValueError:
                problem = f"it does not load{reason}"
        print(json.dumps(problem), flush=True)


if __name__ == "__main__":
    _try_each(json.load(sys.stdin))
