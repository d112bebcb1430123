"""Sampling from a few candidates chooses what llama.cpp's own chain chooses from the whole vocabulary."""

from contextlib import closing

import numpy as np
import pytest
from llama_cpp import LlamaGrammar

import llamakv
from llamakv.errors import LlamaKVError
from llamakv.llamacpp import sampling
from tests import tiny
from tests.helpers.support import cached, plain
from tests.tiny import shaped
from tests.tiny.random_file import RandomFile
from tests.tiny.vocabulary import add_vocabulary

LETTERS = "abcdefghijklmnopqrstuvwxyz"
SETTINGS = [
    {},
    {"temperature": 2.0, "top_k": 200, "top_p": 1.0, "min_p": 0.0},
    {"temperature": 0, "repeat_penalty": 3.0},
    {"top_k": 2, "repeat_penalty": 1.3, "frequency_penalty": 0.5},
    {"top_k": 3, "presence_penalty": -2.0, "frequency_penalty": -2.0},
    {"top_k": 0, "typical_p": 0.5},
    {"mirostat_mode": 2},
    {"logit_bias": {97: 12.0}},
]
GRAMMARS = ["root ::= [a-z]+ [0-9]{99}", "root ::= ([a-c] [x-z]){99}", "root ::= [0-9]{99}"]


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """An engine and a plain `Llama`, on a vocabulary that is large enough for candidates to be picked from it."""
    folder = tmp_path_factory.mktemp("vocabulary")
    file = RandomFile("llama", 0)
    add_vocabulary(file.writer, pieces=[f"{a}{b}{c}".encode() for a in LETTERS for b in LETTERS for c in LETTERS])
    file.floats("nothing", [0])
    path = shaped.write_one_layer(folder / "model.gguf", file.save(folder / "vocabulary.gguf"))
    with closing(plain(path)) as reference, closing(plain(path)) as llm:
        llamakv.wrap(llm, ram_bytes=0, disk_bytes=0, drafts=False)
        with llamakv.Engine(llm, parallel=1) as engine:
            yield engine, reference


def assert_same_reply(sides, monkeypatch, settings, grammar=None):
    """Compare some seeded replies. A prompt of one token gives both sides the very same logits."""
    engine, reference = sides
    sizes, apply = [], sampling._apply
    monkeypatch.setattr(sampling, "_apply", lambda chain, tokens: (sizes.append(len(tokens)), apply(chain, tokens))[1])
    for seed in range(3):
        body = {"prompt": [100 + seed], "max_tokens": 24, "seed": seed, "temperature": 0.8, "repeat_penalty": 1.0}
        body |= settings
        reference.reset()
        expected = reference.create_completion(**body, grammar=grammar and LlamaGrammar.from_string(grammar))
        assert engine.create(**body, grammar=grammar)["choices"][0]["text"] == expected["choices"][0]["text"]
    return sizes


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_choice_is_that_of_a_plain_llama(sides, monkeypatch, settings):
    sizes = assert_same_reply(sides, monkeypatch, settings)
    needs_all = settings.get("top_k") == 0 or "mirostat_mode" in settings
    assert (max(sizes) < 400) != needs_all


@pytest.mark.parametrize("grammar", GRAMMARS)
@pytest.mark.parametrize("settings", [{"temperature": 0}, *SETTINGS[:4]], ids=str)
def test_the_choice_under_a_grammar_is_that_of_a_plain_llama(sides, monkeypatch, settings, grammar):
    assert_same_reply(sides, monkeypatch, settings, grammar)


def test_a_grammar_that_allows_most_tokens_checks_few(sides, monkeypatch):
    assert max(assert_same_reply(sides, monkeypatch, {}, GRAMMARS[0])) < 100


def test_a_grammar_whose_tokens_are_all_banned_fails_the_request(sides):
    def ban(input_ids, logits):
        logits[list(tiny.TEXT_TOKENS)] = -np.inf
        return logits

    with pytest.raises(LlamaKVError, match=sampling.NO_LEGAL_TOKEN[:20]):
        sides[0].create(prompt="a", grammar=GRAMMARS[2], logits_processor=[ban])


@pytest.mark.parametrize("size", [300, 2048, 50_001])
@pytest.mark.parametrize("shape", ["random", "rising", "equal", "mostly banned"])
def test_the_best_tokens_are_among_those_picked(size, shape):
    logits = np.random.default_rng(0).standard_normal(size).astype(np.single)
    if shape == "rising":
        logits.sort()
    elif shape == "equal":
        logits[:] = 1
    elif shape == "mostly banned":
        logits[5:] = -np.inf
    best = np.flatnonzero((logits >= np.sort(logits)[-40]) & np.isfinite(logits))
    picked = sampling._best_tokens(logits, 40)
    assert set(best) <= set(picked)
    assert np.isfinite(logits[picked]).all()


def test_a_negative_count_of_penalized_tokens_penalizes_none(models):
    with closing(cached(models["dense"], {"last_n_tokens_size": -1})) as llm, llamakv.Engine(llm) as engine:
        replies = [engine.create(prompt="Hi", temperature=0, repeat_penalty=each)["choices"] for each in (1, 2)]
    assert replies[0] == replies[1]
