"""One terminal's view of a conversation that other terminals may be adding to."""

from collections.abc import Callable
from dataclasses import replace

from llamakv.chat.conversation import Conversation, Turn, now
from llamakv.chat.folder import ConversationFolder, new_name
from llamakv.errors import LlamaKVError


class Transcript:
    def __init__(self, folder: ConversationFolder, name: str | None = None, *, saves: bool = True) -> None:
        self.folder = folder
        self.name = new_name() if name is None else name
        self.saves = saves
        self.conversation = folder.find(self.name) or Conversation()
        self._has_unsaved_system = False

    def refresh(self) -> int:
        """Take in what other terminals have saved, and return how many turns are new.

        If the file has been deleted, this view carries on and the next change writes it again.
        """
        stored = self.folder.find(self.name) if self.saves else None
        if stored is None:
            return 0
        known = {turn.id for turn in self.conversation.turns}
        system = self.conversation.system if self._has_unsaved_system else stored.system
        self.conversation = replace(stored, system=system, model=self.conversation.model)
        return sum(turn.id not in known for turn in stored.turns)

    def use_system(self, system: str | None) -> None:
        """It is saved with the next change, so a command that fails before its turn alters nothing."""
        self.conversation.system, self._has_unsaved_system = system or None, True

    def put(self, turn: Turn) -> None:
        self._change(lambda conversation: conversation.put(turn))

    def remove(self, turn: Turn) -> None:
        self._change(lambda conversation: conversation.remove(turn))

    def save(self) -> None:
        self._change(lambda conversation: None)

    def _change(self, change: Callable[[Conversation], None]) -> None:
        if not self.saves:
            change(self.conversation)
            return
        try:
            with self.folder.locked():
                self.refresh()
                changed = replace(self.conversation, updated=now(), turns=list(self.conversation.turns))
                change(changed)
                self.folder.write(self.name, changed)
        except OSError as error:
            raise LlamaKVError(
                f"cannot save the conversation in {self.folder.path}: {error.strerror}; "
                "set LLAMAKV_DATA_DIR to another place, or add --no-save"
            ) from error
        self.conversation, self._has_unsaved_system = changed, False
