"""The docs say what the code does. `python -m tests.test_docs` rewrites the CLI reference."""

import re
import shutil
from pathlib import Path

import click
import pytest

from llamakv.cli.main import main
from tests import tiny
from tests.agents import ANSWER, FAMILIES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", ["README.md", "docs/python.md", "docs/other-caches.md", "docs/managing.md"])
def test_the_python_examples_run(name, adapters, tmp_path, monkeypatch):
    """A page's examples run in order, in one namespace, among the files that they name."""
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "model.gguf")
    (tmp_path / "vision").mkdir()
    for source, target in zip(tiny.write_vision(tmp_path / "vision"), ("vlm.gguf", "mmproj.gguf"), strict=True):
        shutil.copy(source, target)
    shutil.copy(adapters["a"], "style.gguf")
    Path("handbook.txt").write_text("Everyone gets thirty days of leave. " * 10)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.S)
    assert examples
    exec("\n".join(examples), {"image_url": tiny.image_uri((255, 0, 0))})


def test_the_agent_recipe_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    FAMILIES["Qwen 3.5"].write(tmp_path / "model.gguf")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.S)
    exec(example, {})
    assert capsys.readouterr().out == f"{ANSWER}\n"


if __name__ == "__main__":
    (ROOT / "docs/cli.md").write_text(cli_reference())
