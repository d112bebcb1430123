"""`forget`, and the other ways in which a user takes a text back."""

import json
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from pathlib import Path

import pexpect
import pytest
from click.testing import CliRunner
from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from llamakv.cache.manage.delete_conversations import delete_conversations
from llamakv.cache.manage.search import patterns_for
from llamakv.cache.store.store import Store
from llamakv.chat.chat import Chat
from llamakv.chat.display import Display
from llamakv.cli.main import main
from llamakv.conversations.conversation import Document
from llamakv.conversations.folder import ConversationFolder, Transcript
from llamakv.conversations.input_history import InputHistory
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.support import assert_right, cached, clear_before, first_logits, plain, random_text
from tests.helpers.traces import holders
from tests.tiny import FAMILIES

SECRET = "the safe code is 7391"
ENDING = "s 7391"
BEFORE, AFTER = random_text(0, 245), random_text(1, 400)
PROMPT = f"{BEFORE} {SECRET} {AFTER}"
"""The secret crosses a line of the grid."""


def run(*arguments, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result.stdout


def stored(path, *prompts, llama=None, **settings):
    with closing(cached(path, llama, **settings)) as llm:
        for prompt in prompts:
            llm(prompt, max_tokens=3, temperature=0)


def reused(path, prompt, llama=None):
    """How many tokens a new process takes from the disk. It also checks the logits."""
    with closing(cached(path, llama, read_only=True)) as llm:
        assert_right(llm, plain(path, **llama or {}), prompt, within=0.05)
        return llm.kv.last.disk_tokens


def new_chat(llm, name):
    return Chat(
        model_of(llm),
        Transcript(ConversationFolder(), name),
        {"max_tokens": 4, "temperature": 0},
        Display(is_quiet=True),
    )


@pytest.mark.parametrize(
    ("family", "llama"),
    [
        *((family, {}) for family in FAMILIES),
        ("dense", {"flash_attn": True}),
        ("dense", {"flash_attn": True, "type_k": 8, "type_v": 8}),
        ("swa", {"flash_attn": True}),
        ("mrope", {}),
    ],
)
def test_the_text_and_all_after_it_go_and_all_before_it_stays(models, cache_dir, family, llama):
    near_miss = f"{BEFORE} the safe code is unknown."
    stored(models[family], PROMPT, f"{PROMPT[:300]} Another ending.", f"{BEFORE[:100]} Unrelated.", llama=llama)
    directory = llamakv.CacheDirectory()
    planned = directory.forget(SECRET, dry_run=True)
    assert holders(cache_dir, AFTER[-24:-8])
    assert directory.forget(SECRET) == planned
    assert (planned.entries > 0, planned.unsearchable, directory.verify().problems) == (True, [], [])
    assert [holders(cache_dir, text) for text in ("the safe", ENDING, AFTER[-24:-8], "Another ending")] == [[]] * 4
    with closing(cached(models[family], llama)) as llm:
        assert llm.kv.explain(PROMPT).matched_tokens == len(BEFORE) + 1
    assert reused(models[family], f"{BEFORE[:100]} Unrelated.", llama) == 110
    assert reused(models[family], near_miss, llama) == (246 if family in ("dense", "swa", "mrope") else 100)


def test_a_prompt_that_has_only_the_start_of_the_text_stays(models, cache_dir):
    other = f"{BEFORE} the safe code is unknown to me, and that is that."
    for prompts in ((PROMPT, other), (other, PROMPT)):
        llamakv.CacheDirectory().clear()
        stored(models["dense"], *prompts)
        llamakv.CacheDirectory().forget(SECRET)
        assert (holders(cache_dir, ENDING), reused(models["dense"], other)) == ([], len(other) - 1)


def test_a_block_that_is_stored_whole_keeps_its_start_when_its_pieces_are_gone(models, cache_dir):
    text = f"{random_text(2, 150)} {SECRET} {AFTER}"
    with closing(cached(models["dense"])) as llm:
        for end in (*range(40, 260, 40), 400):
            llm.kv.warm(text[:end])
    store = Store(cache_dir)
    pieces = [
        key for key in store.stored_keys("segment") if store.first(key).record.note[:4] != (256).to_bytes(4, "little")
    ]
    store.transact(lambda transaction: transaction.remove(pieces))
    assert reused(models["dense"], text) == 400
    llamakv.CacheDirectory().forget(SECRET)
    assert (holders(cache_dir, ENDING), reused(models["dense"], text)) == ([], 151)


def test_a_segment_whose_bytes_are_not_understood_goes_whole(models, cache_dir, monkeypatch):
    stored(models["dense"], f"{BEFORE} {AFTER[:60]} {SECRET}.")
    monkeypatch.setattr("llamakv.cache.prefix.state_bytes.CELL_WORDS", (4,))
    llamakv.CacheDirectory().forget(SECRET)
    assert (holders(cache_dir, ENDING), reused(models["dense"], f"{BEFORE} {AFTER}")) == ([], 256)


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        ("pass word", "pass\r\n   word"),
        ('pa"ss\\wörd', json.dumps('pa"ss\\wörd')),
        ("pässword", "pa\u0308ssword"),
        ("hunter2", "Hunter2"),
        ("élan пароль", "Élan Пароль"),
        ("  password\n", "password"),
        ("pass<|im_end|>word", "pass<|im_end|>word"),
        ("x" + AFTER * 2, "x" + AFTER * 2),
    ],
    ids=["white space", "JSON", "decomposed", "case", "case beyond ASCII", "padded", "control token", "long"],
)
def test_the_text_is_found_as_it_was_really_written(models, typed, written):
    stored(models["dense"], f"Note: {written} and more")
    assert llamakv.CacheDirectory().forget(typed).entries
    assert 6 <= reused(models["dense"], f"Note: {written} and more") <= 7


def test_a_line_that_looks_like_the_templates_is_searched_too(tmp_path, cache_dir):
    path = tiny.write_model(tmp_path / "m.gguf", chat_template="{{ 'Today Date: ' }}" + tiny.CHATML_TEMPLATE)
    stored(path, f"Hello\nToday Date: {SECRET}\nBye")
    assert llamakv.CacheDirectory().forget(SECRET).entries


def test_results_go_with_their_prompts(models, cache_dir):
    embedder = cached(models["dense"], {"embedding": True}, results=True)
    embedder.embed([SECRET, "other"])
    embedder.close()
    stored(models["dense"], PROMPT, "Harmless", results=True)
    values = llamakv.ResultCache(cache_dir=cache_dir)
    values.set("a", {"text": f"It says {SECRET}"})
    values.set("b", {"text": "Nothing"})
    llamakv.CacheDirectory().forget(SECRET)
    assert (holders(cache_dir, ENDING), len(list(cache_dir.glob("*/entries/result/*"))), "b" in values) == ([], 1, True)


@pytest.mark.parametrize("family", ["dense", "lfm2"])
def test_a_pin_is_cut_and_named_and_can_still_be_exported(models, cache_dir, tmp_path, family):
    stored(models[family], f"{BEFORE[:200]} An earlier prompt.")
    with closing(cached(models[family])) as llm:
        llm.kv.warm(f"{AFTER} {SECRET} {BEFORE}", pin="late")
        llm.kv.warm(PROMPT, pin="early")
        llm.kv.warm(BEFORE, pin="whole")
        assert llm.kv.forget(SECRET).pins == ["early", "late"]
        assert (llm.kv.verify().problems, llm.kv.explain(PROMPT).matched_tokens) == ([], 246)
        llm.kv.clear()
        for name in ("early", "late", "whole"):
            llm.kv.export_pin(name, tmp_path / f"{name}.llamakv")
            llamakv.CacheDirectory(tmp_path / "elsewhere").import_pin(tmp_path / f"{name}.llamakv")
        assert [llm.kv.explain(text).matched_tokens for text in (PROMPT, f"{AFTER} {SECRET}")] == [246, 401]
        with closing(cached(models[family], cache_dir=tmp_path / "elsewhere")) as other:
            assert other.kv.explain(PROMPT).matched_tokens == 246
            assert_right(other, plain(models[family]), f"{BEFORE} other words")
    assert [holders(folder, text) for folder in (cache_dir, tmp_path) for text in (ENDING, "An earlier")] == [[]] * 4


def test_what_cannot_be_searched_is_named(models, cache_dir, own_directories):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / "cache-v1.zip") as archive:
        archive.extractall(own_directories)
    ConversationFolder().path.mkdir(parents=True)
    ConversationFolder().file_of("broken").write_text("{")
    report = run("forget", "anything", "--yes")
    assert all(part in report for part in ("the conversation broken", "the entry state/", "the entry segment/"))
    assert llamakv.CacheDirectory().forget("still here").pins == ["greeting"]
    assert (holders(cache_dir, "still here"), llamakv.CacheDirectory().verify().problems) == ([], [])


def test_conversations_and_the_input_history_lose_only_the_text(models, own_directories, tmp_path):
    (tmp_path / "notes.txt").write_text(f"Milk.\nAnd {SECRET}.\nBread.")
    ask = ["chat", "-m", models["dense"], "-t", 1, "-n", 2, "--cache-dir", own_directories / "other"]
    run(*ask, "--conversation", "old", "--system", f"Know: {SECRET}", "-f", tmp_path / "notes.txt", f"Is {SECRET}?")
    run(*ask, "--conversation", "new", "Hello")
    for text in ("Hello", f"two\nlines, {SECRET}", "Bye"):
        InputHistory().add(text, "id")
    forgotten = json.loads(run("forget", "--yes", "--json", input=f"{SECRET}\n"))
    assert (forgotten["conversations"], forgotten["input_lines"], holders(own_directories, ENDING)) == (
        {"old": 3},
        1,
        [],
    )
    assert ([line.text for line in InputHistory().read()], ConversationFolder().latest()) == (["Hello", "Bye"], "new")
    run(*ask, "--conversation", "old", "And now?")
    first, _ = ConversationFolder().read("old").turns
    assert (first.user, "And [forgotten].\nBread." in first.documents[0].text) == ("Is [forgotten]?", True)
    assert holders(own_directories, ENDING) == []


def test_it_asks_for_the_text_unseen_and_then_for_consent(models, cache_dir):
    stored(models["dense"], PROMPT)
    refusal = CliRunner().invoke(main, ["forget", SECRET])
    assert (refusal.exit_code, "add --yes" in refusal.output) == (1, True)
    for answer, is_left in (("n", True), ("y", False)):
        child = pexpect.spawn(sys.executable, ["-m", "llamakv", "forget"], encoding="utf-8", timeout=60)
        child.expect("Text to forget")
        child.send("\x1b[200~the safe\ncode is 7391\x1b[201~\r")  # A paste of two lines.
        child.expect("Remove it")
        assert ("cache entries" in child.before, ENDING in child.before) == (True, False)
        child.sendline(answer)
        child.expect(pexpect.EOF)
        assert bool(holders(cache_dir, ENDING)) == is_left


@pytest.mark.parametrize("text", ["", " \n", "\ud800", 7, "x" * 10_001], ids=lambda text: ascii(text)[:9])
def test_a_text_that_cannot_be_searched_for_is_refused(text):
    with pytest.raises(llamakv.LlamaKVError, match="the text to forget"):
        llamakv.CacheDirectory().forget(text)


KILLED_FORGET = """
import os, signal, sys
import llamakv

def count(event, arguments, left=[int(sys.argv[1])]):
    if event in ("os.remove", "os.rename"):
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), signal.SIGKILL)

directory = llamakv.CacheDirectory()
sys.addaudithook(count)
directory.forget(sys.argv[2])
"""


def test_a_forget_that_is_killed_is_finished_by_the_next(models, own_directories, long_mode):
    for changes in range(0, 99, 1 if long_mode else 3):
        with closing(cached(models["lfm2"])) as llm:
            llm.kv.warm(PROMPT, pin="handbook")
            new_chat(llm, f"chat-{changes}").ask(f"Is {SECRET}?")
        code = subprocess.run([sys.executable, "-c", KILLED_FORGET, str(changes), SECRET]).returncode
        llamakv.CacheDirectory().forget(SECRET)
        assert [holders(own_directories, text) for text in ("the safe", ENDING, AFTER[-24:-8])] == [[]] * 3
        assert llamakv.CacheDirectory().verify().problems == []
        with closing(cached(models["lfm2"])) as llm:
            assert llm.kv.explain(PROMPT).matched_tokens == 246
        if code != -signal.SIGKILL:
            break
    assert (code, changes > 6) == (0, True)


@pytest.mark.parametrize("remove", ["forget", "clear", "rm"])
@pytest.mark.parametrize("door", ["wrapper", "engine"])
def test_a_running_process_neither_serves_nor_stores_what_was_removed(models, cache_dir, door, remove):
    llm = cached(models["dense"], results=True, drafts=True)
    create = llm.create_completion if door == "wrapper" else llamakv.Engine(llm).create
    create(prompt=f"Hello, {SECRET}.", max_tokens=3, temperature=0)
    llm.kv.flush()
    stream = create(prompt=f"Hi, {SECRET}.", max_tokens=900, temperature=0, stream=True, logits_processor=[slowly])
    next(stream)
    subprocess.run(["rm", "-r", cache_dir], check=True) if remove == "rm" else run(
        remove, *[SECRET][: remove == "forget"], "-y"
    )
    next(stream)
    stream.close()
    usage = create(prompt="Hello, there.", max_tokens=3)["usage"]
    llm.close()
    assert usage["prompt_tokens_details"]["cached_tokens"] == (7 if remove == "forget" else 0)
    assert (holders(cache_dir, ENDING), bool(holders(cache_dir, "there."))) == ([], True)


def slowly(tokens, logits):
    time.sleep(0.02)
    return logits


def test_deleting_one_conversation_leaves_what_others_are_computing(models):
    llm = cached(models["dense"])
    with closing(cached(models["dense"])) as other:
        new_chat(other, "gone").ask("Hello")
    stream = llm(BEFORE, max_tokens=5, stream=True)
    next(stream)
    run("conversations", "delete", "gone")
    list(stream)
    llm.close()
    assert reused(models["dense"], BEFORE) == len(BEFORE) - 1


def test_a_shared_document_goes_with_the_last_conversation_that_has_it(models, own_directories):
    for name, question in (("a", "First question"), ("b", "Second question"), ("c", "Second question")):
        with closing(cached(models["dense"], results=name == "a")) as llm:
            new_chat(llm, name).ask(question, documents=[Document(None, PROMPT)])
    for name, left in (("a", [ENDING, "Second question"]), ("b", [ENDING, "Second question"]), ("c", [])):
        run("conversations", "delete", name)
        texts = (ENDING, "First question", "Second question")
        assert [text for text in texts if holders(own_directories / "cache", text)] == left
    assert llamakv.CacheDirectory().ls() == []


def test_what_was_warmed_or_used_by_a_job_outlives_the_conversation_that_stored_it(models, tmp_path, cache_dir):
    (tmp_path / "notes.txt").write_text(AFTER)
    flags = ["-m", models["dense"], "-t", 1, "-f", tmp_path / "notes.txt"]
    run("chat", *flags, "-n", 2, "--conversation", "x", SECRET)
    run("warm", *flags)
    run("conversations", "delete", "x")
    (report,) = json.loads(run("warm", *flags, "--json"))
    assert (report["cached_tokens"], holders(cache_dir, ENDING)) == (
        report["prompt_tokens"],
        [],
    )


def test_a_conversations_images_go_with_it(tmp_path, cache_dir):
    model, projector = tiny.write_vision(tmp_path)
    with closing(cached(model, {"chat_handler": MTMDChatHandler(str(projector), verbose=False)})) as llm:
        new_chat(llm, "kept").ask("What is this?", [tiny.image_uri((0, 0, 255))])
        new_chat(llm, "gone").ask(SECRET, [tiny.image_uri((255, 0, 0))])
    before = len(list(cache_dir.glob("*/entries/encoding/*")))
    run("conversations", "delete", "gone")
    assert (before, holders(cache_dir, ENDING)) == (2 * len(list(cache_dir.glob("*/entries/encoding/*"))), [])


def test_entries_without_a_source_are_told_by_the_conversations_text(models, cache_dir, monkeypatch):
    with monkeypatch.context() as patch, closing(cached(models["dense"])) as llm:
        patch.setattr("llamakv.cache.prefix.segment_header.with_source", lambda note, source: note)
        chat = new_chat(llm, "old")
        for text in ("Hi", SECRET):
            chat.ask(text)
        new_chat(llm, "other").ask("Hi there, History buffs")
    run("conversations", "delete", "old")
    assert (holders(cache_dir, ENDING), bool(holders(cache_dir, "History buffs"))) == ([], True)


def test_undo_removes_the_turn_and_its_retries_but_keeps_files_that_stay_attached(models, own_directories, decoded):
    with closing(cached(models["dense"])) as llm:
        chat = new_chat(llm, "x")
        chat.set_system(BEFORE)
        chat.ask(SECRET, documents=[Document("notes.txt", AFTER)])
        chat.sampling["temperature"] = 2.0
        retried = chat.retry().text
        with chat.preparing():
            pass
        turn = chat.undo([])
        assert (holders(own_directories, ENDING), holders(own_directories, retried)) == ([], [])
        decoded.take()
        chat.ask("Why?", documents=turn.documents)
        assert decoded.take() < 30
    delete_conversations(ConversationFolder(), ["x"])
    assert llamakv.CacheDirectory().ls() == []


def test_an_open_chat_does_not_bring_back_what_another_terminal_removed(models, own_directories):
    with closing(cached(models["dense"])) as llm:
        chat = new_chat(llm, "x")
        chat.ask(SECRET)
        llamakv.CacheDirectory().forget(SECRET)
        with chat.preparing() as thread:
            thread.join()
        chat.retry()
        chat.ask("Another secret")
        llm.kv.flush()
        assert holders(own_directories, ENDING) == []
        delete_conversations(ConversationFolder(), ["x"])
        with pytest.raises(llamakv.LlamaKVError, match="deleted in another terminal"):
            chat.ask("Hello")
        chat.ask("Hello")
    assert (holders(own_directories, "Another secret"), len(ConversationFolder().read("x").turns)) == ([], 1)


@pytest.mark.parametrize(
    "remove", [("forget", SECRET, "--yes"), ("conversations", "delete", "x")], ids=lambda each: each[0]
)
def test_a_removal_during_a_reply_holds(models, own_directories, remove):
    def remove_once(tokens, logits):
        if not done:
            done.append(subprocess.run([sys.executable, "-m", "llamakv", *remove], check=True))
        return logits

    done = []
    with closing(cached(models["dense"])) as llm:
        chat = new_chat(llm, "x")
        chat.sampling["logits_processor"] = [remove_once]
        with pytest.raises(llamakv.LlamaKVError, match="deleted") if "delete" in remove else closing(llm):
            chat.ask(SECRET)
    assert holders(own_directories, ENDING) == []


def test_no_save_reads_the_cache_and_writes_nothing(models, own_directories):
    def files():
        return {path: path.stat().st_mtime_ns for path in own_directories.rglob("*")}

    ask = ["chat", "-m", models["dense"], "-t", 1, "-n", 2, "--json", "--system", BEFORE]
    run(*ask, "--no-save", "Hi")
    assert files() == {}
    run(*ask, "Hi")
    before = files()
    assert json.loads(run(*ask, "--no-save", SECRET))["usage"]["prompt_tokens_details"]["cached_tokens"] > len(BEFORE)
    assert files() == before


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_a_pin_and_a_recent_prompt_keep_only_their_own_start_of_an_old_one(models, cache_dir, family):
    stored(models[family], f"{BEFORE[:30]} {SECRET}")
    time.sleep(0.1)
    since = time.time()
    stored(models[family], f"{BEFORE[:30]} A recent prompt.")
    with closing(cached(models[family])) as llm:
        llm.kv.warm(f"{BEFORE[:20]} A pinned prompt.", pin="p")
        clear_before(llm.kv, since - 0.05)
        assert (holders(cache_dir, "the safe"), reused(models[family], f"{BEFORE[:30]} A recent prompt.")) == ([], 46)
        llm.kv.clear()
        assert (holders(cache_dir, BEFORE[19:25]), reused(models[family], f"{BEFORE[:20]} A pinned prompt.?")) == (
            [],
            37,
        )


def test_warming_or_importing_a_pin_again_replaces_it_unless_it_is_added_to(models, tmp_path):
    def exported(cache_dir=None):
        llamakv.CacheDirectory(cache_dir).export_pin("h", tmp_path / "out" / "h.llamakv", overwrite=True)
        return [text for text in ("First", "Second", "Third", "Fourth") if holders(tmp_path / "out", text)]

    (tmp_path / "out").mkdir()
    warm, other = ["warm", "-m", models["dense"], "-t", 1, "--pin", "h"], llamakv.CacheDirectory(tmp_path / "other")
    for text in ("Third", "Fourth"):
        (tmp_path / text).write_text(text)
    for flags, expected in (
        (["--system", "First"], ["First"]),
        (["--system", "Second", "--add"], ["First", "Second"]),
        ([tmp_path / "Third", tmp_path / "Fourth"], ["Third", "Fourth"]),
    ):
        run(*warm, *flags)
        assert exported() == expected
        other.import_pin(tmp_path / "out" / "h.llamakv")
        assert exported(tmp_path / "other") == expected
    assert holders(tmp_path / "out", str(tmp_path)) == []


def test_a_pin_can_be_replaced_where_there_is_room_for_only_one(models):
    with closing(cached(models["dense"])) as llm:
        llm.kv.warm(random_text(5, 900), pin="h")
        llm.kv.budget(disk_bytes=int(llm.kv.stats().disk.used_bytes * 1.4))
        with pytest.raises(llamakv.LlamaKVError, match="does not fit"):
            llm.kv.warm(random_text(6, 900), pin="h", add=True)
        llm.kv.warm(random_text(6, 900), pin="h")
    assert reused(models["dense"], random_text(6, 900)) == 899


def test_ls_names_each_source_and_clear_takes_its_ids(models, tmp_path, cache_dir):
    (tmp_path / "notes.txt").write_text(AFTER)
    (tmp_path / "rows.txt").write_text("one\ntwo\n")
    model = ["-m", models["dense"], "-t", 1]
    run("chat", *model, "-n", 2, "--conversation", "taxes", "-f", tmp_path / "notes.txt", SECRET)
    run("batch", *model, "-n", 2, "--system", BEFORE, "-i", tmp_path / "rows.txt")
    run("warm", *model, "--system", "Be brief.", "--pin", "brief")
    run("chat", *model, "-n", 2, "--conversation", "hello", "Hello")

    def leaves(*flags):
        lines = json.loads(run("ls", "--json", *flags))
        return {line["sources"][0]: line for line in lines if len(line["sources"]) == 1}

    by_size = leaves()
    assert list(by_size)[:2] == ["conversation taxes (notes.txt)", "conversation hello"]
    assert (next(iter(leaves("--sort", "used"))), by_size["a warmed system prompt"]["pins"]) == (
        "conversation hello",
        ["brief"],
    )
    assert "conversation taxes (notes.txt)" in run("ls")
    assert "no line has the id" in CliRunner().invoke(main, ["clear", by_size["job rows.txt"]["id"], "123"]).output
    run("clear", by_size["conversation taxes (notes.txt)"]["id"], by_size["a warmed system prompt"]["id"])
    assert (holders(cache_dir, ENDING), set(by_size) - set(leaves())) == ([], {"conversation taxes (notes.txt)"})


def test_children_that_name_the_wrong_parent_after_a_race_are_still_followed(models, cache_dir):
    """Both store their first segment under one key, so the second's later blocks name the first's segment."""
    first, second = cached(models["dense"], ram_bytes=0), cached(models["dense"])
    second._llamakv.model.store.reads_disk = False
    for llm, text in ((first, f"A {AFTER}"), (second, f"A secret, {BEFORE} and {AFTER[::-1]}")):
        first_logits(llm, text)
        llm.close()
    assert llamakv.CacheDirectory().forget("nowhere").entries == 0
    llamakv.CacheDirectory().forget("secret")
    assert (holders(cache_dir, AFTER[::-1][-30:]), reused(models["dense"], f"A {AFTER}")) == ([], 401)


def test_a_wrapped_llama_keeps_image_encodings_in_its_namespace(tmp_path, cache_dir):
    model, projector = tiny.write_vision(tmp_path)
    content = [{"type": "image_url", "image_url": {"url": tiny.image_uri((255, 0, 0))}}, {"type": "text", "text": "Hi"}]
    counts = []
    for namespace in ("alice", "bob", "alice"):
        with closing(
            cached(model, {"chat_handler": MTMDChatHandler(str(projector), verbose=False)}, namespace=namespace)
        ) as llm:
            llm.create_chat_completion([{"role": "user", "content": content}], max_tokens=1)
        counts.append(len(list(cache_dir.glob("*/entries/encoding/*"))))
    assert counts == [counts[0], 2 * counts[0], 2 * counts[0]]


def test_a_short_text_is_forgotten_only_as_a_whole_word(models, own_directories):
    with closing(cached(models["dense"])) as llm:
        new_chat(llm, "plans").ask("We cannot finish the annual planning.")
        new_chat(llm, "people").ask('Ask ANN, and {"who": "\\nAnn2"}')
    forgotten = llamakv.CacheDirectory().forget("Ann")
    assert (forgotten.conversations, ["plans" in line for line in forgotten.unsearchable]) == ({"people": 2}, [True])
    assert (holders(own_directories, "ANN"), len(holders(own_directories, "annual planning"))) == ([], 2)


@pytest.mark.parametrize(
    ("text", "written", "is_found"),
    [
        ("меня зовут иван", "Меня зовут Иван.", True),
        ("Herr Özil aus Köln", "herr özil aus Köln", True),
        ("Аня", "Это аня!", True),
        ("Аня", "Таня и баня", False),
        ("Ann", "Année", False),
        ("Bob", "密码Bob", True),
        ("密码", "我的密码是", True),
        ("Bob", json.dumps("“Bob”"), True),
        ("7391", json.dumps("密码7391"), True),
        ("7391", "pin%207391", True),
        ("7391", "173912", False),
        ("one two three", json.dumps("one two\r\nthree"), True),
        ("pass word", "pass\xa0word", True),
        (f"name{' ' * 70}4711", f"name{' ' * 70}4711", True),
    ],
)
def test_the_cache_and_conversations_agree_on_what_is_the_text(text, written, is_found):
    patterns = patterns_for(text)
    assert bool(patterns.in_strings.search(written)) == is_found
    assert bool(patterns.in_cache.pattern.search(written.encode())) == is_found


@pytest.mark.parametrize("family", ["dense", "lfm2"])
@pytest.mark.parametrize("pin", [None, "p"])
def test_a_prompt_that_breaks_off_inside_the_text_loses_its_beginning(models, own_directories, family, pin):
    with closing(cached(models[family])) as llm:
        llm.kv.warm(f"{BEFORE} {SECRET} {AFTER[:350]}", pin=pin)
    assert llamakv.CacheDirectory().forget(f"{SECRET} {AFTER}").entries
    assert holders(own_directories, "the safe") + holders(own_directories, ENDING) == []
    assert reused(models[family], BEFORE) == (len(BEFORE) - 1 if family == "dense" else 0)


def test_a_long_text_spares_prompts_that_only_begin_like_it(models):
    stored(models["dense"], AFTER * 2 + "First file.", AFTER * 2 + "Second file.")
    llamakv.CacheDirectory().forget(AFTER * 2 + "First file.")
    assert [reused(models["dense"], AFTER * 2 + text) for text in ("First file.", "Second file.")] == [800, 811]


def test_a_text_that_is_not_there_is_not_reported_as_removed(own_directories):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / "release-c3d0abd.zip") as archive:
        archive.extractall(own_directories)
    assert list(own_directories.glob("cache/*/entries/reply/*"))
    assert run("forget", "never typed anywhere", "--yes").startswith("The text was not found.")
    assert not list(own_directories.glob("cache/*/entries/reply/*"))


def test_a_source_that_is_named_so_is_reported_and_stays(models, tmp_path):
    (tmp_path / "merger.txt").write_text(AFTER)
    run("warm", "-m", models["dense"], "-t", 1, tmp_path / "merger.txt", "--pin", "p")
    forgotten = llamakv.CacheDirectory().forget("merger")
    assert (forgotten.entries, forgotten.pins, "merger.txt' has it in its name" in forgotten.unsearchable[0]) == (
        1,  # The pin's recipe, which has the file's path.
        [],
        True,
    )


def test_a_pin_is_replaced_only_in_its_own_namespace(models):
    for namespace, text in (("alice", "Old"), ("bob", "Bob's"), ("alice", "New")):
        with closing(cached(models["dense"], namespace=namespace)) as llm:
            llm.kv.warm(text, pin="h")
    llamakv.CacheDirectory().clear()
    assert sorted(line.preview for line in llamakv.CacheDirectory().ls()) == ["Bob's", "New"]


def test_a_process_without_a_disk_tier_honours_forget(models):
    with closing(cached(models["dense"], disk_bytes=0)) as llm:
        first_logits(llm, PROMPT)
        llamakv.CacheDirectory().forget(SECRET)
        first_logits(llm, PROMPT)
        assert llm.kv.last.cached_tokens == 0


def test_a_reply_that_could_repeat_a_text_forgotten_meanwhile_is_not_saved(models):
    def forget_once(tokens, logits):
        if not done:
            done.append(llamakv.CacheDirectory().forget(SECRET))
        return logits

    done = []
    with closing(cached(models["dense"])) as llm:
        chat = new_chat(llm, "x")
        chat.ask(SECRET)
        chat.sampling["logits_processor"] = [forget_once]
        chat.ask("Say it again")
    assert [turn.is_answered for turn in ConversationFolder().read("x").turns] == [True, False]


def test_an_open_engine_does_not_go_on_from_a_forgotten_prompt_that_its_slot_still_holds(models, decoded):
    prompt = f"swordfish {random_text(0, 60)}"
    with closing(cached(models["dense"])) as llm, llamakv.Engine(llm) as engine:
        engine.create(prompt=prompt, max_tokens=1)
        llm.kv.flush()
        llamakv.CacheDirectory().forget("swordfish")
        decoded.take()
        engine.create(prompt=prompt, max_tokens=1)
        assert decoded.take() == len(prompt)
