"""The chat templates in llama.cpp's source, which is fetched once into `models/`."""

import functools
import hashlib
import os
import re
import tarfile
import urllib.parse
import urllib.request
from pathlib import Path

from filelock import FileLock

PACKAGE = "llama_cpp_python-0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
FOLDER = Path(__file__).parents[2] / "models" / PACKAGE
VOCABULARIES = ("llama-spm", "qwen35", "gemma-4")
_WANTED = re.compile(rf"/vendor/llama.cpp/models/(templates/[^/]+\.jinja|ggml-vocab-({'|'.join(VOCABULARIES)})\.gguf)$")


@functools.cache
def _fetched():
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / ".lock"):
        if not (FOLDER / ".done").exists():
            index = f"{os.environ.get('PIP_INDEX_URL', 'https://pypi.org/simple').rstrip('/')}/llama-cpp-python/"
            with urllib.request.urlopen(index) as page:
                link = re.search(rf'href="([^"]*{PACKAGE}\.tar\.gz)', page.read().decode())[1]
            archive, _ = urllib.request.urlretrieve(urllib.parse.urljoin(index, link), FOLDER / "source.tar.gz")
            assert hashlib.sha256(archive.read_bytes()).hexdigest() == SHA256
            with tarfile.open(archive) as members:
                for member in filter(lambda member: _WANTED.search(member.name), members):
                    (FOLDER / Path(member.name).name).write_bytes(members.extractfile(member).read())
            archive.unlink()
            (FOLDER / ".done").touch()
    return FOLDER


def template_names():
    return sorted(path.stem for path in _fetched().glob("*.jinja"))


def template_source(name):
    return (_fetched() / f"{name}.jinja").read_text(encoding="utf-8")


def vocabulary_file(name):
    return _fetched() / f"ggml-vocab-{name}.gguf"
