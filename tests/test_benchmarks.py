"""`python -m benchmarks` writes its tables into the page, whatever becomes of single parts."""

import gzip
import json
import subprocess
import sys
from argparse import Namespace
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import PAGE
from benchmarks.chart import draw_first_tokens
from benchmarks.first_token import SIDES
from benchmarks.harness import duration, ratio
from benchmarks.page import read_block, table, write_block
from benchmarks.parts import PARTS, Part
from benchmarks.runner import FAILED, NOT_RUN, run_parts


def page_with(tmp_path, *names):
    page = tmp_path / "page.md"
    page.write_text("".join(f"About {name}.\n<!-- begin {name} -->\nOld.\n<!-- end {name} -->\n" for name in names))
    return page


def options_for(page, only=None):
    return Namespace(page=page, only=only, quick=True, threads=1, gpu_layers=0, patience=2, trace=None)


def test_a_table_replaces_only_its_own_block(tmp_path):
    page = page_with(tmp_path, "drafts", "agent-drafts")
    for cell in ("first", r"\1"):
        write_block(page, "drafts", table(["Side", "Time"], [cell, 2]))
    assert page.read_text() == (
        "About drafts.\n<!-- begin drafts -->\n\n| Side | Time |\n|---|---|\n| \\1 | 2 |\n\n<!-- end drafts -->\n"
        "About agent-drafts.\n<!-- begin agent-drafts -->\nOld.\n<!-- end agent-drafts -->\n"
    )
    with pytest.raises(ValueError, match="begin hit"):
        write_block(page, "hit", "")


def test_the_page_has_a_block_for_each_part():
    assert [name for name in ("machine", *PARTS) if not read_block(PAGE, name)] == []


def test_figures_are_medians_with_their_spread():
    assert [duration([each]) for each in (0.00123, 0.9997, 12.34, 1234)] == ["1.23 ms", "1 s", "12.3 s", "1234 s"]
    assert ratio([3], [2]) == "1.50x"
    assert ratio([2, 9, 4], [2, 3, 2]) == "2.00x (1.00 to 3.00)"
    assert ratio([1, 2, 3, 4, 50], [1] * 5) == "3.00x (2.00 to 4.00)"


HALF_DONE = "tests.test_benchmarks:half_done"


def half_done(bench):
    yield "The first table."
    raise RuntimeError("the second table cannot be made")


def test_a_part_that_fails_or_lacks_an_input_does_not_stop_the_others(tmp_path, capsys):
    page = page_with(tmp_path, "machine", "broken", "lacking")
    parts = {"broken": Part(HALF_DONE, 1, ()), "lacking": Part(HALF_DONE, 1, ("trace",))}
    assert run_parts(parts, options_for(page)) == ["broken"]
    assert read_block(page, "machine").startswith("Measured on")
    assert read_block(page, "broken") == f"The first table.\n\n{FAILED}"
    assert read_block(page, "lacking") == NOT_RUN
    assert "lacking is skipped: it needs --trace" in capsys.readouterr().out


def test_a_part_that_runs_again_elsewhere_names_its_own_machine(tmp_path):
    page = page_with(tmp_path, "machine", "again")
    write_block(page, "machine", "Measured on another machine.")
    run_parts({"again": Part(HALF_DONE, 1, ())}, options_for(page, ["again"]))
    assert read_block(page, "machine") == "Measured on another machine."
    assert read_block(page, "again").startswith("Measured on 2")


def test_the_parts_that_need_no_download_and_no_peer_run(long_mode, models, tmp_path):
    if not long_mode:
        pytest.skip("starts a process for each part; run `make test-long`")
    trace = tmp_path / "trace.jsonl.gz"
    trace.write_bytes(gzip.compress("\n".join(json.dumps({"hash_ids": [0, n]}) for n in range(1, 11)).encode()))
    at_hand = {"small_model": models["dense"], "medium_model": models["dense"], "trace": trace}
    names = [name for name, part in PARTS.items() if set(part.needs) <= set(at_hand)]
    command = [sys.executable, "-m", "benchmarks", "--quick", "--threads", "1", "--output", tmp_path, "--only", *names]
    command += [f"--{name.replace('_', '-')}={path}" for name, path in at_hand.items()]
    before = PAGE.read_bytes()
    subprocess.run(command, cwd=PAGE.parent.parent, check=True)
    assert [name for name in names if "\n|---|" not in read_block(tmp_path / PAGE.name, name)] == []
    assert "| 100 | 45.0% | 45.0% |" in read_block(tmp_path / PAGE.name, "eviction")
    assert PAGE.read_bytes() == before


def test_the_chart_keeps_its_text_as_text(tmp_path):
    draw_first_tokens({side: {125: 1.0, 8000: 2.0 + number} for number, side in enumerate(SIDES)}, tmp_path)
    texts = {element.text for element in ElementTree.parse(tmp_path / "first-token.svg").iterfind(".//{*}text")}
    assert {*SIDES, "125", "8,000"} <= texts
