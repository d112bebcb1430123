"""Answers the bodies of OpenAI's embeddings route, through the result cache."""

import base64
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from llamakv.cache.prefix.record import WriteOrigin
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.cache.values import MISSING
from llamakv.engine.replay import StoredResult
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.embedding import Embedder, Vectors
from llamakv.llamacpp.prompts import check_length
from llamakv.model import Model
from llamakv.protocols.bodies import Prompts, each_prompt
from llamakv.protocols.completions import Json

MAX_INPUTS = 2048


class EmbeddingBody(BaseModel):
    """A request for the embeddings of one or more texts."""

    model: str | None = Field(None, description="a name")
    input: Prompts = Field(description="text, a list of token ids, or a list of several such")
    encoding_format: Literal["float", "base64"] | None = Field(None, description="float or base64")
    dimensions: int | None = Field(None, ge=1, description="a whole number, 1 or more")
    cache_salt: str | None = Field(None, description="text")

    @property
    def inputs(self) -> list[Any]:
        """Each input, as text or as token ids."""
        return each_prompt(self.input)


def embed(model: Model, embedder: Embedder, body: EmbeddingBody, namespace: str, is_wanted: Callable[[], bool]) -> Json:
    """Return the response to an embeddings body. Raise `LlamaKVError` if the model cannot meet it.

    `is_wanted` is asked after each input. Once it is false, the work stops and the response is empty.
    """
    if len(body.inputs) > MAX_INPUTS:
        raise LlamaKVError(f"`input` has over {MAX_INPUTS:,} entries; send several requests")
    if (body.dimensions or 0) > embedder.width:
        raise LlamaKVError(f"`dimensions` is {body.dimensions}, and this model's vectors have {embedder.width}")
    texts = [_tokens(model, embedder, each) for each in body.inputs]
    origin = WriteOrigin.beginning_now(model.store, model.settings.source)
    request = {"embedded": texts, "pooling": embedder.pooling}
    stored = StoredResult.of(model, request, lambda: model.identity(namespace=namespace))
    vectors = stored.get(is_private=False) if stored else MISSING
    if vectors is MISSING:
        vectors = []
        for vector in embedder.embed(texts):
            if not is_wanted():
                return {}
            vectors.append(vector)
        if stored:
            stored.put(vectors, (_text_of(model, each) for each in body.inputs), origin)
    data = [{"object": "embedding", "index": at, "embedding": _written(each, body)} for at, each in enumerate(vectors)]
    count = sum(map(len, texts))
    usage = {"prompt_tokens": count, "total_tokens": count}
    return {"object": "list", "data": data, "model": model.name, "usage": usage}


def _tokens(model: Model, embedder: Embedder, given: str | list[int]) -> list[int]:
    """Return the tokens of one input, checked against the model."""
    if isinstance(given, str) and given:
        check_length(model.llm, given.encode(), embedder.most_tokens)
        given = model.llm.tokenize(given.encode())
    if not given or isinstance(given, str):
        raise LlamaKVError("`input` is empty, or has an empty entry; give some text")
    if len(given) > embedder.most_tokens:
        raise ContextLengthError(len(given), embedder.most_tokens)
    model.vocabulary.check(given)
    return given


def _text_of(model: Model, given: str | list[int]) -> str:
    return given if isinstance(given, str) else model.vocabulary.describe(as_tokens(given))


def _written(vectors: Vectors, body: EmbeddingBody) -> object:
    """Return one input's vector, or its row for each token, cut to `dimensions`, normalized, and encoded as asked."""
    kept = vectors[..., : body.dimensions]
    unit = (kept / np.maximum(np.linalg.norm(kept, axis=-1, keepdims=True), 1e-12)).astype("<f4")
    # The official client asks for base64 by itself, and could not tell rows for tokens from one long vector.
    is_packed = body.encoding_format == "base64" and unit.ndim == 1
    return base64.b64encode(unit.tobytes()).decode() if is_packed else unit.tolist()
