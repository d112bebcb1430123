"""The docs say what the code does. `python -m tests.test_docs` rewrites the CLI reference."""

import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path

import click
import pandas
import pytest
from click.testing import CliRunner

from llamakv.cli.main import main
from tests import tiny
from tests.helpers.agents import ANSWER, FAMILIES
from tests.helpers.documents import pdf, write_folder
from tests.helpers.serving import serving

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "models/README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = ("agents.md", "frameworks.md", "remote.md", "server.md")


def help_sections(command, parent=None):
    context = click.Context(command, parent, command.name, terminal_width=110, **command.context_settings)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from help_sections(command.get_command(context, name), context)


def cli_reference():
    head = "# Command line\n\nGenerated from `--help` by `python -m tests.test_docs`.\n"
    return "\n".join([head, *help_sections(main)])


def test_the_cli_reference_is_current():
    assert (ROOT / "docs/cli.md").read_text() == cli_reference(), "run `python -m tests.test_docs`"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.+)", prose, re.M)}


def commands(page):
    """The arguments of each `llamakv` command in its examples."""
    lines = "".join(examples(page, "sh")).replace("\\\n", "").splitlines()
    lines += re.findall(r"^\$ (.*)", page.read_text(), re.M)
    for words in (shlex.split(line, comments=True) for line in lines):
        if "llamakv" in words:
            yield list(takewhile(lambda word: word not in ("<", ">"), words[words.index("llamakv") + 1 :]))


@pytest.fixture
def example_files(adapters, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "model.gguf")
    (tmp_path / "vision").mkdir()
    for source, target in zip(tiny.write_vision(tmp_path / "vision"), ("vlm.gguf", "mmproj.gguf"), strict=True):
        shutil.copy(source, target)
    shutil.copy(adapters["a"], "style.gguf")
    Path("handbook.txt").write_text("Everyone gets thirty days of leave. " * 10)
    Path("report.pdf").write_bytes(pdf("The risks are few."))
    write_folder(Path("notes"), 2, 40)
    pandas.DataFrame({"body": ["I was charged twice."]}).to_excel("tickets.xlsx", index=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[3:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_the_example_commands_have_real_flags(page):
    for name, *arguments in commands(page):
        command = main.get_command(click.Context(main), name)
        command.make_parser(click.Context(command)).parse_args(arguments)


@pytest.mark.usefixtures("example_files")
def test_the_readmes_commands_run(tmp_path):
    # The tiny model never ends a reply by itself.
    limits = {"models": [], "chat": ["-t", "1", "-n", "4"], "batch": ["-t", "1"]}
    *others, (_, *serve_flags) = commands(PAGES[0])
    for arguments in others:
        result = CliRunner().invoke(main, arguments + limits[arguments[0]], input="")
        assert result.exit_code == 0, result.output
    assert pandas.read_excel("sorted.xlsx", engine="calamine")["answer"][0] in ("Payment", "Delivery")
    (client_example,) = examples(ROOT / "docs/server.md", "python")
    with serving(tmp_path, *serve_flags, "-t", 1, "-n", 4) as server:
        exec(client_example.replace("http://127.0.0.1:8000/v1", str(server.client.base_url)), {})


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page, "python") and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_python_examples_run(page):
    """A page's examples run in order, in one namespace, among the files that they name."""
    exec("\n".join(examples(page, "python")), {"image_url": tiny.image_uri((255, 0, 0))})


def test_the_agent_recipe_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    FAMILIES["Qwen 3.5"].write(tmp_path / "model.gguf")
    (example,) = examples(ROOT / "docs/agents.md", "python")
    exec(example, {})
    assert capsys.readouterr().out == f"{ANSWER}\n"


if __name__ == "__main__":
    (ROOT / "docs/cli.md").write_text(cli_reference())
