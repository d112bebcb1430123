"""In exact mode, a request's logits are the same to the bit however it was served."""

import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import xxhash
from click.testing import CliRunner
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import llamakv
from llamakv.cli.main import main
from llamakv.llamacpp import exact as exact_module
from llamakv.llamacpp.exact import ONE_BY_ONE, ExactPadding
from llamakv.loader import load_model
from llamakv.settings import CacheSettings, ModelSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.serving import serving
from tests.helpers.support import LogitSpy, cached, first_logits, plain, random_text, random_tokens

NO_TIERS = {"ram_bytes": 0, "disk_bytes": 0}
WORDS = "the old harbour town kept a lantern for every ship that never came back and each winter one child".split()  # noqa: SIM905


def quantized(source, kind, folder):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.allow_requantize, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), True, 1
    target = folder / f"{kind}.gguf"
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params))
    return target


def rows_of(llm, prompt, **arguments):
    spy = LogitSpy()
    llm(prompt, **{"max_tokens": 20, "seed": 1, "logits_processor": spy.processors} | arguments)
    return np.array(spy.seen)


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("kind", [*tiny.FAMILIES, "Q8_0", "Q4_0", "Q4_K_M", "Q6_K"])
def test_a_wrapped_llama_is_identical_on_any_hit_and_threads(models, kind, tmp_path):
    shape = {"layers": 2, "heads": 4, "kv_heads": 2, "head_size": 64, "width": 256, "feed_forward": 512}
    is_family = kind in tiny.FAMILIES
    path = models[kind] if is_family else quantized(tiny.write_dense(tmp_path / "f16.gguf", **shape), kind, tmp_path)
    tokens = random_tokens(0, 300)
    prompts = [tokens[:length] for length in (1, 2, 7, 250, 300, 257, 255, 300)] + [[*tokens[:130], 65, 66, 67]]
    with closing(cached(path, exact=True, **NO_TIERS)) as reference:
        expected = [(reference.reset(), rows_of(reference, prompt))[1] for prompt in prompts]
    for llama, drafts in (({"n_batch": 37}, False), ({}, True)):
        with closing(cached(path, llama, exact=True, drafts=drafts)) as llm:
            for prompt, rows in zip(prompts, expected, strict=True):
                assert np.array_equal(rows_of(llm, prompt), rows), len(prompt)
            assert llm.kv.stats().cached_tokens > 500
    # Threads spin while they wait, so beside other tests a few steps are all that they can afford.
    with closing(cached(path, {"n_threads": 2, "n_threads_batch": 2}, exact=True)) as llm:
        assert np.array_equal(rows_of(llm, prompts[4], max_tokens=3), expected[4][:3])


def test_the_last_cell_of_the_context_and_a_loaded_state_are_exact_too(models, caplog):
    prompt = random_tokens(1, 250)
    with closing(cached(models["dense"], {"n_ctx": 256, "logits_all": True}, exact=True)) as llm:
        expected = rows_of(llm, prompt, max_tokens=None)
        assert np.array_equal(llm.scores[249:255], expected)
        with closing(plain(models["dense"], n_ctx=256, logits_all=True)) as other:
            for token in prompt[:200]:
                other.eval([token])
            assert not np.array_equal(first_logits(other, prompt), expected[0])
            llm.load_state(other.save_state())
        assert not caplog.records
        llm.eval(prompt[:1])
        assert "is not exact" in caplog.text
        assert np.array_equal(rows_of(llm, prompt, max_tokens=None), expected)


def test_exact_entries_are_kept_apart_and_the_verdict_is_remembered(models, monkeypatch):
    prompt = random_text(0, 100)
    with closing(cached(models["dense"])) as llm:
        first_logits(llm, prompt)
        with llamakv.Engine(llm), pytest.raises(llamakv.LlamaKVError, match="while an Engine"):
            llamakv.wrap(llm, exact=True)
        with llamakv.Engine(llm, exact=True) as engine:
            assert engine.create(prompt=prompt * 2)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert "exact" in llamakv.wrap(llm, exact=False).kv.explain(prompt * 2).other_identities[0].settings
    monkeypatch.setattr(exact_module, "_gives_equal_logits", lambda *arguments: pytest.fail("tested again"))
    with closing(cached(models["dense"], exact=True)) as llm:
        first_logits(llm, prompt)
        assert llm.kv.last.disk_tokens == 99


def test_another_card_is_another_device(models, monkeypatch):
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: True)
    with closing(plain(models["dense"])) as llm:
        before = exact_module.device_of(llm)
        assert exact_module.device_of(llm) == before
        monkeypatch.setattr(exact_module, "_device_names", lambda: [b"another card"])
        assert exact_module.device_of(llm) != before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_libraries_of_llama_cpp_lib_path_are_loaded(tmp_path):
    bundled = Path(llama_cpp.llama_cpp._lib._name).parent
    shutil.copytree(bundled, tmp_path / "lib")
    script = (
        "from llamakv.llamacpp.exact import _device_names; assert _device_names();print(open('/proc/self/maps').read())"
    )
    swapped = os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path / "lib")}
    mapped = subprocess.check_output([sys.executable, "-c", script], env=swapped, text=True)
    assert f"{tmp_path}/lib/libggml" in mapped
    assert f"{bundled}/libggml" not in mapped


def test_the_self_test_rejects_a_padding_that_does_not_hold(models, monkeypatch):
    monkeypatch.setattr(ExactPadding, "rows_for", lambda self, count: count)
    with closing(cached(models["dense"], exact=True, **NO_TIERS)) as llm:
        assert model_of(llm).exact_padding == ONE_BY_ONE
    monkeypatch.setattr(exact_module, "_PADDINGS", [ExactPadding(2, 1)])
    with pytest.raises(llamakv.LlamaKVError, match="self-test failed"):
        cached(models["dense"], exact=True, **NO_TIERS)


@pytest.mark.parametrize(
    ("family", "llama", "cause"),
    [
        ("dense", {"flash_attn": True}, "flash attention"),
        ("swa", {"swa_full": False}, "swa_full=False"),
        ("lfm2-swa", {}, "lfm2"),
        ("dense", {"draft_model": LlamaPromptLookupDecoding()}, "draft_model"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(models, family, llama, cause):
    with closing(plain(models[family], **llama)) as llm:
        with pytest.raises(llamakv.LlamaKVError, match=cause):
            llamakv.wrap(llm, exact=True)
        assert llm("still usable", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_chat_batch_and_serve_give_the_same_seeded_reply(models, tmp_path):
    flags = ["-m", str(models["swa"]), "--exact", "-t", "1", "-n", "60", "--seed", "5", "--temp", "1"]
    question = random_text(2, 90)
    chat = json.loads(CliRunner().invoke(main, ["chat", *flags, "--json", question], input="").stdout)
    row = json.loads(CliRunner().invoke(main, ["batch", *flags], input=question).stdout)
    with serving(tmp_path, *flags) as server:
        served = server.client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}])
    assert chat["choices"][0]["message"]["content"] == row["answer"] == served.choices[0].message.content
    assert row["usage"]["prompt_tokens_details"]["cached_tokens"] > 90


def test_the_commands_and_a_llama_of_any_batch_size_agree_and_share_entries(models, decoded):
    prompt = random_text(3, 90)
    with (
        closing(cached(models["dense"], {"n_batch": 1}, exact=True)) as llm,
        pytest.raises(llamakv.LlamaKVError, match="n_batch or n_ubatch below 2"),
    ):
        llm(prompt)
    with closing(cached(models["dense"], exact=True)) as llm:
        expected = rows_of(llm, prompt * 2, max_tokens=1)
        llm.kv.clear()
        llm.kv.warm(prompt)
    settings = ModelSettings(models["dense"], threads=1, exact=True)
    with closing(load_model(settings, CacheSettings())) as llm, llamakv.Engine(llm) as engine:
        decoded.take()
        assert np.array_equal(
            rows_of(lambda text, **body: engine.create(prompt=text, **body), prompt * 2)[:1], expected
        )
        assert decoded.batches[0] == 64, "the prompt went in one token at a time"
    assert llamakv.CacheDirectory().stats().cached_tokens == 90


def ways_that_differ(path, folder, count, reply_tokens, *, exact):
    """Each way's tokens and logits, against those of a miss. Over HTTP, log probabilities stand for the logits."""
    rng = random.Random(0)
    prompts = [
        f"{WORDS[number % 17].title()} {number}: {' '.join(rng.choices(WORDS, k=rng.randint(8, 30)))}"
        for number in range(count)
    ]
    body = {"max_tokens": reply_tokens, "temperature": 0, "logprobs": 3}

    def body_for(prompt):
        digest = xxhash.xxh3_128()
        watch = llama_cpp.LogitsProcessorList([lambda ids, logits: (digest.update(logits.tobytes()), logits)[1]])
        return body | {"prompt": prompt, "logits_processor": watch}, digest

    def outcome(result, digest=None):
        return (
            result["choices"][0]["text"],
            result["choices"][0]["logprobs"]["top_logprobs"],
            digest and digest.digest(),
        )

    def answer(llm, prompt):
        fields, digest = body_for(prompt)
        return outcome(llm.create_completion(**fields), digest)

    def load(name, **settings):
        return closing(cached(path, cache_dir=folder / name, exact=exact, **settings))

    found = {}
    with load("a") as llm:
        missed = [(llm.reset(), answer(llm, prompt))[1] for prompt in prompts]
        assert llm.kv.stats().hit_rate < 0.1
        turns = [
            f"{prompt}{text[: len(text) // 2]} And then" for prompt, (text, *_) in zip(prompts, missed, strict=True)
        ]
    with load("a", drafts=True) as llm:
        found["disk hit"] = [answer(llm, prompt) for prompt in prompts]
        assert llm.kv.last.disk_tokens > 5
        second = [answer(llm, turn) for turn in turns]
    with load("b", drafts=True) as llm:
        found["partial hit"] = [(llm.kv.warm(each[: len(each) // 2]), answer(llm, each))[1] for each in prompts]
        bodies = list(map(body_for, prompts))
        results = llamakv.batch(llm, [fields for fields, _ in bodies], 16)
        found["batch"] = [outcome(result, digest) for result, (_, digest) in zip(results, bodies, strict=True)]
    with load("c", drafts=True, **NO_TIERS) as llm:
        second_missed = [(llm.reset(), answer(llm, turn))[1] for turn in turns]
    flags = [
        "-m",
        path,
        "-t",
        1,
        "-fa",
        "off",
        "--repeat-penalty",
        1,
        "--cache-dir",
        folder / "b",
        *["--exact"] * exact,
    ]
    with serving(folder, *flags) as server, ThreadPoolExecutor(8) as clients:
        create = server.client.with_options(timeout=600).completions.create
        served = list(
            clients.map(lambda prompt: outcome(create(model="any", prompt=prompt, **body).to_dict()), prompts)
        )
    differ = {name for name, outcomes in found.items() if outcomes != missed}
    differ |= {"second turn"} if second != second_missed else set()
    return differ | ({"server"} if [each[:2] for each in served] != [each[:2] for each in missed] else set())


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_a_real_model_is_identical_every_way_and_not_without_exact_mode(smol, kind, tmp_path, long_mode):
    if kind != "Q8_0" and not long_mode:
        pytest.skip("with --long only")
    path = smol if kind == "Q8_0" else quantized(smol, kind, tmp_path)
    count, reply_tokens = (50, 64) if long_mode else (2, 6)
    assert ways_that_differ(path, tmp_path, count, reply_tokens, exact=True) == set()
    (tmp_path / "usual").mkdir()
    differ = ways_that_differ(path, tmp_path / "usual", min(count, 4), reply_tokens, exact=False)
    print(f"without exact mode, these differ: {sorted(differ)}")
    assert differ
