import llama_cpp
import pytest

from llamakv.cache.prefix import restore as restoring
from llamakv.llamacpp.memory import ContextMemory, SoleMemory
from llamakv.wrapper.llama import model_of
from tests.helpers.support import (
    assert_right,
    cached,
    chat_messages,
    first_logits,
    fresh_logits,
    gap,
    plain,
    random_text,
    random_tokens,
    tolerance,
)
from tests.helpers.workload import run_workload

Q8 = {"flash_attn": True, "type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q8_0}
Q4 = {"flash_attn": True, "type_k": llama_cpp.GGML_TYPE_Q4_0, "type_v": llama_cpp.GGML_TYPE_Q4_0}
SMALL_WINDOW = {"swa_full": False, "n_ubatch": 64}
# It takes the workload this long to rewind past a sliding window.
WINDOW_STEPS = 50
CASES = [
    ("dense", {}, "dense"),
    ("dense", {"flash_attn": True}, "dense"),
    ("dense", {"embedding": True}, "dense"),
    ("mrope", {}, "dense"),
    ("swa", {"swa_full": True}, "window"),
    ("swa", {"swa_full": False}, "window"),
    ("swa", SMALL_WINDOW, "window"),
    ("lfm2", {}, "hybrid"),
    ("qwen35", {"embedding": True}, "hybrid"),
    ("qwen35", {"flash_attn": True}, "hybrid"),
    ("mamba", {}, "recurrent"),
    ("lfm2-swa", {}, "snapshot"),
]


@pytest.mark.parametrize(("family", "llama", "kind"), CASES, ids=str)
def test_random_workload_is_right_and_reuses(models, decoded, long_mode, family, llama, kind):
    assert model_of(cached(models[family], llama)).family.name == kind
    steps = WINDOW_STEPS if kind == "window" else 28  # By then, each kind of move has been made.
    outcome = run_workload(models[family], decoded, seed=1, steps=400 if long_mode else steps, llama=llama)
    print(f"{family} {llama}: reuse {outcome.reuse:.3f}, worst gap {outcome.worst_gap:.6f}")
    assert outcome.worst_gap <= tolerance(family)
    assert outcome.reported_tokens == outcome.decoded_tokens
    assert outcome.reuse >= (0.9 if kind == "dense" else 0.7)


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
@pytest.mark.parametrize("budgets", [{"ram_bytes": 0, "disk_bytes": "700kB"}, {"ram_bytes": "500kB", "disk_bytes": 0}])
def test_random_workload_is_right_under_eviction(models, decoded, family, budgets):
    llama = SMALL_WINDOW if family == "swa" else {}
    outcome = run_workload(models[family], decoded, seed=2, steps=25, llama=llama, reply_tokens=40, **budgets)
    assert outcome.worst_gap <= tolerance(family)
    assert outcome.reported_tokens == outcome.decoded_tokens


def test_workload_fails_without_the_window_guard(models, decoded, monkeypatch):
    monkeypatch.setattr(ContextMemory, "can_rewind", lambda self, position: True)
    outcome = run_workload(models["swa"], decoded, seed=1, steps=WINDOW_STEPS, llama=SMALL_WINDOW)
    assert outcome.worst_gap > tolerance("swa")


@pytest.mark.parametrize("family", ["lfm2", "qwen35", "mamba"])
def test_workload_fails_without_the_checkpoint_restore(models, decoded, monkeypatch, family):
    monkeypatch.setattr(ContextMemory, "import_checkpoint", lambda self, payload: True)
    # The position check alone would turn the missing state into a miss, so it goes too.
    monkeypatch.setattr("llamakv.cache.prefix.cache.restore", restoring._restore)
    assert run_workload(models[family], decoded, seed=1, steps=15).worst_gap > tolerance(family)


@pytest.mark.parametrize("family", ["dense", "swa", "lfm2", "qwen35", "mamba"])
@pytest.mark.parametrize("llama", [{}, Q8, Q4], ids=["f16", "q8_0", "q4_0"])
def test_restored_kv_is_bit_identical(models, family, llama):
    prompt = random_tokens(0, 700)
    first = cached(models[family], llama)
    first.kv.warm(prompt[:600])
    first.kv.flush()
    # Both go on from position 600 with the same batches: one from its own context, one from disk.
    second = cached(models[family], llama)
    with first.kv.private(), second.kv.private():
        assert gap(first_logits(first, prompt), first_logits(second, prompt)) == 0
    assert (first.kv.last.live_tokens, second.kv.last.disk_tokens) == (600, 600)


def test_quantized_kv_is_stored_at_its_quantized_size(models, tmp_path):
    sizes = {}
    for name, llama in {"f16": {"flash_attn": True}, "q8": Q8, "q4": Q4}.items():
        llm = cached(models["dense"], llama, cache_dir=tmp_path / name)
        llm.kv.warm(random_tokens(0, 1000))
        sizes[name] = llm.kv.stats().models[0].disk_bytes
    assert sizes["q8"] / sizes["f16"] == pytest.approx(8.5 / 16, abs=0.05)
    assert sizes["q4"] / sizes["f16"] == pytest.approx(4.5 / 16, abs=0.05)


@pytest.mark.parametrize("family", ["lfm2", "qwen35", "mamba", "lfm2-swa"])
def test_models_that_cannot_rewind_resume_near_the_branch_after_a_restart(models, decoded, family):
    system, reference = random_text(0, 450), plain(models[family])
    history = (random_text(1, 60), random_text(2, 60))
    first = cached(models[family])
    first.create_chat_completion(chat_messages(system, *history, "the last turn, at some length"), max_tokens=5)
    first.close()

    def decoded_for(messages):
        llm = cached(models[family], read_only=True)
        decoded.take()
        logits = first_logits(llm, messages)
        count = decoded.take()
        assert gap(logits, fresh_logits(reference, messages)) <= tolerance(family)
        return count

    def new_message(text):
        return len(f"<user\n{text}>\n<assistant\n")

    assert decoded_for(chat_messages(system, "A new question")) == new_message("A new question")
    assert decoded_for(chat_messages(system, *history, "Edited")) == new_message("Edited")
    assert decoded_for(chat_messages(system, *history, "the last turn, at some length")) == 1


def test_a_point_of_divergence_gets_a_checkpoint(models):
    llm, shared = cached(models["mamba"]), random_tokens(0, 400)
    for ending in (65, 66, 67):
        first_logits(llm, shared + [ending] * 40)
    assert llm.kv.last.cached_tokens == 400


def test_checkpoints_keep_to_half_of_each_budget(models, cache_dir):
    budget = 3_000_000
    llm = cached(models["qwen35"], ram_bytes=budget, disk_bytes=budget)
    for number in range(60):
        llm.create_chat_completion(chat_messages(f"{number} is the system prompt", "And a question"), max_tokens=3)
    llm.kv.flush()
    on_disk = sum(path.stat().st_size for path in cache_dir.glob("store-v1/entries/checkpoint/*"))
    assert 0.4 * budget < on_disk <= 0.5 * budget
    assert 0.4 * budget < model_of(llm).store.ram.index.bytes_used("checkpoint") <= 0.5 * budget


def test_non_causal_attention_runs_uncached(models, cache_dir):
    llama = {"attention_type": llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL}
    llm, reference = cached(models["dense"], llama), plain(models["dense"], **llama)
    assert_right(llm, reference, random_tokens(0, 300), within=0)
    assert llm.kv.last.prompt_tokens == 300
    assert llm.kv.stats().disk.entries == 0


@pytest.mark.parametrize("family", ["dense", "mrope", "swa", "lfm2", "qwen35"])
@pytest.mark.parametrize("llama", [{}, Q8], ids=["f16", "q8_0"])
def test_a_long_sequence_is_saved_without_relabelling_it(models, monkeypatch, family, llama):
    relabel, export, relabelled, exported = SoleMemory._export_by_relabelling, SoleMemory.export_range, [], []

    def compared(memory, start, end):
        exported.append(end)
        payload = export(memory, start, end)
        assert payload == relabel(memory, start, end)
        return payload

    monkeypatch.setattr(SoleMemory, "export_range", compared)
    monkeypatch.setattr(
        SoleMemory, "_export_by_relabelling", lambda *given: (relabelled.append(given[2]), relabel(*given))[1]
    )
    llm = cached(models[family], llama | {"n_ctx": 2048, "swa_full": False})
    llm.kv.warm(random_tokens(0, 2000))
    assert max(relabelled) < 600 < 2000 == max(exported)


@pytest.mark.parametrize("ids", [256, 4])
@pytest.mark.parametrize("family", ["lfm2", "qwen35"])
def test_a_hybrids_prefill_drops_its_spare_labels_together(models, monkeypatch, family, ids):
    drop, drops = SoleMemory._drop_labels, []
    monkeypatch.setattr(SoleMemory, "_drop_labels", lambda memory: (drops.append(memory.length()), drop(memory)))
    monkeypatch.setattr(llama_cpp, "llama_max_parallel_sequences", lambda: ids)
    llm, prompt = cached(models[family], {"n_ctx": 3072}), random_tokens(0, 3000)
    llm.kv.warm(prompt)
    assert sum(800 < length < 3000 for length in drops) == (0 if ids == 256 else 3)
    # A label that stayed would keep its cells when the program empties the sequence.
    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(llm.ctx), 0, -1, -1)
    reference = plain(models[family], n_ctx=3072)
    assert llama_cpp.llama_state_get_size(llm.ctx) == llama_cpp.llama_state_get_size(reference.ctx)
    llm.reset()
    assert_right(llm, reference, [*prompt, 65], tolerance(family))
    assert llm.kv.last.cached_tokens == 3000
