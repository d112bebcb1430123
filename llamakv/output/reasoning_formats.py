"""The markers by which a model sets its reasoning apart from its answer, and how to find them from its template."""

import re
from dataclasses import dataclass
from functools import cached_property

THINKING_TAG = re.compile(r"</([\w:|]*think[\w:|]*)>")
"""A tag that ends reasoning, such as `</think>`."""


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a reply's reasoning and its answer. A marker is empty if the model has no such thing.

    Most models have just a pair of tags around the reasoning. Models with channels, such as gpt-oss, mark every part.
    The `repr` is part of the result cache's keys, so the fields must keep their names and order.
    """

    reasoning_start: str = ""
    reasoning_end: str = ""
    answer_starts: tuple[str, ...] = ()
    """The markers that open an answer. The first opens the final one, and the last opens text before a tool call."""
    answer_end: str = ""
    joiner: str = ""
    """The marker between two parts of one reply, for models that write each part as a message of its own."""

    @property
    def markers(self) -> list[str]:
        """All the markers that are not empty."""
        every = (self.reasoning_start, self.reasoning_end, *self.answer_starts, self.answer_end, self.joiner)
        return [marker for marker in every if marker]

    @property
    def line_break(self) -> str:
        """What models write between their reasoning and its markers: a new line within thinking tags, else nothing."""
        return "\n" if THINKING_TAG.fullmatch(self.reasoning_end) else ""

    @property
    def closing(self) -> str:
        """The marker that ends a reasoning, with the line breaks that models write around it."""
        return self.line_break + self.reasoning_end + 2 * self.line_break

    @cached_property
    def _leading_markers(self) -> re.Pattern[str]:
        return re.compile(rf"(?:\s|{'|'.join(re.escape(each.strip()) for each in self.markers) or ' '})*")

    def without_leading_markers(self, text: str) -> str:
        """Return `text` without the markers and white space that it starts with."""
        return self._leading_markers.sub("", text, count=1)

    def opening_in(self, prompt: str) -> str:
        """Return the end of `prompt` that already belongs to the reply, such as an opened or an empty reasoning."""
        candidates = (self.reasoning_start, self.reasoning_end, *self.answer_starts)
        # Under a joiner, the end of a reasoning is also the end of a message.
        markers = [each.strip() for each in candidates if each and not (self.joiner and each == self.reasoning_end)]
        start = len(prompt)
        while marker := next((each for each in markers if prompt[:start].rstrip().endswith(each)), None):
            start = len(prompt[:start].rstrip()) - len(marker)
        return prompt[start:]

    def is_reasoning_after(self, opening: str) -> bool:
        """Return whether a reply that begins with `opening` is then inside its reasoning."""
        return bool(self.reasoning_start) and opening.rstrip().endswith(self.reasoning_start.strip())

    def is_answering_after(self, opening: str) -> bool:
        """Return whether `opening` ends with a marker that opens an answer."""
        return opening.rstrip().endswith(tuple(start.strip() for start in self.answer_starts))


_CHANNEL = "<|channel|>{}<|message|>"
_HARMONY_ANSWERS = tuple(map(_CHANNEL.format, ("final", "final <|constrain|>json", "commentary")))
_COMMAND_REASONING = ("<|START_THINKING|>", "<|END_THINKING|>")
# The formats that are more than a pair of thinking tags. Each key is a text by which a format's templates are known.
_DECLARED = {
    "<|channel|>": ReasoningFormat(
        _CHANNEL.format("analysis"), "<|end|>", _HARMONY_ANSWERS, "<|end|>", "<|start|>assistant"
    ),
    "<|channel>thought": ReasoningFormat("<|channel>thought", "<channel|>"),
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "<|START_TEXT|>": ReasoningFormat(*_COMMAND_REASONING, ("<|START_TEXT|>",), "<|END_TEXT|>"),
    "<|START_RESPONSE|>": ReasoningFormat(*_COMMAND_REASONING, ("<|START_RESPONSE|>",), "<|END_RESPONSE|>"),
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


def reasoning_format_in(text: str) -> ReasoningFormat | None:
    """Return the format whose markers are in a template's source or output, or None if it has no known ones."""
    if declared := next((each for sign, each in _DECLARED.items() if sign in text), None):
        return declared
    tag = THINKING_TAG.search(text)
    return ReasoningFormat(f"<{tag[1]}>", tag[0]) if tag else None
