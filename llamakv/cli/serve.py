"""The flags of `llamakv serve`. The server itself is in `llamakv.server`."""

from dataclasses import replace
from functools import partial
from typing import Any, get_args

import click

from llamakv.cache.namespaces import checked_keys
from llamakv.cli.help import SectionedCommand
from llamakv.cli.options import FILE, cache_options, idle_work_option, model_options, server_key_options
from llamakv.cli.sampling import sampling_options
from llamakv.errors import LlamaKVError
from llamakv.settings import SERVER_QUEUE, CacheSettings, ModelSettings, Pooling, PromptSource


@click.command("serve", cls=SectionedCommand, short_help="Run a server for OpenAI's, Anthropic's and Ollama's clients.")
@click.option("--host", metavar="HOST", help="Listen on this address [default: 127.0.0.1].")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Listen on this port. 0 picks a free one [default: 8000].",
)
@server_key_options
@click.option(
    "--metrics-key",
    envvar="LLAMAKV_METRICS_KEY",
    metavar="KEY",
    help="Let this key read the /metrics of all API keys together [default: $LLAMAKV_METRICS_KEY].",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="URL",
    help="Let web pages from this origin call a server that has no API key.",
)
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="Let a server that has no API key answer requests that are addressed to this host name.",
)
@click.option(
    "--config",
    "config_file",
    type=FILE,
    metavar="FILE",
    help="Read the models and settings from a JSON or YAML config file of llama_cpp.server.",
)
@click.option(
    "--all",
    "serves_all",
    is_flag=True,
    help="Offer every model that `llamakv models` lists, and load one when a request names it.",
)
@click.option(
    "--idle-unload",
    "idle_seconds",
    type=click.IntRange(1, 10**9),
    metavar="SECONDS",
    help="Free the model's memory after this long without a request [default: never].",
)
@click.option(
    "-np",
    "--parallel",
    type=click.IntRange(1),
    metavar="N",
    help="How many requests are answered at once [default: 8, or 4 on a sliding-window, hybrid or recurrent model].",
)
@click.option(
    "--max-queue",
    type=click.IntRange(0),
    default=SERVER_QUEUE,
    metavar="N",
    help=f"How many requests may wait. Further ones get status 429 [default: {SERVER_QUEUE}].",
)
@sampling_options
@click.option("--embeddings", "--embedding", "embeds", is_flag=True, help="Serve embeddings too.")
@click.option(
    "--pooling",
    type=click.Choice(get_args(Pooling)),
    help="How the tokens' embeddings are pooled into one. This implies --embeddings [default: the model's "
    "own way, else mean].",
)
@click.option("--fetch-images", is_flag=True, help="Open any image URL that a client sends, local files included.")
@idle_work_option
@click.option(
    "--watch",
    is_flag=True,
    help="Prefill the model's pins again when one of their files is saved, and when the date changes.",
)
@model_options
@cache_options
def serve_command(
    metrics_key: str | None,
    sampling: dict[str, Any],
    watch: bool,
    embeds: bool,
    pooling: Pooling | None,
    model: ModelSettings,
    cache: CacheSettings,
    **other_flags: Any,
) -> None:
    """Run a server for OpenAI's, Anthropic's and Ollama's clients, with a cache that survives restarts.

    Responses report reuse in usage.prompt_tokens_details.cached_tokens. Ctrl-C or SIGTERM writes the cache out and
    stops the server. A second Ctrl-C quits at once. -n and --reasoning-budget cap every reply, and the other
    sampling flags are defaults.

    \b
    Examples:
      llamakv serve -m model.gguf
      llamakv serve -m model.gguf --mmproj mmproj.gguf --port 8080
      llamakv serve --all --port 11434 --idle-unload 300
      LLAMAKV_API_KEY=secret llamakv serve --config models.yaml --disk 50GB
    """
    try:
        from llamakv.server.config import ServerFlags
        from llamakv.server.launch import serve
    except ModuleNotFoundError as error:
        fix = "in llamakv's checkout, run: pip install '.[serve]'"
        raise LlamaKVError(f"serve needs {error.name}, which is not installed; {fix}") from error
    max_tokens = sampling.pop("max_tokens", -1)
    flags = ServerFlags(
        metrics_key=None if metrics_key is None else checked_keys([metrics_key])[0],
        max_tokens=max_tokens if max_tokens > 0 else None,
        sampling=sampling,
        embeds=embeds or pooling is not None,
        pooling=pooling,
        **other_flags,
    )
    cache = replace(cache, source=PromptSource("server"))
    companion = None
    if watch:
        from llamakv.warming.watch import watching_for_server

        companion = partial(watching_for_server, cache)
    serve(flags, model, cache, lambda url: click.echo(f"Serving at {url}", err=True), companion)
