"""`llamakv models`, which prints what `llamakv.hub.inventory` finds."""

import shlex

import click

from llamakv.cli.options import json_option, print_json
from llamakv.documents.text import printable
from llamakv.units import format_size


@click.command("models", short_help="List the models on this machine.")
@json_option
def models_command(as_json: bool) -> None:
    """List the models on this machine, each with the flags that choose it.

    It looks in llamakv's models folder, Hugging Face's cache, llama.cpp's, Ollama's store and LM Studio's. Nothing is
    written or downloaded.

    \b
    Example:
      llamakv models
    """
    from llamakv.hub.inventory import models_on_this_machine

    found = models_on_this_machine()
    if as_json:
        print_json(
            [
                {
                    "source": each.source,
                    "arguments": each.arguments,
                    "path": str(each.files.weights),
                    "projector": str(each.files.projector) if each.files.projector else None,
                    "size_bytes": each.size_bytes,
                }
                for each in found
            ]
        )
    elif not found:
        click.echo("No models yet; `llamakv chat` fetches a small one, and -hf REPO any other.", err=True)
    else:
        rows = [("SOURCE", "SIZE", "USE WITH")]
        rows += [(each.source, format_size(each.size_bytes), shlex.join(each.arguments)) for each in found]
        for source, size, flags in rows:
            click.echo(printable(f"{source:12}  {size:>8}  {flags}").encode(errors="backslashreplace"))
