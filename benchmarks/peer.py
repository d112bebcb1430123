"""llama-server on loopback, as a peer."""

import http.client
import json
import socket
import subprocess
import time
from contextlib import suppress

from benchmarks.harness import THREADS

_START_SECONDS = 120


class Peer:
    def __init__(self, bench, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        options = bench.options
        command = [options.peer, "-m", options.model, "--host", "127.0.0.1", "--port", self._port, "-t", THREADS]
        command += ["-fa", options.flash_attn, "-ngl", options.gpu_layers, *flags]
        self._process = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def __enter__(self):
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, RuntimeError):
                self.post("/tokenize", {"content": "a"})
                return self
            time.sleep(0.1)
        self.__exit__()
        raise SystemExit("llama-server did not start")

    def __exit__(self, *failure):
        self._process.kill()
        self._process.wait()

    def post(self, route, body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)
        try:
            connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = json.loads(response.read())
        finally:
            connection.close()
        if response.status != 200:
            raise RuntimeError(f"llama-server answered {response.status}: {answer}")
        return answer

    def complete(self, prompt, max_tokens):
        return self.post(
            "/completion", {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "ignore_eos": True}
        )
