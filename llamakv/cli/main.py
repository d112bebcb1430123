"""The `llamakv` command, which finds its subcommands and turns their errors into one line."""

import importlib
import logging
import sys
from io import TextIOWrapper
from typing import Any, cast

import click

from llamakv import __version__
from llamakv.cli.options import check_flags
from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError

# The module of each command, which defines it as `NAME_command`. `--help` lists the commands in this order.
_MODULES = {
    "chat": "chat",
    "conversations": "conversations",
    "models": "models",
    "batch": "batch",
    "serve": "serve",
    "warm": "warm",
    "unpin": "cache",
    "explain": "warm",
    "stats": "cache",
    "ls": "cache",
    "clear": "cache",
    "forget": "cache",
    "budget": "cache",
    "verify": "cache",
    "export": "cache",
    "import": "cache",
    "push": "remote",
    "pull": "remote",
}


class _Commands(click.Group):
    """A group that imports a command's module only on use, so that `stats` never pays for importing llama.cpp."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"llamakv.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            check_flags(command, arguments, ctx)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one, as after `| head`.
        except (LlamaKVError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(name="llamakv", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Run a local GGUF model that computes each prompt once."""
    # Redirected output has the locale's encoding, which on Windows lacks most scripts. A closed stream is None.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        cast(TextIOWrapper, stream).reconfigure(encoding="utf-8", errors="backslashreplace")
    logging.basicConfig(format="llamakv: %(message)s")
    logging.getLogger("llamakv.devices").setLevel(logging.INFO)
