"""One row's answer, as it is sampled."""

import time
import uuid

import numpy as np
from llama_cpp import Llama

from llamakv.batching.row import Result, Row
from llamakv.llama.handle import Vocabulary
from llamakv.llama.prompts import Arguments, as_chat_completion, template_stop_tokens
from llamakv.llama.sampling import RowSampler
from llamakv.llama.shared_context import SharedContext


class Reply:
    def __init__(self, llm: Llama, vocabulary: Vocabulary, row: Row, completion: Arguments) -> None:
        self.finish_reason: str | None = None
        self.tokens: list[int] = []
        self._row = row
        self._completion = completion
        self._vocabulary = vocabulary
        self._model_name = completion.get("model") or llm.model_path
        self._sampler = RowSampler(llm, row.sampling or {}, row.seed)
        self._input_ids = np.empty(len(row.tokens) + row.max_tokens, np.intc)
        self._input_ids[: len(row.tokens)] = row.tokens
        self._text = bytearray()
        stop = completion.get("stop") or []
        self._stops = [each.encode() for each in ([stop] if isinstance(stop, str) else stop)]
        # A template's own criteria stop on tokens that end generation anyway.
        criteria = completion.get("stopping_criteria")
        self._criteria = criteria if template_stop_tokens(criteria) is None else None
        self._logprobs: dict[str, list[object]] | None = None
        if completion.get("logprobs") is not None:
            self._logprobs = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}

    def sample(self, context: SharedContext, output: int) -> None:
        """Take the next token from the logits at `output`, or finish."""
        length = len(self._row.tokens) + len(self.tokens)
        token = self._sampler.sample(context, output, self._input_ids[:length])
        is_stopped = self._criteria and self._criteria(self._input_ids[:length], context.logits(output))
        if is_stopped or self._vocabulary.ends_generation(token):
            self.finish_reason = "stop"
            return
        if self._logprobs is not None:
            self._note_logprobs(self._logprobs, token, context, output)
        self._input_ids[length] = token
        self.tokens.append(token)
        checked = len(self._text)
        self._text += self._vocabulary.piece(token)
        for stop in self._stops:
            if (position := self._text.find(stop, max(0, checked - len(stop) + 1))) >= 0:
                del self._text[position:]
                self.finish_reason = "stop"
                return
        if len(self.tokens) >= self._row.max_tokens:
            self.finish_reason = "length"

    def result(self, cached_tokens: int) -> Result:
        echoed = self._completion["prompt"] if self._completion.get("echo") else ""
        text, prompt_tokens = echoed + self._text.decode(errors="ignore"), len(self._row.tokens)
        completion: Result = {
            "id": f"cmpl-{uuid.uuid4()}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self._model_name,
            "choices": [{"text": text, "index": 0, "logprobs": self._logprobs, "finish_reason": self.finish_reason}],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": len(self.tokens),
                "total_tokens": prompt_tokens + len(self.tokens),
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            },
        }
        request = self._row.request
        return as_chat_completion(completion, request.arguments) if request.is_chat else completion

    def _note_logprobs(self, notes: dict[str, list[object]], token: int, context: SharedContext, output: int) -> None:
        def text_of(token: int) -> str:
            return self._vocabulary.piece(token).decode(errors="ignore")

        logprobs = Llama.logits_to_logprobs(context.logits(output))
        count = min(max(self._completion["logprobs"], 0), len(logprobs))
        best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
        listed = [*sorted(best, key=lambda each: -logprobs[each]), token]
        notes["tokens"].append(text_of(token))
        notes["text_offset"].append(len(self._completion["prompt"]) + len(self._text.decode(errors="ignore")))
        notes["token_logprobs"].append(float(logprobs[token]))
        notes["top_logprobs"].append({text_of(each): float(logprobs[each]) for each in listed})
