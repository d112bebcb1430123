"""From the command line's choices to a running chat."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from types import FrameType
from typing import Any

from llamakv.chat.chat import Chat
from llamakv.chat.display import Display
from llamakv.chat.transcript import Transcript
from llamakv.loading import load_model
from llamakv.settings import CacheSettings


@contextmanager
def open_chat(
    transcript: Transcript, cache: CacheSettings, sampling: dict[str, Any], display: Display
) -> Iterator[Chat]:
    """Inside, `kill` and a closed terminal unwind the stack, which saves the reply so far and the cache."""
    with closing(load_model(transcript.conversation.model, cache)) as llm:
        endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
        # One that is ignored, as under nohup, stays ignored.
        caught = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
        try:
            for number in caught:
                signal.signal(number, _exit)
            yield Chat(llm, transcript, sampling, display)
        finally:
            for number in caught:
                signal.signal(number, signal.SIG_DFL)


def _exit(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
