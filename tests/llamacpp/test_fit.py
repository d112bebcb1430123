"""Choosing what runs where, and llama.cpp's flags for it. `tests/gpu/test_fit.py` does this on a device."""

import logging
from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from click.testing import CliRunner

from llamakv.cli.main import main
from llamakv.llamacpp import fit
from llamakv.llamacpp.batch import TokenSpan
from llamakv.llamacpp.context import SlotRequest
from llamakv.llamacpp.fit import ContextBytes, LayerBytes, Placement, place
from llamakv.loader import load_model
from llamakv.settings import CacheSettings, ModelSettings
from tests.helpers.buffers import live_buffers
from tests.helpers.support import run_cli
from tests.tiny import shaped

DENSE = [LayerBytes(0, 100)] * 10 + [LayerBytes(0, 50)]
MIXTURE = [LayerBytes(90, 10)] * 10 + [LayerBytes(0, 50)]
# The context takes 80 in each of the ten layers at the largest size, and 40 at the smallest.
NEEDS = ContextBytes(fixed=0, per_token=0.1, compute=30)
SIZES = [8000, 6000, 4000]


@pytest.mark.parametrize(
    ("layers", "free", "settings", "expected"),
    [
        (DENSE, [1880], {}, Placement(8000, 11)),
        (DENSE, [1879], {}, Placement(6000, 11)),
        (DENSE, [1480], {}, Placement(4000, 11)),
        (DENSE, [1479], {}, Placement(8000, 8)),
        (DENSE, [79], {}, Placement(8000, 0)),
        (DENSE, [-500], {}, Placement(8000, 0)),
        (MIXTURE, [1480], {}, Placement(4000, 11)),
        (MIXTURE, [1430], {}, Placement(8000, 11, 5)),
        (MIXTURE, [980], {}, Placement(8000, 11, 10)),
        (MIXTURE, [530], {}, Placement(8000, 6, 10)),
        (MIXTURE, [620], {"cpu_expert_layers": 2}, Placement(8000, 4, 2)),
        (DENSE, [570, 1340], {}, Placement(8000, 11, 0, (3.0, 8.0))),
        (DENSE, [9000, 9000], {}, Placement(8000, 11, 0, (5.0, 6.0))),
        (DENSE, [400, 400], {}, Placement(8000, 4, 0, (2.0, 2.0))),
        (DENSE, [0, 9000], {}, Placement(8000, 11, 0, (0.0, 11.0))),
        (DENSE, [400, 9000], {"tensor_split": (1.0, 1.0)}, Placement(8000, 4, 0, (1.0, 1.0))),
        # By their bytes, all would fit with the experts of 5 on the CPU, but the heavy layers go to the second GPU.
        (MIXTURE, [750, 750], {"tensor_split": (1.0, 1.0)}, Placement(8000, 11, 7, (1.0, 1.0))),
    ],
)
def test_the_context_shrinks_first_then_experts_leave_the_gpu_and_then_layers(layers, free, settings, expected):
    assert place(layers, free, NEEDS, SIZES, ModelSettings(**settings)) == expected


def test_the_weights_of_each_layer_are_those_that_llama_cpp_loads(tmp_path):
    path = shaped.write_experts(tmp_path / "m.gguf", layers=3, experts=2)
    layers = fit._layers_of(path)
    assert [layer.experts for layer in layers] == [2 * 3 * 2**18] * 3 + [0]
    with closing(load_model(ModelSettings(path=path, cpu_expert_layers=2), CacheSettings())) as model:
        embeddings = model.vocabulary.size * 256 * 2
        assert sum(map(sum, layers)) + embeddings == llama_cpp.llama_model_size(model.llm.model)


@pytest.mark.parametrize(("given", "expected"), [(None, 5120), (8192, 8192)])
def test_a_default_context_shrinks_to_fit_the_ram(tmp_path, monkeypatch, caplog, given, expected):
    path = shaped.write_hybrid(tmp_path / "m.gguf", layers=4)
    state = 3 * 4 * (3 * (6144 + 2 * 16 * 128) + 6144 * 128)
    # A token takes 4 KiB, and the context may take half of what the weights leave.
    monkeypatch.setattr(fit, "available_memory", lambda: path.stat().st_size + 2 * (state + 5500 * 4096))
    with closing(load_model(ModelSettings(path=path, context_tokens=given), CacheSettings())) as model:
        assert model.context_tokens == expected
    assert ("so the context has 5,120 tokens" in caplog.text) == (given is None)


def test_a_sliding_window_shrinks_with_a_context_that_is_smaller():
    needs = ContextBytes(fixed=0, per_token=0.0, compute=30, per_window_token=0.1, window_tokens=7000)
    assert [needs.at(size) for size in SIZES] == [700, 600, 400]
    assert place(DENSE, [1480], needs, SIZES, ModelSettings()) == Placement(4000, 11)


def test_a_longrope_model_does_not_shrink_to_its_original_context(models, monkeypatch):
    monkeypatch.setattr(fit, "available_memory", lambda: 0)
    monkeypatch.setattr(fit, "_LEAST_CONTEXT_TOKENS", 256)
    monkeypatch.setattr(fit, "_CONTEXT_STEP_TOKENS", 256)
    for family, least in (("dense", 256), ("longrope", 512)):
        with closing(load_model(ModelSettings(path=models[family]), CacheSettings())) as model:
            assert model.context_tokens == least


def test_llama_cpps_flags_reach_it(models, monkeypatch):
    contexts, make = [], llama_cpp.llama_cpp.llama_init_from_model
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_init_from_model", lambda m, p: (contexts.append(p), make(m, p))[1])
    flags = [
        "-ngl",
        "auto",
        "-ncmoe",
        "2",
        "-sm",
        "none",
        "-mg",
        "0",
        "-ts",
        "3/1",
        "-b",
        "256",
        "-ub",
        "128",
        "--no-mmproj-offload",
        "--no-save",
        "-n",
        "1",
        "Hi",
    ]
    result = CliRunner().invoke(main, ["chat", "-m", str(models["dense"]), *flags])
    assert result.exit_code == 0, result.output
    assert (contexts[-1].n_batch, contexts[-1].n_ubatch, contexts[-1].offload_kqv) == (256, 128, True)


@pytest.mark.parametrize(
    "flags", ["-ngl most", "-ngl 1.5", "-ts a,b", "-ts 0,0", "-ts 1,nan", "-ts -1,2", "-ts 1e39", "-ub 0"]
)
def test_a_bad_value_is_refused_by_its_flags_name(models, flags):
    result = CliRunner().invoke(main, ["chat", "-m", str(models["dense"]), *flags.split(), "Hi"])
    assert (result.exit_code, flags.split()[0] in result.output) == (2, True)


@pytest.mark.skipif(llama_cpp.llama_supports_gpu_offload(), reason="needs a build without a GPU")
def test_a_gpu_that_was_asked_for_and_is_missing_is_mentioned(models):
    flags = ("chat", "-m", models["dense"], "-q", "-n", 1, "Hi")
    assert "built without GPU support" in run_cli(*flags, "-ngl", "all").stderr
    assert run_cli(*flags).stderr == ""


def test_llama_cpps_errors_are_logged_after_loading_too(models, caplog):
    with closing(load_model(ModelSettings(path=models["dense"]), CacheSettings())) as model:
        context = model.new_context(SlotRequest(1))
        with pytest.raises(RuntimeError):
            context.batch.decode([TokenSpan(0, 0, np.array([99_999]), 1)])
    assert any(each.levelno == logging.ERROR and "invalid token" in each.message for each in caplog.records)


def test_a_block_that_finds_no_free_cells_is_a_quiet_miss_and_a_short_one_is_logged(models, caplog):
    with closing(load_model(ModelSettings(path=models["dense"], context_tokens=512), CacheSettings())) as model:
        context = model.new_context(SlotRequest(2))
        first, second = context.memories[:2]
        context.batch.decode([TokenSpan(first.sequence, 0, np.full(context.cells - 100, 70), 1)])
        assert second.import_range(first.export_range(0, 100), 0, 10)
        assert not second.import_range(first.export_range(0, 100), 10, 20)
        assert second.length() == 10
        assert not caplog.records
        assert not second.import_range(first.export_range(10, 20)[:-8], 10, 20)
    assert "error loading state" in caplog.text


def context_memory(path, slots, context_tokens, drafts=None):
    """Return an engine context's slots, its longest draft, and the MiB of KV and state with the `Llama`'s own."""
    settings = ModelSettings(path=path, context_tokens=context_tokens)
    with live_buffers() as buffers, closing(load_model(settings, CacheSettings(drafts=drafts))) as model:
        context = model.new_context(slots)
        return len(context.memories), context.rollback_tokens, buffers.mebibytes("KV", "RS")


def stock_memory(path, parallel, context_tokens):
    """Return the MiB of KV and state in a context with llama-server's parameters."""
    with live_buffers() as buffers, closing(load_model(ModelSettings(path=path), CacheSettings())) as model:
        params, before = llama_cpp.llama_context_default_params(), buffers.mebibytes("KV", "RS")
        params.n_ctx, params.n_seq_max, params.kv_unified, params.swa_full = context_tokens, parallel, True, False
        with fit.logged_errors(), closing(fit._internals.LlamaContext(model=model.llm._model, params=params)):
            return buffers.mebibytes("KV", "RS") - before


@pytest.fixture(scope="module")
def large_states(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shaped")
    return {
        "window": shaped.write_windowed(folder / "window.gguf", layers=6, window=1024, kv_heads=2),
        "hybrid": shaped.write_hybrid(folder / "hybrid.gguf", layers=4),
    }


@pytest.mark.parametrize("kind", ["window", "hybrid"])
@pytest.mark.parametrize("parallel", [1, 4])
def test_idle_slots_and_drafts_add_a_quarter_at_most(large_states, monkeypatch, kind, parallel):
    monkeypatch.setattr("llamakv.llamacpp.context._TRIFLING_BYTES", 0)
    slots, _, ours = context_memory(large_states[kind], SlotRequest(parallel, 4), 32768)
    assert slots >= parallel
    assert 1 < ours / stock_memory(large_states[kind], parallel, 32768) <= 1.26


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_a_context_is_planned_with_the_sequences_that_it_gets(large_states, monkeypatch, kind):
    planned = []
    monkeypatch.setattr(
        "llamakv.loader.fit", lambda *given, **more: planned.append(given[2]) or fit.fit(*given, **more)
    )
    with closing(
        load_model(ModelSettings(large_states[kind], context_tokens=512), CacheSettings(), parallel=4)
    ) as model:
        context = model.new_context(SlotRequest(4))
        assert (len(context.memories), llama_cpp.llama_n_seq_max(context.pointer), planned[0].n_seq_max) == (4, 5, 5)


def test_drafts_that_were_asked_for_take_only_spare_memory(large_states, monkeypatch):
    def longest_draft(drafts):
        return context_memory(large_states["hybrid"], SlotRequest(2, 2), 1024, drafts)[1]

    monkeypatch.setattr("llamakv.llamacpp.context._TRIFLING_BYTES", 0)
    assert (longest_draft(None), longest_draft(True)) == (0, 7)
    monkeypatch.setattr(fit, "available_memory", lambda: 0)
    assert longest_draft(True) == 0


def test_a_context_that_cannot_be_made_is_tried_without_its_extras(models, monkeypatch):
    assert context_memory(models["qwen35"], SlotRequest(2, 2), 512)[:2] == (4, 7)
    make = llama_cpp.llama_cpp.llama_init_from_model
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_init_from_model", lambda m, p: None if p.n_rs_seq else make(m, p))
    assert context_memory(models["qwen35"], SlotRequest(2, 2), 512)[:2] == (2, 0)
