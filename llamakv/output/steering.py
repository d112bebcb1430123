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
from llamakv.output.grammar import call_grammar
from llamakv.output.parser import OpenCall, ReplyFormat, ReplyParser


class ReasoningBudget(NamedTuple):
    """A limit on a reply's reasoning."""

    tokens: int
    closing: tuple[int, ...]
    """The tokens that end the reasoning, which the model is made to write at the limit."""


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
        self._tried_call: OpenCall | None = None

    def mask(self, logits: Logits) -> None:
        """Set the logit of each token that may not come next to -inf, in place."""
        # In the middle of a character, the parser has not seen all that the model has written.
        if not (self._forced or self._matcher or self._text.holds_text):
            self._look_at_reply()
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
        elif self._held_format and call and call != self._tried_call:
            self._tried_call = call
            self._hold(call, self._held_format)

    def _hold(self, call: OpenCall, reply_format: ReplyFormat) -> None:
        """Start a call's grammar. If that fails, the call stays free, and is sent only once it is whole."""
        names = reply_format.tools.names if reply_format.allowed is None else reply_format.allowed
        try:
            guide = Guide(call_grammar(reply_format, call.call_format, names), self._markers)
            matcher = GuideMatcher(guide, self._vocabulary)
        except LlamaKVError as error:
            logging.getLogger("llamakv").warning("a tool call cannot be held to its schema: %s", error)
            return
        # The token that completed the opening may have gone on beyond it.
        if matcher.accept_text(self._parser.text_of(call)) and not matcher.may_end:
            self._matcher, self._parser.held_call = matcher, call
