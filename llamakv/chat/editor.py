"""The line editor, with its history."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from llamakv.files import make_private_dir

QUOTES = '"""'
_OPENS_BLOCK = re.compile(rf"\s*(?:/\w+\s+)?{QUOTES}")


def unquoted(text: str) -> str:
    """The inside of a block in triple quotes, or else `text` as it is."""
    block = text.strip()
    is_block = len(block) >= 2 * len(QUOTES) and block.startswith(QUOTES) and block.endswith(QUOTES)
    return block[len(QUOTES) : -len(QUOTES)].strip("\n") if is_block else text


class _PrivateHistory(FileHistory):
    """A history that cannot be read or written costs only the history."""

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):
            make_private_dir(Path(os.fsdecode(self.filename)).parent)
            os.close(os.open(self.filename, os.O_CREAT | os.O_WRONLY, 0o600))
            super().store_string(string)


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send_unless_in_block(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        opening = _OPENS_BLOCK.match(buffer.text)
        if opening and QUOTES not in buffer.text[opening.end() :]:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def line_editor(history_file: Path | None, commands: Iterable[str]) -> PromptSession[str]:
    screen = sys.stdout if sys.stdout.isatty() and not sys.stderr.isatty() else sys.stderr
    return PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        history=_PrivateHistory(history_file) if history_file else InMemoryHistory(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=_key_bindings(),
        enable_suspend=True,
        output=create_output(screen),
    )
