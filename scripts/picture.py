"""Runs a few commands for real, and draws what they print as docs/picture.svg. Run `make chat` first."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).resolve().parent.parent / "docs"
COMMANDS = [
    'llamakv chat -f docs/drafts.md -f docs/exact.md --temp 0 -n 60 "Which flag turns drafts off?"',
    'llamakv chat -f docs/drafts.md -f docs/exact.md --temp 0 -n 60 "Which flag turns exact mode on?"',
    "llamakv batch -i tickets.csv -o sorted.csv --labels Payment,Delivery"
    " --template 'Which topic is this ticket about: Payment, Delivery? Ticket: {body}'",
    "cut -d, -f1-3 sorted.csv",
]
TICKETS = "body\nI was charged twice this month.\nMy parcel has not arrived.\nThe invoice shows the wrong amount.\n"


def main() -> None:
    console = Console(record=True, width=120)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "docs").symlink_to(DOCS)
        Path(folder, "tickets.csv").write_text(TICKETS)
        own = {"LLAMAKV_CACHE_DIR": f"{folder}/cache", "LLAMAKV_DATA_DIR": f"{folder}/data"}
        own["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        for command in COMMANDS:
            console.print(Text.assemble(("$ ", "green"), (command, "bold")))
            done = subprocess.run(
                shlex.split(command),
                cwd=folder,
                env=os.environ | own,
                input="",
                capture_output=True,
                encoding="utf-8-sig",
                check=True,
            )
            for output, style in ((done.stdout, ""), (done.stderr, "cyan")):
                if output.strip():
                    console.print(Text(output.strip(), style))
            console.print()
    # Those rules would have readers' browsers fetch a font.
    drawing = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="llamakv"), flags=re.S)
    (DOCS / "picture.svg").write_text(drawing, "utf-8")


if __name__ == "__main__":
    main()
