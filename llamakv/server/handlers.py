"""The handlers of OpenAI's and Anthropic's routes, and of the server's own.

Chats, completions, Messages and Responses all become a `ChatBody` or a `CompletionBody`, which the `Dispatcher` gives
to the engine.
"""

from datetime import datetime, timezone

from fastapi import Request, Response
from pydantic import BaseModel, Field

from llamakv.errors import LlamaKVError
from llamakv.model import Model
from llamakv.protocols.anthropic import MessageResponse, translate_messages
from llamakv.protocols.bodies import TokenIdList, validated
from llamakv.protocols.completions import Json
from llamakv.protocols.embeddings import EmbeddingBody
from llamakv.protocols.responses import ItemResponse, translate_response
from llamakv.server.catalog import ServedModel
from llamakv.server.dispatch import Dispatcher
from llamakv.server.encoders import AnthropicEncoder, CompletionEncoder, ResponsesEncoder
from llamakv.server.errors import json_response
from llamakv.server.reading import check_input, read_json


# These three have no docstrings, which would show in /openapi.json.
class ModelBody(BaseModel):
    model: str | None = Field(None, description="a name")


class TokenizeBody(ModelBody):
    input: str = Field(description="text")


class DetokenizeBody(ModelBody):
    tokens: TokenIdList = Field(description="a list of token ids")


class Handlers:
    """The handlers of requests that have passed the access checks. Their docstrings also show in /docs.

    A handler reads and validates the body, and returns a response that does the work while it is being sent.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool
        self._reasoning = self._pool.models[0].settings.template.reasoning  # The flag is the same for every model.
        self._started_at = datetime.now(timezone.utc).replace(microsecond=0)

    async def chat(self, request: Request) -> Response:
        """Answer an OpenAI chat completion request."""
        fields = await read_json(request)
        if fields.get("messages") is None:
            raise LlamaKVError("`messages` is missing; give a list of one or more objects, each with a role")
        return self._dispatcher.generate(request, self._dispatcher.parse(fields), CompletionEncoder())

    async def complete(self, request: Request) -> Response:
        """Answer an OpenAI text completion request."""
        fields = await read_json(request)
        if fields.pop("messages", None):
            raise LlamaKVError("this route takes `prompt`; send `messages` to /v1/chat/completions")
        if fields.get("prompt") is None:
            fields["prompt"] = ""
        return self._dispatcher.generate(request, self._dispatcher.parse(fields), CompletionEncoder())

    async def message(self, request: Request) -> Response:
        """Answer an Anthropic Messages request."""
        fields = await read_json(request)
        translation = translate_messages(fields, self._reasoning)
        body = self._dispatcher.parse(translation.chat_fields())
        return self._dispatcher.generate(
            request, body, AnthropicEncoder(), MessageResponse(translation, fields), translation
        )

    async def count_message_tokens(self, request: Request) -> Response:
        """Count the prompt tokens of an Anthropic Messages request."""
        translation = translate_messages(await read_json(request), self._reasoning, awaits_reply=False)
        body = self._dispatcher.parse(translation.chat_fields())
        return self._dispatcher.compute(
            request, body.model, lambda loaded: {"input_tokens": loaded.responder.count_tokens(body)}
        )

    async def response(self, request: Request) -> Response:
        """Answer an OpenAI Responses request."""
        fields = await read_json(request)
        translation = translate_response(fields)
        body = self._dispatcher.parse(translation.chat_fields())
        response = ItemResponse(translation, fields)
        return self._dispatcher.generate(request, body, ResponsesEncoder(response), response, translation)

    async def embed(self, request: Request) -> Response:
        """Answer an OpenAI embeddings request."""
        body = validated(EmbeddingBody, await read_json(request))
        return self._dispatcher.embed(request, body)

    async def tokenize(self, request: Request) -> Response:
        body = validated(TokenizeBody, await read_json(request))
        return self._dispatcher.compute(
            request, body.model, lambda loaded: {"tokens": _tokenize(loaded.model, body.input)}
        )

    async def count_tokens(self, request: Request) -> Response:
        body = validated(TokenizeBody, await read_json(request))
        return self._dispatcher.compute(
            request, body.model, lambda loaded: {"count": len(_tokenize(loaded.model, body.input))}
        )

    async def detokenize(self, request: Request) -> Response:
        body = validated(DetokenizeBody, await read_json(request))
        return self._dispatcher.compute(
            request,
            body.model,
            lambda loaded: {"text": loaded.model.llm.detokenize(body.tokens).decode(errors="replace")},
        )

    async def health(self) -> Response:
        """Answer 503 while the engine has failed and no new one has started."""
        if self._pool.has_lost_engine:
            return json_response({"status": "unavailable"}, 503)
        return json_response({"status": "ok"})

    async def list_models(self) -> Response:
        data = [self._describe_model(served) for served in self._pool.models]
        paging = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return json_response({"object": "list", "data": data} | paging)

    async def one_model(self, name: str) -> Response:
        return json_response(self._describe_model(self._pool.named(name)))

    def _describe_model(self, served: ServedModel) -> Json:
        """Return a model's entry in /v1/models, with the fields of both OpenAI's and Anthropic's lists."""
        name, time = served.name, self._started_at
        openai = {"id": name, "object": "model", "created": int(time.timestamp()), "owned_by": "me", "permissions": []}
        anthropic = {"type": "model", "display_name": name, "created_at": time.isoformat(), "lifecycle": "active"}
        # OpenAI's list has no field for the context, so clients look for Anthropic's, OpenRouter's, vLLM's or
        # llama-server's.
        context = dict.fromkeys(("max_input_tokens", "context_length", "max_model_len"), served.context_tokens)
        return openai | anthropic | context | {"meta": {"n_ctx": served.context_tokens}}


def _tokenize(model: Model, text: str) -> list[int]:
    check_input(model, text)
    return model.llm.tokenize(text.encode(), special=True)
