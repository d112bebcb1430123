"""Runs each part in a process of its own, and keeps the page up to date."""

import datetime
import multiprocessing
import os
import pkgutil
import platform
import re
import tempfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import llama_cpp
import psutil

import llamakv
from benchmarks.harness import Bench
from benchmarks.page import read_block, write_block
from benchmarks.parts import Part
from llamakv.hub import converted_model

MODEL_REPOS = {
    "small_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "medium_model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "large_model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
NOT_RUN = "This part was not run."
FAILED = "This part failed before its end."
_MEASURED = "Measured on"


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def run_parts(parts: dict[str, Part], options: Namespace) -> list[str]:
    """Run the parts, write their blocks of `options.page`, and return the names of those that failed."""
    for name in parts:
        read_block(options.page, name)  # A missing block should not show only after an hour.
    machine = describe_machine(options)
    if not (options.only and read_block(options.page, "machine").startswith(_MEASURED)):
        write_block(options.page, "machine", machine)
    # Tables that are measured again on another machine or day must not pass for those of the whole run.
    preface = [] if read_block(options.page, "machine") == machine else [machine]
    failed = []
    for name, part in parts.items():
        print(f"\n{datetime.datetime.now():%H:%M:%S} {name}, about {part.minutes} min", flush=True)
        write_block(options.page, name, NOT_RUN)
        if problem := _find_inputs(part, options):
            print(f"{name} is skipped: {problem}", flush=True)
        elif not _run_apart(name, part, options, preface):
            finished = read_block(options.page, name).removesuffix(NOT_RUN)
            write_block(options.page, name, f"{finished}\n\n{FAILED}".strip())
            print(f"{name} failed", flush=True)
            failed.append(name)
    return failed


def describe_machine(options: Namespace) -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):  # Only Linux has this file.
        cpu = next(iter(re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())), cpu)
    features = re.findall(r"\b(AVX2|AVX512|NEON) = 1", llama_cpp.llama_print_system_info().decode())
    device = f"{options.gpu_layers} layers on a GPU" if options.gpu_layers else "no GPU"
    return (
        f"{_MEASURED} {datetime.date.today()}, on {cpu} ({', '.join([platform.machine(), *features])}) with "
        f"{os.cpu_count()} cores, {options.threads} threads, {psutil.virtual_memory().total / 2**30:.0f} GiB of RAM "
        f"and {device}, under {platform.system()}, Python {platform.python_version()}, llama-cpp-python "
        f"{llama_cpp.__version__} and llamakv {llamakv.__version__}."
    )


def _find_inputs(part: Part, options: Namespace) -> str:
    """Fetch the models that the part needs and no option names. Return what it still lacks, or the empty string."""
    for name in part.needs:
        if not getattr(options, name) and name in MODEL_REPOS:
            try:
                setattr(options, name, converted_model(MODEL_REPOS["small_model" if options.quick else name]))
            except llamakv.LlamaKVError as error:
                return f"{error}; or give {flag_of(name)}"
        if not getattr(options, name):
            return f"it needs {flag_of(name)}"
    return ""


def _run_apart(name: str, part: Part, options: Namespace, preface: list[str]) -> bool:
    """Run one part in a new process, and return whether it came to its end."""
    with tempfile.TemporaryDirectory(prefix="llamakv-bench-") as folder:
        arguments = (name, part, options, Path(folder), preface)
        process = multiprocessing.get_context("spawn").Process(target=_run_here, args=arguments)
        process.start()
        try:
            # The added minutes are for a short part's start on a busy machine.
            process.join(60 * (options.patience * part.minutes + 2))
        finally:
            if process.is_alive():
                print(f"{name} is stopped; on a slow machine, raise --patience", flush=True)
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.join()
    return process.exitcode == 0


def _run_here(name: str, part: Part, options: Namespace, folder: Path, preface: list[str]) -> None:
    # No part may touch the user's own cache, conversations or remote.
    os.environ.update(
        LLAMAKV_CACHE_DIR=str(folder / "default cache"),
        LLAMAKV_DATA_DIR=str(folder / "data"),
        LLAMAKV_REMOTE="",
        LLAMAKV_REMOTE_SECRET="a made-up secret for the benchmarks",
    )
    model = getattr(options, part.needs[0]) if part.needs and part.needs[0] in MODEL_REPOS else None
    written = list(preface)
    for text in pkgutil.resolve_name(part.measure)(Bench(options, folder, model)):
        print(f"\n{text}\n", flush=True)
        written.append(text)
        write_block(options.page, name, "\n\n".join(written))
