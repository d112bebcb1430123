"""Servers on loopback: llama-server as a peer, and our own."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from benchmarks.harness import Bench, Side, duration, ratio, require

CONTEXT_TOKENS = 8192
# llama-server needs room for every slot's own copy of a document.
_SLOT_TOKENS = 1280
# Both servers get every sampling field whose default differs between them.
GREEDY = {"temperature": 0, "repeat_penalty": 1.0}


class Server:
    """A server that runs within a `with` block. Nothing here has a time limit, since the whole part has one."""

    def __init__(self, bench: Bench, program: list[object], *flags: object) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._log = bench.folder / f"server-{self._port}.log"
        self._command = [*program, "-m", bench.model, "--host", "127.0.0.1", "--port", self._port]
        self._command += ["-t", bench.options.threads, "-fa", "on", "-ngl", bench.options.gpu_layers, *flags]

    def __enter__(self) -> "Server":
        with self._log.open("w") as log:
            self._process = subprocess.Popen(list(map(str, self._command)), stdout=log, stderr=log)
        while self._process.poll() is None:
            with suppress(OSError, RuntimeError):
                self.check_ready()
                return self
            time.sleep(0.1)
        raise RuntimeError(f"a server did not start: {self._log.read_text(errors='replace')[-1000:]}")

    def check_ready(self) -> None:
        self.post("/v1/completions", {"prompt": "a", "max_tokens": 1})

    def __exit__(self, *failure: object) -> None:
        self._process.kill()
        self._process.wait()

    @contextmanager
    def request(self, route: str, body: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"the server answered {response.status}: {response.read()!r}")
            yield response

    def post(self, route: str, body: dict[str, Any]) -> Any:
        with self.request(route, body) as response:
            return json.loads(response.read())

    def stream(self, prompt: str, max_tokens: int, sampling: dict[str, Any] = GREEDY) -> None:
        """Read a streamed reply of exactly `max_tokens` tokens."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **sampling}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with self.request("/v1/completions", body) as response:
            events = [line for line in response if line.startswith(b"data: {")]
        usage = json.loads(events[-1].removeprefix(b"data: "))["usage"]
        require(usage["completion_tokens"] == max_tokens, "a reply ended early")


class Peer(Server):
    """llama-server. `setting` is its number of slots and any further flags, as in "4 -kvu"."""

    def __init__(self, bench: Bench, setting: str, *more: object, context_tokens: int | None = None) -> None:
        slots, *flags = setting.split()
        context_tokens = context_tokens or max(CONTEXT_TOKENS, _SLOT_TOKENS * int(slots))
        super().__init__(bench, [bench.options.llama_server], "-c", context_tokens, "-np", slots, *flags, *more)

    def check_ready(self) -> None:
        self.post("/tokenize", {"content": "a"})

    def complete(self, prompt: str, max_tokens: int) -> Any:
        body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "ignore_eos": True}
        return self.post("/completion", body)

    def ask_cached(self, prompt: str) -> None:
        """Get one token after a document that the server holds and a new question."""
        require(self.complete(prompt, 1)["timings"]["prompt_n"] < 40, "llama-server missed")

    def slot(self, action: str, name: object) -> None:
        """Save or restore the first slot."""
        self.post(f"/slots/0?action={action}", {"filename": f"{name}.slot"})


def against_best_setting(bench: Bench, ours: Side, theirs: Callable[[str, int], float], *settings: str) -> list[str]:
    """Return the cells of a row: our time, llama-server's at the fastest of the settings, and their ratio."""
    seconds, best = bench.against_fastest({"llamakv": ours}, {each: partial(theirs, each) for each in settings}, 2)
    own, peers = seconds["llamakv"], seconds[best]
    return [duration(own), f"{duration(peers)} at `-np {best}`", ratio(peers, own)]


def our_server(bench: Bench, *flags: object) -> Server:
    """Return `llamakv serve` with an empty cache."""
    program: list[object] = [sys.executable, "-m", "llamakv", "serve"]
    return Server(bench, program, "-c", CONTEXT_TOKENS, "--cache-dir", tempfile.mkdtemp(dir=bench.folder), *flags)
