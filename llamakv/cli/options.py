"""The flags that several commands share, and checks on a command line as it was typed.

Each `*_options` decorator adds a group of flags to a command, and passes their values on as one argument, such as a
`ModelSettings`. `check_flags` runs before any command.
"""

import datetime
import functools
import json
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import click

from llamakv.cache.namespaces import checked_keys, key_namespace
from llamakv.cache.remote.bucket import checked_remote
from llamakv.documents.text import read_text
from llamakv.errors import LlamaKVError
from llamakv.hub.resolve import with_default_model, with_ollama_name
from llamakv.settings import (
    KV_TYPES,
    MOST_CONTEXT_TOKENS,
    CacheSettings,
    ModelSettings,
    ReasoningMode,
    SplitMode,
    TemplateSettings,
)
from llamakv.units import parse_size

_KEY_VARIABLE = "LLAMAKV_API_KEY"
_TYPED_PATHS = "llamakv.typed_paths"
# These choose a setting, so a later one may override an earlier one, as in a shell alias. Numbers and choices may too.
_OVERRIDABLE_FLAGS = {
    "--cache-dir",
    "--disk",
    "--encoding",
    "--hf-file",
    "--hf-repo",
    "--host",
    "--mmproj",
    "--model",
    "--ram",
    "--ray",
    "--remote",
}

TOOLS_FILE = "llamakv.tools_file"
"""The key under which a command's `meta` has the path that --tools gave."""
_MOST_LAYERS = 1024
_MOST_GPUS = 16
_PLAIN_FIELDS = {field.name for field in fields(ModelSettings)} - {
    "adapters",
    "flash_attention",
    "template",
    "ollama_name",
}

Callback = Callable[..., Any]
FILE = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
cache_dir_option = click.option(
    "--cache-dir",
    type=FILE,
    metavar="DIR",
    help="Keep the cache in this directory [default: $LLAMAKV_CACHE_DIR, else llamakv in your user's cache folder].",
)
remote_option = click.option(
    "--remote",
    metavar="URL",
    help="Use this folder or bucket, which a team's machines share [default: $LLAMAKV_REMOTE].",
)
idle_work_option = click.option(
    "--idle-work/--no-idle-work",
    default=True,
    help="After a reply, use the idle time to prefill the conversation for the next turn [default: on].",
)
pin_option = click.option(
    "--pin",
    metavar="NAME",
    help="Use the system prompt and the files of this pin, which `warm --pin` made. Its model is used too, "
    "unless you name another.",
)
files_option = click.option(
    "-f",
    "--file",
    "patterns",
    multiple=True,
    metavar="PATH",
    help="Attach a text file, a document, a folder or a glob. May be repeated.",
)


def with_options(callback: Callback, *options: Callable[[Callback], Callback]) -> Callback:
    """Apply click options to a command, so that `--help` lists them in this order."""
    for option in reversed(options):
        callback = option(callback)
    return callback


def optional_size(text: str | None) -> int | None:
    """Return the bytes of a size such as "2GiB", or None if the flag was not given."""
    return None if text is None else parse_size(text)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def read_required_text(path: Path, what: str, flag: str, encoding: str | None = None) -> str:
    """Return the text of the file that `flag` names. If it is blank, raise an error that says to write `what` in it."""
    text = read_text(path, encoding)
    if not text.strip():
        raise LlamaKVError(f"{path} is empty; write {what} in it, or leave out {flag}")
    return text


def model_options(callback: Callback) -> Callback:
    """Add llama.cpp's model flags, and pass them on as `model: ModelSettings`."""

    @functools.wraps(callback)
    def gather(**flags: Any) -> Any:
        adapters = dict.fromkeys(flags.pop("lora"), 1.0) | dict(flags.pop("lora_scaled"))
        flash_attention = {"on": True, "off": False, "auto": None}[flags.pop("flash_attn")]
        # These flags are fields of `ModelSettings` as they are.
        plain = {name: flags.pop(name) for name in _PLAIN_FIELDS}
        if plain["path"] and plain["hf_repo"]:
            raise LlamaKVError("-m and -hf both name a model; give one of them")
        if plain["hf_file"] is not None and not (plain["hf_file"] and plain["hf_repo"]):
            raise LlamaKVError("--hf-file names a file of a repository; give -hf REPO --hf-file FILE")
        template = _template_settings(*map(flags.pop, ("reasoning", "variables", "source", "date")))
        model = ModelSettings(adapters=adapters, flash_attention=flash_attention, template=template, **plain)
        # A server's config file names its own models.
        return callback(
            model=with_ollama_name(model if flags.get("config_file") else with_default_model(model)), **flags
        )

    kv_type = click.Choice(KV_TYPES)
    return with_options(
        gather,
        click.option(
            "-m",
            "--model",
            "path",
            type=FILE,
            metavar="FILE|NAME[:TAG]",
            help="Run this GGUF file, or this model from Ollama's store [default: $LLAMAKV_MODEL, else the small "
            "SmolLM2-360M, which is downloaded once].",
        ),
        click.option("-hf", "--hf-repo", metavar="REPO[:QUANT]", help="Download the model from Hugging Face."),
        click.option(
            "-hff",
            "--hf-file",
            metavar="FILE",
            help="Download this file of the repository. Give it in place of a QUANT.",
        ),
        click.option(
            "-c",
            "--ctx-size",
            "context_tokens",
            type=click.IntRange(0, MOST_CONTEXT_TOKENS),
            metavar="N",
            help="The context's size in tokens. 0 means the size that the model was trained for [default: a "
            "Modelfile's num_ctx, else at most 8192].",
        ),
        click.option(
            "-ngl",
            "--gpu-layers",
            "--n-gpu-layers",
            "gpu_layers",
            type=_gpu_layers,
            metavar="N|auto|all",
            help="Put this many layers on the GPU [default: auto, which is as many as fit].",
        ),
        click.option(
            "-ncmoe",
            "--n-cpu-moe",
            "cpu_expert_layers",
            type=click.IntRange(0, _MOST_LAYERS),
            metavar="N",
            help="Keep the experts of the first N layers on the CPU [default: only as many as the GPU has no room "
            "for].",
        ),
        click.option(
            "-sm",
            "--split-mode",
            type=click.Choice(get_args(SplitMode)),
            default="layer",
            help="How to split the model across several GPUs [default: layer].",
        ),
        click.option(
            "-ts",
            "--tensor-split",
            type=_tensor_split,
            metavar="N0,N1,...",
            help="Each GPU's share of the model, such as 3,1.",
        ),
        click.option(
            "-mg",
            "--main-gpu",
            type=click.IntRange(0, 1024),
            default=0,
            metavar="N",
            help="The GPU to use with -sm none [default: 0].",
        ),
        click.option(
            "-b",
            "--batch-size",
            "batch_tokens",
            type=click.IntRange(1, MOST_CONTEXT_TOKENS),
            default=ModelSettings.batch_tokens,
            metavar="N",
            help="Limit -ub to this many tokens, as in llama.cpp [default: 2048].",
        ),
        click.option(
            "-ub",
            "--ubatch-size",
            "micro_batch_tokens",
            type=click.IntRange(1, MOST_CONTEXT_TOKENS),
            default=ModelSettings.micro_batch_tokens,
            metavar="N",
            help="Prefill at most this many tokens in one step. Less than 64 counts as 64 [default: 512].",
        ),
        click.option(
            "-t",
            "--threads",
            type=click.IntRange(1),
            metavar="N",
            help="Use this many CPU threads [default: every core to prefill, and on a large machine half to generate].",
        ),
        click.option(
            "-fa",
            "--flash-attn",
            type=click.Choice(["on", "off", "auto"]),
            default="auto",
            help="Whether to use flash attention [default: auto].",
        ),
        click.option(
            "-ctk",
            "--cache-type-k",
            "key_type",
            type=kv_type,
            default="f16",
            help="The data type of the keys in the KV cache [default: f16].",
        ),
        click.option(
            "-ctv",
            "--cache-type-v",
            "value_type",
            type=kv_type,
            default="f16",
            help="The data type of the values in the KV cache [default: f16].",
        ),
        click.option(
            "--swa-full", "full_window", is_flag=True, help="Keep a full-size cache for sliding-window layers."
        ),
        click.option(
            "--exact",
            is_flag=True,
            help="Compute the same logits to the bit, whether a prompt is cached or not. This is slower.",
        ),
        click.option("--lora", multiple=True, metavar="FILE", help="Apply this LoRA adapter. May be repeated."),
        click.option(
            "--lora-scaled",
            type=(str, float),
            multiple=True,
            metavar="FILE SCALE",
            help="Apply this LoRA adapter at this scale. May be repeated.",
        ),
        click.option(
            "--mmproj",
            "projector",
            type=FILE,
            metavar="FILE",
            help="Load this multimodal projector, which lets the model read images or audio.",
        ),
        click.option(
            "--mmproj-auto/--no-mmproj",
            "finds_projector",
            default=True,
            help="Load the projector that comes with a model from -hf or Ollama [default: on].",
        ),
        click.option(
            "--mmproj-offload/--no-mmproj-offload",
            "offloads_projector",
            default=True,
            help="Run the projector on the GPU [default: on].",
        ),
        click.option(
            "-rea",
            "--reasoning",
            type=click.Choice(["on", "off", "auto"], case_sensitive=False),
            default="auto",
            help="Whether the model thinks first [default: as its chat template chooses].",
        ),
        click.option(
            "--chat-template-kwargs",
            "variables",
            metavar="JSON",
            help="Pass the fields of this JSON object to the chat template as variables.",
        ),
        click.option(
            "--chat-template-file",
            "source",
            type=FILE,
            metavar="FILE",
            help="Use this Jinja chat template in place of the model's own.",
        ),
        click.option(
            "--date",
            type=click.DateTime(["%Y-%m-%d"]),
            metavar="YYYY-MM-DD",
            help="Give the chat template this date as today's, so that its prompt stays the same tomorrow.",
        ),
    )


def _gpu_layers(text: str) -> int | None:
    if text.lower() in ("auto", "all"):
        return None if text.lower() == "auto" else -1
    if not text.removeprefix("-").isdecimal():
        raise ValueError("give a number, auto or all")
    return max(-1, min(int(text), _MOST_LAYERS))


def _tensor_split(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        shares = tuple(map(float, text.replace("/", ",").split(",")))
        if len(shares) <= _MOST_GPUS and min(shares) >= 0 and 0 < sum(shares) < 1e38:  # llama.cpp adds them in 32 bits.
            return shares
    raise ValueError("give a share for each GPU, such as 3,1")


def _template_settings(
    reasoning: ReasoningMode, variables: str | None, source: Path | None, date: datetime.datetime | None
) -> TemplateSettings:
    try:
        parsed = json.loads(variables or "{}")
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise LlamaKVError("""--chat-template-kwargs takes a JSON object, such as '{"enable_thinking": false}'""")
    text = read_required_text(source, "a Jinja chat template", "--chat-template-file") if source else None
    return TemplateSettings(reasoning, parsed, text, date.date() if date else None)


def tools_option(callback: Callback) -> Callback:
    """Add --tools, and pass on `tools: list | None`. The file holds a list of tools, one tool, or a request."""

    def read(context: click.Context, parameter: click.Parameter, path: Path | None) -> list[Any] | None:
        from llamakv.chat.files import read_tools

        context.meta[TOOLS_FILE] = path
        return read_tools(path) if path else None

    summary = "Include the tools in this JSON file, which holds a list of tools or a whole request."
    return click.option("--tools", type=FILE, callback=read, metavar="FILE", help=summary)(callback)


def cache_options(callback: Callback) -> Callback:
    """Add the cache flags, and pass them on as `cache: CacheSettings`."""

    @functools.wraps(callback)
    def gather(
        *,
        cache_dir: Path | None,
        ram: str | None,
        disk: str | None,
        cache_results: bool,
        drafts: bool | None,
        remote: str | None,
        remote_write: bool,
        **flags: Any,
    ) -> Any:
        cache = CacheSettings(cache_dir, optional_size(ram), optional_size(disk), results=cache_results, drafts=drafts)
        return callback(cache=checked_remote(replace(cache, remote=remote, remote_write=remote_write)), **flags)

    return with_options(
        gather,
        cache_dir_option,
        click.option(
            "--ram",
            metavar="SIZE",
            help="Cache at most this much in RAM, such as 2GiB. 0 caches nothing in RAM [default: as `llamakv "
            "budget` shows].",
        ),
        click.option(
            "--disk",
            metavar="SIZE",
            help="Cache at most this much on disk. The directory remembers it for later runs. 0 leaves the disk out "
            "of this run.",
        ),
        remote_option,
        click.option("--remote-write", is_flag=True, help="Also upload what is computed here to the remote."),
        click.option(
            "--cache-results",
            is_flag=True,
            help="Store whole replies too, and replay one when its request comes again with --temp 0 or the same "
            "--seed.",
        ),
        click.option(
            "--drafts/--no-drafts",
            default=None,
            help="Generate faster by guessing tokens from earlier text, which the model then checks [default: on, "
            "unless that takes much memory].",
        ),
    )


def _checked_encoding(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise LlamaKVError(f"--encoding {name} is unknown; give a name such as cp1251, shift_jis or gbk") from None
    return name


def system_options(callback: Callback) -> Callback:
    """Add --system, --system-file and --encoding, and pass on `system: str | None` and `encoding: str | None`.

    `system` is None if neither flag is given, and empty after `--system ""`, which removes a saved system prompt.
    """

    @functools.wraps(callback)
    def gather(*, system: tuple[str, ...], system_files: tuple[Path, ...], encoding: str | None, **flags: Any) -> Any:
        texts = (read_required_text(path, "the system prompt", "--system-file", encoding) for path in system_files)
        parts = [*map(str.strip, texts), *system]
        whole = "\n\n".join(filter(None, parts)) if parts else None
        return callback(system=whole, encoding=encoding, **flags)

    return with_options(
        gather,
        click.option(
            "--system",
            multiple=True,
            metavar="TEXT",
            help="Use this text as the system prompt. If you repeat it, or give --system-file too, the texts are "
            "joined, with those from files first.",
        ),
        click.option(
            "--system-file",
            "system_files",
            type=FILE,
            multiple=True,
            metavar="FILE",
            help="Read the system prompt from this file. May be repeated.",
        ),
        click.option(
            "--encoding",
            callback=_checked_encoding,
            metavar="NAME",
            help="Read text files and piped text in this encoding, unless they have a byte order mark [default: "
            "UTF-8].",
        ),
    )


def server_key_options(callback: Callback) -> Callback:
    """Add --api-key and --api-key-file, and pass on `api_keys: list[str]`."""

    @functools.wraps(callback)
    def gather(*, keys: tuple[str, ...], key_files: tuple[Path, ...], **flags: Any) -> Any:
        return callback(api_keys=_read_keys(keys, key_files), **flags)

    return _with_key_flags(
        gather,
        f"Require this key. Repeat it for more keys, which each get a cache of their own [default: ${_KEY_VARIABLE}].",
        "Read keys from a file, one on each line.",
    )


def key_namespace_options(callback: Callback) -> Callback:
    """Add --api-key and --api-key-file for one key, and pass on its `namespace: str`, which without a key is empty."""

    @functools.wraps(callback)
    def gather(*, keys: tuple[str, ...], key_files: tuple[Path, ...], **flags: Any) -> Any:
        found = _read_keys(keys, key_files)
        if len(found) > 1:
            raise LlamaKVError(f"{len(found)} API keys are given, and each has its own cache; run this once for each")
        if found and not (keys or key_files):
            click.echo(
                f"Using the cache of the key in ${_KEY_VARIABLE}. For that of chat and batch, unset it.", err=True
            )
        return callback(namespace=key_namespace(found[0]) if found else "", **flags)

    return _with_key_flags(
        gather,
        f"Use the cache that `serve` keeps for this key [default: ${_KEY_VARIABLE}].",
        "Read that key from a file.",
    )


def _with_key_flags(callback: Callback, key_help: str, file_help: str) -> Callback:
    return with_options(
        callback,
        click.option("--api-key", "keys", multiple=True, metavar="KEY", help=key_help),
        click.option("--api-key-file", "key_files", type=FILE, multiple=True, metavar="FILE", help=file_help),
    )


def _read_keys(keys: tuple[str, ...], files: tuple[Path, ...]) -> list[str]:
    """Return the API keys of the flags and the files, or else the one in the environment."""
    found = list(keys)
    for path in files:
        lines = [line.strip() for line in read_text(path).splitlines()]
        listed = [line for line in lines if line and not line.startswith("#")]
        if not listed:
            raise LlamaKVError(f"{path} holds no API key; write one on each line")
        found += listed
    # Click's own `envvar` would split the variable at spaces.
    if not found and os.environ.get(_KEY_VARIABLE):
        found = [os.environ[_KEY_VARIABLE]]
    return checked_keys(found)


def check_flags(command: click.Command, arguments: list[str], parent: click.Context) -> None:
    """Refuse a repeated flag whose earlier text or file would be dropped, and keep the paths for `typed_paths`.

    This parses the arguments itself, since the command gets only the last value of each flag.
    """
    context = click.Context(command, parent, resilient_parsing=True)
    values, _, given = command.make_parser(context).parse_args(list(arguments))
    paths: dict[str, list[str]] = {}
    for parameter, count in Counter(given).items():
        is_path = isinstance(parameter.type, click.Path)
        value = values.get(parameter.name or "")
        if is_path:
            each = value if isinstance(value, list | tuple) else [value]
            paths[parameter.name or ""] = [path for path in each if isinstance(path, str)]
        is_content = (is_path or parameter.type is click.STRING) and not _OVERRIDABLE_FLAGS.intersection(parameter.opts)
        if count > 1 and is_content and not parameter.multiple:
            flag = max(parameter.opts, key=len)
            raise LlamaKVError(f"{flag} is given {count} times, and only one can be used; join them, or give it once")
    parent.meta[_TYPED_PATHS] = paths


def typed_paths(*, but: tuple[str, ...]) -> list[str]:
    """Return every path on the running command's line, except those of the parameters named in `but`."""
    paths: dict[str, list[str]] = click.get_current_context().meta[_TYPED_PATHS]
    return [path for name, values in paths.items() if name not in but for path in values]
