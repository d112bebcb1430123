"""`llamakv serve`."""

from pathlib import Path

import click

from llamakv.cli.options import FILE, cache_options, model_options
from llamakv.errors import LlamaKVError
from llamakv.settings import SERVER_PARALLEL, CacheSettings, ModelSettings


@click.command("serve", short_help="Run an OpenAI-compatible server whose cache survives restarts.")
@click.option("--host", metavar="HOST", help="Address to listen on [default: 127.0.0.1].")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Port; 0 picks a free one [default: 8000].")
@click.option("--api-key", envvar="LLAMAKV_API_KEY", metavar="KEY", help="Require it [default: $LLAMAKV_API_KEY].")
@click.option("--config", "config_file", type=FILE, metavar="FILE", help="llama_cpp.server's JSON or YAML config.")
@click.option(
    "-np",
    "--parallel",
    type=click.IntRange(1),
    default=SERVER_PARALLEL,
    show_default=True,
    metavar="N",
    help="Requests that decode at once.",
)
@click.option("--logits-all", is_flag=True, expose_value=False, help="No effect: logprobs always work.")
@click.option("--fetch-images", is_flag=True, help="Open any image URL that a client sends, local files included.")
@model_options
@cache_options
def serve_command(
    host: str | None,
    port: int | None,
    api_key: str | None,
    config_file: Path | None,
    parallel: int,
    fetch_images: bool,
    model: ModelSettings,
    cache: CacheSettings,
) -> None:
    """Run an OpenAI-compatible server, with a cache that survives restarts and model switches.

    Responses report reuse in usage.prompt_tokens_details.cached_tokens. Ctrl-C or SIGTERM writes the cache out and
    stops the server. A second Ctrl-C quits at once.

    \b
    Examples:
      llamakv serve -m model.gguf
      llamakv serve -m model.gguf --mmproj mmproj.gguf --port 8080
      LLAMAKV_API_KEY=secret llamakv serve --config models.yaml --disk 50GB
    """
    try:
        from llamakv.server.launch import ServerFlags, serve
    except ModuleNotFoundError as error:
        fix = "in llamakv's checkout, run: pip install '.[serve]'"
        raise LlamaKVError(f"serve needs {error.name}, which is not installed; {fix}") from error
    flags = ServerFlags(config_file, host, port, api_key, parallel, fetch_images)
    serve(flags, model, cache, lambda url: click.echo(f"Serving at {url}", err=True))
