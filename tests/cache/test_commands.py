"""The cache commands and their Python twins."""

import json
import os
import re
import subprocess
import sys
import time

import llama_cpp
import pexpect
import pytest
from click.testing import CliRunner

import llamakv
from llamakv.cache.prefix import record
from llamakv.cache.prefix.match import Segment
from llamakv.cli.main import main
from tests import tiny
from tests.helpers.support import cached, chat_messages, disk_use, first_logits, random_text, run_cli
from tests.helpers.templates import template_source
from tests.tiny.agent import write_agent

HANDBOOK = random_text(0, 400)


def cli(*arguments, stdin="", code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    if code and "verify" not in arguments:
        assert len(result.stderr.splitlines()) == 1
        return result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture
def model(models):
    return ["-m", models["dense"], "-t", 1, "-c", 1024]


def reused_by_chat(*arguments, stdin=""):
    return cli("chat", "-n", 1, "--json", *arguments, stdin=stdin)["usage"]["prompt_tokens_details"]["cached_tokens"]


NO_SYSTEM_ROLE = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.CHATML_TEMPLATE


@pytest.mark.parametrize(("family", "template"), [("dense", None), ("qwen35", None), ("dense", NO_SYSTEM_ROLE)])
def test_warm_computes_what_chat_will_ask(tmp_path, family, template):
    flags = ["-m", tiny.write_model(tmp_path / "m.gguf", family, chat_template=template), "-t", 1, "-c", 1024]
    (tmp_path / "system.txt").write_text(HANDBOOK + "\n")
    (tmp_path / "report.txt").write_bytes(("\r\n" + "A line.\r\n" * 30).encode("utf-16"))
    flags += ["--system-file", tmp_path / "system.txt"]
    (system,) = cli("warm", *flags, "--json")
    assert reused_by_chat(*flags, "Why?") == system["prompt_tokens"] > 400
    (report,) = cli("warm", *flags, tmp_path / "report.txt", "--json")
    assert cli("explain", *flags, "How?", "--json", stdin="A line.\n" * 30)["cached_tokens"] == report["prompt_tokens"]
    assert reused_by_chat(*flags, "How?", stdin="A line.\n" * 30) == report["prompt_tokens"] > 640


def test_warm_computes_what_batch_will_ask(model):
    (system,) = cli("warm", *model, "--system", HANDBOOK, "--json")
    done = run_cli("batch", *model, "--system", HANDBOOK, "-n", 1, input="one question\n")
    assert json.loads(done.stdout)["usage"]["prompt_tokens_details"]["cached_tokens"] == system["prompt_tokens"]


def test_pin_export_import_unpin(model, tmp_path):
    assert "pinned as book" in cli("warm", *model, "--system", HANDBOOK, "--pin", "book")
    cli("export", "book", tmp_path / "file")
    assert "exists" in cli("export", "book", tmp_path / "file", code=1)
    assert cli("import", tmp_path / "file", "--cache-dir", tmp_path / "other") == (
        "imported book\n  416 tokens for dense.gguf; it hits here with the same model file\n"
    )
    assert reused_by_chat(*model, "--system", HANDBOOK, "--cache-dir", tmp_path / "other", "Why?") > 400
    cli("unpin", "book")
    assert cli("stats", "--json")["pins"] == {}


def test_bad_input_is_one_line(model, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "long").write_text("x" * 2000)
    (tmp_path / "cut.gguf").write_bytes(model[1].read_bytes()[:2000])
    for arguments, cause in [
        (["warm", *model], "nothing to warm"),
        (["warm", *model, tmp_path / "missing"], "cannot read"),
        (["warm", *model, tmp_path / "empty"], "is empty"),
        (["warm", *model, tmp_path / "long"], "context holds 1,024"),
        (["warm", *model, "--system", "s", "--disk", "0"], "off or read-only"),
        (["warm", *model, "--system", "s", "--pin", " "], "not a pin name"),
        (["warm", *model, "--system", "s", "--ram", "much"], "not a size"),
        (["warm", *model, "--system", "s", "-ctv", "q8_0", "-fa", "off"], "needs flash attention"),
        (["warm", *model, "--system", "s", "--mmproj", model[1]], "no vision projector"),
        (["warm", "-m", tmp_path / "cut.gguf", "--system", "s"], "damaged or incomplete"),
        (["warm", "-m", tmp_path / "long", "--system", "s"], "GGUF"),
        (["warm", *model, "--system", HANDBOOK, "--disk", "250kB"], "only 256 of 41"),
        (["warm", *model, "--system-file", tmp_path / "empty"], "is empty"),
        (["explain", *model], "nothing to explain"),
        (["export", "nope", tmp_path / "out"], "no pin named"),
        (["import", tmp_path / "missing"], "cannot read"),
        (["clear", "--older-than", "30"], "not an age"),
        (["clear", "--model", "nope"], "holds nothing of"),
        (["ls", "--model", "nope"], "holds nothing of"),
        (["stats", "--cache-dir", tmp_path / "empty"], "is a file"),
    ]:
        assert cause in cli(*arguments, code=1)


def test_explain_shows_a_changed_date_and_decodes_nothing(model, decoded):
    reused_by_chat(*model, "--system", f"{HANDBOOK} Today is 2026-03-01. Be brief.", "Why?")
    decoded.take()
    asked = [*model, "--system", f"{HANDBOOK} Today is 2026-03-02. Be brief.", "Why?"]
    found, text = cli("explain", *asked, "--json"), cli("explain", *asked)
    assert decoded.take() == 0
    assert found["difference"]["before"].endswith("Today is 2026-03-0")
    assert "prompt  '2. Be brief." in text
    assert "stored  '1. Be brief." in text
    assert found["cached_tokens"] == found["disk_tokens"] == reused_by_chat(*asked)


def test_explain_finds_a_difference_that_falls_between_two_segments(models):
    llm = cached(models["dense"])
    llm.kv.warm(HANDBOOK[:256] + "stored ending")
    difference = llm.kv.explain(HANDBOOK[:256] + "another ending").difference
    assert (difference.position, difference.stored_text) == (256, "stored ending")


def test_explain_names_the_setting_that_differs(model, adapters):
    asked = [*model, "--system", HANDBOOK, "Why?"]
    reused_by_chat(*asked, "--lora", adapters["a"])
    for flags, setting in (
        (["--lora", adapters["b"]], "adapters"),
        (["--lora-scaled", adapters["a"], 0.5], "adapters"),
        (["--lora", adapters["a"], "-ctk", "q8_0"], "key type"),
    ):
        found = cli("explain", *asked, *flags, "--json")
        assert (found["cached_tokens"], list(found["other_identities"][0]["settings"])) == (0, [setting])
    assert 'key type: "q8_0" here, "f16" there' in cli("explain", *asked, *flags)
    assert reused_by_chat(*asked, "--lora-scaled", adapters["a"], 1) > 400


@pytest.mark.parametrize("family", ["dense", "swa", "mamba"])
def test_explain_predicts_the_next_call(models, family):
    llm = cached(models[family], {"swa_full": False})
    for prompt in (HANDBOOK, HANDBOOK, HANDBOOK + "more", HANDBOOK[:300] + "else", "other", HANDBOOK[:-1]):
        expected = llm.kv.explain(prompt)
        first_logits(llm, prompt)
        for name in ("prompt_tokens", "cached_tokens", "live_tokens", "ram_tokens", "disk_tokens"):
            assert getattr(expected, name) == getattr(llm.kv.last, name)


@pytest.fixture
def filled(models):
    for family, llama in (("dense", {}), ("dense", {"type_k": llama_cpp.GGML_TYPE_Q8_0}), ("lfm2", {})):
        llm = cached(models[family], llama)
        for question in ("First \x1b[31m question?", "Second question?"):
            first_logits(llm, chat_messages(HANDBOOK, question))
        llm.close()


def test_stats(filled, cache_dir):
    stats = cli("stats", "--json")
    assert stats["disk"]["used_bytes"] == disk_use(cache_dir)
    assert sorted(model["name"] for model in stats["models"]) == ["dense.gguf", "dense.gguf", "lfm2.gguf"]
    assert (stats["calls"], round(stats["hit_rate"], 1)) == (6, 0.5)
    assert stats["estimated_seconds_saved"] > 0
    assert "of 20.0 GB" in cli("stats")


def test_warming_is_not_counted_as_a_call(models):
    llm = cached(models["dense"], disk_bytes=0)
    llm.kv.warm(HANDBOOK)
    first_logits(llm, HANDBOOK + "?")
    assert (llm.kv.stats().calls, llm.kv.stats().cached_tokens) == (1, 400)


def test_ls_is_a_tree_with_previews_and_pins(filled, models):
    llm = cached(models["dense"])
    llm.kv.warm("A pinned text", pin="mine")
    own = [prefix for prefix in llm.kv.ls() if prefix.model_id == next(p.model_id for p in llm.kv.ls() if p.pins)]
    assert [(p.depth, p.start, p.preview, p.pins) for p in own] == [
        (0, 0, " ".join(HANDBOOK.split())[:35].rstrip() + " ... First \x1b[31m question?", []),
        (1, 416, "Second question?", []),
        (0, 0, "A pinned text", ["mine"]),
    ]
    assert sum(p["size_bytes"] for p in cli("ls", "--json")) == sum(m.disk_bytes for m in llm.kv.stats().models)
    assert "\x1b" not in cli("ls")
    assert "pin mine" in cli("ls")


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "meta-llama-Llama-3.1-8B-Instruct"])
def test_previews_leave_out_what_the_template_wrote(tmp_path, name):
    llm = cached(write_agent(tmp_path / "m.gguf", template_source(name), "Certainly<|im_end|>"))
    for question in ("Où est Oslo, and how do I get there?", "Où est Paris?", "你好"):
        llm.kv.warm([{"role": "user", "content": question}])
    assert [prefix.preview for prefix in llm.kv.ls()] == ["", "Où est Oslo, and how do I get there?", "Paris?", "你好"]


@pytest.mark.parametrize(("is_spelled", "shared"), [(True, 20), (True, 100), (False, 20), (False, 100)])
def test_an_imported_prefix_is_previewed_from_its_own_range_if_it_is_spelled(
    models, tmp_path, monkeypatch, is_spelled, shared
):
    def with_only_a_preview(start, tokens, **fields):
        return Segment(start, tokens, bytes(tokens[:48].tolist()).decode())

    source, target = cached(models["dense"], cache_dir=tmp_path / "source"), cached(models["dense"])
    opening = random_text(3, shared)
    with monkeypatch.context() as patches:
        if not is_spelled:  # As the first release wrote them.
            patches.setattr(record, "Segment", with_only_a_preview)
        source.kv.warm(opening + "Imported".ljust(256 - shared, ".") + "Next block", pin="mine")
    source.kv.export_pin("mine", tmp_path / "file")
    for text in (opening[:60], opening + "Local"):
        target.kv.warm(text + "!")
    target.kv.import_pin(tmp_path / "file")
    (imported,) = [prefix for prefix in target.kv.ls() if prefix.end > 256]
    assert imported.start == shared
    # A segment without a spelling has no text but that of its first tokens.
    assert imported.preview.startswith("Imported" if is_spelled else " ".join(opening[:20].split()))


@pytest.mark.parametrize("disk_bytes", [None, 0])
def test_ls_shows_hits_and_last_use(models, disk_bytes):
    llm, started = cached(models["dense"], disk_bytes=disk_bytes), time.time()
    for prompt in ("Often", "Once", "Often", "Often"):
        llm.reset()
        first_logits(llm, prompt[::-1])
    often, once = llm.kv.ls(sort="used")
    assert (once.hits, often.hits) == (0, 2)
    assert started < once.last_used <= often.last_used <= time.time()


def test_ls_of_one_model(filled):
    assert {prefix["model"] for prefix in cli("ls", "--model", "lfm2", "--json")} == {"lfm2.gguf"}
    assert re.search(r"kB  0-450  1 hit  \d{4}-\d\d-\d\d \d\d:\d\d  program \S*  '", cli("ls", "-m", "dense"))


def test_a_dry_run_says_just_what_clear_then_removes(filled, cache_dir):
    for flags in (["--to-size", disk_use(cache_dir) - 50_000], ["--model", "lfm2", "--to-size", "300kB"], []):
        before = cli("stats", "--json")
        planned = cli("clear", *flags, "--dry-run", "--json")
        assert f"would remove {planned['entries']} entries" in cli("clear", *flags, "--dry-run")
        assert cli("stats", "--json") == before
        assert cli("clear", *flags, "--json") == planned
        assert before["disk"]["entries"] - cli("stats", "--json")["disk"]["entries"] == planned["entries"] > 0
    assert list(planned["bytes_by_model"]) == ["dense.gguf"]


def test_clear_names_the_pins_that_stood_in_its_way(models):
    llm = cached(models["dense"])
    llm.kv.warm(HANDBOOK, pin="book")
    llm.kv.warm(random_text(1, 300))
    assert llm.kv.clear(dry_run=True).kept_by_pins == ["book"]
    assert llm.kv.explain(random_text(1, 300) + "?").live_tokens == 300
    assert "pinned" not in cli("clear", "--older-than", "1h")
    assert "pinned" not in cli("clear", "--to-size", llm.kv.stats().disk.used_bytes - 50_000)
    llm.kv.warm(random_text(2, 300))
    llm.close()
    assert "the rest is pinned as book" in cli("clear")
    for flags in ([], ["--to-size", 0], ["--model", "dense"]):
        assert re.match(r"removed 0 entries .*\n.* pinned as book; run `llamakv unpin", cli("clear", *flags))


def test_warm_and_explain_take_a_path(models, tmp_path):
    llm, path = cached(models["dense"]), tmp_path / "handbook.txt"
    path.write_text(HANDBOOK, encoding="utf-16")
    assert llm.kv.warm(path).prompt_tokens == llm.kv.explain(path).prompt_tokens == 400
    assert llm(HANDBOOK + "?", max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 400
    with pytest.raises(llamakv.LlamaKVError, match="cannot read"):
        llm.kv.warm(tmp_path / "missing")


def test_output_is_utf_8_whatever_the_locale(tmp_path):
    flags = [
        "-m",
        write_agent(tmp_path / "m.gguf", tiny.CHATML_TEMPLATE, "你好世界欢迎你来<|im_end|>"),
        "-t",
        1,
        "-c",
        512,
    ]
    options = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "encoding": "utf-8"}
    assert run_cli("chat", *flags, "--temp", 0, "问题", **options).stdout == "你好世界欢迎你来\n"
    assert "问题" in run_cli("ls", **options).stdout
    assert "问题" in run_cli("batch", *flags, "--dry-run", input="问题\n", **options).stdout
    assert "问题" in run_cli("unpin", "问题", **options).stderr


def test_clear_by_model_age_size_and_all(filled, models, cache_dir, monkeypatch):
    def names():
        return [model["name"] for model in cli("stats", "--json")["models"]]

    assert cli("clear", "--older-than", "1h", "--json")["entries"] == 0
    cli("clear", "--model", next(m["id"] for m in cli("stats", "--json")["models"] if m["name"] == "dense.gguf"))
    assert sorted(names()) == ["dense.gguf", "lfm2.gguf"]
    cli("clear", "--model", models["dense"])
    assert names() == ["lfm2.gguf"]
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    llm = cached(models["swa"])
    llm.kv.warm(random_text(0, 900))
    llm.close()
    cli("clear", "--older-than", "1h")
    assert names() == ["swa.gguf"]
    target = disk_use(cache_dir) - 50_000
    cli("clear", "--to-size", target)
    assert target / 2 < disk_use(cache_dir) <= target
    cli("clear")
    assert (names(), cli("stats", "--json")["calls"], cli("verify", "--json")["ok"]) == ([], 0, True)


@pytest.mark.parametrize(("answer", "is_cleared"), [("n", False), ("y", True)])
def test_clear_asks_on_a_terminal(filled, answer, is_cleared):
    child = pexpect.spawn(sys.executable, ["-m", "llamakv", "clear"])
    child.expect(r"would remove \d+ entries .*lfm2.gguf")
    child.expect("Remove all unpinned entries")
    child.sendline(answer)
    child.expect(pexpect.EOF)
    assert (cli("ls", "--json") == []) == is_cleared


def test_budgets_are_set_once_for_a_directory(models):
    assert cli("budget", "--disk", "100GB", "--ram", "0", "--json") == {
        "ram_bytes": 0,
        "disk_bytes": 10**11,
        "pack": False,
    }
    llm = cached(models["dense"])
    first_logits(llm, HANDBOOK)
    assert (llm.kv.stats().disk.budget_bytes, llm.kv.stats().ram.used_bytes) == (10**11, 0)


def test_verify_finds_and_repairs(filled, cache_dir):
    assert "no problems" in cli("verify")
    first, second, *_ = sorted(cache_dir.glob("store-v1/entries/segment/*"))
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.unlink()
    (first.parent / "stray").touch()
    for _ in range(2):
        problems = cli("verify", "--json", code=1)["problems"]
        assert [any(name in problem for problem in problems) for name in (first.name, second.name, "stray")] == [
            True
        ] * 3
    assert len(cli("verify", "--repair", "--json")["repaired"]) == 3
    (cache_dir / "store-v1/cache.db").write_text("garbage" * 1000)
    assert "the index is damaged" in cli("verify", code=1)
    assert "repaired: the index" in cli("verify", "--repair")
    assert cli("verify", "--json")["ok"]


@pytest.mark.parametrize("command", ["stats", "ls", "clear", "verify", "budget"])
def test_reporting_commands_load_no_model_and_create_nothing(cache_dir, command):
    script = f"""
import sys
from llamakv.cli.main import main
main([{command!r}], standalone_mode=False)
print(*sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True
    )
    assert not {"llama_cpp", "numpy"} & set(done.stdout.split())
    assert not cache_dir.exists()


def test_the_python_twin_agrees_with_the_command(filled):
    assert [vars(prefix) for prefix in llamakv.CacheDirectory().ls()] == cli("ls", "--json")


def test_a_budget_of_zero_stops_the_writing_and_removes_nothing(models):
    llm = cached(models["dense"])
    llm.kv.warm(HANDBOOK)
    llm.kv.budget(disk_bytes=0)
    llm.kv.warm(HANDBOOK[::-1])
    assert llm.kv.verify(repair=True).problems == []
    assert cli("stats", "--json")["disk"]["entries"] == 2


def test_a_deleted_pin_file_is_restored_by_whatever_reads_pins(model, cache_dir, tmp_path):
    cli("warm", *model, "--system", HANDBOOK, "--pin", "book")
    for command in (["ls"], ["stats"], ["export", "book", tmp_path / "file"]):
        next(cache_dir.glob("store-v1/pins/*")).unlink()
        assert "book" in cli(*command)
