"""Pins remember how they were made: `warm --pins`, `chat --pin` and `batch --pin`, across edits and upgrades."""

import datetime
import json
import shutil
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

import llamakv
from llamakv.cache.manage.recipes import PinRecipe
from llamakv.cache.store.layout import decode_document, encode_document
from llamakv.cli.main import main
from llamakv.conversations.conversation import current_documents
from llamakv.engine.scheduler import Scheduler
from tests import tiny
from tests.chat.test_chat import answer, latest, reused
from tests.chat.test_files import write_folder
from tests.helpers.agents import TOOLS
from tests.helpers.support import cached, random_text, random_tokens
from tests.helpers.traces import holders
from tests.prompt.test_messages import DATED

# The question, the end of its message, and the opening of the reply, at a token for each byte.
QUESTION_TOKENS = len("Why?>\n<assistant\n")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMAKV_MODELS_DIR", str(tmp_path / "no models"))
    monkeypatch.setattr("llamakv.loader.usable_cores", lambda: 1)


@contextmanager
def earlier_llama_cpp():
    with pytest.MonkeyPatch.context() as patch:
        for module in ("llamacpp.identity", "llamacpp.revision", "model"):
            patch.setattr(f"llamakv.{module}.llama_cpp_revision", lambda: "f5e6915 in an earlier release")
        yield


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), input="", catch_exceptions=False)


def ok(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def refreshed(*flags):
    """The tokens that each prompt had to compute."""
    return [
        each["prompt_tokens"] - each["cached_tokens"] for each in json.loads(ok("warm", "--pins", "--json", *flags))
    ]


def uncached(*arguments):
    completion = answer("--no-save", *arguments, "Why?")
    return completion["usage"]["prompt_tokens"] - reused(completion)


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_after_an_edit_only_what_changed_is_computed_from_any_folder(models, monkeypatch, cache_dir, family):
    files = write_folder(Path("notes"), 4, 100)
    Path("rules.txt").write_text("Be brief.")
    flags = ("-m", models[family], "-ctk", "q8_0", "--system-file", Path("rules.txt").absolute(), "--system", "Typed.")
    ok("warm", *flags, "-f", "notes", "--pin", "p")
    notes, size = Path("notes").absolute(), llamakv.CacheDirectory().stats().pins["p"]
    files[3].write_text(random_text(9, 100))
    monkeypatch.chdir(cache_dir)
    (computed,) = refreshed()
    assert 100 <= computed <= 160
    assert refreshed() == [0]
    assert uncached(*flags, "-f", notes) == QUESTION_TOKENS
    assert llamakv.CacheDirectory().stats().pins["p"] < 1.5 * size
    assert len(list(cache_dir.glob("*/entries/recipe/*"))) == 1
    (notes.parent / "rules.txt").write_text("Be long.")
    (notes / "new.txt").write_text("New")
    assert refreshed()[0] > 500
    assert uncached(*flags, "-f", notes) == QUESTION_TOKENS
    assert llamakv.CacheDirectory().verify().problems == []


def test_each_prompt_of_a_pin_fares_by_itself(models):
    files = write_folder(Path("notes"), 3, 100)
    Path("tools.json").write_text(json.dumps(TOOLS[:1]))
    ok("warm", "-m", models["dense"], *files, "--pin", "p")
    ok("warm", "-m", models["dense"], "--tools", "tools.json", "--system", "Hi", "--pin", "tools", "--api-key", "k")
    files[0].write_text("Edited")
    files[1].unlink()
    Path("tools.json").write_text(json.dumps(TOOLS))
    result = run("warm", "--pins")
    assert result.exit_code == 1
    assert "p (notes/01.txt) was left as it is: cannot read" in result.stderr
    endings = [line.split()[-1] for line in result.stdout.splitlines()]
    assert endings == ["computed", "date", "computed"]
    prompts = llamakv.CacheDirectory().pinned_prompts()
    assert [(each.is_whole, bool(each.identity.settings["namespace"])) for each in prompts] == [(True, False)] * 3 + [
        (True, True)
    ]
    assert refreshed("--pin", "tools") == [0]


def test_a_new_day_is_computed_unless_the_date_is_fixed(monkeypatch):
    model = tiny.write_model(Path("dated.gguf"), chat_template=DATED)
    ok("warm", "-m", model, "--system", random_text(0, 100), "--pin", "a")
    ok("warm", "-m", model, "--system", random_text(0, 100), "--pin", "b", "--date", "2020-02-03")

    class Tomorrow(datetime.datetime):
        now = classmethod(lambda cls: super().now() + datetime.timedelta(1))

    monkeypatch.setattr("llamakv.prompt.template.datetime.datetime", Tomorrow)
    first, second = refreshed()
    assert (first > 100, second) == (True, 0)


def test_an_upgrade_is_shown_and_mended(models, tmp_path):
    text, tokens = random_text(0, 300), random_tokens(1, 300)
    with earlier_llama_cpp():
        ok("warm", "-m", models["lfm2"], "--system", text, "--pin", "flags")
        with closing(cached(models["lfm2"])) as llm:
            llm.kv.warm([{"role": "system", "content": text[::-1]}], pin="messages")
            llm.kv.warm(tokens, pin="tokens")
        ok("export", "flags", "flags.llamakv")
    directory, names = llamakv.CacheDirectory(), ["flags", "messages", "tokens"]
    assert directory.stats().outdated_pins == directory.verify().outdated_pins == names
    for command in (["stats"], ["verify"], ["clear", "--dry-run"], ["import", "flags.llamakv", "--cache-dir", "other"]):
        assert "another llama.cpp made it, so it cannot hit; `llamakv warm --pins`" in ok(*command)
    assert min(refreshed()) >= 300
    assert (directory.stats().outdated_pins, refreshed()) == ([], [0, 0, 0])
    lines = ok("stats")
    assert "another llama.cpp made it, so it is evicted first" in lines
    assert 'llama.cpp revision: "f5e6915 in an earlier release"' in lines
    directory.clear()
    assert [model.is_outdated for model in directory.stats().models] == [False]
    assert uncached("--pin", "flags") == uncached("--pin", "messages") == QUESTION_TOKENS
    with closing(cached(models["lfm2"])) as llm:
        llm([*tokens, 70], max_tokens=1)
        assert llm.kv.last.disk_tokens == 300
    assert "lfm2.gguf, was not found; give it with -m" in run("warm", "--pins", "--cache-dir", "other").stderr
    assert "other weights" in run("warm", "--pins", "--cache-dir", "other", "-m", models["dense"]).stderr
    assert refreshed("--cache-dir", "other", "-m", models["lfm2"])[0] > 300


@pytest.mark.parametrize("release", ["6d09ff9", "c3d0abd"])
def test_an_earlier_releases_pin_is_computed_again_from_its_tokens(models, monkeypatch, release):
    with zipfile.ZipFile(Path(__file__).parents[1] / f"fixtures/release-{release}.zip") as archive:
        archive.extractall()
    for module in ("llamacpp.identity", "llamacpp.revision", "model", "warming.refresh"):
        monkeypatch.setattr(f"llamakv.{module}.llama_cpp_revision", lambda: "f5e6915 in a later release")
    monkeypatch.setenv("LLAMAKV_CACHE_DIR", "cache")
    monkeypatch.setenv("LLAMAKV_MODELS_DIR", str(models["lfm2"].parent))
    assert "does not remember a system prompt or files" in run("chat", "--pin", "brief", "Why?").stderr
    assert (refreshed(), refreshed()) == ([25], [0])
    assert uncached("-m", models["lfm2"], "--system", "Be brief.") == QUESTION_TOKENS


@pytest.mark.parametrize("how", ["budget", "clear"])
def test_what_another_llama_cpp_made_is_evicted_first_however_hot(models, how):
    with closing(cached(models["dense"])) as llm:
        llm.kv.warm(random_tokens(0, 500))
    with earlier_llama_cpp(), closing(cached(models["dense"])) as llm:
        for _ in range(5):
            llm(random_tokens(1, 500), max_tokens=1)
    directory = llamakv.CacheDirectory()
    before = directory.stats()
    (usable,) = [model for model in before.models if not model.is_outdated]
    if how == "clear":
        directory.clear(to_size=before.disk.used_bytes - usable.disk_bytes // 2)
    else:
        with closing(cached(models["dense"], disk_bytes=before.disk.used_bytes + 40_000)) as llm:
            llm.kv.warm(random_tokens(2, 250))
    with closing(cached(models["dense"])) as llm:
        assert llm.kv.explain([*random_tokens(0, 500), 70]).cached_tokens == 500
        assert sum(model.disk_bytes for model in llm.kv.stats().models if model.is_outdated) < usable.disk_bytes


def test_a_refresh_with_no_room_for_both_versions_survives_being_stopped(models, monkeypatch):
    Path("a.txt").write_text(random_text(0, 900))
    ok("warm", "-m", models["dense"], "-f", "a.txt", "--pin", "p")
    directory = llamakv.CacheDirectory()
    directory.budget(disk_bytes=directory.stats().disk.used_bytes + 300_000)
    Path("a.txt").write_text(random_text(1, 900))
    with monkeypatch.context() as stopped:
        stopped.setattr(Scheduler, "step", lambda self: (_ for _ in ()).throw(KeyboardInterrupt))
        assert run("warm", "--pins").exit_code != 0
    assert [each.token_count for each in directory.pinned_prompts()] == [0]
    assert refreshed()[0] > 900
    assert uncached("--pin", "p") == QUESTION_TOKENS


def test_a_chat_and_a_job_start_from_an_imported_pin_without_its_files(models, monkeypatch, tmp_path):
    Path("private-folder").mkdir()
    write_folder(Path("private-folder/notes"), 3, 100)
    flags = ("-m", models["qwen35"], "-ctk", "q8_0", "--system", "Be brief.", "-f", "private-folder/notes")
    ok("warm", *flags, "--pin", "p")
    expected = answer(*flags, "Why?")
    ok("export", "p", "p.llamakv")
    assert b"private-folder" not in Path("p.llamakv").read_bytes()
    shutil.rmtree("private-folder")
    assert answer("--pin", "p", "Why?")["choices"] == expected["choices"]
    assert reused(answer("--continue", "And?")) >= expected["usage"]["prompt_tokens"]
    assert (latest().system, len(latest().turns[0].documents)) == ("Be brief.", 3)
    monkeypatch.setenv("LLAMAKV_CACHE_DIR", str(tmp_path / "other"))
    assert "for qwen35.gguf; it hits here with the same model file and -ctk q8_0" in ok("import", "p.llamakv")
    assert uncached("--pin", "p", "-m", models["qwen35"]) == QUESTION_TOKENS
    Path("in.txt").write_text("Why?\nHow?\n")
    job = ("batch", "--pin", "p", "-m", models["qwen35"], "-i", "in.txt", "-o", "out.jsonl", "-n", 8, "--temp", 0)
    ok(*job, "--limit", 1)
    (row,) = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert row["usage"]["prompt_tokens"] - reused(row) == QUESTION_TOKENS
    assert row["answer"] == expected["choices"][0]["message"]["content"]
    ok("warm", "-m", models["qwen35"], "-ctk", "q8_0", "--system", "Be brief.", "-f", "in.txt", "--pin", "p")
    assert "the pin's files" in run(*job).stderr


def test_what_a_chat_is_told_about_a_pin(models, caplog):
    files = write_folder(Path("notes"), 2, 20)
    ok("warm", "-m", models["dense"], *files, "--pin", "two")
    ok("warm", "-m", models["dense"], "-f", "notes", "--system", "Pinned.", "--pin", "one")
    assert "holds 2 prompts" in run("chat", "--pin", "two", "Why?").stderr
    assert "the pins are: one, two" in run("chat", "--pin", "three", "Why?").stderr
    files[0].write_text("Edited")
    answer("--pin", "one", "--system", "Typed.", "Why?")
    assert "the pin one has an earlier version of its files" in caplog.text
    assert (latest().system, "Edited" in latest().turns[0].text) == ("Pinned.\n\nTyped.", False)


@pytest.mark.parametrize("removal", ["forget", "unpin"])
def test_a_recipe_keeps_no_removed_text_and_brings_none_back(models, cache_dir, removal):
    Path("a.txt").write_text('Hello. The "code" is\n7391, ça va.')
    ok("warm", "-m", models["dense"], "-f", "a.txt", "--pin", "p")
    assert any("recipe" in path for path in holders(cache_dir, "7391"))
    if removal == "forget":
        assert llamakv.CacheDirectory().forget('"code" is 7391, ça').pins == ["p"]
        assert refreshed() == [0]
    else:
        ok("unpin", "p")
        ok("clear", *(line.id for line in llamakv.CacheDirectory().ls()))
    assert holders(cache_dir, "7391") == []
    assert llamakv.CacheDirectory().verify().problems == []


def test_an_export_cannot_make_this_machine_read_its_files(models):
    Path("secret.txt").write_text("Secret")
    ok("warm", "-m", models["dense"], "--system", "Hello", "--pin", "p", "--cache-dir", "first")
    ok("export", "p", "p.llamakv", "--cache-dir", "first")
    with zipfile.ZipFile("p.llamakv") as given, zipfile.ZipFile("changed.llamakv", "w") as changed:
        for name in given.namelist():
            content = given.read(name)
            if name.endswith(".json"):
                manifest = decode_document(content)
                manifest["recipes"][0]["origin"] = {"model": {}, "system_files": [str(Path("secret.txt").absolute())]}
                content = encode_document(manifest)
            changed.writestr(name, content)
    ok("import", "changed.llamakv")
    assert refreshed("-m", models["dense"]) == [0]


def test_a_programs_file_is_followed_and_its_other_settings_are_respected(models):
    Path("a.txt").write_text(random_text(0, 100))
    for name, llama in (("plain", {}), ("rope", {"rope_freq_base": 500.0})):
        with closing(cached(models["dense"], llama)) as llm:
            llm.kv.warm(Path("a.txt"), pin=name)
    assert refreshed() == [0, 0]
    Path("a.txt").write_text(random_text(0, 100) + " More.")
    result = run("warm", "--pins")
    assert "6 computed" in result.stdout
    assert "rope (" in result.stderr
    assert "other settings (RoPE settings)" in result.stderr


def test_the_first_form_of_a_recipe_is_read():
    """Never change this text: a later release must still read it."""
    stored = """{"system": "S", "documents": [{"name": "n/a", "text": "T", "changed_at": 1.5, "path": "/n/a",
        "digest": "d"}], "tools": [{"name": "f"}], "template": {"reasoning": "off", "variables": {"v": 1},
        "source": null, "date": "2020-02-03", "has_raw_replies": false}, "prompt": null, "continued": false,
        "origin": {"model": {"path": "/m.gguf", "hf_repo": null, "context_tokens": 512, "gpu_layers": 3, "threads": 2,
        "flash_attention": false, "key_type": "q8_0", "value_type": "f16", "adapters": {"/l.gguf": 0.5},
        "projector": "/p.gguf", "full_window": true, "hf_file": null, "ollama_name": null, "finds_projector": false,
        "exact": true, "cpu_expert_layers": 1, "tensor_split": [3.0, 1.0], "split_mode": "row", "main_gpu": 1,
        "batch_tokens": 64, "micro_batch_tokens": 64, "offloads_projector": false}, "has_all_settings": true,
        "folder": "/", "patterns": ["n"], "text_file": null, "system_files": ["/s"], "typed_system": "",
        "tools_file": "/t", "encoding": "cp1252"}, "tokens": [7], "text_of_tokens": "x"}"""
    again = json.loads(PinRecipe.decode(stored.encode()).encode())
    del again["origin"]["model"]["template"]
    # The pin had its files as they are written, and keeps them so.
    assert again["origin"].pop("is_raw") is True
    del again["origin"]["exclude"], again["documents"][0]["is_without_markup"]
    assert again == json.loads(stored)


def test_a_job_with_a_template_starts_from_a_pin(models):
    ok("warm", "-m", models["dense"], "--system", random_text(0, 100), "--pin", "p")
    Path("in.csv").write_text("id,q\n1,Why?\n")
    assert (
        json.loads(ok("batch", "in.csv", "--template", "{q}", "--pin", "p", "-n", 1, "--output-format", "jsonl"))[
            "usage"
        ]["prompt_tokens_details"]["cached_tokens"]
        > 100
    )


def test_an_edited_system_file_is_told_of_and_an_empty_one_changes_nothing(models, caplog):
    Path("rules.txt").write_text("One.")
    ok("warm", "-m", models["dense"], "--system-file", "rules.txt", "--pin", "p")
    Path("rules.txt").write_text("")
    assert "rules.txt is empty" in run("warm", "--pins").stderr
    Path("rules.txt").write_text("Two.")
    answer("--pin", "p", "Why?")
    assert (latest().system, "an earlier version of its files" in caplog.text) == ("One.", True)
    assert refreshed()[0] > 0
    answer("--pin", "p", "Why?")
    assert latest().system == "Two."


@pytest.mark.parametrize("is_later", [False, True])
def test_a_file_replaces_only_its_own_version_in_a_pin(models, is_later):
    for folder in ("alpha", "beta"):
        Path(folder).mkdir()
        Path(folder, "README.md").write_text(f"About {folder}")
    ok("warm", "-m", models["dense"], "-f", "alpha/README.md", "--pin", "p")
    Path("alpha/README.md").write_text("Edited")
    for attached, texts in (("beta/README.md", {"About alpha", "About beta"}), ("alpha", {"Edited"})):
        if is_later:
            answer("--pin", "p", "Hi")
        answer(*["--continue"] if is_later else ["--pin", "p"], "-f", attached, "Why?")
        assert {each.text.splitlines()[1] for each in current_documents(latest().turns)} == texts


def test_a_chat_does_not_take_another_model_for_a_pins_missing_one(models, monkeypatch):
    shutil.copy(models["dense"], "mine.gguf")
    ok("warm", "-m", "mine.gguf", "--system", "Hi", "--pin", "p")
    Path("mine.gguf").rename("moved.gguf")
    monkeypatch.setenv("LLAMAKV_MODEL", str(models["lfm2"]))
    assert "mine.gguf, was not found; give it with -m" in run("chat", "--pin", "p", "Why?").stderr
    assert uncached("--pin", "p", "-m", "moved.gguf") == QUESTION_TOKENS


def test_a_pin_of_tokens_survives_an_interrupted_renewal_without_room_for_both(models, monkeypatch, cache_dir):
    tokens = [*random_tokens(0, 900), *b" the code is 7391"]
    with earlier_llama_cpp(), closing(cached(models["dense"])) as llm:
        llm.kv.warm(tokens, pin="p")
    directory = llamakv.CacheDirectory()
    directory.budget(disk_bytes=directory.stats().disk.used_bytes + 150_000)
    with monkeypatch.context() as stopped:
        stopped.setattr(Scheduler, "step", lambda self: (_ for _ in ()).throw(KeyboardInterrupt))
        assert run("warm", "--pins").exit_code != 0
    assert [each.token_count for each in directory.pinned_prompts()] == [0]
    assert "917 computed; it has only its tokens" in ok("warm", "--pins")
    assert directory.forget("code is 7391").recipes == ["p"]
    assert holders(cache_dir, "7391") == []


def test_files_of_equal_content_are_both_followed(models):
    for name in ("a.txt", "b.txt"):
        Path(name).write_text("Same")
    ok("warm", "-m", models["dense"], "a.txt", "b.txt", "--pin", "p")
    Path("a.txt").write_text("Other")
    assert sorted(map(bool, refreshed())) == [False, True]
