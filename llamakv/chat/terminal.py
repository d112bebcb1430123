"""The interactive loop, its line editor and its slash commands."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from llamakv.chat.chat import Chat
from llamakv.chat.history import last_cut
from llamakv.chat.listing import preview
from llamakv.chat.prompt import image_url
from llamakv.errors import LlamaKVError
from llamakv.files import default_data_dir, make_private_dir
from llamakv.units import format_size

QUOTES = '"""'
_OPENS_BLOCK = re.compile(rf"\s*(?:/\w+\s+)?{QUOTES}")

# A message can begin with a path, so only a bare word after the slash is a command, and pasted lines are none.
_COMMAND = re.compile(r"(/[A-Za-z?]*)(?:\s+(.*))?", re.DOTALL)
_HELP = '''\
/new [NAME]     Start another conversation, with the same system prompt
/retry          Answer the last message again
/undo           Take back the last message and its reply
/system [TEXT]  Show or set the system prompt; /system "" removes it
/image FILE     Attach an image to the next message (needs --mmproj)
/stats          Show what was reused, and the size of the cache
/help           Show this
/bye            Leave; so does Ctrl-D

Ctrl-C stops a reply. For several lines, paste them, press Alt-Enter, or put them between """ and """.'''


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


class Terminal:
    def __init__(self, chat: Chat, images: Sequence[str] = ()) -> None:
        self._chat = chat
        self._images = list(images)
        self._note = chat.display.note
        self._bare_commands: dict[str, Callable[[], object]] = {
            "/retry": chat.retry,
            "/undo": self._undo,
            "/stats": self._stats,
            **dict.fromkeys(("/help", "/?"), lambda: self._note(_HELP)),
            **dict.fromkeys(("/bye", "/exit", "/quit"), _leave),
        }
        self._text_commands = {"/new": self._new, "/system": self._system, "/image": self._image}
        history = default_data_dir() / "history" if chat.transcript.saves else None
        self._editor = line_editor(history, [*self._bare_commands, *self._text_commands])

    def run(self) -> None:
        self._chat.window.check_system(self._chat.transcript.conversation.system)
        self._greet()
        while True:
            try:
                with self._chat.preparing(self._images):
                    line = self._editor.prompt()
                self._handle(line)
            except KeyboardInterrupt:
                self._note("Ctrl-D or /bye leaves.")
            except LlamaKVError as error:
                self._chat.display.error(error)
            except EOFError:
                break
        transcript = self._chat.transcript
        if transcript.saves and transcript.conversation.turns:
            self._note(f"Resume with: llamakv chat --conversation {shlex.quote(transcript.name)}")

    def _greet(self) -> None:
        transcript = self._chat.transcript
        model = transcript.conversation.model.ollama_name or Path(self._chat.llm.model_path).name
        turns = transcript.conversation.turns
        opening = f"Resuming {transcript.name} after turn {len(turns)}" if turns else "New conversation"
        self._note(f"{opening}{'' if transcript.saves else ', not saved'}, with {model}. /help lists the commands.")
        if turns:
            reply = preview(turns[-1].assistant) if turns[-1].is_answered else "(none yet; /retry asks again)"
            self._note(f"You: {preview(turns[-1].user)}\nReply: {reply}")

    def _handle(self, line: str) -> None:
        command = _COMMAND.fullmatch(line.strip())
        if command and ("\n" not in command[0] or command[1].lower() in self._text_commands):
            self._run_command(command[1].lower(), command[2] or "")
        elif (text := unquoted(line)).strip():
            self._send(text)

    def _send(self, text: str) -> None:
        images, self._images = self._images, []
        try:
            self._chat.ask(text, images)
        except LlamaKVError as error:
            if not images:
                raise
            raise LlamaKVError(f"{error}, then attach the images again with /image") from error

    def _run_command(self, name: str, argument: str) -> None:
        if name in self._text_commands:
            self._text_commands[name](argument)
        elif name not in self._bare_commands:
            raise LlamaKVError(f'{name} is not a command; see /help, or send it as a message between """ and """')
        elif argument:
            raise LlamaKVError(f"{name} takes nothing after it; type it alone")
        else:
            self._bare_commands[name]()

    def _new(self, name: str) -> None:
        self._chat.start_new(name or None)
        self._images = []
        self._note("New conversation.")

    def _undo(self) -> None:
        self._note(f"Took back: {preview(self._chat.undo().user)}")

    def _system(self, text: str) -> None:
        if not text:
            self._note(self._chat.transcript.conversation.system or "There is no system prompt.")
            return
        system = None if text in ('""', "''") else unquoted(text).strip()
        self._chat.set_system(system)
        self._note("System prompt set." if system else "System prompt removed.")

    def _image(self, name: str) -> None:
        if self._chat.llm.chat_handler is None:
            raise LlamaKVError("images need the model's projector; start the chat with --mmproj FILE")
        if not name:
            raise LlamaKVError("/image needs a file; type /image FILE")
        self._images.append(image_url(Path(name.strip("'\"")).expanduser()))
        self._note(f"Images attached to the next message: {len(self._images)}.")

    def _stats(self) -> None:
        chat, cache = self._chat, self._chat.llm.kv.stats()
        counters, turns, context_tokens = chat.counters, chat.transcript.conversation.turns, chat.window.context_tokens
        share = counters.cached_tokens / max(1, counters.prompt_tokens)
        ram, disk = (f"{format_size(t.used_bytes)} of {format_size(t.budget_bytes)}" for t in (cache.ram, cache.disk))
        self._note(
            f"Conversation: {chat.transcript.name}\n"
            f"Turns: {len(turns)}, with the last {len(turns) - last_cut(turns, context_tokens)} "
            f"in the context of {context_tokens:,} tokens\n"
            f"Since this chat started: reused {counters.cached_tokens:,} of {counters.prompt_tokens:,} prompt tokens "
            f"({share:.0%}); decoded {chat.prepared_tokens:,} while you typed\n"
            f"Cache: RAM {ram}, disk {disk}, in {cache.directory}"
        )


def _leave() -> None:
    raise EOFError
