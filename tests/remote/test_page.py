"""The walk-through in docs/remote.md runs, and each machine in it gets what the page says."""

import re
from contextlib import closing
from pathlib import Path

from click.testing import CliRunner

from llamakv.cli.main import main
from tests import tiny
from tests.helpers.support import cached, random_text
from tests.test_docs import ROOT, commands, examples

PAGE = ROOT / "docs/remote.md"


def test_the_walk_through(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "model.gguf")
    Path("handbook.txt").write_text(random_text(0, 600))
    for name, value in re.findall(r"^export (\w+)=(\S+)", PAGE.read_text(), re.M):
        monkeypatch.setenv(name, value)
    outputs = []
    for arguments in commands(PAGE):
        # The tiny model never ends a reply by itself.
        result = CliRunner().invoke(main, arguments + {"chat": ["-t", "1", "-n", "4"]}.get(arguments[0], []), input="")
        assert result.exit_code == 0, result.output
        outputs.append(result.output)
    _warm, _push, listed, fetched, _pull, from_pin, removed = outputs
    assert listed.startswith("handbook  6")
    assert re.search(r"\(6\d\d from the remote\)", fetched)
    assert re.search(r"\(6\d\d from disk\)", from_pin)
    assert "with 3 blocks" in removed
    with closing(cached("model.gguf", remote_write=True)) as llm:
        llm(random_text(0, 600), max_tokens=1)
    capsys.readouterr()
    exec(examples(PAGE, "python")[0], {})
    assert capsys.readouterr().out == "512\n[]\n"
