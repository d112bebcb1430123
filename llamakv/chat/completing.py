"""What Tab offers in the line editor."""

import os
from collections.abc import Iterable, Iterator, Mapping

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document as EditorBuffer


class FileCompleter(PathCompleter):
    """A folder is completed with its slash, so that the next Tab goes on inside it."""

    def __init__(self) -> None:
        super().__init__(expanduser=True)

    def get_completions(self, document: EditorBuffer, complete_event: CompleteEvent) -> Iterator[Completion]:
        for found in super().get_completions(document, complete_event):
            is_hidden = found.display_text.startswith(".") and not os.path.basename(document.text)
            if not is_hidden:
                yield Completion(found.text + os.sep * found.display_text.endswith("/"), display=found.display)


class CommandCompleter(Completer):
    """A command's name, and then its argument, which may hold spaces."""

    def __init__(self, names: Iterable[str], arguments: Mapping[str, Completer]) -> None:
        self._names = WordCompleter(list(names), sentence=True)
        self._arguments = arguments

    def get_completions(self, document: EditorBuffer, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if space and name in self._arguments:
            return self._arguments[name].get_completions(EditorBuffer(argument.lstrip()), complete_event)
        return self._names.get_completions(document, complete_event)
