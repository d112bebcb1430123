"""A web server on 127.0.0.1 that serves a folder through one shared link of a given speed and delay."""

import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Link:
    """The settings, which may change at any time, and what has been asked."""

    def __init__(self, bits_per_second, delay):
        self.bits_per_second, self.delay = bits_per_second, delay
        self.url = ""
        self.asked = []
        self.is_open = threading.Event()
        """While this is clear, requests get no answer."""
        self.is_open.set()
        self._free_at, self._lock = 0.0, threading.Lock()

    def carry(self, size):
        """Wait until this many bytes have crossed the link."""
        with self._lock:
            # A sender that wakes a little late does not lose its share of the link.
            self._free_at = until = max(self._free_at, time.monotonic() - 0.01) + 8 * size / self.bits_per_second
        time.sleep(max(0, until - time.monotonic()))


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def send_head(self):
        link = self.server.link
        link.asked.append((self.command, self.path))
        link.is_open.wait()
        time.sleep(link.delay)
        return super().send_head()

    def copyfile(self, source, target):
        link = self.server.link
        while chunk := source.read(int(min(2**20, link.bits_per_second / 400))):
            link.carry(len(chunk))
            target.write(chunk)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving_folder(folder, bits_per_second=1e12, delay=0.0):
    with _Server(("127.0.0.1", 0), partial(_Handler, directory=str(folder))) as server:
        server.link = link = Link(bits_per_second, delay)
        link.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield link
        finally:
            link.is_open.set()
            server.shutdown()
