"""The docs say what the code does. `python -m tests.test_docs` rewrites the CLI reference."""

import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path

import click
import pytest

from llamakv.cli.main import main
from tests import tiny
from tests.helpers.agents import ANSWER, FAMILIES
from tests.helpers.serving import serving

ROOT = Path(__file__).parent.parent
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*(ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "models/README.md")), *MANUAL]
REFERENCE = ROOT / "docs/reference"
NEED_A_SERVER_OR_AGENT = ("requests.md", "server.md")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def help_sections(command, parent=None):
    context = click.Context(command, parent, command.name, terminal_width=110, **command.context_settings)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from help_sections(command.get_command(context, name), context)


def cli_reference():
    head = "# Command line\n\nGenerated from `--help` by `python -m tests.test_docs`.\n"
    seen = set()

    def only_once(options):
        is_repeated = options[0] in seen
        seen.add(options[0])
        return f"{options[1]} are those of llamakv chat.\n" if is_repeated else options[0]

    page = "\n".join([head, *help_sections(main)])
    return re.sub(r"^(\w+ options):\n(?:  .*\n)+", only_once, page, flags=re.M)


def test_the_cli_reference_is_current():
    assert (ROOT / "docs/cli.md").read_text() == cli_reference(), "run `python -m tests.test_docs`"


def examples(page, language):
    # tests/wrapper/test_frameworks.py runs the frameworks' recipes.
    text = re.sub(r"^## Frameworks\n.*?(?=^## )", "", page.read_text(), flags=re.S | re.M)
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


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


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, *link)] == []


def test_the_readme_lists_every_page():
    assert [name for name in map(name_of, MANUAL) if f"({name})" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize("page", [page for page in sorted(REFERENCE.glob("*.md")) if any(commands(page))], ids=name_of)
def test_the_example_commands_have_real_flags(page):
    for name, *arguments in commands(page):
        command = main.get_command(click.Context(main), name)
        command.make_parser(click.Context(command)).parse_args(arguments)


@pytest.mark.usefixtures("example_files")
def test_the_servers_example_runs(tmp_path):
    (client_example,) = examples(REFERENCE / "server.md", "python")
    with serving(tmp_path, "-m", "model.gguf", "-t", 1, "-n", 4) as server:
        exec(client_example.replace("http://127.0.0.1:8000/v1", str(server.client.base_url)), {})


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize(
    "page",
    [
        page
        for page in sorted(REFERENCE.glob("*.md"))
        if examples(page, "python") and page.name not in NEED_A_SERVER_OR_AGENT
    ],
    ids=name_of,
)
def test_the_python_examples_run(page):
    """A page's examples run in order, in one namespace, among the files that they name."""
    exec("\n".join(examples(page, "python")), {"image_url": tiny.image_uri((255, 0, 0))})


def test_the_agent_recipe_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    FAMILIES["Qwen 3.5"].write(tmp_path / "model.gguf")
    (example,) = examples(REFERENCE / "requests.md", "python")
    exec(example, {})
    assert capsys.readouterr().out == f"{ANSWER}\n"


if __name__ == "__main__":
    (ROOT / "docs/cli.md").write_text(cli_reference())
