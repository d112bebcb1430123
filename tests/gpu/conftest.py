"""Every test in this folder needs a device, and fails without one. `make test-gpu` finds or builds it."""

import pytest

from tests.helpers.devices import gpus


@pytest.fixture(scope="session", autouse=True)
def gpu_names():
    """The names of the GPUs, as llama.cpp's log and its buffers have them."""
    names = list(gpus())
    if not names:
        pytest.fail("llama.cpp sees no GPU; run these tests with `make test-gpu`", pytrace=False)
    return names
