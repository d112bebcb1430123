"""Servers on loopback: llama-server as a peer, and our own."""

import http.client
import json
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress

from benchmarks.harness import THREADS

_START_SECONDS = 120


class Server:
    def __init__(self, bench, program, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        options = bench.options
        command = [*program, "-m", options.model, "--host", "127.0.0.1", "--port", self._port, "-t", THREADS]
        command += ["-fa", options.flash_attn, "-ngl", options.gpu_layers, *flags]
        self._process = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def __enter__(self):
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, RuntimeError):
                self.check_ready()
                return self
            time.sleep(0.1)
        self.__exit__()
        raise SystemExit("a server did not start")

    def check_ready(self):
        self.post("/v1/completions", {"prompt": "a", "max_tokens": 1})

    def __exit__(self, *failure):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def request(self, route, body):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)) as connection:
            connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"the server answered {response.status}: {response.read()}")
            yield response

    def post(self, route, body):
        with self.request(route, body) as response:
            return json.loads(response.read())


class Peer(Server):
    def __init__(self, bench, *flags):
        super().__init__(bench, [bench.options.peer], *flags)

    def check_ready(self):
        self.post("/tokenize", {"content": "a"})

    def complete(self, prompt, max_tokens):
        return self.post(
            "/completion", {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "ignore_eos": True}
        )
