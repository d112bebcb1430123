"""Constrains a reply in ways that depend on what the model has written so far.

The reasoning is closed when it has used its budget, and a call that the model opens is held to its tool's schema. All
other text is sampled freely, and so pays nothing for a grammar.
"""

import logging
from collections import deque
from typing import NamedTuple

import numpy as np

from llamakv.errors import LlamaKVError
from llamakv.llamacpp.guidance import Guide, GuideMatcher
from llamakv.llamacpp.handle import Logits
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.output.detokenizer import Detokenizer
from llamakv.output.grammar import call_grammar, name_grammar
from llamakv.output.parser import OpenCall, ReplyFormat, ReplyParser


class ReasoningBudget(NamedTuple):
    """A limit on a reply's reasoning."""

    tokens: int
    closing: tuple[int, ...]
    """The tokens that end the reasoning, which the model is made to write at the limit."""
    opener: int | None
    """The token that would begin another reasoning, and nothing else. It is banned from then on."""


class ReplySteering:
    """Watches one reply's parser, and masks the logits where the reply is not free. It implements `Steering`.

    Args:
        text: The detokenizer that feeds the parser.
        markers: The control tokens that a call may hold.
        held_format: The reply's format, or None if its calls are not to be held.
    """

    def __init__(
        self,
        parser: ReplyParser,
        text: Detokenizer,
        vocabulary: Vocabulary,
        markers: frozenset[int],
        held_format: ReplyFormat | None,
        budget: ReasoningBudget | None,
    ) -> None:
        self._parser = parser
        self._text = text
        self._vocabulary = vocabulary
        self._markers = tuple(sorted(markers))
        self._held_format = held_format
        self._budget = budget
        self._forced: deque[int] = deque()
        self._matcher: GuideMatcher | None = None
        self._last_named: OpenCall | None = None
        self._last_held: OpenCall | None = None

    def mask(self, logits: Logits) -> None:
        """Set the logit of each token that may not come next to -inf, in place."""
        # In the middle of a character, the parser has not seen all that the model has written.
        if not (self._forced or self._matcher or self._text.holds_text):
            self._look_at_reply()
        if self._budget and self._budget.opener is not None and self._text.token_count > self._budget.tokens:
            logits[self._budget.opener] = -np.inf
        if self._matcher:
            self._matcher.mask(logits)
        elif self._forced and logits[self._forced[0]] > -np.inf:
            logits.fill(-np.inf)
            logits[self._forced[0]] = 0
        else:
            self._forced.clear()  # The request's own grammar or bias forbids that token.

    def accept(self, token: int) -> None:
        """Advance past a sampled token, before the parser gets its text."""
        if self._forced:
            self._forced.popleft()
        elif self._matcher:
            self._matcher.accept(token)
            if self._matcher.may_end:
                self._matcher = None
                self._parser.read_promptly()

    def _look_at_reply(self) -> None:
        call = self._parser.open_call
        if self._budget and self._parser.is_reasoning and self._text.token_count >= self._budget.tokens:
            self._forced.extend(self._budget.closing)
        elif self._held_format and call and call != self._last_held:
            self._hold(call, self._held_format)

    def _hold(self, call: OpenCall, reply_format: ReplyFormat) -> None:
        """Hold a call's name to the tools, or once that is written, its rest to that tool's schema.

        An agent may have hundreds of tools, so only the one that is called gets a grammar. A call that cannot be held
        stays free, and is sent only once it is whole.
        """
        names = reply_format.tools.names if reply_format.allowed is None else reply_format.allowed
        text = self._parser.text_of(call)
        if call != self._last_named:
            self._last_named = call
            self._matcher = self._matcher_after(name_grammar(names), text)
            if self._matcher:
                return
        self._last_held = call
        if written := [name for name in names if text.lstrip().startswith(name)]:
            lark = call_grammar(reply_format, call.call_format, max(written, key=len))
            self._matcher = self._matcher_after(lark, text)
            self._parser.held_call = call if self._matcher else None

    def _matcher_after(self, lark: str, text: str) -> GuideMatcher | None:
        """Return a grammar's matcher after the text that is written already, or None if that breaks or completes it."""
        try:
            matcher = GuideMatcher(Guide(lark, self._markers), self._vocabulary)
        except LlamaKVError as error:
            logging.getLogger("llamakv").warning("a tool call cannot be held to its schema: %s", error)
            return None
        return matcher if matcher.accept_text(text) and not matcher.may_end else None
