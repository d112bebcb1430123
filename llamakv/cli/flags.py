"""Checks on a command's flags as they were typed, before click keeps only the last of each."""

from collections import Counter

import click

from llamakv.errors import LlamaKVError

_TYPED_PATHS = "llamakv.typed_paths"
# These choose a setting, so a later one may override an earlier one, as in a shell alias. Numbers and choices may too.
_SETTINGS = {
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
}


def check_flags(command: click.Command, arguments: list[str], parent: click.Context) -> None:
    """Refuse a repeated flag whose earlier text or file would be dropped, and keep the paths for `typed_paths`."""
    context = click.Context(command, parent, resilient_parsing=True)
    values, _, given = command.make_parser(context).parse_args(list(arguments))
    paths: dict[str, list[str]] = {}
    for parameter, count in Counter(given).items():
        is_path = isinstance(parameter.type, click.Path)
        value = values.get(parameter.name or "")
        if is_path:
            each = value if isinstance(value, list | tuple) else [value]
            paths[parameter.name or ""] = [path for path in each if isinstance(path, str)]
        is_content = (is_path or parameter.type is click.STRING) and not _SETTINGS.intersection(parameter.opts)
        if count > 1 and is_content and not parameter.multiple:
            flag = max(parameter.opts, key=len)
            raise LlamaKVError(f"{flag} is given {count} times, and only one can be used; join them, or give it once")
    parent.meta[_TYPED_PATHS] = paths


def typed_paths(*, but: tuple[str, ...]) -> list[str]:
    """Return every path on the running command's line, except those of the parameters named in `but`."""
    paths: dict[str, list[str]] = click.get_current_context().meta[_TYPED_PATHS]
    return [path for name, values in paths.items() if name not in but for path in values]
