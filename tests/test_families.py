import llama_cpp
import pytest

from llamakv.engine import family as family_module
from llamakv.engine.memory import ContextMemory
from llamakv.wrapper.llama import session_of
from tests.support import assert_right, cached, chat_messages, disk_use, plain, random_text, random_tokens, tolerance
from tests.workload import run_workload

Q8 = {"flash_attn": True, "type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q8_0}
Q4 = {"flash_attn": True, "type_k": llama_cpp.GGML_TYPE_Q4_0, "type_v": llama_cpp.GGML_TYPE_Q4_0}
SMALL_WINDOW = {"swa_full": False, "n_ubatch": 64}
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
    assert session_of(cached(models[family], llama)).family.name == kind
    outcome = run_workload(models[family], decoded, seed=1, steps=400 if long_mode else 50, llama=llama)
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
    outcome = run_workload(models["swa"], decoded, seed=1, steps=50, llama=SMALL_WINDOW)
    assert outcome.worst_gap > tolerance("swa")
