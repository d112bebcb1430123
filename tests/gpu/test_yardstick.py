"""The other tests here can fail: a wrong cache exceeds their tolerances, and work on the CPU is seen."""

from dataclasses import replace

import pytest

from tests.gpu.support import DOCUMENT, ON_CPU, ON_DEVICE, QUESTION, opened, relative_error
from tests.tiny import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_the_state_of_a_few_wrong_tokens_exceeds_the_tolerance(wide_models, meter, family):
    with opened("wrap", wide_models[family], meter) as client:
        client.ask(DOCUMENT[:-4] + "1234")
    (other,) = client.exchanges
    with opened("wrap", wide_models[family], meter) as client:
        assert client.ask(other.text + QUESTION) == 1 + len(QUESTION)
    # This is what a cache would have answered, had it taken the other text's entries for the document's.
    mistaken = replace(client.exchanges[0], prompt=DOCUMENT + other.reply + QUESTION)
    assert relative_error(wide_models[family], [mistaken]) > 1


@pytest.mark.parametrize("llama", [ON_CPU, ON_DEVICE | {"n_gpu_layers": 2}], ids=["none", "some"])
def test_layers_on_the_cpu_are_seen(wide_models, meter, llama):
    with opened("wrap", wide_models["dense"], meter, llama) as client, pytest.raises(AssertionError, match="device"):
        client.ask("Hello")
