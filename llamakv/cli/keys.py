"""The flags that give API keys, which `serve`, `warm` and `explain` read alike."""

import functools
import os
from pathlib import Path
from typing import Any

import click

from llamakv.cli.options import FILE, Callback, with_options
from llamakv.errors import LlamaKVError
from llamakv.server.keys import checked_keys, key_namespace
from llamakv.text import read_text

_VARIABLE = "LLAMAKV_API_KEY"


def server_key_options(callback: Callback) -> Callback:
    """Add --api-key and --api-key-file, and pass on `api_keys: list[str]`."""

    @functools.wraps(callback)
    def gather(*, keys: tuple[str, ...], key_files: tuple[Path, ...], **flags: Any) -> Any:
        return callback(api_keys=_read_keys(keys, key_files), **flags)

    return _with_key_flags(
        gather,
        f"Require a key; may be repeated. Each has a cache of its own [default: ${_VARIABLE}].",
        "Read keys from a file, one on each line.",
    )


def key_namespace_options(callback: Callback) -> Callback:
    """Add the same flags for a single key, and pass on its `namespace: str`, which is empty if there is no key."""

    @functools.wraps(callback)
    def gather(*, keys: tuple[str, ...], key_files: tuple[Path, ...], **flags: Any) -> Any:
        found = _read_keys(keys, key_files)
        if len(found) > 1:
            raise LlamaKVError(f"{len(found)} API keys are given, and each has its own cache; run this once for each")
        if found and not (keys or key_files):
            click.echo(f"Using the cache of the key in ${_VARIABLE}. For that of chat and batch, unset it.", err=True)
        return callback(namespace=key_namespace(found[0]) if found else "", **flags)

    return _with_key_flags(
        gather,
        f"Use the cache that `serve` keeps for this key [default: ${_VARIABLE}].",
        "Read that key from a file.",
    )


def _with_key_flags(callback: Callback, key_help: str, file_help: str) -> Callback:
    return with_options(
        callback,
        click.option("--api-key", "keys", multiple=True, metavar="KEY", help=key_help),
        click.option("--api-key-file", "key_files", type=FILE, multiple=True, metavar="FILE", help=file_help),
    )


def _read_keys(keys: tuple[str, ...], files: tuple[Path, ...]) -> list[str]:
    found = list(keys)
    for path in files:
        lines = [line.strip() for line in read_text(path).splitlines()]
        listed = [line for line in lines if line and not line.startswith("#")]
        if not listed:
            raise LlamaKVError(f"{path} holds no API key; write one on each line")
        found += listed
    # Click's own `envvar` would split the variable at spaces.
    if not found and os.environ.get(_VARIABLE):
        found = [os.environ[_VARIABLE]]
    return checked_keys(found)
