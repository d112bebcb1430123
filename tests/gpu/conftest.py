"""Every test in this folder needs a device, and fails without one. `make test-gpu` finds or builds it.

A software driver is slow, and compiles each shader at its first use. So prompts here are short, and shapes are few.
"""

import llama_cpp
import pytest

from tests import tiny
from tests.conftest import Models
from tests.gpu.support import DeviceMeter
from tests.helpers.devices import gpus


@pytest.fixture(scope="session", autouse=True)
def gpu_names():
    """The names of the GPUs, as llama.cpp's log and its buffers have them."""
    names = list(gpus())
    if not names:
        pytest.fail("llama.cpp sees no GPU; run these tests with `make test-gpu`", pytrace=False)
    return names


@pytest.fixture(scope="session")
def wide_models(tmp_path_factory):
    """Tiny models by family. With the heads of the usual ones, CUDA would leave flash attention to the CPU."""
    return Models(tmp_path_factory.mktemp("wide"), tiny.write_wide_heads)


@pytest.fixture
def meter(monkeypatch, gpu_names, decoded):
    """Counts decoded tokens by where their layers are. As under `decoded`, only `eager_drafts` makes drafts."""
    meter = DeviceMeter(gpu_names, llama_cpp.llama_cpp.llama_init_from_model, decoded)
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_init_from_model", meter.new_context)
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_decode", meter.decode)
    return meter
