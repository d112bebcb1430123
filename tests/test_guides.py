"""The README and each guide run as they are written, and give what they promise.

A page's `sh` and `python` blocks run in order, in a folder that stands for a clone whose default model is a tiny one.
A Python block that begins with `# NAME.py` is saved under that name. A block is left out only if a comment before it
says `Not run by the tests`, and why.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import struct
import subprocess
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pandas
import pytest
from click.testing import CliRunner

import llamakv
from llamakv.cli.main import main
from llamakv.hub import DEFAULT_REPO
from llamakv.hub.resolve import converted_name
from tests import tiny
from tests.helpers.serving import serving

ROOT = Path(__file__).parent.parent
GUIDES = ROOT / "docs/guides"
BLOCK = re.compile(r"(<!-- Not run by the tests: .+ -->\n)?```(\w+)\n((?s:.*?))```")
SERVER_URL = "http://127.0.0.1:8000/v1"
REPLY = "Thirty days."
# The tiny models have a token for each byte.
HANDBOOK_TOKENS = len((GUIDES / "handbook.txt").read_text().strip())


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text())
    return [(language, code) for skipped, language, code in found if language in languages and not skipped]


class Reader:
    """Follows a page. llamakv and Python run in this process for speed, and only the server has its own."""

    def __init__(self, monkeypatch, capsys, servers):
        self._monkeypatch, self._capsys, self._servers = monkeypatch, capsys, servers
        self._server = None

    def steps(self, page):
        """Yield what each run of llamakv or Python prints. A step runs only when its output is asked for."""
        for language, code in blocks(page, "sh", "python"):
            if language == "sh":
                for line in code.replace("\\\n", "").splitlines():
                    yield from self._command(line)
            elif name := re.match(r"# (\w+\.py)\n", code):
                Path(name[1]).write_text(code)
            else:
                yield self.python_code(code)

    def python_code(self, code, *arguments):
        assert self._server or SERVER_URL not in code
        Path("running.py").write_text(code.replace(SERVER_URL, self._server.url) if self._server else code)
        self._monkeypatch.setattr("sys.argv", ["running.py", *arguments])
        names = runpy.run_path("running.py")
        if "llm" in names:
            names["llm"].close()  # The end of a process would do this.
        return self._capsys.readouterr().out

    def _command(self, line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            yield self.python_code(Path(arguments[0]).read_text(), *arguments[1:])
        elif program == "llamakv" and arguments[0] == "serve":
            if self._server:
                self._server.stop()
            self._server = self._servers.enter_context(serving(Path.cwd(), *arguments[1:], "-t", 1))
        elif program == "llamakv":
            result = CliRunner().invoke(main, arguments, input="", catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            yield result.output
        else:
            self._shell(line)

    def _shell(self, line):
        """Run a line in the shell, and keep what it does to llamakv's variables."""
        printed = subprocess.run(["sh", "-ec", f"{line}\nenv"], check=True, stdout=subprocess.PIPE, text=True).stdout
        for name in [name for name in os.environ if name.startswith("LLAMAKV_")]:
            self._monkeypatch.delenv(name)
        for name, value in re.findall(r"^(LLAMAKV_\w+)=(.*)", printed, re.M):
            self._monkeypatch.setenv(name, value)


@pytest.fixture
def default_model(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.setenv("LLAMAKV_MODELS_DIR", str(tmp_path / "models"))
    return tiny.write_scripted(tmp_path / "models" / converted_name(DEFAULT_REPO), [REPLY.encode()])


@pytest.fixture
def reader(default_model, tmp_path, monkeypatch, capsys):
    shutil.copytree(GUIDES, tmp_path / "docs/guides")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LLAMAKV_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("llamakv.loader.usable_cores", lambda: 1)  # A tiny model is slower with more threads.
    with ExitStack() as servers:
        yield Reader(monkeypatch, capsys, servers)


def reused(output):
    return int(re.search(r"Reused ([\d,]+) of", output)[1].replace(",", ""))


def assert_as_shown(page, start, output):
    """The output that the page shows from `start` on was printed, apart from its numbers and what it leaves out."""
    (shown,) = [text[text.index(start) :] for _, text in blocks(page, "text") if start in text]
    shown, output = (re.sub(r"\d+([,.]\d+)*( [kM]B)?", "N", text) for text in (shown, output))
    pattern = ".*".join(map(re.escape, re.split(r"\.\.\.\n?", shown)))
    assert re.search(pattern, output, re.S), f"{shown}\nis not in\n{output}"


def test_every_guide_has_a_test():
    assert [page.name for page in GUIDES.glob("*.md") if f"test_{page.stem.replace('-', '_')}" not in globals()] == []


def test_the_readme(reader):
    page = ROOT / "README.md"
    first_run, first_chat, second_chat = reader.steps(page)
    assert first_run == f"{REPLY}\n"
    assert reused(first_chat) < HANDBOOK_TOKENS <= reused(second_chat)
    ((_, program),) = blocks(page, "python")
    assert reused(reader.python_code(program + "print('Reused', llm.kv.last.disk_tokens, 'of')")) >= HANDBOOK_TOKENS


def test_add_to_a_program(reader):
    first, second, stats = reader.steps(GUIDES / "add-to-a-program.md")
    assert first.startswith(f"{REPLY}\nReused 0 of")
    assert reused(second) >= HANDBOOK_TOKENS
    assert "of 20.0 GB" in stats
    assert "in 2 calls" in stats


def test_chat_with_files(reader):
    page = GUIDES / "chat-with-files.md"
    first, second, follow_up, edited, conversations = reader.steps(page)
    assert 0 == reused(first) < HANDBOOK_TOKENS <= reused(second) < reused(follow_up)
    assert_as_shown(page, "Reused 404", second)
    assert "Changed on disk, so the new version is attached: handbook.txt." in edited
    assert len(conversations.splitlines()) == 3
    assert "Staff can park for free" in CliRunner().invoke(main, ["conversations", "show"]).output


def test_label_a_table(reader):
    page = GUIDES / "label-a-table.md"
    steps = reader.steps(page)
    assert_as_shown(page, "Rows: 12, of which", next(steps))
    assert not Path("sorted.csv").exists()
    begun, finished, checked = steps
    assert "Rows: 4 answered, 0 failed" in begun
    assert "Rows: 8 answered, 4 kept from an earlier run, 0 failed" in finished
    assert "Rows: 0 answered, 12 kept" in checked
    table = pandas.read_csv("sorted.csv")
    assert list(table["body"]) == list(pandas.read_csv(GUIDES / "tickets.csv")["body"])
    assert set(table["answer"]) <= {"Payment", "Delivery"}
    assert table["confidence"].between(0, 1).all()
    assert f"({sum(table['answer'] == table['topic'])} of 12); always answering" in checked


def test_serve_an_agent(reader):
    first, after_restart = reader.steps(GUIDES / "serve-an-agent.md")
    assert first.startswith(f"{REPLY}\nReused 0 of")
    assert reused(after_restart) >= HANDBOOK_TOKENS


def test_the_agents_are_told_the_servers_context():
    page = GUIDES / "serve-an-agent.md"
    (size,) = re.findall(r"serve .*-c (\d+)", page.read_text())
    assert re.findall(r"(?:CONTEXT_TOKENS=|context_window = )(\d+)", page.read_text()) == [size, size]
    ((_, settings),) = blocks(page, "json")
    assert json.loads(settings)["provider"]["llamakv"]["models"]["model"]["limit"]["context"] == int(size)


def test_share_with_a_team(reader, caplog, monkeypatch):
    # A tiny model prefills faster than any fetch.
    for name in ("_ALLOWANCE_SECONDS", "_UNJUDGED_SECONDS"):
        monkeypatch.setattr(f"llamakv.cache.remote.fetch.{name}", 60)
    page = GUIDES / "share-with-a-team.md"
    _warmed, _pushed, listed, fetched, pulled, from_pin, unpinned = reader.steps(page)
    assert "has nothing under this $LLAMAKV_REMOTE_SECRET" in caplog.text
    assert listed.startswith("handbook ")
    assert f"({reused(fetched):,} from the remote)" in fetched
    assert min(reused(fetched), reused(from_pin)) >= HANDBOOK_TOKENS
    assert_as_shown(page, "pulled", pulled + from_pin)
    assert "removed handbook from the remote" in unpinned
    assert "LLAMAKV_REMOTE" not in os.environ


def test_run_on_a_gpu(reader):
    """This runs on the CPU, unless llama-cpp-python was built for a GPU. tests/gpu has the tests that need one."""
    first, on_the_cpu = reader.steps(GUIDES / "run-on-a-gpu.md")
    assert 0 == reused(first) < reused(on_the_cpu)
    assert "layers run on" not in on_the_cpu


def test_find_out_why_it_missed(reader):
    page = GUIDES / "find-out-why-it-missed.md"
    _first, other_text, reordered, next_day, other_settings = reader.steps(page)
    assert re.search(r"Today is '\n  prompt  'Tuesday.*\n  stored  'Monday", other_text)
    assert reused(reordered) < HANDBOOK_TOKENS <= reused(next_day)
    assert other_settings.startswith("0 of")
    assert_as_shown(page, "  key type", other_settings)


def test_remove_something_private(reader, own_directories):
    def files_with_the_code():
        """The cache holds a text both as tokens of 64 bits, and spelled with a byte 255 before each token."""
        code = b"4711-0815"
        forms = [code, struct.pack("<9q", *code), b"".join(bytes([255, byte]) for byte in code)]
        files = [path for path in own_directories.rglob("*") if path.is_file()]
        return [path for path in files if any(form in path.read_bytes() for form in forms)]

    page = GUIDES / "remove-something-private.md"
    steps = reader.steps(page)
    next(steps)
    assert_as_shown(page, "The text would", next(steps))
    assert {path.relative_to(own_directories).parts[0] for path in files_with_the_code()} == {"cache", "data"}
    assert "The text was removed" in next(steps)
    assert files_with_the_code() == []
    searched, shown, deleted, unsaved = steps
    assert_as_shown(page, "The text was not found", searched + shown)
    assert (deleted, REPLY in unsaved, files_with_the_code()) == ("Deleted door.\n", True, [])


def test_upgrade(reader, own_directories, default_model, models):
    """The folders are those that release 0.1.0 wrote."""
    with zipfile.ZipFile(ROOT / "tests/fixtures/release-c3d0abd.zip") as archive:
        archive.extractall(own_directories)
    shutil.copy(models["lfm2"], default_model.with_name("lfm2.gguf"))
    version, verified, conversations, renewed = reader.steps(GUIDES / "upgrade.md")
    assert llamakv.__version__ in version
    assert re.fullmatch(r"\d\d sound entries .*; no problems\n", verified)
    assert [line.split()[0] for line in conversations.splitlines()] == ["NAME", "piped", "attached"]
    assert renewed.startswith("brief: 25 tokens")
