"""The handlers of Ollama's routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from llamakv import __version__
from llamakv.errors import LlamaKVError
from llamakv.protocols.bodies import validated
from llamakv.protocols.completions import Json
from llamakv.protocols.ollama import keep_alive_of, only_loads, translate_chat, translate_generate, with_options
from llamakv.protocols.ollama_embeddings import OllamaEmbedBody, embed_for_ollama
from llamakv.protocols.ollama_responses import OllamaChatResponse, OllamaGenerateResponse, OllamaResponse, Stopwatch
from llamakv.protocols.translation import Translation
from llamakv.server import ollama_models
from llamakv.server.catalog import is_embedder
from llamakv.server.dispatch import Dispatcher
from llamakv.server.encoders import OllamaEncoder
from llamakv.server.errors import RefusalError, json_response
from llamakv.server.handlers import ModelBody
from llamakv.server.model_pool import LoadedModel
from llamakv.server.reading import read_json
from llamakv.server.streaming import Results

MANAGING_PATHS = ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/blobs/{digest}")
# Clients compare this with the release that brought a feature, so it is a release of Ollama's and not ours.
_OLLAMA_VERSION = "0.14.0"


class OllamaHandlers:
    """The handlers of requests that have passed the access checks. Their docstrings also show in /docs."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool

    async def chat(self, request: Request) -> Response:
        """Answer an Ollama chat request."""
        return await self._answer(request, translate_chat, OllamaChatResponse)

    async def generate(self, request: Request) -> Response:
        """Answer an Ollama generate request."""
        return await self._answer(request, translate_generate, OllamaGenerateResponse)

    async def embed(self, request: Request) -> Response:
        """Answer an Ollama embed request."""
        return self._embed(request, await read_json(request, with_options), dict)

    async def embed_one(self, request: Request) -> Response:
        """Answer a request of Ollama's older route for the embedding of one `prompt`."""
        fields = await read_json(request, with_options)
        fields["input"] = [fields["prompt"]] if fields.get("prompt") else []
        return self._embed(request, fields, lambda answer: {"embedding": next(iter(answer.get("embeddings", [])), [])})

    async def show(self, request: Request) -> Response:
        """Describe a model as Ollama does, without loading it."""
        fields = await read_json(request)
        # Older clients call this field `name`.
        body = validated(ModelBody, {"model": fields.get("model") or fields.get("name")})
        return json_response(await asyncio.to_thread(ollama_models.shown, self._pool.model_for(body.model)))

    async def tags(self) -> Response:
        """List the served models as Ollama does."""
        return json_response({"models": list(map(ollama_models.listed, self._pool.models))})

    async def loaded(self) -> Response:
        """List the loaded model, if there is one, as Ollama does."""
        loaded = self._pool.loaded
        listed = [ollama_models.running(loaded, self._pool.seconds_until_unload)] if loaded else []
        return json_response({"models": listed})

    async def version(self) -> Response:
        """Give the release of Ollama whose clients this server suits, and llamakv's own."""
        return json_response({"version": _OLLAMA_VERSION, "llamakv": __version__})

    async def greet(self) -> Response:
        # Clients look for these very words.
        return PlainTextResponse("Ollama is running")

    async def refuse(self, request: Request) -> Response:
        fix = "use Ollama itself or -hf for that, and then start this server with -m or --all"
        raise RefusalError(
            400, f"{request.scope['route'].path} is not supported, since llamakv manages no models; {fix}"
        )

    async def _answer(
        self,
        request: Request,
        translate: Callable[[Json], Translation],
        new_response: Callable[[Translation], OllamaResponse],
    ) -> Response:
        fields = await read_json(request, with_options)
        keep_alive = keep_alive_of(fields)
        if only_loads(fields):
            return self._load(request, validated(ModelBody, fields).model, keep_alive, new_response(Translation()))
        translation = translate(fields)
        # Unlike OpenAI's, Ollama's completions have no token limit by default.
        ours = translation.fields if "prompt" in translation.fields else translation.chat_fields()
        body = self._dispatcher.parse(ours, {"max_tokens": None})
        if is_embedder((served := self._pool.model_for(body.model)).summary):
            raise LlamaKVError(f"{served.name} gives embeddings, and cannot write; choose another model")
        response = new_response(translation)
        use = self._using(body.model, keep_alive, response.stopwatch)
        return self._dispatcher.generate(request, body, OllamaEncoder(response), response, translation, use)

    def _load(self, request: Request, name: str | None, keep_alive: float | None, response: OllamaResponse) -> Response:
        """Return a response that loads a model, or with a `keep_alive` of 0, unloads it."""
        served = self._pool.model_for(name)
        response.model_name = served.name

        async def result() -> Results:
            if keep_alive == 0:
                await self._pool.release(served)
                yield response.without_reply("unload")
            else:
                async with self._pool.using(name, keep_alive):
                    yield response.without_reply("load")

        return self._dispatcher.respond(request, result())

    def _embed(self, request: Request, fields: Json, reshape: Callable[[Json], Json]) -> Response:
        body, stopwatch = validated(OllamaEmbedBody, fields), Stopwatch()

        def compute(*arguments: Any) -> Json:
            return reshape(embed_for_ollama(*arguments) | stopwatch.durations())

        return self._dispatcher.embed(request, body, compute, self._using(body.model, keep_alive_of(fields), stopwatch))

    @asynccontextmanager
    async def _using(
        self, name: str | None, keep_alive: float | None, stopwatch: Stopwatch
    ) -> AsyncIterator[LoadedModel]:
        async with self._pool.using(name, keep_alive) as loaded:
            stopwatch.note_loaded()
            yield loaded
