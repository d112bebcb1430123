"""KV that is saved from a device, or restored to one, gives the logits of an uncached run."""

from contextlib import closing

import pytest

import llamakv
from tests.gpu.support import (
    DOCUMENT,
    ON_CPU,
    ON_DEVICE,
    QUESTION,
    REWINDING,
    ROUTES,
    Exchange,
    opened,
    relative_error,
)
from tests.helpers.support import cached, random_text
from tests.tiny import FAMILIES

# Without flash attention V is transposed, so other code copies it. Mamba has no attention.
FAMILIES_AND_FLASH = [
    pytest.param(family, flash, id=f"{family}-{'flash' if flash else 'no flash'}")
    for family in FAMILIES
    for flash in (True, False)
    if flash or family != "mamba"
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("family", "flash"), FAMILIES_AND_FLASH)
def test_a_prompt_is_reused_from_ram_and_from_disk(wide_models, meter, family, flash, route):
    path, llama = wide_models[family], ON_DEVICE | {"flash_attn": flash}
    with opened(route, path, meter, llama) as first:
        assert first.ask(DOCUMENT) == len(DOCUMENT)
        assert first.ask("#" + QUESTION) == 1 + len(QUESTION)
        next_turn = first.exchanges[0].text + QUESTION
        assert first.ask(next_turn) == 1 + len(QUESTION)
    with opened(route, path, meter, llama) as second:
        assert second.ask(next_turn) == 1
        branch = DOCUMENT[:70] + "#" + QUESTION
        assert second.ask(branch) == (1 + len(QUESTION) if family in REWINDING else len(branch))
    assert relative_error(path, [*first.exchanges[2:], *second.exchanges], llama) < 1


@pytest.mark.parametrize(("family", "flash"), FAMILIES_AND_FLASH)
def test_rows_share_a_prefix_and_their_interleaved_replies_are_saved(wide_models, meter, family, flash):
    path, llama = wide_models[family], ON_DEVICE | {"flash_attn": flash}
    rows = [Exchange(f"{DOCUMENT}{number}{QUESTION}", max_tokens=6) for number in range(3)]
    with closing(cached(path, llama)) as llm:
        meter.reset()
        for row, result in zip(rows, llamakv.batch(llm, [row.body for row in rows], 3, store="all"), strict=True):
            row.result = result
        assert meter.take() == len(DOCUMENT) + 3 * (1 + len(QUESTION) + 5)
    with opened("wrap", path, meter, llama) as client:
        assert client.ask(rows[1].text + QUESTION) == 1 + len(QUESTION)
    assert relative_error(path, [*rows, *client.exchanges], llama) < 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_of_several_blocks_is_reused(wide_models, meter, route):
    """Past 512 tokens, a wrapped `Llama` saves in another way."""
    path, llama, long = wide_models["dense"], ON_DEVICE | {"n_ctx": 768}, random_text(1, 530)
    with opened(route, path, meter, llama) as client:
        assert client.ask(long) == len(long)
    with opened(route, path, meter, llama) as client:
        assert client.ask(long + "#" + QUESTION) == 1 + len(QUESTION)
    assert relative_error(path, client.exchanges, llama) < 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("saver", ["cpu", "device"])
def test_entries_cross_between_the_cpu_and_the_device(wide_models, meter, family, saver):
    path, llamas = wide_models[family], {"cpu": ON_CPU, "device": ON_DEVICE}
    (restorer,) = llamas.keys() - {saver}
    with opened("wrap", path, meter, llamas[saver], saver) as client:
        assert client.ask(DOCUMENT) == len(DOCUMENT)
    (saved,) = client.exchanges
    for route, question in zip(ROUTES, ("#" + QUESTION, "%" + QUESTION), strict=True):
        with opened(route, path, meter, llamas[restorer], restorer) as client:
            assert client.ask(saved.text + question) <= 1 + len(question)
        assert relative_error(path, client.exchanges) < 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_can_be_split_between_the_cpu_and_the_device(wide_models, meter, family):
    # llama.cpp counts the output as a layer, so this offloads that and the last real layer.
    path, split = wide_models[family], ON_DEVICE | {"n_gpu_layers": 2}
    with opened("engine", path, meter, split, "both") as saver:
        assert saver.ask(DOCUMENT) == len(DOCUMENT)
    next_turn = saver.exchanges[0].text + QUESTION
    with opened("wrap", path, meter, split, "both") as same:
        assert same.ask(next_turn) == 1 + len(QUESTION)
    with opened("engine", path, meter) as whole:
        assert whole.ask(next_turn) == 1
    assert relative_error(path, same.exchanges, split) < 1
    assert relative_error(path, whole.exchanges) < 1


@pytest.mark.parametrize("route", ROUTES)
def test_quantized_kv_is_reused(wide_models, meter, route):
    path, llama = wide_models["dense"], ON_DEVICE | {"type_k": 8, "type_v": 8}  # 8 is q8_0.
    with opened(route, path, meter, llama) as client:
        assert client.ask(DOCUMENT) == len(DOCUMENT)
    with opened(route, path, meter, llama) as client:
        assert client.ask(DOCUMENT + "#" + QUESTION) == 1 + len(QUESTION)
    assert relative_error(path, client.exchanges, llama) < 1
