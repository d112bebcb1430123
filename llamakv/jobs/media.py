"""The image and audio files that a request names, which can change while its text stays the same."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import xxhash


def media_files(messages: Any) -> Iterator[Path]:
    """Yield the path of each `file:` URL. The messages are not checked yet, so they may have any shape."""
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in content if isinstance(content, list) else ():
            image = part.get("image_url") if isinstance(part, Mapping) else None
            url = image.get("url") if isinstance(image, Mapping) else image
            if isinstance(url, str) and url[:5].lower() == "file:":
                yield Path(url2pathname(urlsplit(url).path))


def media_digest(messages: Any) -> bytes:
    """Hash the content of the messages' files. The result is empty if they name none."""
    try:
        digests = [_file_digest(path) for path in media_files(messages)]
    except ValueError:  # The engine fails a row whose URL is malformed.
        return b""
    return xxhash.xxh3_128_digest(b"".join(digests)) if digests else b""


def _file_digest(path: Path) -> bytes:
    hasher = xxhash.xxh3_128()
    # Reading a pipe would take its content from the engine.
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with path.open("rb") as file:
            while block := file.read(2**20):
                hasher.update(block)
    return hasher.digest()
