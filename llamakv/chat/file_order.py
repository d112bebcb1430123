"""The order of a message's files, and the places among them from which later prompts will want to resume."""

from collections.abc import Sequence
from dataclasses import replace

from llamakv.chat.context_window import ChatFormat
from llamakv.chat.messages import user_message
from llamakv.conversations.conversation import DOCUMENT_SEPARATOR, Turn
from llamakv.reuse.order import DocumentPrompts

# A checkpoint is tens of MB on a real model. The last files are the ones that changed last, and will again.
_MOST_CHECKPOINTS = 32


class FileOrder:
    """For a turn that follows `history`, of which the oldest `cut` turns are left out."""

    def __init__(self, template: ChatFormat, system: str | None, history: Sequence[Turn] = (), cut: int = 0) -> None:
        self._template = template
        self._before = (system, history, cut)
        self._prompts: DocumentPrompts | None = None

    def ordered(self, turn: Turn) -> Turn:
        """The longest run of files that is cached, the others from the longest unchanged, and then piped text."""
        files = sorted((each for each in turn.documents if each.name), key=lambda each: each.changed_at)
        if len(files) < 2:
            return turn
        if self._template.model.is_exact:  # In exact mode, the prompt must not depend on the cache or on clocks.
            files.sort(key=lambda each: each.name or "")
        else:
            model = self._template.model
            order = self._prompts_of(turn).cached_first(
                model, model.identity(wait=False), [each.text for each in files]
            )
            files = [files[index] for index in order]
        return replace(turn, documents=[*files, *(each for each in turn.documents if not each.name)])

    def branches(self, turn: Turn) -> tuple[int, ...]:
        """The end of each document, for a model that can resume only where it has stopped before."""
        family = self._template.model.family
        if not turn.documents or family is None or family.rewinds:
            return ()
        return tuple(self._prompts_of(turn).ends([each.text for each in turn.documents])[-_MOST_CHECKPOINTS:])

    def _prompts_of(self, turn: Turn) -> DocumentPrompts:
        template, (system, history, cut) = self._template, self._before
        self._prompts = self._prompts or DocumentPrompts(
            lambda text: template.render(template.messages(system, history, turn, cut, text=text)).tokens,
            lambda text: template.render([user_message(text)]).tokens,
            DOCUMENT_SEPARATOR,
        )
        return self._prompts
