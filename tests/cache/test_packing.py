"""Packed entries: the codec, calibration, exports and a full directory."""

import json
import mmap
import shutil
import threading
import zipfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import llamakv
from llamakv import calibration
from llamakv.cache.manage.stats import current_pins
from llamakv.cache.prefix import packing, restore
from llamakv.cache.prefix.packer import Calibration, remember
from llamakv.cache.prefix.packing import cut_packed, has_loss, pack, unpack
from llamakv.cache.prefix.state_bytes import cut_range, float_tensors
from llamakv.cache.store import mounts
from llamakv.cache.store.entry import encode_header, is_packed, map_file, parse
from llamakv.cache.store.faults import DamagedError
from llamakv.cache.store.layout import decode_document
from llamakv.cache.store.transaction import is_in_transaction
from llamakv.cli.main import main
from llamakv.llamacpp.memory import SoleMemory, family_of
from llamakv.llamacpp.packing_loss import LossProbe, PackingTrial
from llamakv.loader import load_model
from llamakv.settings import CacheSettings, ModelSettings
from tests.client.test_engine import Stepper
from tests.helpers.support import (
    LogitSpy,
    assert_right,
    cached,
    disk_use,
    first_logits,
    fresh_logits,
    gap,
    plain,
    random_text,
    random_tokens,
    tolerance,
)

TEXT = random_text(0, 600)
Q8_0 = llama_cpp.GGML_TYPE_Q8_0
STEP = 0.05
# This is well above what `STEP` costs, and far below what KV in the wrong place does.
WITHIN = 0.1
SMALL_WINDOW = {"swa_full": False, "n_ubatch": 64}


def saved(path, tokens=60, **settings):
    llm = plain(path, **settings)
    llm.eval(random_tokens(1, tokens))
    family = family_of(llm)
    return bytes(SoleMemory(llm.ctx, family).export_range(0, tokens)), family.name


def set_step(llm):
    model = llm.kv._model
    model.store.transact(lambda transaction: remember(transaction, model.identity(), Calibration(STEP, STEP, 2, 0, 1)))


def ranges_in(directory):
    paths = [path for kind in ("segment", "cell") for path in directory.glob(f"*/entries/{kind}/*")]
    return {path: parse(memoryview(path.read_bytes())) for path in paths}


def packed_count(directory):
    return sum(is_packed(payload) for _, payload in ranges_in(directory).values())


def import_packed(path, tmp_path, settings=None):
    """Give the default directory a packed pin of `TEXT`."""
    llm = cached(path, settings, cache_dir=tmp_path / "source")
    llm.kv.warm(TEXT, pin="text")
    set_step(llm)
    llm.kv.export_pin("text", tmp_path / "packed", pack=True)
    llamakv.CacheDirectory().import_pin(tmp_path / "packed")
    return llm


def stored_lengths(path, texts):
    llm = cached(path, read_only=True)
    return [llm.kv.explain(text + "!").disk_tokens for text in texts]


def export_version(path):
    with zipfile.ZipFile(path) as archive:
        return decode_document(archive.read("llamakv-pin.json"))["version"]


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("flash_attn", [True, False])
@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "qwen35"])
def test_a_packed_export_is_smaller_and_gives_nearly_the_same_logits(models, tmp_path, cache_dir, family, flash_attn):
    settings = SMALL_WINDOW | {"flash_attn": flash_attn}
    import_packed(models[family], tmp_path, settings).kv.export_pin("text", tmp_path / "whole")
    assert [export_version(tmp_path / name) for name in ("whole", "packed")] == [1, 2]
    sizes = [sum(len(each) for _, each in ranges_in(root).values()) for root in (tmp_path / "source", cache_dir)]
    assert sizes[0] > 1.8 * sizes[1]
    expected = fresh_logits(plain(models[family], **settings), TEXT + "?")
    for reader_has_flash in (True, False):
        llm = cached(models[family], SMALL_WINDOW | {"flash_attn": reader_has_flash}, read_only=True)
        assert 0 < gap(first_logits(llm, TEXT + "?"), expected) < WITHIN
        assert llm.kv.last.disk_tokens == len(TEXT)
    assert llm.kv.verify().problems == []
    assert max(prefix.end for prefix in llamakv.CacheDirectory().ls()) == len(TEXT)


@pytest.mark.parametrize("family", ["dense", "swa"])
@pytest.mark.parametrize("is_beyond_limit", [False, True])
def test_an_engine_unpacks_on_the_fetching_thread(models, tmp_path, cache_dir, monkeypatch, family, is_beyond_limit):
    import_packed(models[family], tmp_path, SMALL_WINDOW)
    threads, spy = [], LogitSpy()
    monkeypatch.setattr(restore, "unpack", lambda each: threads.append(threading.current_thread().name) or unpack(each))
    if is_beyond_limit:
        monkeypatch.setattr(restore, "_MOST_FETCHED_BYTES", 1)
    engine = Stepper(cached(models[family], SMALL_WINDOW, ram_bytes=0))
    engine.add(prompt="Go on", max_tokens=20)
    engine.step()
    request = engine.add(prompt=TEXT + "?", max_tokens=1, logits_processor=[spy])
    engine.finish()
    assert engine.ending(request).stats.disk_tokens == len(TEXT)
    assert threads.count("llamakv-fetcher") == (1 if is_beyond_limit else packed_count(cache_dir))
    assert gap(spy.seen[0], fresh_logits(plain(models[family]), TEXT + "?")) < WITHIN


@pytest.mark.parametrize("flash_attn", [True, False])
@pytest.mark.parametrize(("ggml_type", "numpy_type"), [(0, "float32"), (1, "float16"), (30, "bfloat16")])
def test_each_number_is_within_half_a_step_and_all_else_is_kept(models, ggml_type, numpy_type, flash_attn):
    state, family = saved(models["dense"], type_k=ggml_type, type_v=ggml_type, flash_attn=flash_attn)
    restored = unpack(pack(state, family, 0, 0.2, 0.4))
    for tensor, positions in float_tensors(state, family):
        before, after = (tensor.bits(each).view(numpy_type).astype(float) for each in (state, restored))
        assert (before == after)[positions < 4].all()
        step = (0.2 if tensor.is_key else 0.4) * np.sqrt(before.var(axis=0).mean())
        assert 0.4 * step < np.abs(before - after).max() < 0.7 * step + np.abs(before).max() / 128
        tensor.bits(restored)[:] = tensor.bits(state)
    assert restored == state


def test_a_large_state_unpacks_alike_on_two_threads(models, monkeypatch):
    packed = pack(*saved(models["dense"]), 0, STEP, STEP)
    alone = bytes(unpack(packed))
    monkeypatch.setattr("llamakv.cache.prefix.packing._TWO_THREADS_FROM_BYTES", 0)
    monkeypatch.setattr("llamakv.cache.prefix.quantize._CHUNK_NUMBERS", 1000)
    assert unpack(packed) == alone
    monkeypatch.setattr(packing, "_MOST_STACKED_NUMBERS", 0)
    assert unpack(packed) == alone


def test_what_cannot_be_packed_stays_as_it_is(models):
    state, family = saved(models["dense"])
    quantized, _ = saved(models["dense"], type_k=Q8_0, type_v=Q8_0, flash_attn=True)
    for payload in (quantized, state + b"\0", state[:-1], b"", saved(models["dense"], 5)[0]):
        assert pack(payload, family, 0, STEP, STEP) is payload
    assert pack(state, "prompt scores", 0, STEP, STEP) is state
    broken = bytearray(state)
    tensor, _ = float_tensors(broken, family)[0]
    tensor.bits(broken).view(np.float16)[10, :2] = np.nan, np.inf
    assert (tensor.bits(unpack(pack(broken, family, 0, STEP, STEP))) == tensor.bits(broken)).all()


def test_kv_that_was_unpacked_and_saved_again_is_not_rounded_again(models):
    state, family = saved(models["dense"])
    packed = pack(state, family, 0, STEP, STEP)
    unpacked = unpack(packed)
    assert pack(packed, family, 0, 0.3, 0.3) is packed
    assert pack(unpacked, family, 0, 0.3, 0.3) is unpacked

    llm = plain(models["dense"])
    memory = SoleMemory(llm.ctx, family_of(llm))
    assert memory.import_range(unpacked, 0, 60)
    llm.n_tokens = 60
    llm.eval(random_tokens(2, 196))
    merged = pack(memory.export_range(0, 256), family, 0, 0.3, 0.3)
    assert is_packed(merged)
    twice = unpack(merged)
    for (old, _), (new, positions) in zip(float_tensors(unpacked, family), float_tensors(twice, family), strict=True):
        assert (new.bits(twice)[positions < 60] == old.bits(unpacked)).all()


@pytest.mark.parametrize("new_end", [2, 5, 41])
@pytest.mark.parametrize(("family", "flash_attn"), [("dense", True), ("swa", False), ("lfm2", False)])
def test_a_cut_keeps_the_other_cells_to_the_bit(models, family, flash_attn, new_end):
    state, name = saved(models[family], flash_attn=flash_attn)
    packed = pack(state, name, 0, STEP, STEP)
    (shorter,) = cut_packed(packed, name, 0, 60, new_end)
    assert len(shorter) < len(packed)
    expected = b"".join(array.tobytes() for array in cut_range(unpack(packed), name, 0, 60, new_end))
    assert unpack(shorter.tobytes()) == expected


def test_forget_cuts_a_packed_entry(models, tmp_path, cache_dir):
    import_packed(models["dense"], tmp_path)
    llamakv.CacheDirectory().forget(TEXT[400:430])
    assert packed_count(cache_dir) == 2
    llm = cached(models["dense"])
    assert_right(llm, plain(models["dense"]), TEXT, WITHIN)
    assert 390 <= llm.kv.last.disk_tokens <= 400
    assert llm.kv.verify().problems == []


def test_any_changed_or_missing_byte_is_noticed_and_llama_cpp_refuses_packed_bytes(models):
    state, family = saved(models["dense"])
    packed = pack(state, family, 0, STEP, STEP)
    for place in [*range(12, 80), *range(80, len(packed), 499)]:
        for damaged in (packed[:place], packed[:place] + bytes([packed[place] ^ 1]) + packed[place + 1 :]):
            with pytest.raises(DamagedError):
                unpack(damaged)
    # A release that knows nothing of packing does just these two things with a payload.
    llm = plain(models["dense"])
    assert not SoleMemory(llm.ctx, family_of(llm)).import_range(packed, 0, 60)
    assert cut_range(packed, family, 0, 60, 30) is None


def test_an_unknown_version_is_a_miss(models, tmp_path, cache_dir):
    import_packed(models["dense"], tmp_path)
    for path, (record, payload) in ranges_in(cache_dir).items():
        newer = bytes(payload[:12]) + b"\2" + bytes(payload[13:])
        path.write_bytes(encode_header(record, newer) + newer)
    llm = cached(models["dense"])
    assert "packed in format 2" in llm.kv.verify().problems[0]
    assert_right(llm, plain(models["dense"]), TEXT + "?")
    assert llm.kv.last.cached_tokens == 0


@pytest.mark.parametrize(
    ("family", "llama", "options", "reason"),
    [
        ("dense", {}, {"exact": True}, "exact mode"),
        ("mamba", {}, {}, "no KV for each token"),
        ("dense", {"type_k": Q8_0, "type_v": Q8_0, "flash_attn": True}, {}, "quantized already"),
    ],
)
def test_some_identities_are_never_packed(models, tmp_path, family, llama, options, reason):
    llm = cached(models[family], llama, **options)
    llm.kv.warm(TEXT[:300], pin="text")
    set_step(llm)
    (packer,) = llm.kv.export_pin("text", tmp_path / "pin", pack=True)
    assert reason in packer.description
    assert export_version(tmp_path / "pin") == 1


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_calibration_takes_the_coarsest_step_that_is_allowed(models, monkeypatch, family):
    trials, real = {}, LossProbe.try_steps
    monkeypatch.setattr(LossProbe, "try_steps", lambda probe, *steps: trials.setdefault(steps, real(probe, *steps)))
    monkeypatch.setattr(calibration, "STEPS", (0.02, 0.05, 0.2, 0.5, 1, 2, 4))
    with closing(load_model(ModelSettings(models[family], threads=1), CacheSettings())) as model:
        chosen = calibration.calibrate(model)
    key_loss, value_loss = (trials.pop(steps).loss for steps in ((4, 0.02), (0.02, 4)))
    assert (chosen.key_step < chosen.value_step) == (key_loss > value_loss)
    assert trials[chosen.key_step, chosen.value_step] == (chosen.ratio, chosen.loss)
    next_coarser = min(steps for steps in trials if steps[0] > chosen.key_step)
    assert 0 < chosen.loss <= chosen.allowed_loss < trials[next_coarser].loss
    assert chosen.allowed_loss == 0.002


def test_a_model_that_loses_too_much_is_not_packed(models, tmp_path, monkeypatch):
    monkeypatch.setattr(LossProbe, "try_steps", lambda probe, *steps: PackingTrial(3, 0.5))
    cached(models["dense"]).kv.warm(TEXT, pin="text")
    assert "even the finest step" in run("export", "text", tmp_path / "pin", "--pack", "-m", models["dense"])
    assert export_version(tmp_path / "pin") == 1


def test_export_finds_the_model_or_asks_for_it_and_measures_once(models, tmp_path, decoded):
    model = shutil.copy(models["dense"], tmp_path / "mine.gguf")
    (tmp_path / "text.txt").write_text(TEXT)
    run("warm", "-m", model, "-t", 1, "-f", tmp_path / "text.txt", "--pin", "text")
    run("export", "text", tmp_path / "whole")
    assert "mine.gguf packs" in run("export", "text", tmp_path / "first", "--pack")
    run("clear")
    decoded.take()
    assert "mean KL" in run("export", "text", tmp_path / "second", "--pack")
    assert decoded.take() == 0

    other = ("--cache-dir", tmp_path / "other")
    run("import", tmp_path / "whole", *other)
    export = ("export", "text", tmp_path / "third", "--pack", *other)
    assert "give that model with -m" in run(*export, status=1)
    assert "differs" in run(*export, "-m", models["swa"], status=1)
    run(*export, "-m", model)
    assert export_version(tmp_path / "third") == 2


@pytest.mark.parametrize("packs", [True, False])
def test_a_full_directory_packs_cold_entries_before_it_evicts(models, cache_dir, packs):
    llm, reference = cached(models["dense"], ram_bytes=0), plain(models["dense"])
    llm.kv.warm(TEXT, pin="text")
    pinned, pin_bytes = ranges_in(cache_dir), sum(path.stat().st_size for path in ranges_in(cache_dir))
    set_step(llm)
    budget = llm.kv.stats().disk.used_bytes + 4 * pin_bytes
    run("budget", "--disk", budget, "--pack", "on" if packs else "off")
    assert json.loads(run("budget", "--json"))["pack"] is packs
    texts = [f"{seed}{random_text(seed, 599)}" for seed in range(1, 6)]
    for text in texts:
        llm.kv.warm(text)
        llm.kv.flush()
        assert disk_use(cache_dir) <= budget
    assert (stored_lengths(models["dense"], texts) == [600] * 5) is packs
    assert (packed_count(cache_dir) > 0) is packs
    assert pinned.items() <= ranges_in(cache_dir).items()
    assert_right(cached(models["dense"], read_only=True), reference, texts[-1] + "?")  # The newest has not been packed.
    assert_right(llm, reference, texts[0] + "?", WITHIN)
    llm.kv.flush()
    assert llm.kv.verify().problems == []


def test_lowering_the_budget_packs_the_cold_entries_of_a_measured_model(models, cache_dir):
    llm = cached(models["dense"], ram_bytes=0)
    texts = [f"{seed}{random_text(seed, 599)}" for seed in range(6)]
    for text in [texts[0]] * 3 + texts[1:]:
        first_logits(llm, text + "?")
    llm.kv.flush()
    assert "give that model with -m" in run("budget", "--pack", "on")
    smaller = int(0.75 * llm.kv.stats().disk.used_bytes)
    assert "mean KL" in run("budget", "--pack", "on", "-m", models["dense"], "--disk", smaller)
    assert disk_use(cache_dir) <= smaller
    assert stored_lengths(models["dense"], texts) == [600] * 6
    hot = [payload for record, payload in ranges_in(cache_dir).values() if ord("0") in record.note[8:24:8]]
    assert hot
    assert not any(map(is_packed, hot))


@pytest.mark.parametrize(("fstype", "is_mapped"), [("ext4", True), ("nfs4", False), ("fuse.sshfs", False)])
def test_a_file_on_a_network_file_system_is_read(models, cache_dir, monkeypatch, fstype, is_mapped):
    points = {"/": "ext4", str(cache_dir.resolve()): fstype, str(cache_dir.resolve())[:-1]: "nfs"}
    table = [SimpleNamespace(mountpoint=point, fstype=kind, opts="rw") for point, kind in points.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    monkeypatch.setattr(mounts, "_is_network_device", {})
    writer = cached(models["dense"])
    writer.kv.warm(TEXT)
    writer.kv.flush()
    llm = cached(models["dense"])
    assert_right(llm, plain(models["dense"]), TEXT + "?")
    assert llm.kv.last.disk_tokens == len(TEXT)
    assert {isinstance(map_file(str(path)).obj, mmap.mmap) for path in ranges_in(cache_dir)} == {is_mapped}


def test_a_whole_import_or_pull_replaces_packed_entries(models, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("LLAMAKV_REMOTE_SECRET", "a made-up secret for the tests")
    source = import_packed(models["dense"], tmp_path)
    source.kv.export_pin("text", tmp_path / "whole")
    llamakv.Remote(tmp_path / "remote", tmp_path / "source").push("text")
    llamakv.CacheDirectory(tmp_path / "other").import_pin(tmp_path / "packed")
    assert packed_count(cache_dir) == packed_count(tmp_path / "other") == 3
    llamakv.CacheDirectory().import_pin(tmp_path / "whole")
    llamakv.Remote(tmp_path / "remote", tmp_path / "other").pull("text")
    for directory in (cache_dir, tmp_path / "other"):
        llm = cached(models["dense"], cache_dir=directory)
        assert_right(llm, plain(models["dense"]), TEXT + "?")
        assert (llm.kv.last.disk_tokens, llm.kv.verify().problems) == (600, [])


def test_rounded_cells_at_full_size_never_reach_a_remote_as_whole(models, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAKV_REMOTE_SECRET", "a made-up secret for the tests")
    import_packed(models["dense"], tmp_path)
    llamakv.Remote(tmp_path / "remote").push("text")
    with closing(cached(models["dense"], remote=tmp_path / "remote", remote_write=True)) as llm:
        llm(TEXT[:20] + "Y" + random_text(6, 300), max_tokens=1)
    assert {path.name for path in (tmp_path / "remote/v1").iterdir() if path.is_dir()} == {"packed", "pins"}


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
@pytest.mark.parametrize("mine", [TEXT, TEXT[:300], TEXT[:20] + "X" + TEXT[:400]], ids=["same", "start", "branch"])
@pytest.mark.one_in(2)
def test_a_pin_is_whole_though_its_prompt_was_packed(models, tmp_path, cache_dir, decoded, caplog, family, mine):
    import_packed(models[family], tmp_path, SMALL_WINDOW)
    llm, reference = cached(models[family], SMALL_WINDOW), plain(models[family], **SMALL_WINDOW)
    llm.kv.warm(mine)  # What this adds was computed from rounded cells.
    llm.kv.warm(mine, pin="mine")
    decoded.take()
    assert llm.kv.warm(mine, pin="mine").cached_tokens == len(mine)
    assert decoded.take() <= 2  # The size of the state is measured on two tokens.
    assert "mine" not in llm.kv.stats().packed_pins
    llm.kv.export_pin("mine", tmp_path / "mine")
    llamakv.CacheDirectory(tmp_path / "other").import_pin(tmp_path / "mine")
    assert not any(has_loss(each, llm.kv._model.family.name) for _, each in ranges_in(tmp_path / "other").values())
    for directory in (cache_dir, tmp_path / "other"):
        reader = cached(models[family], SMALL_WINDOW, cache_dir=directory, read_only=True)
        # In its last block, a pin that ends within another's packed entry still shares that.
        is_sharing = directory == cache_dir and mine == TEXT[:300]
        assert_right(reader, reference, mine + "?", WITHIN if is_sharing else tolerance(family))
        assert reader.kv.last.disk_tokens == len(mine)
    reader = cached(models[family], SMALL_WINDOW, read_only=True)
    assert_right(reader, reference, TEXT + "?", WITHIN)
    assert (reader.kv.last.disk_tokens, llm.kv.verify().problems, caplog.text) == (len(TEXT), [], "")


def test_a_pin_that_shares_a_few_tokens_leaves_a_packed_pin_as_it_is(models, tmp_path, cache_dir):
    import_packed(models["dense"], tmp_path)
    llm, before = cached(models["dense"]), packed_count(cache_dir)
    llm.kv.warm(TEXT[:20] + "X", pin="mine")
    assert (packed_count(cache_dir), llm.kv.stats().packed_pins) == (before, ["text"])


def test_a_pin_is_whole_also_where_a_lost_block_hid_packed_ones(models, tmp_path, cache_dir):
    import_packed(models["dense"], tmp_path)
    llm = cached(models["dense"])
    store = llm.kv._model.store
    first = next(key for key in current_pins(store)["text"].chains[0] if key.startswith("segment"))
    Path(store.layout.entry(first)).unlink()
    llm.kv.warm(TEXT, pin="mine")
    assert_right(cached(models["dense"], read_only=True), plain(models["dense"]), TEXT + "?", tolerance("dense"))


def test_a_packed_pin_is_marked_and_stays_packed_until_it_is_warmed_anew(models, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("LLAMAKV_REMOTE_SECRET", "a made-up secret for the tests")
    model, remote = ("-m", models["dense"], "-t", 1), ("--remote", tmp_path / "remote")
    warm = ("warm", *model, "--system", TEXT, "--pin", "text")
    run(*warm, "--cache-dir", tmp_path / "source")
    run("push", "text", "--pack", *remote, "--cache-dir", tmp_path / "source")
    run("pull", "text", *remote)
    assert "up to date" in run("warm", "--pins", *model)
    assert ("Packed     3 of those entries" in run("stats"), ", packed\n" in run("stats")) == (True, True)
    assert "  packed  " in run("ls")
    assert ", 4 already stored" in run(*warm)
    assert (packed_count(cache_dir), "acked" in run("ls") + run("stats").partition("\n")[2]) == (0, False)
    assert ", 0 already stored" in run(*warm, *remote, "--cache-dir", tmp_path / "third")


@pytest.mark.parametrize("by_command", [True, False])
def test_a_lower_budget_packs_while_others_may_write(models, cache_dir, monkeypatch, by_command):
    llm = cached(models["dense"], ram_bytes=0)
    texts = [f"{seed}{random_text(seed, 599)}" for seed in range(4)]
    for text in texts:
        llm.kv.warm(text)
    set_step(llm)
    llm.kv.set_packing(True)
    smaller, was_locked = int(0.75 * llm.kv.stats().disk.used_bytes), []
    monkeypatch.setattr(packing, "pack", lambda *each: was_locked.append(is_in_transaction()) or pack(*each))
    if by_command:
        run("budget", "--disk", smaller)
    else:
        cached(models["dense"], disk_bytes=smaller).kv.flush()
    assert (set(was_locked), disk_use(cache_dir) <= smaller) == ({False}, True)
    assert stored_lengths(models["dense"], texts) == [600] * 4


def test_a_running_process_packs_a_model_that_is_calibrated_later(models, cache_dir):
    llm = cached(models["dense"], ram_bytes=0)
    for seed in range(4):
        llm.kv.warm(f"{seed}{random_text(seed, 599)}")
    llm.kv.set_packing(True)
    llm.kv.budget(disk_bytes=int(0.95 * llm.kv.stats().disk.used_bytes))
    before = ranges_in(cache_dir).keys()
    set_step(cached(models["dense"]))
    llm.kv.budget(disk_bytes=int(0.9 * llm.kv.stats().disk.used_bytes))
    assert ranges_in(cache_dir).keys() == before


def test_a_new_prompt_stays_whole_when_all_older_ones_are_packed(models, cache_dir):
    llm = cached(models["dense"], ram_bytes=0)
    llm.kv.warm(TEXT)
    set_step(llm)
    run("budget", "--disk", 4 * llm.kv.stats().disk.used_bytes, "--pack", "on")
    for seed in range(1, 25):
        before = ranges_in(cache_dir).keys()
        llm.kv.warm(f"{chr(64 + seed)}{random_text(seed, 599)}")
        llm.kv.flush()
        assert not any(is_packed(payload) for path, (_, payload) in ranges_in(cache_dir).items() if path not in before)
    assert packed_count(cache_dir) > 3


def test_a_pin_looks_for_rounded_cells_in_each_entry_once(models, monkeypatch):
    llm, looks = cached(models["dense"], ram_bytes=0), []
    llm.kv.warm(TEXT[:512])
    llm.kv.flush()
    monkeypatch.setattr("llamakv.cache.prefix.renewal.first_rounded", lambda payload, family: looks.append(family))
    llm.kv.warm(TEXT, pin="text")
    assert len(looks) == 3
