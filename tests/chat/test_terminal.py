"""The interactive chat, driven through a pseudo-terminal."""

import json
import os
import re
import signal
import stat
import sys
import time

import click
import pytest

from llamakv import CacheDirectory
from llamakv.cache.manage.delete_conversations import delete_conversations
from llamakv.conversations.folder import ConversationFolder
from llamakv.settings import ModelSettings
from tests import tiny
from tests.chat.test_chat import TURN_OVERHEAD, answer, invoke, latest, refusing, reused, write_image
from tests.helpers.documents import block, write_folder
from tests.helpers.support import random_text
from tests.helpers.traces import holders

pexpect = pytest.importorskip("pexpect")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")

# The editor turns bracketed paste on just before it draws the prompt, and has the terminal by then.
READY = re.escape("\x1b[?2004h")
REUSE = r"Reused ([\d,]+) of ([\d,]+) prompt tokens[^\n]*\n"
ENDLESS = ("-n", -1, "-c", 32768)


class Screen:
    def __init__(self, arguments):
        command = ["-m", "llamakv", "chat", *map(str, ["-t", 1, "-n", 8, "--temp", 0, *arguments])]
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.child = pexpect.spawn(
            sys.executable, command, env=environment, encoding="utf-8", timeout=60, dimensions=(50, 200)
        )
        self.child.delaybeforesend = None
        self.greeting = self.until_prompt()

    def until_prompt(self):
        self.child.expect(READY)
        return self.child.before

    def enter(self, keys):
        """What was printed between sending the line and the next prompt."""
        self.child.send(keys + "\r")
        return self.until_prompt().rpartition("\x1b[?2004l")[2]

    def begin_reply(self, text):
        self.child.send(text + "\r")
        self.child.expect_exact("\x1b[?2004l")
        self.child.expect(r"[ -~]{40}")

    def wait_for_exit(self):
        self.child.expect(pexpect.EOF)
        self.child.close()
        assert "Traceback" not in self.child.before
        return self.child.exitstatus


@pytest.fixture
def start():
    screens = []

    def start(*arguments):
        screens.append(Screen(arguments))
        return screens[-1]

    yield start
    for screen in screens:
        screen.child.close(force=True)


def newly_decoded(completion):
    return completion["usage"]["prompt_tokens"] - reused(completion)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_conversation_survives_exit_in_private_files(start, models, own_directories):
    screen = start("-m", models["dense"], "--system", random_text(1, 300))
    assert re.search(REUSE, screen.enter("One?"))
    screen.child.sendeof()
    assert screen.wait_for_exit() == 0
    assert f"--conversation {ConversationFolder().latest()}" in screen.child.before
    assert newly_decoded(answer("--continue", "Two?")) <= len("x>\nTwo?") + TURN_OVERHEAD

    screen = start("--continue")
    assert "after turn 2" in screen.greeting
    screen.child.send("\x1b[A")
    screen.child.expect("One")
    screen.enter("")
    assert [turn.user for turn in latest().turns] == ["One?", "Two?", "One?"]
    data = own_directories / "data"
    assert (data / "history").is_file()
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [data, *data.rglob("*")]} == {0}


def test_ctrl_c_and_sigterm_keep_the_reply_so_far(start, models):
    screen = start("-m", models["dense"], *ENDLESS)
    screen.begin_reply("One?")
    screen.child.sendintr()
    assert "; stopped" in screen.until_prompt()
    screen.child.send("never sent\x03")
    assert "Ctrl-D" in screen.until_prompt()
    screen.begin_reply("Two?")
    screen.child.kill(signal.SIGTERM)
    assert screen.wait_for_exit() == 128 + signal.SIGTERM
    assert [(turn.user, turn.ending, len(turn.assistant) >= 30) for turn in latest().turns] == [
        ("One?", "interrupted", True),
        ("Two?", "interrupted", True),
    ]
    assert newly_decoded(answer("--continue", "Three?")) <= len("x>\nThree?") + TURN_OVERHEAD


def test_a_kill_loses_only_the_reply_that_was_streaming(start, models):
    screen = start("-m", models["dense"], "--system", random_text(1, 300), *ENDLESS)
    screen.begin_reply("One?")
    screen.child.sendintr()
    screen.until_prompt()
    screen.enter("/stats")  # This waits for the cache's writer.
    screen.begin_reply("Two?")
    screen.child.kill(signal.SIGKILL)
    screen.wait_for_exit()
    assert [(turn.user, bool(turn.assistant)) for turn in latest().turns] == [("One?", True), ("Two?", False)]
    assert newly_decoded(answer("--continue", "--no-save", "Next?")) <= len("x>\nNext?") + TURN_OVERHEAD

    screen = start("--continue")
    assert "/retry" in screen.greeting
    screen.enter("/retry")
    assert [(turn.user, bool(turn.assistant)) for turn in latest().turns] == [("One?", True), ("Two?", True)]


def test_two_terminals_on_one_conversation_lose_nothing(start, models):
    left, right = (start("-m", models["dense"], "--conversation", "shared") for _ in range(2))
    left.enter("Left one")
    assert "another terminal: 1" in right.enter("Right one")
    left.child.send("Left two\r")
    right.child.send("Right two\r")
    left.until_prompt()
    right.until_prompt()
    left.enter("Left three")
    right.enter("Right three")
    assert "Left three" in left.enter("/undo")
    turns = latest().turns
    assert sorted(turn.user for turn in turns) == ["Left one", "Left two", "Right one", "Right three", "Right two"]
    assert all(turn.assistant for turn in turns)


def test_slash_commands_and_several_lines(start, models):
    screen = start("-m", models["dense"], "-c", 512, "--conversation", "first")
    assert "/retry" in screen.enter("/help")
    for mistake, words in {
        "/undo": "no turn",
        "/retry now": "takes nothing",
        "/nope": "not a command",
        "/image a.png": "--mmproj",
        "/system " + "x" * 600: "raise -c",
        "x" * 600: "raise -c",
    }.items():
        assert words in screen.enter(mistake)
    assert ConversationFolder().names() == []

    screen.enter('/system """Be\rbrief."""')
    assert "Be\r\nbrief." in screen.enter("/system")
    for keys in ('"""\rone\r\rtwo\r"""', "one\x1b\rtwo", "\x1b[200~/one\r\ntwo\x1b[201~", "/etc/hosts is?", "gone"):
        screen.enter(keys)
    assert "Took back: gone" in screen.enter("/undo")
    cached_tokens, prompt_tokens = re.search(REUSE, screen.enter("/retry")).groups()
    assert int(cached_tokens) == int(prompt_tokens) - 1
    assert [turn.user for turn in latest().turns] == ["one\n\ntwo", "one\ntwo", "/one\ntwo", "/etc/hosts is?"]
    assert "Turns: 4" in screen.enter("/stats")

    assert "exists" in screen.enter("/new first")
    screen.enter("/new second")
    screen.enter("Hi")
    assert (ConversationFolder().names(), latest().system) == (["second", "first"], "Be\nbrief.")
    screen.enter('/system ""')
    assert (latest().system, len(latest().turns)) == (None, 1)
    screen.child.send("/bye\r")
    assert screen.wait_for_exit() == 0


def test_the_terminal_prepares_while_it_waits_and_shows_progress(start, models, own_directories):
    screen = start("-m", models["dense"], "--system", random_text(1, 300), "--no-save")
    wait_until(lambda: f"decoded {len('<system.>.<user.') + 300} while you typed" in screen.enter("/stats"))
    assert "Reading the prompt" not in screen.enter("Short?")
    assert "Reading the prompt" in screen.enter(f"\x1b[200~{random_text(2, 400)}\x1b[201~")
    assert not (own_directories / "data").exists()


def test_images_in_the_terminal(start, tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    red, blue = write_image(tmp_path / "red.png", (255, 0, 0)), write_image(tmp_path / "blue.png", (0, 0, 255))
    screen = start("-m", model, "--mmproj", projector, "--image", red, "--json")
    shown = screen.enter("What?")
    completion = json.JSONDecoder().raw_decode(shown[shown.index("{") :])[0]
    screen.enter(f"/image {blue}")
    screen.enter("And this?")
    screen.enter("Sure?")
    turns = latest().turns
    assert turns[0].assistant == completion["choices"][0]["message"]["content"]
    assert [turn.images for turn in turns] == [[tiny.image_uri((255, 0, 0))], [tiny.image_uri((0, 0, 255))], []]


def test_files_are_completed_attached_and_decoded_while_typing(start, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()
    first, second = write_folder(tmp_path / "my notes", 2, 200)
    (tmp_path / "long.txt").write_text("x" * 2000)
    screen = start("-m", models["qwen35"], "-c", 1024, "-f", first.relative_to(tmp_path))
    assert "next message: my notes/00.txt." in screen.greeting
    screen.child.send("/file my n\t")
    screen.child.expect_exact("otes/")
    screen.child.send("01\t")
    screen.child.expect_exact(".txt")
    assert "next message: my notes/00.txt, my notes/01.txt." in screen.enter("")
    assert "too many for a context of 1,024; -c 2816" in screen.enter("/file long.txt")
    assert "cannot read gone" in screen.enter("/file gone")
    assert 'cannot read "' in screen.enter('/file "')
    files = "".join(block(path.relative_to(tmp_path), path.read_text()) for path in (first, second))
    wait_until(lambda: f"decoded {len('<user.' + files)} while you typed" in screen.enter("/stats"))
    shown = screen.enter("And long.txt?")
    assert "/file long.txt attaches its text" in shown
    assert int(re.search(REUSE, shown)[1]) == len("<user." + files)
    assert "has that already" in screen.enter(r"/file my\ notes")
    assert "has that already" in screen.enter(r"/file 'my notes/00.txt' my\ notes/01.txt")
    assert "next message: my notes/00.txt" in screen.enter("/undo")
    screen.enter("Again?")
    assert [turn.text for turn in latest().turns] == [files + "Again?"]
    second.write_text("Edited")
    assert "next message: my notes/01.txt." in screen.enter("/file 'my notes'")
    screen.enter('/file ""')
    assert "my notes/00.txt\r\nmy notes/01.txt\x1b" in screen.enter("/file")


def test_set_and_model(start, models, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "schema.json").write_text('{"const": "**yes**"}')
    screen = start("-m", models["dense"], "-c", 512)
    screen.enter("/set parameter n 3")
    for mistake, words in {
        "/set temp hot": "not a valid",
        "/set top-p 2": "not in the range",
        "/set n 0": "no room",
        "/set temp": "needs a value",
        "/set colour red": "is no setting",
        '/set stop "a': "not closed",
        "/set schema {": "not valid JSON",
        "/model gone.gguf": "does not exist",
        "/model -c many": "Invalid value for '-c'",
    }.items():
        assert words in screen.enter(mistake)
    screen.enter("One?")
    screen.enter('/set n ""')
    assert "Set schema" in screen.enter('/set schema {"const": "no"}')
    screen.enter("/set schema ~/schema.json")
    screen.enter(r'/set --stop "a b" \n')
    assert re.search(r'n-predict +default.*temp +0.0.*stop +\["a b", "\\n"\].*given', screen.enter("/set"), re.S)
    screen.enter('/set stop ""')
    assert '"**yes**"' in screen.enter("Two?")
    first, second = latest().turns
    assert (len(first.assistant), json.loads(second.assistant)) == (3, "**yes**")

    refuses = tiny.write_model(tmp_path / "refuses.gguf", chat_template=refusing("true"))
    assert "cannot render" in screen.enter(f"/model {refuses}")
    assert "dense.gguf, with a context of 512" in screen.enter("/model")
    assert re.search(REUSE, screen.enter("/retry"))[1] != "0"
    assert "swa.gguf, with a context of 8,192" in screen.enter(f"/model {models['swa']}")
    assert "swa.gguf, with a context of 1,024" in screen.enter("/model -c 1024")
    assert "dense.gguf, with a context of 8,192" in screen.enter(f"/model -m '{models['dense']}' -fa off")
    assert latest().model == ModelSettings(models["dense"], flash_attention=False)
    assert re.search(REUSE, screen.enter("Three?"))
    screen.child.sendeof()
    assert screen.wait_for_exit() == 0
    assert newly_decoded(answer("--continue", "Four?")) <= len("x>\nFour?") + TURN_OVERHEAD


def test_a_reply_is_markdown_on_a_terminal_and_plain_elsewhere(start, tmp_path):
    pieces = [b"# Title", b"\n- A *", b"*bold", b"** <b>tag</b>", b" `open"]
    model, text = tiny.write_scripted(tmp_path / "model.gguf", pieces), b"".join(pieces).decode()
    shown = start("-m", model, "--quiet").enter("Hi")
    assert "\x1b[1mbold\x1b[0m" in shown
    assert "Title\r\n• A bold <b>tag</b> `open\r\n" in click.unstyle(shown)
    assert "Reused" not in shown
    assert latest().turns[0].assistant == text
    assert invoke("-m", model, "Hi").stdout == text + "\n"


def test_undo_takes_a_message_out_of_every_file_and_of_the_history_keys(start, models, own_directories):
    secret = "the safe code is 7391"
    screen = start("-m", models["dense"], "--system", random_text(1, 300))
    screen.enter("Kept?")
    screen.enter(secret)
    screen.enter("/stats")  # This waits for the cache's writer.
    assert {name.split("/")[0] for name in holders(own_directories, secret)} == {"cache", "data"}
    screen.enter("/undo")
    shown = screen.enter("\x1b[A" * 3)
    assert [turn.user for turn in latest().turns] == ["Kept?", "Kept?"]
    assert int(re.search(REUSE, shown)[1]) > 300
    screen.child.sendeof()
    assert screen.wait_for_exit() == 0
    assert holders(own_directories, secret) == []


def test_a_file_that_is_taken_off_leaves_the_cache(start, models, own_directories, tmp_path):
    secret = "the safe code is 7391"
    (tmp_path / "notes.txt").write_text(f"{random_text(2, 300)} {secret} {random_text(3, 300)}")
    screen = start("-m", models["dense"], "--system", random_text(1, 300), "-f", tmp_path / "notes.txt")
    wait_until(lambda: screen.enter("/stats") and holders(own_directories, secret))
    screen.enter('/file ""')
    screen.child.sendeof()
    assert screen.wait_for_exit() == 0
    assert holders(own_directories, secret) == []


def test_an_open_terminal_does_not_store_a_forgotten_text_again(start, models, own_directories, tmp_path):
    secret = "the safe code is 7391"
    (tmp_path / "notes.txt").write_text(f"{random_text(2, 300)} {secret}")
    unsent = start("-m", models["dense"], "--conversation", "unsent", "--system", secret, "-f", tmp_path / "notes.txt")
    saved = start("-m", models["dense"], "--conversation", "saved", "--system", f"Be brief, {secret}.")
    saved.enter("One?")
    CacheDirectory().forget(secret)
    assert "give it again" in unsent.enter("One?")
    saved.enter("/new other")
    for screen in (unsent, saved):
        assert re.search(REUSE, screen.enter("Two?"))
        screen.child.sendeof()
        assert screen.wait_for_exit() == 0
    assert holders(own_directories, secret) == []


def test_leaving_a_conversation_that_was_deleted_meanwhile(start, models):
    screen = start("-m", models["dense"], "--conversation", "gone")
    screen.enter("One?")
    delete_conversations(ConversationFolder(), ["gone"])
    screen.child.send("/bye\r")
    assert screen.wait_for_exit() == 0
    assert ConversationFolder().names() == []
