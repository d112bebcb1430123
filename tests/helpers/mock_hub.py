"""A stand-in for the Hugging Face hub on a loopback port, shared by the hub tests."""

import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.gated = set()
        self.failing_status = None
        self.requests = []
        self.downloads = []

    def revision(self, repo):
        return hashlib.sha1(repr(self.repos[repo]).encode()).hexdigest()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        repo, file = f"{owner}/{name}", "/".join(rest[2:])
        if hub.failing_status:
            self._reply(hub.failing_status)
        elif repo not in hub.repos:
            self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in hub.repos[repo]]
            self._reply(200, json.dumps({"id": repo, "sha": hub.revision(repo), "siblings": siblings}).encode())
        elif repo in hub.gated:
            self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        else:
            if self.command == "GET":
                hub.downloads.append(file)
            content = hub.repos[repo][file]
            self._reply(200, content, {"X-Repo-Commit": hub.revision(repo), "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def _reply(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _allow_only(address, monkeypatch):
    """Fail the test, before any traffic, if a request is about to miss the mock."""
    look_up = socket.getaddrinfo

    def guarded(host, port, *arguments, **options):
        if (host, port) != address:
            pytest.fail(f"a request was about to go to {host}:{port}")
        return look_up(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@contextmanager
def mock_hub(folder, monkeypatch):
    """Point this process and its children at a new hub, with empty local folders and no token."""
    hub = MockHub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("LLAMAKV_MODELS_DIR", str(folder / "models"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    # huggingface_hub reads the variable once, on import, into both of these.
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Its older releases have a further copy.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    _allow_only(hub.server_address, monkeypatch)
    for name, value in {
        "HF_HUB_CACHE": str(folder / "hub-cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, value)
    try:
        yield hub
    finally:
        hub.stop()
