"""The cores and the memory that a container allows."""

import os

import psutil
import pytest

from llamakv import process

MIB = 2**20
VERSION_2 = {"memory.max": 100 * MIB, "memory.stat": f"anon {30 * MIB}\nfile {60 * MIB}", "cpu.max": "250000 100000"}
VERSION_1 = {
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.stat": f"rss 1\ntotal_cache {60 * MIB}\ntotal_rss {30 * MIB}",
    "cpu/cpu.cfs_quota_us": 250000,
    "cpu/cpu.cfs_period_us": 100000,
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Write these files of a control group, on a machine with 64 cores."""
    monkeypatch.setattr(process, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_a_containers_limits_count_and_its_cached_files_do_not(container, files):
    container(files)
    assert (process.usable_cores(), process.available_memory()) == (3, 70 * MIB)


@pytest.mark.parametrize(
    "files",
    [
        {},
        VERSION_2 | {"memory.max": "max", "cpu.max": "max 100000"},
        VERSION_1 | {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1},
    ],
)
def test_without_limits_the_machines_count(container, files):
    container(files)
    assert process.usable_cores() == 64
    assert 100 * MIB < process.available_memory() <= psutil.virtual_memory().total
