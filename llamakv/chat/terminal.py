"""The interactive chat: a loop that reads a line, and sends it as a message or runs it as a slash command.

`Terminal` is the loop. The line editor follows it, with its keys, its history and what Tab completes.
"""

import os
import re
import shlex
import sys
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import (
    CompleteEvent,
    Completer,
    Completion,
    PathCompleter,
    WordCompleter,
    merge_completers,
)
from prompt_toolkit.document import Document as EditorBuffer
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from llamakv.cache.manage.stats import gather_stats
from llamakv.chat.chat import Chat
from llamakv.chat.context_window import previous_cut
from llamakv.chat.files import image_url, listed, mentioned_files, names_of, read_files
from llamakv.chat.start import choose_model
from llamakv.conversations.conversation import Document, current_documents, latest_versions
from llamakv.conversations.folder import DeletedError, preview
from llamakv.conversations.input_history import InputHistory
from llamakv.directory import installed_revision
from llamakv.errors import LlamaKVError
from llamakv.hub import ollama
from llamakv.settings import ModelSettings
from llamakv.units import format_size

_QUOTES = '"""'
_OPENS_BLOCK = re.compile(rf"\s*(?:/\w+\s+)?{_QUOTES}")

# A message can begin with a path, so only a bare word after the slash is a command.
_COMMAND = re.compile(r"(/[A-Za-z?]*)(?:\s+(.*))?", re.DOTALL)
# `/model` keeps these settings unless it is given them.
_KEPT_ACROSS_MODELS = {"threads", "gpu_layers", "split_mode", "tensor_split", "main_gpu", "exact"}
_HELP = '''\
/new [NAME]        Start another conversation, with the same system prompt
/retry             Answer the last message again
/undo              Take back the last message and its reply, also from the cache
/system [TEXT]     Show or set the system prompt; /system "" removes it
/file [PATH]       Attach a file, a folder or a glob, or list the files; /file "" removes those not yet sent
/image FILE        Attach an image to the next message (needs --mmproj)
/set [NAME VALUE]  Show or set a sampling flag, as in /set temp 0.7; "" is its default
/model [MODEL]     Show the model, or go on with another; it takes flags too, as in /model -c 16384
/stats             Show what was reused, and the size of the cache
/help              Show this
/bye               Leave; so does Ctrl-D

Ctrl-C stops a reply. For several lines, paste them, press Alt-Enter, or put them between """ and """.'''


class FlagParser(Protocol):
    """Reads the arguments of `/set` and `/model` as the command line reads its flags. `cli` provides one."""

    names: list[str]
    """The settings that `/set` takes."""

    def changed(self, sampling: dict[str, Any], name: str, value: str) -> dict[str, Any]:
        """Return the request fields `sampling` with one setting changed."""

    def describe(self, sampling: dict[str, Any]) -> str:
        """Return a line for each setting, with its value."""

    def model(self, flags: str) -> tuple[ModelSettings, set[str]]:
        """Parse model flags. Return their settings, and the names of the fields that they set."""


class Terminal:
    """The interactive loop of one chat. `images` and `files` go with the first message."""

    def __init__(
        self, chat: Chat, flags: FlagParser, encoding: str | None, images: Sequence[str], files: Sequence[Document]
    ) -> None:
        self._chat = chat
        self._flags = flags
        self._encoding = encoding
        self._images = list(images)
        self._files = chat.unseen(files)
        """The files that wait to go with the next message."""
        self._note = chat.display.note
        self._forgets_seen = chat.forgets_so_far()
        self._bare_commands: dict[str, Callable[[], object]] = {
            "/retry": chat.retry,
            "/undo": self._undo,
            "/stats": self._stats,
            **dict.fromkeys(("/help", "/?"), lambda: self._note(_HELP)),
            **dict.fromkeys(("/bye", "/exit", "/quit"), _leave),
        }
        self._text_commands = {
            "/new": self._new,
            "/system": self._system,
            "/file": self._file,
            "/image": self._image,
            "/set": self._set,
            "/model": self._model,
        }
        history = _SavedHistory(lambda: chat.conversation.id) if chat.transcript.saves else InMemoryHistory()
        paths = _FileCompleter(expanduser=True)
        arguments: dict[str, Completer] = {"/file": paths, "/image": paths}
        ollama_names = WordCompleter(lambda: list(ollama.manifests()), ignore_case=True, sentence=True)
        arguments["/model"] = merge_completers([ollama_names, paths])
        arguments["/set"] = WordCompleter(flags.names, sentence=True)
        self._editor = _line_editor(history, _CommandCompleter([*self._bare_commands, *self._text_commands], arguments))

    def run(self) -> None:
        """Read and handle lines until the user leaves. While the user types, the next prompt is prefilled."""
        self._files = self._chat.with_edits(self._files, self._chat.conversation.turns)
        self._chat.make_room(self._files)
        self._greet()
        if self._files:
            self._tell_of_waiting_files()
        while True:
            try:
                self._drop_unsent_after_forget()
                with self._chat.preparing(self._images, self._files):
                    line = self._editor.prompt()
                self._drop_unsent_after_forget()
                self._handle(line)
            except KeyboardInterrupt:
                self._note("Ctrl-D or /bye leaves.")
            except LlamaKVError as error:
                self._chat.display.error(error)
            except EOFError:
                break
        with suppress(DeletedError):
            self._chat.catch_up()
        transcript = self._chat.transcript
        if transcript.saves and transcript.conversation.turns:
            self._note(f"Resume with: llamakv chat --conversation {shlex.quote(transcript.name)}")

    def _drop_unsent_after_forget(self) -> None:
        """If `forget` has run, drop the files and the system prompt that are not sent yet, and raise to say so.

        `forget` cannot search what only this terminal holds, and the next message would store that again.
        """
        before = self._forgets_seen
        self._forgets_seen = self._chat.forgets_so_far()
        if self._forgets_seen <= before or not self._chat.transcript.saves:
            return
        dropped = names_of(self._files)
        if self._chat.transcript.drop_unsaved_system():
            dropped.append("the system prompt")
        self._files = []
        if dropped:
            raise LlamaKVError(
                f"`llamakv forget` has run, so what was not sent yet is dropped: {listed(dropped)}; "
                "give it again, and then your message"
            )

    def _greet(self) -> None:
        transcript = self._chat.transcript
        turns = transcript.conversation.turns
        opening = f"Resuming {transcript.name} after turn {len(turns)}" if turns else "New conversation"
        unsaved = "" if transcript.saves else ", not saved"
        self._note(f"{opening}{unsaved}, with {self._model_name()}. /help lists the commands.")
        if turns:
            reply = preview(turns[-1].assistant) if turns[-1].is_answered else "(none yet; /retry asks again)"
            self._note(f"You: {preview(turns[-1].user or turns[-1].text)}\nReply: {reply}")

    def _handle(self, line: str) -> None:
        command = _COMMAND.fullmatch(line.strip())
        # Pasted lines that start with a slash are a message, unless the command is one that takes text.
        if command and ("\n" not in command[0] or command[1].lower() in self._text_commands):
            self._run_command(command[1].lower(), command[2] or "")
        elif (text := _unquoted(line)).strip():
            self._send(text)

    def _send(self, text: str) -> None:
        images, self._images = self._images, []
        attached = [*current_documents(self._chat.conversation.turns), *self._files]
        if names := mentioned_files([text], attached):
            self._note(f"The model gets only the name of {listed(names)}; /file {names[0]} attaches its text.")
        try:
            turn = self._chat.compose(text, images, self._files)
            # A file may have been edited since /file, and then it is the new version that waits until it is saved.
            self._files = turn.documents
            self._chat.send(turn)
        except LlamaKVError as error:
            if not images:
                raise
            raise LlamaKVError(f"{error}, then attach the images again with /image") from error
        finally:
            self._files = self._chat.unseen(self._files)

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
        self._images, self._files = [], []
        self._note("New conversation.")

    def _undo(self) -> None:
        turn = self._chat.undo(self._files)
        self._note(f"Took back: {preview(turn.user or turn.text)}")
        if turn.documents:
            self._files = latest_versions([*turn.documents, *self._files])
            self._tell_of_waiting_files()

    def _system(self, text: str) -> None:
        if not text:
            self._note(self._chat.conversation.system or "There is no system prompt.")
            return
        system = None if text in ('""', "''") else _unquoted(text).strip()
        self._chat.set_system(system)
        self._note("System prompt set." if system else "System prompt removed.")

    def _file(self, argument: str) -> None:
        chat = self._chat
        if not argument:
            sent = names_of(current_documents(chat.conversation.turns))
            waiting = [f"{name} (with the next message)" for name in names_of(self._files)]
            self._note("\n".join([*sent, *waiting]) or "No file is attached; type /file PATH.")
        elif not _path_in(argument):
            if self._files:
                self._files = []
                chat.remove_unsent()
            self._note("No file goes with the next message.")
        else:
            known = [*current_documents(chat.conversation.turns), *self._files]
            read = read_files(_paths_in(argument), self._encoding, known, reading=chat.reading)
            files = chat.unseen(latest_versions([*self._files, *read]))
            chat.make_room(files)
            self._files = files
            self._tell_of_waiting_files()

    def _tell_of_waiting_files(self) -> None:
        names = listed(names_of(self._files))
        self._note(f"Attached to the next message: {names}." if names else "The conversation has that already.")

    def _set(self, argument: str) -> None:
        if not argument:
            self._note(self._flags.describe(self._chat.sampling))
            return
        # Ollama spells it `/set parameter NAME VALUE`.
        name, *value = argument.removeprefix("parameter ").split(maxsplit=1)
        self._chat.sampling = self._flags.changed(self._chat.sampling, name, "".join(value))
        self._note(f"Set {name}.")

    def _model(self, argument: str) -> None:
        chat = self._chat
        if argument:
            present = chat.conversation.model
            if argument.startswith("-"):
                flags, given = self._flags.model(argument)
            else:
                flags, given = ModelSettings(Path(_path_in(argument))), {"path"}
            flags = replace(flags, **{name: getattr(present, name) for name in _KEPT_ACROSS_MODELS - given})
            if (chosen := choose_model(present, flags, given, is_new=False)) != present:
                chat.set_model(chosen, self._files)
        self._note(f"The model is {self._model_name()}, with a context of {chat.model.context_tokens:,} tokens.")

    def _model_name(self) -> str:
        return self._chat.conversation.model.ollama_name or Path(self._chat.model.llm.model_path).name

    def _image(self, name: str) -> None:
        if self._chat.model.llm.chat_handler is None:
            raise LlamaKVError("images need the model's projector; start the chat with --mmproj FILE")
        if not name:
            raise LlamaKVError("/image needs a file; type /image FILE")
        self._images.append(image_url(Path(_path_in(name)).expanduser()))
        self._note(f"Images attached to the next message: {len(self._images)}.")

    def _stats(self) -> None:
        chat = self._chat
        chat.model.store.flush()
        cache = gather_stats(chat.model.store, chat.model.cache.counters_by_identity, installed_revision)
        counters = chat.counters
        turns = chat.conversation.turns
        context_tokens = chat.model.context_tokens
        share = counters.cached_tokens / max(1, counters.prompt_tokens)
        ram, disk = (f"{format_size(t.used_bytes)} of {format_size(t.budget_bytes)}" for t in (cache.ram, cache.disk))
        self._note(
            f"Conversation: {chat.transcript.name}\n"
            f"Turns: {len(turns)}, with the last {len(turns) - previous_cut(turns, context_tokens)} "
            f"in the context of {context_tokens:,} tokens\n"
            f"Since this chat started: reused {counters.cached_tokens:,} of {counters.prompt_tokens:,} prompt tokens "
            f"({share:.0%}); decoded {chat.prepared_tokens:,} while you typed\n"
            f"Cache: RAM {ram}, disk {disk}, in {cache.directory}"
        )


def _leave() -> None:
    raise EOFError


def _unquoted(text: str) -> str:
    """Return the inside of a block in triple quotes. Any other text comes back as it is."""
    block = text.strip()
    is_block = len(block) >= 2 * len(_QUOTES) and block.startswith(_QUOTES) and block.endswith(_QUOTES)
    return block[len(_QUOTES) : -len(_QUOTES)].strip("\n") if is_block else text


def _paths_in(argument: str) -> list[str]:
    """Return the one path that an argument names, spaces and all, or else those of several dropped files."""
    path = _path_in(argument)
    with suppress(ValueError):
        words = shlex.split(argument)
        if len(words) > 1 and not _exists(path) and all(map(_exists, words)):
            return words
    return [path]


def _path_in(argument: str) -> str:
    """Return the path that an argument names. A terminal quotes or escapes the name of a file that is dropped on it."""
    if _exists(argument):
        return argument
    if len(argument) > 1 and argument[0] == argument[-1] in "'\"":
        return argument[1:-1]
    return argument if os.sep == "\\" else re.sub(r"\\(.)", r"\1", argument)


def _exists(path: str) -> bool:
    return os.path.lexists(os.path.expanduser(path))


def _line_editor(history: History, completer: Completer) -> PromptSession[str]:
    """Make the line editor. Enter sends, except inside triple quotes, and Alt-Enter starts a new line."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send_unless_in_block(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        opening = _OPENS_BLOCK.match(buffer.text)
        if opening and _QUOTES not in buffer.text[opening.end() :]:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    # Standard output is for answers, so the editor draws there only if it is the one stream on the terminal.
    screen = sys.stdout if sys.stdout.isatty() and not sys.stderr.isatty() else sys.stderr
    return PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        history=history,
        completer=completer,
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=keys,
        enable_suspend=True,
        output=create_output(screen),
    )


class _SavedHistory(History):
    """Gives the line editor the saved inputs. A history that cannot be read or written costs only the history."""

    def __init__(self, conversation_id: Callable[[], str]) -> None:
        super().__init__()
        self._conversation_id = conversation_id

    async def load(self) -> AsyncGenerator[str, None]:
        """Read the file anew for each prompt, so that what has been removed from it is gone here too."""
        for text in self.load_history_strings():
            yield text

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return [each.text for each in reversed(InputHistory().read())]
        return []

    def store_string(self, string: str) -> None:
        with suppress(OSError):
            InputHistory().add(string, self._conversation_id())


class _CommandCompleter(Completer):
    """Completes a command's name, and then its argument, which may hold spaces."""

    def __init__(self, names: Iterable[str], arguments: Mapping[str, Completer]) -> None:
        self._names = WordCompleter(list(names), sentence=True)
        self._arguments = arguments

    def get_completions(self, document: EditorBuffer, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if space and name in self._arguments:
            return self._arguments[name].get_completions(EditorBuffer(argument.lstrip()), complete_event)
        return self._names.get_completions(document, complete_event)


class _FileCompleter(PathCompleter):
    """Completes a path. A folder gets its slash, so that the next Tab goes on inside it."""

    def get_completions(self, document: EditorBuffer, complete_event: CompleteEvent) -> Iterator[Completion]:
        for found in super().get_completions(document, complete_event):
            # Hidden files are offered only once a name has been begun.
            if os.path.basename(document.text) or not found.display_text.startswith("."):
                slash = os.sep if found.display_text.endswith("/") else ""
                yield Completion(found.text + slash, display=found.display)
