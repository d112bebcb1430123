"""Installs the checkout into the Python that runs this: `install.py EXTRAS`. The Makefile calls it."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

PACKAGE = "llama-cpp-python"
MAKERS_INDEX = "https://abetlen.github.io/llama-cpp-python/whl/cpu"
# Whoever sets one of these has chosen a build, which a wheel for the CPU must not pre-empt.
OWN_BUILD_VARIABLES = ("CMAKE_ARGS", "SKBUILD_CMAKE_ARGS", "SKBUILD_CMAKE_DEFINE", "PIP_EXTRA_INDEX_URL")
INDEX_TIMEOUT_SECONDS = 5
# The minutes that compiling takes on one core. The most is for slow virtual cores, of which two share a real one.
COMPILE_MINUTES = (8, 40)
# The largest source files and the linking use one core, however many there are.
LEAST_COMPILE_MINUTES = (1, 4)
LOG = Path(sys.prefix, "install.log")
SCRIPTS = Path(__file__).resolve().parent
CHECKOUT = SCRIPTS.parent

_COMPILE_START = re.compile(r"Building wheel for llama.cpp.python")
_COMPILE_STEP = re.compile(r"\s*\[(\d+)/(\d+)\] ")
_NO_COMPILER = re.compile(r"No CMAKE_\w+_COMPILER could be found|Could not find (the )?compiler|COMPILER not set")


def say(text: str, end: str = "\n") -> None:
    """Standard output is left to the command that make goes on to run."""
    print(text, end=end, file=sys.stderr, flush=True)


def cores() -> int:
    chosen = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "")
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(chosen) if chosen.isdecimal() and int(chosen) else usable


def build_environment() -> dict[str, str]:
    # Unlike CMAKE_ARGS, this variable takes a path with spaces.
    trim = f"CMAKE_PROJECT_llama.cpp_INCLUDE={SCRIPTS / 'without-common.cmake'}"
    defines = ";".join(filter(None, [trim, os.environ.get("SKBUILD_CMAKE_DEFINE")]))
    return {**os.environ, "SKBUILD_CMAKE_DEFINE": defines, "CMAKE_BUILD_PARALLEL_LEVEL": str(cores())}


class CompileReport:
    """Speaks only once pip compiles, which it does not when it has a wheel in its cache."""

    def __init__(self) -> None:
        self._has_begun = False

    def __call__(self, line: str) -> None:
        if not self._has_begun and _COMPILE_START.search(line):
            self._has_begun = True
            shortest, longest = map(max, LEAST_COMPILE_MINUTES, (round(each / cores()) for each in COMPILE_MINUTES))
            for_a_gpu = ", or much longer for a GPU" if os.environ.get("CMAKE_ARGS") else ""
            say(f"Compiling llama.cpp, once. That takes {shortest} to {longest} minutes here{for_a_gpu}.")
        elif self._has_begun and sys.stderr.isatty() and (step := _COMPILE_STEP.match(line)):
            say(f"\x1b[KStep {step[1]} of {step[2]}" if step[1] != step[2] else "\x1b[K", end="\r")


def run_python(log: TextIO, *arguments: str, follow: Callable[[str], None] | None = None) -> bool:
    print("$ python", *arguments, file=log)
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=CHECKOUT,
        env=build_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            log.write(line)
            if follow:
                follow(line)
    return process.returncode == 0


def install_prebuilt(log: TextIO) -> bool:
    """pip asks no index if a fitting release is installed already."""
    index = os.environ.get("LLAMAKV_WHEEL_INDEX", MAKERS_INDEX)
    if not index or any(map(os.environ.get, OWN_BUILD_VARIABLES)):
        return False
    # Python 3.10 has no TOML parser.
    requirement = re.findall(rf'"({PACKAGE}[<>=~][^"]*)"', (CHECKOUT / "pyproject.toml").read_text("utf-8"))[0]
    impatiently = ["--retries", "0", "--timeout", str(INDEX_TIMEOUT_SECONDS)]
    only_a_wheel = ["--no-deps", "--only-binary", ":all:", "--index-url", index]
    return run_python(log, "-m", "pip", "install", *impatiently, *only_a_wheel, requirement)


def install_checkout(log: TextIO, extras: str, *options: str) -> bool:
    return run_python(log, "-m", "pip", "install", "-v", *options, "-e", f".[{extras}]", follow=CompileReport())


def llama_cpp_runs(log: TextIO) -> bool:
    return run_python(log, "-c", "import llama_cpp; llama_cpp.llama_backend_init()")


def install(log: TextIO, extras: str) -> bool:
    is_prebuilt = install_prebuilt(log)
    if not install_checkout(log, extras):
        return False
    if llama_cpp_runs(log):
        return True
    if not is_prebuilt:
        return False
    # A wheel's tags do not cover the CPU's instructions, nor every system library.
    say("The prebuilt llama.cpp does not run on this machine.")
    run_python(log, "-m", "pip", "uninstall", "--yes", PACKAGE)
    return install_checkout(log, extras, "--no-binary", PACKAGE) and llama_cpp_runs(log)


def cause_in(log: str) -> str:
    """From the last command, since a failed try at the prebuilt wheel is no cause."""
    output = log.rpartition("$ python ")[2]
    if _NO_COMPILER.search(output):
        return "compiling llama.cpp needs a C and a C++ compiler, and none was found"
    if output.startswith("-c"):
        return "llama.cpp is installed, but does not run"
    errors = re.findall(r"^\s*(?:ERROR|error): (.+)", output, re.MULTILINE)
    return str(errors[-1]).rstrip(".")[:200] if errors else "pip stopped"


def main(extras: str) -> int:
    say(f"Installing llamakv's packages into {sys.prefix}. That takes a minute or a few.")
    try:
        with LOG.open("w", buffering=1, encoding="utf-8") as log:
            if install(log, extras):
                return 0
    except KeyboardInterrupt:
        return 130
    say(f"The install failed: {cause_in(LOG.read_text('utf-8'))}. See {LOG}")
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
