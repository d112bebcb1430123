"""Pins, and moving them between directories."""

import random
import zipfile

import pytest

import llamakv
from llamakv.cache.store.layout import decode_document, encode_document
from tests.cache.test_faults import snapshot
from tests.helpers.support import (
    assert_right,
    cached,
    chat_messages,
    disk_use,
    first_logits,
    plain,
    random_text,
    tolerance,
)

HANDBOOK = random_text(0, 700)
QUESTION = chat_messages(HANDBOOK, "Leave?")
SMALL_WINDOW = {"swa_full": False, "n_ubatch": 64}


def push_traffic(llm, num_bytes):
    seed = 100
    while llm.kv._model.store.transact(lambda transaction: transaction.index.totals.clock) < num_bytes:
        seed += 1
        # Used twice, so that it competes as well as traffic can.
        for ending in "ab":
            first_logits(llm, chat_messages(random_text(seed, 900), ending))


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "mamba", "lfm2-swa"])
@pytest.mark.one_in(2)
def test_a_pin_survives_traffic_then_export_and_import(models, tmp_path, cache_dir, long_mode, family):
    budget, reference = 3_000_000, plain(models[family], **SMALL_WINDOW)
    llm = cached(models[family], SMALL_WINDOW, ram_bytes=0, disk_bytes=budget)
    first_logits(llm, chat_messages(HANDBOOK[:100] + "a secret of another prompt", "hi"))
    first_logits(llm, chat_messages(HANDBOOK, "a secret question"))
    llm.kv.warm(chat_messages(HANDBOOK), pin="handbook")
    push_traffic(llm, (10 if long_mode else 2) * budget)
    assert disk_use(cache_dir) <= budget
    llm.kv.clear()
    llm.kv.export_pin("handbook", tmp_path / "pin")
    assert b"".join(bytes([byte, 0, 0, 0, 0, 0, 0, 0]) for byte in b"secret") not in (tmp_path / "pin").read_bytes()
    assert b"secret" not in (tmp_path / "pin").read_bytes()

    # The other directory holds prompts under the same keys: one that leaves early, and one that goes further.
    other = cached(models[family], SMALL_WINDOW, cache_dir=tmp_path / "other")
    first_logits(other, chat_messages(HANDBOOK[:50] + "x" * 300, "hi"))
    first_logits(other, chat_messages(HANDBOOK[:300] + "y" * 300, "hi"))
    for _ in range(2):
        assert other.kv.import_pin(tmp_path / "pin") == "handbook"
    other.kv.clear()
    other.kv.export_pin("handbook", tmp_path / "again")
    llamakv.CacheDirectory(tmp_path / "third").import_pin(tmp_path / "again")
    for directory in (cache_dir, tmp_path / "other", tmp_path / "third"):
        user = cached(models[family], SMALL_WINDOW, cache_dir=directory, read_only=True)
        assert_right(user, reference, QUESTION, tolerance(family))
        print(f"{family}: {user.kv.last.disk_tokens} of {user.kv.last.prompt_tokens}")
        assert user.kv.last.disk_tokens >= 0.95 * user.kv.last.prompt_tokens
        assert llamakv.CacheDirectory(directory).verify().problems == []


def test_a_pin_collects_prefixes_and_can_be_removed(models):
    llm, texts = cached(models["dense"]), [random_text(seed, 300) for seed in range(2)]
    for text in texts:
        llm.kv.warm(text, pin="both", add=True)
    llm.kv.clear()
    assert [llm.kv.explain(text + "?").disk_tokens for text in texts] == [300, 300]
    llm.kv.unpin("both")
    llm.kv.clear()
    assert (llm.kv.stats().pins, llm.kv.stats().disk.entries) == ({}, 0)
    with pytest.raises(llamakv.LlamaKVError, match="no pin named 'both'"):
        llm.kv.unpin("both")


def test_a_pin_that_cannot_fit_is_refused_before_any_work_or_loss(models, decoded):
    llm = cached(models["dense"], disk_bytes="700kB")
    llm.kv.warm(random_text(1, 500), pin="first")
    llm.kv.warm(random_text(2, 100))
    before = llm.kv.ls()
    decoded.take()
    with pytest.raises(
        llamakv.LlamaKVError, match=r"needs [\d.]+ kB .* budget is 700.0 kB, of which pins take [\d.]+ kB"
    ):
        llm.kv.warm(random_text(3, 900), pin="second")
    assert decoded.take() <= 2
    assert llm.kv.ls() == before
    assert llm.kv.warm(random_text(1, 500), pin="same again").cached_tokens == 500


@pytest.mark.parametrize("settings", [{"disk_bytes": 0}, {"read_only": True}])
def test_a_pin_needs_a_disk(models, settings):
    with pytest.raises(llamakv.LlamaKVError, match="off or read-only"):
        cached(models["dense"], **settings).kv.warm("text", pin="p")


@pytest.mark.parametrize("name", ["../up", "Ünï çode", "CON", "a/b"])
def test_pin_names_are_free_text(models, name):
    llm = cached(models["dense"])
    llm.kv.warm("text", pin=name)
    assert list(llm.kv.stats().pins) == [name]


@pytest.fixture
def export(models, tmp_path):
    llm = cached(models["lfm2"], cache_dir=tmp_path / "source")
    llm.kv.warm(HANDBOOK[:300], pin="p")
    llm.kv.export_pin("p", tmp_path / "pin")
    return tmp_path / "pin"


def test_an_import_replaces_the_entries_that_are_damaged_here(models, export, cache_dir):
    directory = llamakv.CacheDirectory()
    directory.import_pin(export)
    for path in [*cache_dir.glob("*/entries/segment/*"), *cache_dir.glob("*/entries/checkpoint/*")]:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    directory.import_pin(export)
    assert directory.verify().problems == []
    llm = cached(models["lfm2"])
    assert_right(llm, plain(models["lfm2"]), HANDBOOK[:300] + "?")
    assert llm.kv.last.disk_tokens == 300


def test_a_damaged_export_changes_nothing(models, export, cache_dir):
    llm = cached(models["lfm2"])
    first_logits(llm, "something")
    llm.close()
    rng, sound, before = random.Random(0), export.read_bytes(), snapshot(cache_dir)
    flipped = (
        sound[:at] + bytes([sound[at] ^ 255]) + sound[at + 1 :] for at in rng.sample(range(9000, len(sound) - 9000), 30)
    )
    for damaged in (b"", b"text", sound[: len(sound) // 2], sound[:-30], bytes(len(sound)), *flipped):
        export.write_bytes(damaged)
        with pytest.raises(llamakv.LlamaKVError, match="damaged"):
            llamakv.CacheDirectory().import_pin(export)
    assert snapshot(cache_dir) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=3), "upgrade llamakv"),
        (lambda manifest: manifest["pin"]["keys"].append("../../outside"), "damaged"),
        (lambda manifest: manifest["pin"]["chains"][0].pop(2), "damaged"),
        (lambda manifest: manifest.pop("pin"), "damaged"),
    ],
)
def test_an_export_with_a_wrong_manifest_is_refused(export, cache_dir, tmp_path, change, message):
    with zipfile.ZipFile(export) as source, zipfile.ZipFile(tmp_path / "changed", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith(".json"):
                change(manifest := decode_document(data))
                data = encode_document(manifest)
            target.writestr(name, data)
    with pytest.raises(llamakv.LlamaKVError, match=message):
        llamakv.CacheDirectory().import_pin(tmp_path / "changed")
    assert not cache_dir.exists()


def test_an_import_that_cannot_fit_is_refused(export):
    directory = llamakv.CacheDirectory()
    directory.budget(disk_bytes="150kB")
    with pytest.raises(llamakv.LlamaKVError, match="does not fit"):
        directory.import_pin(export)
    assert directory.stats().disk.entries == 0
