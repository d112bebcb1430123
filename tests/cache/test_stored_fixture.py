"""What version 1 of the format stored must open in every later release. Never write the fixture again: add another."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import llamakv
from llamakv.llamacpp.revision import llama_cpp_revision
from tests.helpers.support import assert_right, cached, plain

FIXTURE = Path(__file__).parents[1] / "fixtures" / "cache-v1.zip"
REVISION = "f5e6915 in llama-cpp-python 0.3.38"
TEXT = "Stored by format 1, and still here."


@pytest.fixture
def stored(tmp_path):
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def assert_serves_or_misses(models, directory):
    """Another llama.cpp revision may miss. Nothing else may."""
    llm = cached(models["lfm2"], cache_dir=directory)
    assert_right(llm, plain(models["lfm2"]), TEXT + " Really?")
    assert llm.kv.last.disk_tokens == (len(TEXT) if llama_cpp_revision() == REVISION else 0)


def test_the_directory_opens_whole(stored, models, caplog):
    directory = llamakv.CacheDirectory(stored / "cache")
    report, stats = directory.verify(), directory.stats()
    assert (report.problems, report.unchecked, report.entries) == ([], [], 8)
    assert (directory.budget(), list(stats.pins), stats.calls) == ((5_000_000, 10_000_000), ["greeting"], 1)
    assert [(prefix.preview, prefix.pins) for prefix in directory.ls()] == [(TEXT, ["greeting"])]
    result = llamakv.ResultCache(cache_dir=stored / "cache").get({"request": 1})
    assert (result["text"], result["array"].tolist(), result["array"].dtype) == ("é", [[1, 2], [3, 4]], np.float16)
    state = llamakv.LlamaDiskCache(stored / "cache")[llamakv.LlamaCacheKey({"a.gguf": 0.5}, [1, 2, 9])]
    assert (state.input_ids.tolist(), state.llama_state, state.seed) == ([1, 2, 3], b"state", 7)
    assert_serves_or_misses(models, stored / "cache")
    assert not caplog.records


def test_the_export_opens_whole(stored, models):
    directory = llamakv.CacheDirectory(stored / "new")
    assert directory.import_pin(stored / "greeting.llamakv") == "greeting"
    assert [(prefix.preview, prefix.pins) for prefix in directory.ls()] == [(TEXT, ["greeting"])]
    assert_serves_or_misses(models, stored / "new")
