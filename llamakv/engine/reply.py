"""`ReplyWriter`, which turns rows of logits into the tokens and the events of one request's reply."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import Tokens
from llamakv.llamacpp.handle import Logits
from llamakv.llamacpp.sampling import Sampler, Steering
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.output.detokenizer import Detokenizer, log_softmax, token_logprob
from llamakv.request import Done, FinishReason, GrowingReply, Output, Reasoning, Request, Text

_NO_IDS = np.zeros(0, np.intc)


class Sampled(NamedTuple):
    """One sampled token, and the parts of the reply that it completes."""

    token: int
    is_written: bool
    """Whether it belongs to the reply. One that only ends the reply does not."""
    outputs: Sequence[Output]


class ReplyWriter:
    """Samples and parses one reply. It knows no context, so it serves the engine and a wrapped `Llama` alike."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._markers = request.reading.markers if request.reading else frozenset()
        self._reasoning_tokens = 0
        self._steering: Steering | None = None
        self.reply: GrowingReply
        if request.reading:
            self.reply, self._steering = request.reading.new_reply(request.stop, request.max_tokens, vocabulary)
        else:
            self.reply = Detokenizer(request.stop, request.max_tokens)

    @cached_property
    def sampler(self) -> Sampler:
        """The sampler, which a request that is still waiting does not need yet."""
        return Sampler(self._request.sampling, self._vocabulary, self._steering)

    def sample(self, logits: Logits, tokens: Tokens) -> Sampled:
        """Sample the token that follows `tokens`, which are the prompt and the reply so far. This changes `logits`."""
        request, vocabulary = self._request, self._vocabulary
        # The sampler changes the logits, and log probabilities are the model's own.
        logprobs = None if request.logprobs is None else log_softmax(logits)
        has_callbacks = request.stopping_criteria or request.sampling.logits_processors
        input_ids = tokens.clip(0).astype(np.intc) if has_callbacks else _NO_IDS
        token = self.sampler.sample(logits, input_ids)
        logprob = None if logprobs is None else token_logprob(logprobs, token, request.logprobs or 0, vocabulary.piece)
        if vocabulary.ends_generation(token) or any(stops(input_ids, logits) for stops in request.stopping_criteria):
            outputs = self.end("stop")
            # Evaluation harnesses drop the last score as the generated token's, so the end token must have one too.
            if request.scores_prompt and logprob and not self.reply.token_count:
                outputs = [*outputs, Text("", (logprob,))]
            return Sampled(token, False, outputs)
        piece = vocabulary.piece(token, special=token in self._markers)
        return Sampled(token, True, self._counted(self.reply.add(piece, logprob)))

    def end(self, reason: FinishReason) -> Sequence[Output]:
        """End the reply, unless it has ended, and return what was held back."""
        return [] if self.reply.finish_reason else self._counted(self.reply.end(reason))

    def done(self, reason: FinishReason, stats: CallStats) -> Done:
        """Return the last event of a reply that has ended, and count its tokens in `stats`."""
        stats.completion_tokens = self.reply.token_count
        return Done(reason, stats, self.reply.stop_string, self._reasoning_tokens)

    def _counted(self, outputs: Sequence[Output]) -> Sequence[Output]:
        for output in outputs:
            if isinstance(output, Reasoning):
                self._reasoning_tokens = self.reply.token_count
        return outputs
