"""Random arrivals, cancellations and shared prefixes in a tight context."""

from collections import Counter

import pytest

from llamakv.engine.scheduler import Scheduler
from tests.helpers.support import tolerance
from tests.helpers.traffic import run_traffic
from tests.tiny import FAMILIES

NO_TIERS = {"ram_bytes": 0, "disk_bytes": 0}


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("family", [*FAMILIES, "lfm2-swa", "mrope"])
def test_every_row_of_logits_matches_a_plain_decode(models, adapters, family, long_mode, tmp_path, monkeypatch, caplog):
    seen, requeue = Counter(), Scheduler._requeue
    monkeypatch.setattr(Scheduler, "_requeue", lambda *arguments: (seen.update(["preempted"]), requeue(*arguments)))
    for seed in range(48 if long_mode else 4):
        llama = {"flash_attn": seed % 2 == 0, "swa_full": seed % 3 == 1}
        tiers = [{}, {"ram_bytes": 0}, NO_TIERS, {"ram_bytes": "1MB", "disk_bytes": 0}][seed // 2 % 2 + seed % 2 * 2]
        traffic = run_traffic(
            models[family],
            seed=seed,
            requests=20,
            llama=llama,
            adapters=adapters.values() if family == "dense" and seed % 4 == 2 else (),
            cache_dir=tmp_path / str(seed),
            **tiers,
        )
        assert traffic.worst_gap <= tolerance(family), seed
        seen += traffic.seen
    print(dict(seen))
    assert all(seen[kind] for kind in ("length", "cancelled", "cancelled before its reply", "live", "stored"))
    # Recurrent state takes no cells, and unfamiliar memory runs one request at a time.
    assert bool(seen["preempted"]) == (family not in ("mamba", "lfm2-swa"))
    assert bool(seen["accepted"]) == bool(seen["rejected"]) == (family not in ("mamba", "lfm2-swa"))
    assert not caplog.records


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("family", ["lfm2", "qwen35"])
def test_a_hybrid_takes_back_its_own_draft_beside_others(models, family, tmp_path):
    """With this seed, one reply would draft less than the two whose recurrent states lie on either side of its own."""
    traffic = run_traffic(models[family], seed=16, requests=20, llama={"flash_attn": True}, cache_dir=tmp_path)
    assert traffic.seen["rejected"]
    assert traffic.worst_gap <= tolerance(family)


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("family", FAMILIES)
def test_in_exact_mode_every_row_is_identical(models, adapters, family, long_mode, tmp_path):
    seen = Counter()
    for seed in range(24 if long_mode else 2):
        tiers = [{"ram_bytes": 0}, {"ram_bytes": "1MB", "disk_bytes": 0}, {}, NO_TIERS][seed % 4]
        traffic = run_traffic(
            models[family],
            seed=seed,
            requests=20 if long_mode or family in ("dense", "swa") else 5,
            adapters=adapters.values() if family == "dense" and seed % 2 else (),
            exact=True,
            cache_dir=tmp_path / str(seed),
            **tiers,
        )
        assert traffic.worst_gap == 0, seed
        seen += traffic.seen
    assert all(seen[kind] for kind in ("length", "stored", "rows of logits"))
    assert bool(seen["accepted"]) == bool(seen["rejected"]) == (family in ("dense", "swa"))
