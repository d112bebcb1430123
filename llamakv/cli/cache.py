"""The commands that report on a cache directory and tidy it: stats, ls, clear, budget, verify, forget and pins."""

import json
import sys
from dataclasses import asdict
from datetime import datetime
from functools import partial, wraps
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamakv.cache.kinds import BESIDES_PREFIXES
from llamakv.cache.manage.clear import Cleared
from llamakv.cache.manage.forget import Forgotten
from llamakv.cache.manage.listing import Order, StoredPrefix
from llamakv.cache.manage.recipes import PinnedPrompt
from llamakv.cache.manage.stats import Stats
from llamakv.cache.manage.verify import Verification
from llamakv.cache.store.layout import CacheLayout
from llamakv.cli.options import FILE, Callback, cache_dir_option, json_option, optional_size, print_json, with_options
from llamakv.directory import CacheDirectory, installed_revision
from llamakv.documents.text import printable, read_stream
from llamakv.errors import LlamaKVError
from llamakv.files import default_cache_dir
from llamakv.units import format_size, parse_age

if TYPE_CHECKING:
    from llamakv.remote import Remote

_NAMED_SOURCES = 2
_OUTDATED_PIN = "another llama.cpp made it, so it cannot hit; `llamakv warm --pins` computes it again"
_model_option = click.option(
    "-m",
    "--model",
    metavar="NAME",
    help="Include only this model's entries. Give its file name, or its id from `llamakv stats`.",
)
_calibration_model_option = click.option(
    "-m",
    "--model",
    type=FILE,
    metavar="FILE|NAME[:TAG]",
    help="With --pack, load this model to measure how much packing loses.",
)

_FROM_ENVIRONMENT = "$LLAMAKV_REMOTE"
_on_remote_option = click.option(
    "--remote",
    is_flag=False,
    flag_value=_FROM_ENVIRONMENT,
    metavar="[URL]",
    help="Work on the pins of this remote. Without a URL, $LLAMAKV_REMOTE names it.",
)
_NAMED_UNSEARCHABLE = 10
_TYPE_FLAGS = {"ctk": "key type", "ctv": "value type"}
_OTHER_NEEDS = {
    "adapters": "the same --lora",
    "exact": "--exact on the same kind of device",
    "long context": "a -c beyond the model's original context",
    "kv_overrides": "the same kv_overrides",
    "namespace": "the same API key or namespace",
}


def pack_options(callback: Callback) -> Callback:
    """Add `--pack` and its `-m` to a command that sends a pin elsewhere."""

    @wraps(callback)
    def check(*, pack: bool, model: Path | None, **flags: Any) -> Any:
        if model and not pack:
            raise LlamaKVError("-m names the model to measure the loss of packing on; give it with --pack")
        return callback(pack=pack, model=model, **flags)

    summary = "Pack the KV to about a third of its size, with a small loss."
    return with_options(check, click.option("--pack", is_flag=True, help=summary), _calibration_model_option)


@click.command("stats")
@json_option
@cache_dir_option
def stats_command(as_json: bool, cache_dir: Path | None) -> None:
    """Show the cache's size, its budgets and what it has saved.

    \b
    Example:
      llamakv stats
    """
    stats = CacheDirectory(cache_dir).stats()
    _show(asdict(stats), _describe_stats(stats), as_json=as_json)


def _describe_stats(stats: Stats) -> str:
    disk, ram = stats.disk, stats.ram
    lines = [
        f"Directory  {stats.directory}",
        f"Disk       {format_size(disk.used_bytes)} of {format_size(disk.budget_bytes)} in {disk.entries:,} entries; "
        f"served {disk.tokens_served:,} tokens",
        f"RAM        up to {format_size(ram.budget_bytes)} in each process; served {ram.tokens_served:,} tokens",
        f"Hit rate   {stats.hit_rate:.0%}: {stats.cached_tokens:,} of {stats.prompt_tokens:,} prompt tokens "
        f"in {stats.calls:,} calls",
        f"Saved      about {stats.estimated_seconds_saved:,.1f} s",
    ]
    if stats.remote_tokens:
        lines.insert(3, f"Remote     served {stats.remote_tokens:,} tokens")
    if stats.packed_entries:
        lines.insert(2, f"Packed     {stats.packed_entries:,} of those entries ({format_size(stats.packed_bytes)})")
    if drafted := stats.accepted_draft_tokens + stats.rejected_draft_tokens:
        saved = stats.draft_seconds_saved
        effect = f"saved about {saved:,.1f} s more" if saved >= 0 else f"cost about {-saved:,.1f} s"
        lines.append(f"Drafts     {stats.accepted_draft_tokens:,} of {drafted:,} tokens accepted, which {effect}")
    for model in stats.models:
        use = f"{format_size(model.disk_bytes)}, {model.hit_rate:.0%} hit rate in {model.calls:,} calls"
        outdated = "; another llama.cpp made it, so it is evicted first" if model.is_outdated else ""
        lines.append(f"Model      {model.name} [{model.id}]: {use}{outdated}")
        if model.settings:
            settings = (f"{name}: {json.dumps(value):.60}" for name, value in model.settings.items())
            lines.append(f"             {'; '.join(settings)}")
    for name, size in stats.pins.items():
        outdated = f"; {_OUTDATED_PIN}" if name in stats.outdated_pins else ""
        packed = ", packed" if name in stats.packed_pins else ""
        lines.append(f"Pin        {name}: {format_size(size)}{packed}{outdated}")
    return "\n".join(lines)


@click.command("ls", short_help="List the prompts that the cache holds.")
@_model_option
@click.option(
    "--sort",
    type=click.Choice(["size", "used"], case_sensitive=False),
    default="size",
    help="Put the largest branches first, or those that were used last.  [default: size]",
)
@_on_remote_option
@json_option
@cache_dir_option
def ls_command(model: str | None, sort: Order, remote: str | None, as_json: bool, cache_dir: Path | None) -> None:
    """List the stored prefixes as a tree, with where each came from.

    Each line shows an id for `llamakv clear`, the size of the line and of those indented under it, its range of tokens,
    its hits, its last use, what stored it, and how its text starts. An indented line shares the tokens before its range
    with the line that it stands under.

    \b
    Examples:
      llamakv ls
      llamakv ls --sort used --model model.gguf
      llamakv ls --remote
    """
    if remote:
        pins = [pin for pin in _remote_at(remote).pins() if model is None or model in pin.models]
        rows = [f"{pin.name}  {pin.tokens:,} tokens  {', '.join(pin.models)}  {pin.pushed_at}" for pin in pins]
        _show([asdict(pin) for pin in pins], "\n".join(rows) or "the remote has no pins", as_json=as_json)
        return
    prefixes = CacheDirectory(cache_dir).ls(model=model, sort=sort)
    if as_json:
        print_json([asdict(prefix) for prefix in prefixes])
        return
    lines = []
    for (name, model_id), group in groupby(prefixes, key=lambda prefix: (prefix.model, prefix.model_id)):
        lines += [f"{printable(name)} [{model_id}]", *map(_describe_prefix, group)]
    click.echo("\n".join(lines) or "no prefixes are stored")
    if model is None and (others := CacheLayout(cache_dir or default_cache_dir()).bytes_by_kind(BESIDES_PREFIXES)):
        click.echo("also stored: " + ", ".join(f"{format_size(size)} of {kind}s" for kind, size in others.items()))


def _describe_prefix(prefix: StoredPrefix) -> str:
    columns = [prefix.id, format_size(prefix.total_bytes), f"{prefix.start}-{prefix.end}"]
    if prefix.packed_tokens:
        columns.append("packed" if prefix.packed_tokens == prefix.end - prefix.start else "partly packed")
    if prefix.last_used is not None:
        hits = "1 hit" if prefix.hits == 1 else f"{prefix.hits:,} hits"
        columns += [hits, f"{datetime.fromtimestamp(prefix.last_used):%Y-%m-%d %H:%M}"]
    sources = [*(f"pin {name}" for name in prefix.pins), *prefix.sources]
    if len(sources) > _NAMED_SOURCES + 1:
        sources[_NAMED_SOURCES:] = [f"{len(sources) - _NAMED_SOURCES:,} more"]
    if sources:
        columns.append(printable("; ".join(sources)).replace("\n", " "))
    columns.append(repr(prefix.preview) if prefix.preview else "(the chat template's own text)")
    return f"{'  ' * prefix.depth}- {'  '.join(columns)}"


@click.command("clear")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@_model_option
@click.option(
    "--older-than", metavar="AGE", help="Remove only entries that were not used for this long, such as 12h or 30d."
)
@click.option("--to-size", metavar="SIZE", help="Evict until the directory takes at most this much.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
@json_option
@cache_dir_option
def clear_command(
    ids: tuple[str, ...],
    model: str | None,
    older_than: str | None,
    to_size: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    cache_dir: Path | None,
) -> None:
    """Remove cache entries. Pins, budgets and conversations stay. On a terminal it asks first.

    An ID from `llamakv ls` removes that line and the lines below it.

    \b
    Examples:
      llamakv clear
      llamakv clear 3fa85c0d21
      llamakv clear --model old-model.gguf
      llamakv clear --older-than 30d --to-size 5GB --dry-run
    """
    max_idle = None if older_than is None else parse_age(older_than)
    directory = CacheDirectory(cache_dir)
    clear = partial(directory.clear, *ids, model=model, older_than=max_idle, to_size=optional_size(to_size))
    if not (yes or dry_run) and sys.stdin is not None and sys.stdin.isatty():
        click.echo(printable(_describe_cleared(clear(dry_run=True), dry_run=True)), err=True)
        limits = {"at {}": ", ".join(ids) or None, "of {}": model, "unused for {}": older_than, "down to {}": to_size}
        which = " ".join(phrase.format(value) for phrase, value in limits.items() if value is not None)
        what = f"entries {which}" if which else "all unpinned entries"
        click.confirm(printable(f"Remove {what} from {cache_dir or default_cache_dir()}?"), abort=True, err=True)
    cleared = clear(dry_run=dry_run)
    lines = [_describe_cleared(cleared, dry_run=dry_run)]
    if cleared.kept_by_pins:
        outdated = {each.pin for each in directory.pinned_prompts() if each.identity.is_outdated(installed_revision())}
        lines += [f"the pin {name}: {_OUTDATED_PIN}" for name in cleared.kept_by_pins if name in outdated]
    _show(asdict(cleared), "\n".join(lines), as_json=as_json)


def _describe_cleared(cleared: Cleared, *, dry_run: bool) -> str:
    verb = "would remove" if dry_run else "removed"
    lines = [f"{verb} {cleared.entries:,} entries ({format_size(cleared.size_bytes)})"]
    lines += [f"  {name}: {format_size(size)}" for name, size in cleared.bytes_by_model.items()]
    if cleared.kept_by_pins:
        rest = "the rest is" if cleared.entries else "what could go is"
        pins = ", ".join(cleared.kept_by_pins)
        lines.append(f"{rest} pinned as {pins}; run `llamakv unpin NAME` first to remove it")
    return "\n".join(lines)


@click.command("budget")
@click.option(
    "--ram",
    metavar="SIZE",
    help="Let each process that uses the directory cache this much in RAM. A new directory allows 1GiB.",
)
@click.option(
    "--disk",
    metavar="SIZE",
    help="Let the directory take this much disk. A new one may take 20GB. Lowering it evicts at once.",
)
@click.option(
    "--pack",
    type=click.Choice(["on", "off"]),
    help="Whether cold entries are packed, with a small loss, before any is evicted. It is off at first.",
)
@_calibration_model_option
@json_option
@cache_dir_option
def budget_command(
    ram: str | None, disk: str | None, pack: str | None, model: Path | None, as_json: bool, cache_dir: Path | None
) -> None:
    """Show or set the budgets of a cache directory. They apply to every program that sets none itself.

    \b
    Examples:
      llamakv budget --disk 100GB --ram 4GiB
      llamakv budget --pack on -m model.gguf
    """
    if model and pack != "on":
        raise LlamaKVError("-m names the model to measure the loss of packing on; give it with --pack on")
    directory = CacheDirectory(cache_dir)
    ram_bytes, disk_bytes = optional_size(ram), optional_size(disk)
    # This comes first, so that a lower budget packs before it evicts.
    packers = directory.set_packing(pack == "on", model=model) if pack else []
    for packer in packers:
        click.echo(printable(packer.description), err=as_json)
    if pack == "on" and not packers:
        click.echo("no model has entries here yet, and only a measured one is packed; give yours with -m", err=True)
    budgets = directory.budget(ram_bytes=ram_bytes, disk_bytes=disk_bytes)
    text = f"RAM {format_size(budgets.ram_bytes)}, disk {format_size(budgets.disk_bytes)}"
    if directory.is_packing:
        text += "; cold entries are packed"
    _show(budgets._asdict() | {"pack": directory.is_packing}, text, as_json=as_json)


@click.command("verify")
@click.option("--repair", is_flag=True, help="Remove damaged entries and leftovers, and rebuild the index.")
@json_option
@cache_dir_option
def verify_command(repair: bool, as_json: bool, cache_dir: Path | None) -> None:
    """Check every cache entry for damage. The exit code is 1 if a problem remains.

    \b
    Examples:
      llamakv verify
      llamakv verify --repair --json
    """
    report = CacheDirectory(cache_dir).verify(repair=repair)
    _show({"ok": not report.problems} | asdict(report), _describe_verification(report, repair=repair), as_json=as_json)
    if report.problems:
        raise SystemExit(1)


def _describe_verification(report: Verification, *, repair: bool) -> str:
    groups = {"repaired": report.repaired, "problem": report.problems, "not checked": report.unchecked}
    lines = [f"{label}: {finding}" for label, findings in groups.items() for finding in findings]
    lines += [f"outdated: the pin {name}: {_OUTDATED_PIN}" for name in report.outdated_pins]
    verdict = "no damage, but outdated pins" if report.outdated_pins else "no problems"
    if report.problems:
        verdict = "problems remain" if repair else "run again with --repair"
    return "\n".join([*lines, f"{report.entries:,} sound entries ({format_size(report.size_bytes)}); {verdict}"])


@click.command("forget", short_help="Remove a text from everything that llamakv keeps.")
@click.argument("words", metavar="[TEXT]", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
@json_option
@cache_dir_option
def forget_command(words: tuple[str, ...], dry_run: bool, yes: bool, as_json: bool, cache_dir: Path | None) -> None:
    """Remove a text from the cache, the saved conversations and the input history.

    All that was computed after the text goes with it, and what came before it stays cached. Without TEXT, this asks for
    it without showing it, or reads it from a pipe, so that it stays out of the shell's history.

    \b
    Examples:
      llamakv forget
      llamakv forget "the safe code is 7391" --yes
    """
    is_terminal = sys.stdin is not None and sys.stdin.isatty()
    if words:
        text = " ".join(words)
    elif is_terminal:
        text = _ask_unseen()
    else:
        text = read_stream(sys.stdin.buffer, "standard input") if sys.stdin else ""
    directory = CacheDirectory(cache_dir)
    if not (yes or dry_run):
        planned = directory.forget(text, dry_run=True)
        if _lines_of_changes(planned):
            click.echo(printable(_describe_forgotten(planned, dry_run=True)), err=True)
            if not is_terminal:
                raise LlamaKVError("nothing was removed, since there is no terminal to ask on; add --yes")
            click.confirm("Remove it?", abort=True, err=True)
    # Even where nothing is found, running processes must let go of what they have not stored yet.
    forgotten = directory.forget(text, dry_run=dry_run)
    _show(asdict(forgotten), _describe_forgotten(forgotten, dry_run=dry_run), as_json=as_json)


def _ask_unseen() -> str:
    """Ask for the text to forget, and show asterisks in its place.

    Unlike `getpass`, the line editor takes a paste of several lines whole.
    """
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession("Text to forget: ", is_password=True, output=create_output(sys.stderr))
    return session.prompt()


def _lines_of_changes(forgotten: Forgotten) -> list[str]:
    """Return a line for each place that held the text."""
    lines = []
    if forgotten.entries:
        lines.append(f"  cache entries: {forgotten.entries:,} ({format_size(forgotten.size_bytes)})")
    lines += [f"  the pin {name}, which is cut before the text" for name in forgotten.pins]
    lines += [f"  what the pin {name} remembers of its files and text" for name in forgotten.recipes]
    lines += [f"  the conversation {name} (places: {count:,})" for name, count in forgotten.conversations.items()]
    if forgotten.input_lines:
        lines.append(f"  lines of the input history: {forgotten.input_lines:,}")
    return lines


def _describe_forgotten(forgotten: Forgotten, *, dry_run: bool) -> str:
    heading = "The text would be removed from:" if dry_run else "The text was removed from:"
    changes = _lines_of_changes(forgotten)
    doubts = forgotten.unsearchable
    lines = [heading, *changes] if changes else ["The text was not found."]
    if doubts:
        lines += ["These may still hold it:", *(f"  {doubt}" for doubt in doubts[:_NAMED_UNSEARCHABLE])]
        if len(doubts) > _NAMED_UNSEARCHABLE:
            lines.append(f"  and {len(doubts) - _NAMED_UNSEARCHABLE:,} more, which --json lists")
        if any(doubt.startswith("the entry") for doubt in doubts):
            lines.append("`llamakv clear` removes every entry that is not pinned.")
    return "\n".join(lines)


@click.command("unpin", short_help="Let a pinned prompt be evicted again.")
@click.argument("name", required=False, metavar="NAME")
@_on_remote_option
@cache_dir_option
def unpin_command(name: str | None, remote: str | None, cache_dir: Path | None) -> None:
    """Remove a pin, which `warm --pin` made. Its entries stay until they are evicted or cleared.

    With --remote, this removes the remote's pin and the blocks that only it used. This machine keeps its own pin.

    \b
    Examples:
      llamakv unpin handbook
      llamakv unpin handbook --remote
    """
    if (
        name is None and remote and remote != _FROM_ENVIRONMENT
    ):  # In `unpin --remote NAME`, the flag has taken the name for a URL.
        name, remote = remote, _FROM_ENVIRONMENT
    if name is None:
        raise click.UsageError("Missing argument 'NAME'.")
    if not remote:
        CacheDirectory(cache_dir).unpin(name)
        return
    blocks = _remote_at(remote).unpin(name)
    click.echo(printable(f"removed {name} from the remote, with {blocks:,} blocks that only it used"))


@click.command("export", short_help="Write a pin to a file.")
@click.argument("name")
@click.argument("file", type=FILE)
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@pack_options
@cache_dir_option
def export_command(
    name: str, file: Path, overwrite: bool, pack: bool, model: Path | None, cache_dir: Path | None
) -> None:
    """Write the pin NAME to FILE, for `llamakv import`. The file reveals the pinned text.

    \b
    Examples:
      llamakv export handbook handbook.llamakv
      llamakv export handbook handbook.llamakv --pack
    """
    packers = CacheDirectory(cache_dir).export_pin(name, file, overwrite=overwrite, pack=pack, model=model)
    for description in dict.fromkeys(packer.description for packer in packers):
        click.echo(printable(description))
    click.echo(printable(f"exported {name} to {file} ({format_size(file.stat().st_size)})"))


@click.command("import", short_help="Add a pin from a file that `export` wrote.")
@click.argument("file", type=FILE)
@cache_dir_option
def import_command(file: Path, cache_dir: Path | None) -> None:
    """Add a pin from a file that `llamakv export` wrote. It replaces a pin of the same name.

    The pin is reused only with the weights, model flags and llama.cpp revision that it was made with. A damaged file
    changes nothing.

    \b
    Example:
      llamakv import handbook.llamakv
    """
    directory = CacheDirectory(cache_dir)
    name = directory.import_pin(file)
    click.echo(printable("\n".join([f"imported {name}", *map(describe_pinned, directory.pinned_prompts(name))])))


def describe_pinned(prompt: PinnedPrompt) -> str:
    """Say what a pinned prompt is, and what it takes for it to hit here."""
    identity, settings = prompt.identity, prompt.identity.settings
    opening = f"  {prompt.token_count:,} tokens for {identity.name}"
    if identity.is_outdated(installed_revision()):
        return f"{opening}; {_OUTDATED_PIN}"
    needs = [f"-{flag} {settings[name]}" for flag, name in _TYPE_FLAGS.items() if settings.get(name, "f16") != "f16"]
    needs += [text for name, text in _OTHER_NEEDS.items() if settings.get(name)]
    return f"{opening}; it hits here with {' and '.join(['the same model file', *needs])}"


def _remote_at(url: str) -> "Remote":
    from llamakv.remote import Remote  # It loads numpy, which the other commands do without.

    return Remote(None if url == _FROM_ENVIRONMENT else url)


def _show(result: object, text: str, *, as_json: bool) -> None:
    """Print a command's result as JSON, or else its description for people."""
    if as_json:
        print_json(result)
    else:
        click.echo(printable(text))
