"""What a chat prints: answers on standard output, and everything else on standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from llamakv.chat.reply import StreamedReply
from llamakv.prefix.stats import CallStats
from llamakv.request import Reasoning, Text
from llamakv.text import printable

# A prefill gets a bar once it is this long in tokens or in time.
_LONG_PREFILL_TOKENS = 200
_LONG_PREFILL_SECONDS = 0.5


def reuse_line(stats: CallStats) -> str:
    tiers = {"the context": stats.live_tokens, "RAM": stats.ram_tokens, "disk": stats.disk_tokens}
    sources = ", ".join(f"{count:,} from {tier}" for tier, count in tiers.items() if count)
    sources = "a replayed result" if stats.replayed else sources
    reused = f"Reused {stats.cached_tokens:,} of {stats.prompt_tokens:,} prompt tokens"
    return f"{reused}{f' ({sources})' if sources else ''}; first token in {stats.first_token_seconds:.2f} s"


class Display:
    def __init__(self, *, as_json: bool = False) -> None:
        self._as_json = as_json
        self._is_mid_line = self._is_mid_reasoning = False

    def piece(self, piece: Text | Reasoning) -> None:
        if self._as_json:
            return
        if isinstance(piece, Reasoning):
            self._is_mid_reasoning = True
            click.secho(printable(piece.text), err=True, dim=True, nl=False)
            return
        self._end_reasoning()
        self._is_mid_line = not piece.text.endswith("\n")
        _write(printable(piece.text))

    def note(self, text: str) -> None:
        self._end_line()
        click.secho(printable(text), err=True, dim=True)

    def error(self, error: Exception) -> None:
        self._end_line()
        click.secho(f"Error: {printable(str(error))}", err=True, fg="red")

    def dropped(self, count: int, of: int, context_tokens: int) -> None:
        self.note(
            f"To fit {context_tokens:,} tokens of context, the model no longer sees the oldest {count} of {of} turns; "
            "the transcript keeps them."
        )

    def finished(self, reply: StreamedReply, context_tokens: int) -> None:
        stats = reply.stats
        if stats is None:
            self.note("Stopped." if reply.text else "Stopped before the reply began.")
            return
        if self._as_json:
            _write(json.dumps(reply.as_completion(), indent=2) + "\n")
        is_full = stats.prompt_tokens + stats.completion_tokens >= context_tokens
        remarks = {
            "length": "; cut off by the end of the context (raise -c)" if is_full else "; cut off by -n",
            "interrupted": "; stopped",
            "stop": "" if reply.text.strip() else "; the reply is empty",
        }
        was_thinking = reply.ending == "length" and reply.reasoning and not reply.text
        self.note(reuse_line(stats) + remarks[reply.ending] + " while it was still thinking" * bool(was_thinking))

    @contextmanager
    def prefill_progress(self) -> Iterator[Callable[[int, int], None]]:
        """A bar on a terminal, which is gone before the first word of the reply."""
        console = Console(stderr=True)
        columns = (
            TextColumn("Reading the prompt"),
            BarColumn(),
            MofNCompleteColumn(separator=" of "),
            TimeElapsedColumn(),
        )
        bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
        task, started = bar.add_task(""), time.monotonic()

        def report(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            is_long = total >= _LONG_PREFILL_TOKENS or time.monotonic() - started >= _LONG_PREFILL_SECONDS
            if done >= total:
                bar.live.stop()
            elif is_long and console.is_interactive:
                bar.start()

        try:
            yield report
        finally:
            bar.live.stop()

    def _end_reasoning(self) -> None:
        if self._is_mid_reasoning:
            self._is_mid_reasoning = False
            click.echo("\n", err=True)

    def _end_line(self) -> None:
        self._end_reasoning()
        if self._is_mid_line:
            self._is_mid_line = False
            _write("\n")


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
