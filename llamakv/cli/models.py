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
    written or downloaded. A model of Ollama's that llama.cpp cannot load is marked.

    \b
    Example:
      llamakv models
    """
    from llamakv.hub.inventory import models_on_this_machine
    from llamakv.hub.ollama import OTHER_COPY_ADVICE
    from llamakv.llamacpp.trial import load_problems

    found = models_on_this_machine()
    problems = load_problems(each.files.weights for each in found if each.files.name)
    if as_json:
        print_json(
            [
                {
                    "source": each.source,
                    "arguments": each.arguments,
                    "path": str(each.files.weights),
                    "projector": str(each.files.projector) if each.files.projector else None,
                    "size_bytes": each.size_bytes,
                    "problem": problems.get(each.files.weights),
                }
                for each in found
            ]
        )
    elif not found:
        click.echo("No models yet; `llamakv chat` fetches a small one, and -hf REPO any other.", err=True)
    else:
        rows = [("SOURCE", "SIZE", "USE WITH")]
        for each in found:
            # As a comment, the mark leaves the flags fit to be pasted.
            mark = f"  # {problems[each.files.weights]}" if each.files.weights in problems else ""
            rows.append((each.source, format_size(each.size_bytes), shlex.join(each.arguments) + mark))
        for source, size, flags in rows:
            click.echo(printable(f"{source:12}  {size:>8}  {flags}").encode(errors="backslashreplace"))
        if problems:
            click.echo(f"\nA model with a # cannot be used. {OTHER_COPY_ADVICE}.", err=True)
