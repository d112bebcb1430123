"""Answers the bodies of Ollama's /api/embed, through OpenAI's embeddings."""

from collections.abc import Callable

from pydantic import Field

from llamakv.errors import LlamaKVError
from llamakv.llamacpp.embedding import Embedder
from llamakv.model import Model
from llamakv.protocols.bodies import Flag, Texts
from llamakv.protocols.completions import Json
from llamakv.protocols.embeddings import MAX_INPUTS, EmbeddingBody, embed


class OllamaEmbedBody(EmbeddingBody):
    """A request for the embeddings of texts. With none, it only loads the model."""

    input: str | Texts = Field([], description="text or a list of texts")
    encoding_format: None = Field(None, description="nothing, since Ollama's vectors are lists of numbers")
    truncate: Flag = True


def embed_for_ollama(
    model: Model, embedder: Embedder, body: OllamaEmbedBody, namespace: str, is_wanted: Callable[[], bool]
) -> Json:
    """Return the answer to a body, without its durations. The arguments are those of `embed`."""
    if embedder.pooling == "none":
        raise LlamaKVError("this route gives one vector for each text; serve the model with a pooling such as mean")
    if not body.input:
        return {"model": model.name, "embeddings": []}
    if body.truncate and len(body.inputs) <= MAX_INPUTS:
        inputs = [_truncated(model, text, embedder.most_tokens) for text in body.inputs]
        body = body.model_copy(update={"input": inputs})
    answer = embed(model, embedder, body, namespace, is_wanted)
    if not answer:
        return {}
    vectors = [each["embedding"] for each in answer["data"]]
    return {"model": model.name, "embeddings": vectors, "prompt_eval_count": answer["usage"]["prompt_tokens"]}


def _truncated(model: Model, text: str, most_tokens: int) -> list[int]:
    """Return the tokens of a text's start. An end token that the tokenizer adds is kept, since pooling may read it."""
    tokens = model.llm.tokenize(text.encode())
    if len(tokens) <= most_tokens:
        return tokens
    ending = tokens[-1:] if tokens[-1:] == model.llm.tokenize(b"")[-1:] else []
    return tokens[: most_tokens - len(ending)] + ending
