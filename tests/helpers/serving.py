"""A real `llamakv serve` process on 127.0.0.1, with the official client."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import anthropic
import ollama
import openai

KEY = "a-test-key"


def write_config(folder, models, **settings):
    """Write a config file and return its path. Each model gets one thread, since a tiny one is slower with more."""
    models = [{"n_threads": 1, "n_threads_batch": 1} | model for model in models]
    (folder / "config.json").write_text(json.dumps({"models": models} | settings, default=str))
    return folder / "config.json"


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        deadline = time.monotonic() + 120
        while not (ready := re.search(r"Serving at (http://127\.0\.0\.1:\d+/v1)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        self.url, self.root = ready[1], ready[1].removesuffix("/v1")
        # Proxy variables are not trusted, and the URL is always given.
        self.http = openai.DefaultHttpxClient(trust_env=False, follow_redirects=False)
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, http_client=self.http, max_retries=0, timeout=60)

    @functools.cached_property
    def anthropic(self):
        http = anthropic.DefaultHttpxClient(trust_env=False, follow_redirects=False)
        return anthropic.Anthropic(base_url=self.root, api_key=KEY, http_client=http, max_retries=0, timeout=60)

    @functools.cached_property
    def ollama(self):
        headers = {"authorization": f"Bearer {KEY}"}
        return ollama.Client(self.root, headers=headers, trust_env=False, follow_redirects=False, timeout=60)

    def line_for(self, text):
        """Wait for a line with this text in the log, and return the latest. A request is logged after its response."""
        deadline = time.monotonic() + 30
        while not (lines := [line for line in self.log.read_text().splitlines() if text in line]):
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)
        return lines[-1]

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        assert self.process.wait(60) == 0, self.log.read_text()
        assert "Traceback" not in self.log.read_text()


@contextmanager
def serving(folder, *flags, setup="", **environment):
    """Run a server during the block. `setup` is Python that runs in its process first."""
    log = folder / "server.log"
    command = [sys.executable, "-c", f"{setup}\nimport llamakv.__main__", "serve", "--port", 0]
    command += ["--cache-dir", folder / "cache", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "LLAMAKV_API_KEY"} | environment
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
    try:
        server = Server(process, log)
        with server.http:
            yield server
    finally:
        process.kill()
        process.wait()
