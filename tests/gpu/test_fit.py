"""Fitting a model to a device that reports little memory, checked against llama.cpp's own buffer sizes."""

import logging
import os
import re
from contextlib import closing, contextmanager
from functools import partial

import pytest

import llamakv
from llamakv.jobs.local import RunSettings
from llamakv.jobs.ray_cluster import connected
from llamakv.jobs.ray_pool import Pool, cluster_size
from llamakv.jobs.resume import identify_model
from llamakv.llamacpp import fit
from llamakv.loader import load_model
from llamakv.settings import CacheSettings, ModelSettings
from tests import tiny
from tests.gpu.support import DOCUMENT, ON_DEVICE, QUESTION, Client, relative_error
from tests.helpers.buffers import live_buffers
from tests.helpers.support import run_cli
from tests.tiny import shaped

MIB = 2**20


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Each has about 30 MiB of weights, and 32 MiB of KV in the default context."""
    folder = tmp_path_factory.mktemp("fit")
    sizes = {"layers": 8, "heads": 4, "kv_heads": 2, "head_size": 64, "width": 256, "feed_forward": 2048}
    return {
        "dense": tiny.write_dense(folder / "dense.gguf", **sizes),
        "experts": shaped.write_experts(folder / "experts.gguf", layers=8, experts=4),
    }


@pytest.fixture
def fitted(monkeypatch, gpu_names, caplog):
    """Open an engine on the first GPU, which says that it has `mebibytes` free beyond the margin."""
    caplog.set_level(logging.INFO, "llamakv.devices")

    @contextmanager
    def opened(path, mebibytes, **settings):
        with live_buffers() as buffers:
            used = partial(buffers.mebibytes, device=gpu_names[0])
            monkeypatch.setattr(fit.Gpu, "free_bytes", lambda gpu: fit._MARGIN_BYTES + int((mebibytes - used()) * MIB))
            settings = ModelSettings(path=path, threads=1, split_mode="none", micro_batch_tokens=128, **settings)
            with closing(load_model(settings, CacheSettings())) as model, llamakv.Engine(model, parallel=1) as engine:
                yield engine, used(), caplog.messages[-1]

    return opened


@pytest.mark.parametrize(
    ("kind", "mebibytes", "line"),
    [
        ("dense", 200, "9 of 9 layers run on .*; the context has 8,192 tokens"),
        ("dense", 56, "9 of 9 layers run on .*; the context has [4-7],... tokens"),
        ("dense", 36, "[3-6] of 9 layers run on .*; the context has 8,192 tokens"),
        ("experts", 44, "9 of 9 layers run on .*, but the experts of [5-8] on the CPU; the context has 8,192 tokens"),
        ("experts", 24, "[3-6] of 9 layers run on .*, but the experts of 8 on the CPU"),
    ],
)
def test_what_is_loaded_fits_and_uses_most_of_the_room(fitted, paths, kind, mebibytes, line):
    with fitted(paths[kind], mebibytes) as (_, used, said):
        assert re.match(line, said)
        # An engine's idle slots add a little to the compute buffer, which the margin is there for.
        assert used <= mebibytes + 1.5
        assert used > mebibytes - 9 or mebibytes == 200


def test_what_the_user_chose_stays(fitted, paths):
    with fitted(paths["dense"], 56, context_tokens=8192) as (_, used, said):
        assert (used <= 56, said.startswith("9 of 9"), said.endswith("8,192 tokens")) == (True, False, True)
    with fitted(paths["dense"], 1, gpu_layers=-1) as (_, used, said):
        assert (used > 56, said.startswith("9 of 9"), said.endswith("8,192 tokens")) == (True, True, True)


def test_a_full_device_leaves_the_model_on_the_cpu(fitted, paths):
    with fitted(paths["dense"], 0) as (_, _, said):
        assert said.startswith("0 of 9")


def test_hits_are_right_with_experts_on_the_cpu(fitted, meter, tmp_path):
    path = shaped.write_experts(tmp_path / "m.gguf", layers=2, experts=2)
    with fitted(path, 200, cpu_expert_layers=2, context_tokens=512) as (engine, _, _):
        Client(engine.create, meter).ask(DOCUMENT)
    with fitted(path, 200, cpu_expert_layers=1, context_tokens=512) as (engine, _, _):
        client = Client(engine.create, meter)
        assert client.ask(DOCUMENT + QUESTION) <= len(QUESTION)
    assert relative_error(path, client.exchanges, ON_DEVICE) < 1


def test_a_command_says_what_runs_where_and_that_no_device_was_found(paths, gpu_names):
    flags = ("chat", "-m", paths["dense"], "--no-save", "-n", 1, "Hi")
    placement, _usage = run_cli(*flags).stderr.splitlines()
    assert placement.startswith(f"llamakv: 9 of 9 layers run on {gpu_names[0]}")
    if gpu_names[0].startswith(("Vulkan", "CUDA")):
        hidden = os.environ | {"GGML_VK_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": ""}
        done = run_cli(*flags, env=hidden)
        assert (done.returncode, "but finds no GPU" in done.stderr) == (0, True), done.stderr


def test_flash_attention_is_left_off_where_the_device_has_none_for_the_model(fitted, paths, tmp_path):
    # No backend has a kernel for heads of this size.
    odd = tiny.write_dense(tmp_path / "m.gguf", layers=1, heads=2, kv_heads=2, head_size=36, width=72, feed_forward=64)
    chosen = []
    for path, flag in ((paths["dense"], None), (odd, None), (odd, True)):
        with fitted(path, 200, flash_attention=flag) as (engine, _, _):
            chosen.append(engine._lease.model.context_params.flash_attn_type)
    assert chosen == [1, 0, 1]


def test_free_memory_does_not_choose_where_exact_layers_run(fitted, paths):
    with (
        pytest.raises(llamakv.LlamaKVError, match=r"give -ngl [1-6], and the same"),
        fitted(paths["dense"], 36, exact=True),
    ):
        pass


def test_a_split_that_the_backend_lacks_is_named(paths, gpu_names):
    done = run_cli("chat", "-m", paths["dense"], "-sm", "row", "--no-save", "-n", 1, "Hi")
    if gpu_names[0].startswith(("Vulkan", "CUDA")):
        assert (done.stderr.count("\n"), done.stderr.endswith("use -sm layer\n")) == (1, True)


def test_a_process_keeps_to_its_part_of_a_shared_gpu(fitted, paths, gpu_names, monkeypatch):
    monkeypatch.setattr(fit, "_allowances", {})
    fit.limit_gpu_memory({gpu_names[0]: fit._MARGIN_BYTES + 36 * MIB})
    with fitted(paths["dense"], 200) as (engine, used, said):
        assert (used <= 36 + 1.5, said.startswith("9 of 9")) == (True, False)
        monkeypatch.setattr(fit.Gpu, "free_bytes", lambda gpu: 100 * fit._MARGIN_BYTES)
        assert engine._lease.model.spare_memory() < 3 * fit._MARGIN_BYTES


def test_ray_workers_divide_a_gpu(models, gpu_names, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there.
    settings = ModelSettings(models["dense"], context_tokens=256, threads=1)
    with connected("local", local_cpus=2):
        size = cluster_size(2, 1, None)
        with closing(Pool(RunSettings(settings, CacheSettings()), identify_model(settings), size)) as pool:
            pool.start()
            assert len(list(pool.run([(0, {"prompt": "Hi", "max_tokens": 1})]))) == 1
    if len(gpu_names) == 1:
        parts = [each[gpu_names[0]] for each in pool._allowances.values()]
        assert (len(parts), 0 < sum(parts) <= fit.gpus()[0].total_bytes()) == (2, True)
