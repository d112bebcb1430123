"""How a reply sets its reasoning apart from its answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class ReasoningFormat:
    reasoning_start: str = ""
    reasoning_end: str = ""
    answer_starts: tuple[str, ...] = ()
    """The first opens the final answer, and the last opens text that comes before a tool call."""
    answer_end: str = ""
    joiner: str = ""
    """It comes between two parts of one reply."""

    @property
    def markers(self) -> list[str]:
        every = (self.reasoning_start, self.reasoning_end, *self.answer_starts, self.answer_end, self.joiner)
        return [marker for marker in every if marker]

    @cached_property
    def _leading_markers(self) -> re.Pattern[str]:
        return re.compile(rf"(?:\s|{'|'.join(re.escape(each.strip()) for each in self.markers) or ' '})*")

    def without_leading_markers(self, text: str) -> str:
        return self._leading_markers.sub("", text, count=1)

    def opening_in(self, prompt: str) -> str:
        """The end of `prompt` that already belongs to the reply, such as an opened or an empty reasoning."""
        end, own = len(prompt), (self.reasoning_start, self.reasoning_end, *self.answer_starts)
        # Under a joiner, the end of a reasoning is also the end of a message.
        markers = [each.strip() for each in own if each and not (self.joiner and each == self.reasoning_end)]
        while marker := next((each for each in markers if prompt[:end].rstrip().endswith(each)), None):
            end = len(prompt[:end].rstrip()) - len(marker)
        return prompt[end:]

    def is_reasoning_after(self, opening: str) -> bool:
        return bool(self.reasoning_start) and opening.rstrip().endswith(self.reasoning_start.strip())

    def is_answering_after(self, opening: str) -> bool:
        return opening.rstrip().endswith(tuple(start.strip() for start in self.answer_starts))


_CHANNEL = "<|channel|>{}<|message|>"
HARMONY = ReasoningFormat(
    _CHANNEL.format("analysis"),
    "<|end|>",
    tuple(map(_CHANNEL.format, ("final", "final <|constrain|>json", "commentary"))),
    "<|end|>",
    "<|start|>assistant",
)
# Those that are more than a pair of tags, each under the text by which its templates are known.
_DECLARED = {
    "<|channel|>": HARMONY,
    "<|channel>thought": ReasoningFormat("<|channel>thought", "<channel|>"),
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "<|START_TEXT|>": ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>", ("<|START_TEXT|>",), "<|END_TEXT|>"),
    "<|START_RESPONSE|>": ReasoningFormat(
        "<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>",), "<|END_RESPONSE|>"
    ),
    "<|inner_prefix|>": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "[BEGIN FINAL RESPONSE]": ReasoningFormat(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", (), "[END FINAL RESPONSE]"
    ),
    "to=self": ReasoningFormat(
        " to=self<|message|>",
        "<|eom|>",
        (" to=user<|message|>", " to=commentary<|message|>"),
        "<|eom|>",
        "<|start|>assistant",
    ),
    "<|content_thinking|>": ReasoningFormat(
        "<|content_thinking|>", "<|end_message|>", ("<|content_text|>",), "<|end_message|>", "<|message_model|>"
    ),
    "<|tool_call:begin|>": ReasoningFormat("<|think|>", "<|end|>", ("<|content|>",), "<|end|>", "<|begin|>assistant"),
    "<|end_of_msg|>": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ("<|open|>response<|sep|>",),
        "<|close|>response<|sep|>",
        "<|close|>message<|sep|>",
    ),
    ">>>all": ReasoningFormat(answer_starts=("all\n",), answer_end=">>>"),
}
THINKING_TAG = re.compile(r"</([\w:|]*think[\w:|]*)>")


def reasoning_format_of(texts: Iterator[str]) -> ReasoningFormat:
    """`texts` are what the template renders, and its source."""
    for text in texts:
        if declared := next((layout for sign, layout in _DECLARED.items() if sign in text), None):
            return declared
        if tag := THINKING_TAG.search(text):
            return ReasoningFormat(f"<{tag[1]}>", tag[0])
    return ReasoningFormat()
