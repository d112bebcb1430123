"""A packed export and a remote must open in every later release. Never write these fixtures again: add others.

Both were written on the tiny LFM2 model, and the remote under the tests' secret.
"""

import hashlib
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

import llamakv
from llamakv.cache.prefix.packing import unpack
from llamakv.llamacpp.revision import llama_cpp_revision
from tests.cache.test_packing import WITHIN, export_version, ranges_in
from tests.cache.test_stored_fixture import REVISION
from tests.helpers.support import assert_right, cached, plain

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = {"packed": "Packed, and still here. " * 11, "whole": "Whole, and still here. " * 12}
UNPACKED_SHA256 = "5ac448e3de7b8a46e10b4a6c46ec6411824e605519d9fc1d37838ac07f96a8ec"


@pytest.fixture(autouse=True)
def stored(tmp_path):
    for name in ("export-v2.zip", "remote-v1.zip"):
        with zipfile.ZipFile(FIXTURES / name) as archive:
            archive.extractall(tmp_path)


def assert_serves_or_misses(models, name, **settings):
    """Another llama.cpp revision may miss. Nothing else may."""
    with closing(cached(models["lfm2"], **settings)) as llm:
        assert_right(llm, plain(models["lfm2"]), TEXTS[name] + "Really?", WITHIN if name == "packed" else 0.01)
        assert llm.kv.last.cached_tokens == (len(TEXTS[name]) if llama_cpp_revision() == REVISION else 0)
        assert llm.kv.verify().problems == []


def test_the_packed_export_unpacks_to_the_same_bits(models, tmp_path, cache_dir):
    assert export_version(tmp_path / "packed.llamakv") == 2
    assert llamakv.CacheDirectory().import_pin(tmp_path / "packed.llamakv") == "packed"
    states = sorted(bytes(unpack(payload)) for _, payload in ranges_in(cache_dir).values())
    assert hashlib.sha256(b"".join(states)).hexdigest() == UNPACKED_SHA256
    assert_serves_or_misses(models, "packed")


@pytest.mark.parametrize("name", TEXTS)
def test_the_remote_lists_fetches_pulls_and_unpins(models, folder, tmp_path, name):
    remote = llamakv.Remote(folder)
    assert {pin.name: pin.tokens for pin in remote.pins()} == {each: len(text) for each, text in TEXTS.items()}
    assert_serves_or_misses(models, name, cache_dir=tmp_path / "fetching", remote=folder)
    assert remote.pull(name).moved_blocks == remote.unpin(name) == 4
    assert_serves_or_misses(models, name)
