"""The memory that a server's contexts take, against llama-server's, from llama.cpp's own buffer sizes on both sides."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import llamakv
from benchmarks.harness import require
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


def ours(path, context, parallel):
    with live_buffers() as buffers, llamakv.Engine(path, parallel, n_ctx=context):
        return {kind: buffers.mebibytes(kind) for kind in KINDS}


def theirs(peer, path, context, parallel):
    command = [peer, "-m", path, "--host", "127.0.0.1", "--port", 0, "-c", context, "-np", parallel]
    command += ["-kvu", "-fit", "off", "--no-warmup", "-lv", 4]
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        log = ""
        while (line := server.stdout.readline()) and "model loaded" not in line:
            log += line
        server.kill()
    sizes = buffers_in(log)
    require(line and sizes, f"llama-server gave no sizes: {log[-500:]}")
    return {kind: sum(size for (_, each), size in sizes.items() if each == kind) for kind in KINDS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="llama-server, built from llama-cpp-python's source")
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 32768])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="llamakv-bench-") as folder:
        for name, write in SHAPES.items():
            path = write(Path(folder, f"{name}.gguf"))
            for context in options.contexts:
                for parallel in (1, 4):
                    sides = ours(path, context, parallel), theirs(options.peer, path, context, parallel)
                    parts = ", ".join(f"{kind} {sides[0][kind]:.0f} / {sides[1][kind]:.0f}" for kind in KINDS)
                    ratio = sum(sides[0].values()) / sum(sides[1].values())
                    print(f"{name}, -c {context} -np {parallel}: {ratio:.2f}x  (MiB: {parts})", flush=True)


if __name__ == "__main__":
    main()
