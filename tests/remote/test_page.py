"""The walk-through in docs/remote.md runs, and each machine in it gets what the page says."""

import re
from pathlib import Path

from click.testing import CliRunner

from llamakv.cli.main import main
from tests import tiny
from tests.helpers.support import random_text
from tests.test_docs import ROOT, commands, examples

PAGE = ROOT / "docs/remote.md"


def test_the_walk_through(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "model.gguf")
    Path("handbook.txt").write_text(random_text(0, 600) + "\n")
    for name, value in re.findall(r"^export (\w+)=(\S+)", PAGE.read_text(), re.M):
        monkeypatch.setenv(name, value)
    Path("team-folder").mkdir()

    def run(arguments):
        # The tiny model never ends a reply by itself.
        result = CliRunner().invoke(main, arguments + {"chat": ["-t", "1", "-n", "4"]}.get(arguments[0], []), input="")
        assert result.exit_code == 0, result.output
        return result.output

    *first, unpin = commands(PAGE)
    _warm, _push, listed, fetched, _pull, from_pin = map(run, first)
    assert listed.startswith("handbook  6")
    assert re.search(r"\(6\d\d from the remote\)", fetched)
    assert re.search(r"\(6\d\d from disk\)", from_pin)
    exec(examples(PAGE, "python")[0], {})
    assert re.match(r"6\d\d\n\[RemotePin\(name='handbook'", capsys.readouterr().out)
    assert "with 3 blocks" in run(unpin)
