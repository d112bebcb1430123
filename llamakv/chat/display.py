"""Prints a chat: answers on standard output, and everything else on standard error."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import click

from llamakv.cache.prefix.stats import CallStats
from llamakv.chat.files import listed
from llamakv.chat.markdown import MarkdownStream
from llamakv.chat.runner import Finding, StreamedReply
from llamakv.conversations.conversation import Ending, Turn
from llamakv.documents.text import printable
from llamakv.request import Reasoning, Text

_PREFILL = "Reading the prompt"
# A prefill gets a bar once it is this long in tokens or in time.
_LONG_PREFILL_TOKENS = 200
_LONG_PREFILL_SECONDS = 0.5


class Display:
    """A chat's output, in which a note never starts in the middle of a reply's line.

    With `as_json`, a reply is printed once, as a completion object. `is_quiet` leaves out the reuse line, the progress
    bar and reasoning.
    """

    def __init__(self, *, as_json: bool = False, is_quiet: bool = False) -> None:
        self._as_json = as_json
        self._is_quiet = is_quiet
        self._is_mid_line = self._is_mid_reasoning = False
        self._markdown: MarkdownStream | None = None

    @contextmanager
    def replying(self, *, is_prose: bool) -> Iterator[None]:
        """Style the reply in this block as Markdown, if it is prose and goes to a terminal that has styles."""
        has_styles = sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
        if is_prose and has_styles:
            self._markdown = MarkdownStream()
        try:
            yield
        finally:
            if markdown := self._markdown:
                self._markdown = None
                self._show(markdown.finish())

    def piece(self, piece: Text | Reasoning) -> None:
        """Print the next piece of a reply. Reasoning is dimmed, and goes to standard error."""
        if self._as_json:
            return
        if isinstance(piece, Text):
            self._end_reasoning()
            self._show(self._markdown.feed(printable(piece.text)) if self._markdown else printable(piece.text))
        elif not self._is_quiet:
            self._is_mid_reasoning = True
            click.secho(printable(piece.text), err=True, dim=True, nl=False)

    def note(self, text: str) -> None:
        """Print a dimmed line on standard error."""
        self._end_line()
        click.secho(printable(text), err=True, dim=True)

    def error(self, error: Exception) -> None:
        self._end_line()
        click.secho(f"Error: {printable(str(error))}", err=True, fg="red")

    def dropped(self, turns: Sequence[Turn], total: int, context_tokens: int) -> None:
        """Say that these oldest turns, of `total`, are cut from the prompt."""
        documents = " It still sees what was attached to them." if any(turn.documents for turn in turns) else ""
        self.note(
            f"To fit {context_tokens:,} tokens of context, the model no longer sees the oldest {len(turns)} of {total} "
            f"turns; the transcript keeps them.{documents}"
        )

    def asked_parts(self, count: int, findings: Sequence[Finding], cut_off: int, is_doubtful: bool) -> None:
        """Say which files the findings of `count` parts came from, and how many findings were `cut_off`."""
        files = list(dict.fromkeys(name for finding in findings for name in finding.files))
        if not self._is_quiet:
            found = f"the answer draws on {len(findings):,}, from {listed(files)}" if findings else "none had a finding"
            self.note(f"Asked {count:,} parts; {found}.")
        if is_doubtful:
            self.note("The model said of every part that it does not have the answer, so check this one in the files.")
        if cut_off:
            self.note(f"Findings that were cut off: {cut_off:,}; ask for less at once, or raise -c.")

    def finished(self, reply: StreamedReply, context_tokens: int) -> None:
        """End a reply's output: print its JSON if that is wanted, what was reused, and any unusual ending."""
        stats = reply.stats
        if stats is None:
            self.note("Stopped." if reply.text else "Stopped before the reply began.")
            return
        if self._as_json:
            findings = {"findings": [each._asdict() for each in reply.findings]} if reply.part_calls else {}
            print(json.dumps(reply.response.whole() | findings, indent=2), flush=True)
        is_full = stats.prompt_tokens + stats.completion_tokens >= context_tokens
        remark = {
            "length": "; cut off by the end of the context (raise -c)" if is_full else "; cut off by -n",
            "interrupted": "; stopped",
            "stop": "" if reply.text.strip() else "; the reply is empty",
        }[reply.ending]
        if reply.ending == "length" and reply.reasoning and not reply.text:
            remark += " while it was still thinking"
        if not self._is_quiet:
            # The speed is that of the answer alone.
            line = _reuse_line(replace(reply.total, completion_tokens=stats.completion_tokens), reply.ending)
            self.note(line + remark + (f"; {reply.miss}" if reply.miss else ""))
        elif reply.ending == "length" and is_full:
            self.note(f"The reply was {remark.removeprefix('; ')}.")
        self._end_line()

    @contextmanager
    def progress(self, label: str = _PREFILL) -> Iterator[Callable[[int, int, bool], None]]:
        """Yield a function that takes the fields of a `Progress`, and shows a long prefill or other work as a bar.

        The bar appears only on a terminal, and is gone before the first word of the reply.
        """
        if self._is_quiet or not sys.stderr.isatty():
            yield lambda done, total, is_fetching: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        console = Console(stderr=True)
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(separator=" of "),
            TimeElapsedColumn(),
        )
        bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
        task = bar.add_task("")
        started = time.monotonic()

        def report(done: int, total: int, is_fetching: bool) -> None:
            description = "Fetching from the remote" if is_fetching else label
            bar.update(task, description=description, completed=done, total=total)
            is_long = total >= _LONG_PREFILL_TOKENS or time.monotonic() - started >= _LONG_PREFILL_SECONDS
            if done >= total:
                bar.live.stop()
            elif (is_long or label != _PREFILL) and console.is_interactive:
                bar.start()

        try:
            yield report
        finally:
            bar.live.stop()

    def _show(self, text: str) -> None:
        if text:
            self._is_mid_line = not text.endswith("\n")
            print(text, end="", flush=True)

    def _end_reasoning(self) -> None:
        if self._is_mid_reasoning:
            self._is_mid_reasoning = False
            click.echo("\n", err=True)

    def _end_line(self) -> None:
        self._end_reasoning()
        if self._is_mid_line:
            self._show("\n")


def _reuse_line(stats: CallStats, ending: Ending) -> str:
    """Say how much of the prompt was reused and from where, and how fast the reply came."""
    line = f"Reused {stats.cached_tokens:,} of {stats.prompt_tokens:,} prompt tokens"
    tiers = {"the context": stats.live_tokens, "RAM": stats.ram_tokens, "disk": stats.disk_tokens}
    tiers["the remote"] = stats.remote_tokens
    if stats.replayed:
        line += " (a replayed result)"
    elif sources := [f"{count:,} from {tier}" for tier, count in tiers.items() if count]:
        line += f" ({', '.join(sources)})"
    line += f"; first token in {stats.first_token_seconds:.2f} s"
    # The first token comes with the prefill. A token that ends the reply was generated, but is not in the count.
    later_tokens = stats.completion_tokens if ending == "stop" else stats.completion_tokens - 1
    seconds = stats.total_seconds - stats.first_token_seconds
    if later_tokens > 0 and seconds > 0:
        line += f", then {later_tokens / seconds:,.1f} tokens/s"
    return line
