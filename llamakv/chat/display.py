"""What a chat prints: answers on standard output, and everything else on standard error."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from llamakv.cache.prefix.stats import CallStats
from llamakv.chat.runner import StreamedReply
from llamakv.conversations.conversation import Turn
from llamakv.documents.text import printable
from llamakv.request import Reasoning, Text

if TYPE_CHECKING:
    from llamakv.chat.markdown import MarkdownStream

# A prefill gets a bar once it is this long in tokens or in time.
_LONG_PREFILL_TOKENS = 200
_LONG_PREFILL_SECONDS = 0.5


def reuse_line(stats: CallStats, *, has_ended_itself: bool) -> str:
    tiers = {"the context": stats.live_tokens, "RAM": stats.ram_tokens, "disk": stats.disk_tokens}
    sources = ", ".join(f"{count:,} from {tier}" for tier, count in tiers.items() if count)
    sources = "a replayed result" if stats.replayed else sources
    reused = f"Reused {stats.cached_tokens:,} of {stats.prompt_tokens:,} prompt tokens"
    # The first token comes with the prompt, and the one that ends a reply is not in the count.
    later_tokens, seconds = (
        stats.completion_tokens - 1 + has_ended_itself,
        stats.total_seconds - stats.first_token_seconds,
    )
    speed = f", then {later_tokens / seconds:,.1f} tokens/s" if later_tokens > 0 and seconds > 0 else ""
    return f"{reused}{f' ({sources})' if sources else ''}; first token in {stats.first_token_seconds:.2f} s{speed}"


class Display:
    def __init__(self, *, as_json: bool = False, is_quiet: bool = False) -> None:
        self._as_json = as_json
        self._is_quiet = is_quiet
        self._is_mid_line = self._is_mid_reasoning = False
        self._markdown: MarkdownStream | None = None

    @contextmanager
    def replying(self, *, is_prose: bool) -> Iterator[None]:
        """Inside, prose that goes to a terminal is rendered as Markdown."""
        has_styles = sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
        if is_prose and has_styles:
            from llamakv.chat.markdown import MarkdownStream

            self._markdown = MarkdownStream()
        try:
            yield
        finally:
            markdown, self._markdown = self._markdown, None
            if markdown:
                self._show(markdown.finish())

    def piece(self, piece: Text | Reasoning) -> None:
        if self._as_json:
            return
        if isinstance(piece, Text):
            self._end_reasoning()
            self._show(self._markdown.feed(printable(piece.text)) if self._markdown else printable(piece.text))
        elif not self._is_quiet:
            self._is_mid_reasoning = True
            click.secho(printable(piece.text), err=True, dim=True, nl=False)

    def note(self, text: str) -> None:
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

    def finished(self, reply: StreamedReply, context_tokens: int) -> None:
        stats = reply.stats
        if stats is None:
            self.note("Stopped." if reply.text else "Stopped before the reply began.")
            return
        if self._as_json:
            _write(json.dumps(reply.response.whole(), indent=2) + "\n")
        is_full = stats.prompt_tokens + stats.completion_tokens >= context_tokens
        remarks = {
            "length": "; cut off by the end of the context (raise -c)" if is_full else "; cut off by -n",
            "interrupted": "; stopped",
            "stop": "" if reply.text.strip() else "; the reply is empty",
        }
        was_thinking = reply.ending == "length" and reply.reasoning and not reply.text
        remark = remarks[reply.ending] + " while it was still thinking" * bool(was_thinking)
        if not self._is_quiet:
            self.note(reuse_line(stats, has_ended_itself=reply.ending == "stop") + remark)
        elif reply.ending == "length" and is_full:
            self.note(f"The reply was {remark.removeprefix('; ')}.")
        self._end_line()

    @contextmanager
    def prefill_progress(self) -> Iterator[Callable[[int, int], None]]:
        """A bar on a terminal, which is gone before the first word of the reply."""
        if self._is_quiet or not sys.stderr.isatty():
            yield lambda done, total: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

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

    def _show(self, text: str) -> None:
        if text:
            self._is_mid_line = not text.endswith("\n")
            _write(text)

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
