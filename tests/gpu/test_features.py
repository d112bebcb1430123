"""Drafts, labels, images, exact mode and the commands' loader, on a device."""

from contextlib import closing

import numpy as np
import pytest
from llama_cpp import mtmd_cpp
from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from tests import tiny
from tests.engine.test_labels import AFTER_A_WORD, normalised, plain_scores
from tests.gpu.support import (
    DOCUMENT,
    NO_OFFLOAD,
    ON_CPU,
    ON_DEVICE,
    QUESTION,
    REWINDING,
    ROUTES,
    Client,
    opened,
    relative_error,
    tolerance_from,
    uncached_logits,
)
from tests.helpers.support import LogitSpy, cached, first_logits, gap, plain
from tests.llamacpp.test_media import ask
from tests.tiny import FAMILIES

REPLY_TOKENS = 24


def drafted(exchange):
    """Return how many draft tokens were accepted, and how many rejected."""
    details = exchange.result["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "qwen35"])
def test_rejected_drafts_are_taken_back_and_not_saved(wide_models, meter, family):
    path = wide_models[family]
    with opened("engine", path, meter, drafts=False, disk_bytes=0) as client:
        client.ask(DOCUMENT, REPLY_TOKENS)
    reply = client.exchanges[0].reply
    prediction = {"type": "content", "content": reply[:10] + "#" + reply[11:]}
    with opened("engine", path, meter, drafts=True) as drafter:
        decoded = drafter.ask(DOCUMENT, REPLY_TOKENS, prediction=prediction)
    accepted, rejected = drafted(drafter.exchanges[0])
    assert (accepted > 0, rejected > 0, decoded) == (True, True, len(DOCUMENT) + rejected)
    with opened("wrap", path, meter, drafts=False) as later:
        assert later.ask(drafter.exchanges[0].text + QUESTION) == 1 + len(QUESTION)
    assert relative_error(path, [*drafter.exchanges, *later.exchanges]) < 1


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("family", REWINDING)
def test_a_wrapped_llama_drafts_from_an_earlier_reply(wide_models, meter, family):
    with opened("wrap", wide_models[family], meter, drafts=True) as client:
        client.ask(DOCUMENT, REPLY_TOKENS)
        decoded = client.ask(DOCUMENT, REPLY_TOKENS)
    accepted, rejected = drafted(client.exchanges[1])
    assert (accepted > 0, decoded) == (True, 1 + rejected)
    assert relative_error(wide_models[family], client.exchanges) < 1


@pytest.mark.parametrize("family", FAMILIES)
def test_labels_are_scored_as_without_a_cache(wide_models, meter, monkeypatch, family):
    # This compares logarithms, in which the estimate for a negligible label would show.
    monkeypatch.setattr("llamakv.engine.labels.TOLERANCE", 0)
    path, labels = wide_models[family], ["ab", "ax", "c"]
    prompts = [f"{DOCUMENT}{number}{QUESTION}\n" for number in range(2)]
    runs = []
    # Each row decodes its own ending at most, and the labels in both cases.
    per_row = len(prompts[0]) - len(DOCUMENT) + 2 * len("".join(labels))
    for shared in (len(DOCUMENT), 0):
        with closing(cached(path, ON_DEVICE)) as llm:
            meter.reset()
            runs.append(list(llamakv.batch(llm, [{"prompt": each} for each in prompts], 3, labels=labels, store="all")))
            assert meter.take() <= shared + len(prompts) * per_row
    within = tolerance_from(*(uncached_logits(path, prompts[:1], llama)[0] for llama in (ON_DEVICE, ON_CPU)))
    with closing(plain(path, **ON_CPU)) as reference:
        expected = [normalised(plain_scores(reference, prompt, labels, AFTER_A_WORD)) for prompt in prompts]
    for results in runs:
        scores = np.log([list(result["choices"][0]["probabilities"].values()) for result in results])
        # A score sums the logits of three tokens.
        assert gap(scores, np.array(expected)) < 3 * within < gap(scores, np.array(expected[::-1]))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["plain", "non-causal", "mrope-hybrid"])
def test_an_image_is_encoded_once_and_its_kv_reused(tmp_path, meter, monkeypatch, kind, route):
    model, projector = tiny.write_vision(tmp_path, kind)
    red, blue = tiny.image_uri((255, 0, 0), (64, 32)), tiny.image_uri((0, 0, 255), (64, 32))
    encodings, encode = [], mtmd_cpp.mtmd_encode_chunk
    monkeypatch.setattr(mtmd_cpp, "mtmd_encode_chunk", lambda *arguments: (encodings.append(1), encode(*arguments))[1])

    def load(llama):
        handler = MTMDChatHandler(str(projector), verbose=False, use_gpu=llama["n_gpu_layers"] != 0)
        return closing(plain(model, chat_handler=handler, **llama | {"flash_attn": False, "n_ubatch": 512}))

    def answer(*parts):
        """Return the logits, the text tokens decoded and the chunks encoded, as a new process would have them."""
        spy = LogitSpy()
        body = {"messages": ask(*parts), "max_tokens": 1, "logits_processor": spy.processors}
        with load(ON_DEVICE) as llm:
            llamakv.wrap(llm)
            create = llamakv.Engine(llm, parallel=3).create if route == "engine" else llm.create_chat_completion
            meter.reset()
            encodings.clear()
            create(**body)
        return spy.seen[0], meter.take(), len(encodings)

    def uncached(llama, *parts):
        with load(llama) as reference:
            return first_logits(reference, ask(*parts))

    opening = DOCUMENT[:40]
    _, decoded, encoded = answer(opening, red, "What?")
    assert (decoded > len(opening), encoded > 0) == (True, True)
    logits, decoded, encoded = answer(opening, red, "Where?")
    assert (decoded <= 24, encoded) == (True, 0)
    expected = uncached(ON_DEVICE, opening, red, "Where?")
    within = tolerance_from(expected, uncached(ON_CPU, opening, red, "Where?"))
    assert gap(logits, expected) < within < gap(logits, uncached(ON_CPU, opening, blue, "Where?"))
    # After other text the KV differs, but the stored encoding still serves.
    logits, _, encoded = answer("Look.", red, "Where?")
    assert (gap(logits, uncached(ON_DEVICE, "Look.", red, "Where?")) < within, encoded) == (True, 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_mode_gives_the_same_bits_on_a_hit_as_on_a_miss(wide_models, meter, family):
    path, llama = wide_models[family], ON_DEVICE | {"flash_attn": False, "swa_full": True}
    prompt = DOCUMENT + "#" + QUESTION
    with opened("wrap", path, meter, llama, exact=True, ram_bytes=0, disk_bytes=0) as miss:
        assert miss.ask(prompt) >= len(prompt)
    with opened("engine", path, meter, llama, exact=True) as client:
        client.ask(DOCUMENT, max_tokens=1)
    # The first takes the document from the cache, and the second all but the last token.
    for route in ROUTES:
        with opened(route, path, meter, llama, exact=True) as hit:
            assert hit.ask(prompt) < len(DOCUMENT) / 2
        assert np.array_equal(hit.exchanges[0].logits, miss.exchanges[0].logits)
    assert relative_error(path, miss.exchanges, llama) < 1


def test_exact_entries_of_the_cpu_are_not_used_on_the_device(wide_models, meter):
    llama = ON_DEVICE | {"flash_attn": False}
    with opened("wrap", wide_models["dense"], meter, llama | NO_OFFLOAD, "cpu", exact=True) as client:
        client.ask(DOCUMENT)
    with opened("wrap", wide_models["dense"], meter, llama, exact=True) as client:
        assert client.ask(DOCUMENT) >= len(DOCUMENT)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_commands_loader_offloads_by_default(wide_models, meter, family):
    """An `Engine` that is given a path loads it as the commands do."""
    path = wide_models[family]
    with llamakv.Engine(path, parallel=3, n_ctx=512) as engine:
        first = Client(engine.create, meter)
        assert first.ask(DOCUMENT) == len(DOCUMENT)
    with llamakv.Engine(path, parallel=3, n_ctx=512) as engine:
        second = Client(engine.create, meter)
        assert second.ask(first.exchanges[0].text + QUESTION) == 1 + len(QUESTION)
    assert relative_error(path, [*first.exchanges, *second.exchanges]) < 1
