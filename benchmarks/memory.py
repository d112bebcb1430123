"""The memory that a server's contexts take, against llama-server's, from llama.cpp's own buffer sizes on both sides."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import llamakv
from benchmarks.harness import Bench, require
from benchmarks.page import table
from tests import tiny
from tests.helpers.buffers import buffers_in, live_buffers
from tests.tiny import shaped

KINDS = ("KV", "RS", "compute", "output")
# These have the KV and the state of the real models, but narrow weights, which are left out of the figures.
SHAPES = {
    "Llama 3.1 8B": lambda path: tiny.write_dense(
        path, layers=32, heads=8, kv_heads=8, head_size=128, width=32, feed_forward=32
    ),
    "Gemma 3 27B": lambda path: shaped.write_windowed(path, layers=62, window=1024),
    "Qwen3.5-27B": lambda path: shaped.write_hybrid(path, layers=64),
}


def ours(path: Path, context: int, parallel: int) -> float:
    with live_buffers() as buffers, llamakv.Engine(path, parallel, n_ctx=context):
        return sum(map(buffers.mebibytes, KINDS))


def theirs(peer: Path, path: Path, context: int, parallel: int) -> float:
    command = [peer, "-m", path, "--host", "127.0.0.1", "--port", 0, "-c", context, "-np", parallel]
    command += ["-kvu", "-fit", "off", "--no-warmup", "-lv", 4]
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        log = ""
        while (line := server.stdout.readline()) and "model loaded" not in line:
            log += line
        server.kill()
    sizes = buffers_in(log)
    require(line and sizes, f"llama-server gave no sizes: {log[-500:]}")
    return sum(size for (_, kind), size in sizes.items() if kind in KINDS)


def measure(bench: Bench) -> Iterator[str]:
    settings, rows = bench.size(((8192, 1), (8192, 4), (32768, 4)), ((512, 1),)), []
    for name, write in SHAPES.items():
        path, cells = write(bench.folder / f"{name}.gguf"), []
        for setting in settings:
            own = ours(path, *setting)
            cells.append(f"{own / 1024:.1f} GiB, {own / theirs(bench.options.llama_server, path, *setting):.2f}x")
        rows.append([name, *cells])
    yield table(["Shape", *(f"`-c {context} -np {parallel}`" for context, parallel in settings)], *rows)
