"""Computes embeddings in a context of their own, so that the same model can answer chats as well."""

import threading
from collections.abc import Iterator, Sequence

import llama_cpp
import numpy as np
import numpy.typing as npt
from llama_cpp import Llama, _internals

from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.adapters import Adapter, apply_adapters
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.metadata import model_setting

Vectors = npt.NDArray[np.float32]
_POOLING_TYPES = {
    "none": llama_cpp.LLAMA_POOLING_TYPE_NONE,
    "mean": llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama_cpp.LLAMA_POOLING_TYPE_CLS,
    "last": llama_cpp.LLAMA_POOLING_TYPE_LAST,
}
_FEWEST_TOKENS = 512
_MOST_SEQUENCES = 32


class Embedder:
    """A context that embeds texts with one kind of pooling. It is made at the first use, and grows as needed."""

    def __init__(
        self,
        llm: Llama,
        base_params: llama_cpp.llama_context_params,
        family: MemoryFamily | None,
        context_tokens: int,
        adapters: list[Adapter],
        pooling: str,
    ) -> None:
        self.pooling = pooling
        trained = llama_cpp.llama_model_n_ctx_train(llm.model)
        # An encoder has a table of positions, and llama.cpp aborts past its end.
        self.most_tokens = context_tokens if family else min(context_tokens, trained)
        """The length of the longest text that can be embedded."""
        self.width = int(llama_cpp.llama_model_n_embd_out(llm.model))
        self._weights = llm._model
        self._base_params = base_params
        self._adapters = adapters
        self._most_sequences = _MOST_SEQUENCES if family is None or family.forks_anywhere else 1
        self._context: _internals.LlamaContext | None = None
        self._room = 0
        self._lock = threading.Lock()

    @property
    def is_closed(self) -> bool:
        return self._context is None

    def embed(self, texts: Sequence[list[int]]) -> Iterator[Vectors]:
        """Yield a vector for each text, or without pooling, a row for each of its tokens.

        Short texts are decoded together. Call this inside `Model.in_use`.
        """
        group: list[list[int]] = []
        for tokens in texts:
            is_full = len(group) == self._most_sequences or sum(map(len, group)) + len(tokens) > _FEWEST_TOKENS
            if group and is_full:
                yield from self._embed_together(group)
                group = []
            group.append(tokens)
        if group:
            yield from self._embed_together(group)

    def close(self) -> None:
        context, self._context = self._context, None
        if context:
            context.close()

    def _embed_together(self, group: list[list[int]]) -> list[Vectors]:
        lengths = [len(tokens) for tokens in group]
        spans = [TokenSpan(sequence, 0, as_tokens(tokens), len(tokens)) for sequence, tokens in enumerate(group)]
        with self._lock:
            context = self._context_for(sum(lengths))
            context.kv_cache_clear()
            if not Batch(context.ctx, sum(lengths), vocabulary_size=0).decode(spans):
                raise RuntimeError("llama_decode found no room")
            if self.pooling != "none":
                pointers = (llama_cpp.llama_get_embeddings_seq(context.ctx, each) for each in range(len(group)))
                return [np.ctypeslib.as_array(pointer, (self.width,)).copy() for pointer in pointers]
            rows = np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(context.ctx), (sum(lengths), self.width))
            return np.split(rows.copy(), np.cumsum(lengths)[:-1])

    def _context_for(self, tokens: int) -> _internals.LlamaContext:
        """Return a context whose micro-batch holds `tokens`, replacing the present one if that is too small.

        Pooling needs a whole text in one micro-batch, whose buffers are large.
        """
        if self._context is None or tokens > self._room:
            self.close()
            self._room = max(_FEWEST_TOKENS, 1 << (tokens - 1).bit_length())
            params = llama_cpp.llama_context_params.from_buffer_copy(self._base_params)
            params.n_ctx = params.n_batch = params.n_ubatch = self._room
            params.n_seq_max, params.kv_unified = self._most_sequences, True
            params.n_outputs_max = 0
            params.embeddings, params.pooling_type = True, _POOLING_TYPES[self.pooling]
            try:
                self._context = _internals.LlamaContext(model=self._weights, params=params, verbose=False)
            except ValueError as error:
                raise LlamaKVError(f"llama.cpp has no room to embed {tokens:,} tokens; shorten the text") from error
            apply_adapters(self._context.ctx, self._adapters)
        return self._context


def own_pooling(llm: Llama) -> str | None:
    """Return the pooling that the model was trained with, or None if it has none. Raise if it is a reranker."""
    kind = int(str(model_setting(llm, "pooling_type") or 0))
    names = {value: name for name, value in _POOLING_TYPES.items()}
    if kind > 0 and kind not in names:
        raise LlamaKVError("this model ranks texts, and gives no embeddings; choose another, or give --pooling")
    return names[kind] if kind > 0 else None
