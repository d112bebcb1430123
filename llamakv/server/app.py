"""The application: its paths, its middleware, and what each route does."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llamakv import __version__
from llamakv.cache.namespaces import use_memos_of
from llamakv.cache.prefix.identity import salted
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.prompts import check_length
from llamakv.model import Model
from llamakv.protocols.anthropic import MessageResponse, translate_messages
from llamakv.protocols.bodies import (
    ChatBody,
    CompletionBody,
    StreamOptions,
    TokenIdList,
    parse_body,
    validated,
    with_our_names,
)
from llamakv.protocols.completions import Json
from llamakv.protocols.embeddings import EmbeddingBody, embed
from llamakv.protocols.responses import ItemResponse, translate_response
from llamakv.protocols.translation import BlockResponse, Translation
from llamakv.request import Started
from llamakv.server.access import Access, CallerGuard
from llamakv.server.errors import (
    AnthropicEncoder,
    RefusalError,
    ResponsesEncoder,
    SSEEncoder,
    encoder_for,
    json_response,
)
from llamakv.server.model_pool import Loaded, ModelPool
from llamakv.server.request_log import CLIENT_LEFT, RequestLogMiddleware, RequestTracker, request_log_of
from llamakv.server.streaming import Deliveries, EventStream, Results, WholeAnswer

# With this temperature, every sampling default is that of llama.cpp's server.
_DEFAULTS = {"temperature": 0.8}
_MAX_BODY_BYTES = 32 * 2**20
# Parsed, each value takes about a hundred bytes.
_MAX_BODY_VALUES = 1_000_000
_TOO_LARGE = (
    f"the request's body has over {_MAX_BODY_BYTES >> 20} MiB or {_MAX_BODY_VALUES:,} commas and brackets; send less"
)
# An upload holds a place in the queue.
_UPLOAD_IDLE_SECONDS = 15.0
# Text that is counted, or embedded in parts, need not fit in the context.
_MAX_INPUT_TOKENS = 2**18


class ModelBody(BaseModel):
    model: str | None = Field(None, description="a name")


class TokenizeBody(ModelBody):
    input: str = Field(description="text")


class DetokenizeBody(ModelBody):
    tokens: TokenIdList = Field(description="a list of token ids")


@dataclass(frozen=True)
class RequestLimits:
    fetch_images: bool = False
    max_tokens: int | None = None
    interrupts: bool = False
    """A new request cuts off the streams in progress that have the same key."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """For requests that do not give their own."""


class Routes:
    def __init__(self, pool: ModelPool, deliveries: Deliveries, limits: RequestLimits) -> None:
        self._pool = pool
        self._deliveries = deliveries
        self._limits = limits
        self._embedding_turn = asyncio.Lock()

    async def chat(self, request: Request) -> Response:
        fields = await _fields(request)
        if fields.get("messages") is None:
            raise LlamaKVError("`messages` is missing; give a list of one or more objects, each with a role")
        return self._respond(request, self._body(fields), SSEEncoder())

    async def complete(self, request: Request) -> Response:
        fields = await _fields(request)
        if fields.pop("messages", None):
            raise LlamaKVError("this route takes `prompt`; send `messages` to /v1/chat/completions")
        fields = fields if fields.get("prompt") is not None else fields | {"prompt": ""}
        return self._respond(request, self._body(fields), SSEEncoder())

    async def message(self, request: Request) -> Response:
        fields = await _fields(request)
        translation = translate_messages(fields, self._pool.models[0].settings.template.reasoning)
        body = self._body(translation.chat_fields())
        return self._respond(request, body, AnthropicEncoder(), MessageResponse(translation, fields), translation)

    async def count_message_tokens(self, request: Request) -> Response:
        fields = await _fields(request)
        translation = translate_messages(fields, self._pool.models[0].settings.template.reasoning, awaits_reply=False)
        body = self._body(translation.chat_fields())
        return self._with_model(
            body.model, lambda loaded: {"input_tokens": loaded.responder.count_tokens(body)}, AnthropicEncoder()
        )

    async def response(self, request: Request) -> Response:
        fields = await _fields(request)
        translation = translate_response(fields)
        body, response = self._body(translation.chat_fields()), ItemResponse(translation, fields)
        return self._respond(request, body, ResponsesEncoder(response), response, translation)

    async def embed(self, request: Request) -> Response:
        body, visit = validated(EmbeddingBody, await _fields(request)), request_log_of(request.scope)
        if not (served := self._pool.named(body.model)).embeds:
            fix = "serve with --embeddings, or set `embedding: true` in a --config file"
            raise LlamaKVError(f"{served.name} gives no embeddings; {fix}")

        def compute(loaded: Loaded) -> Json:
            assert loaded.embedder
            model = loaded.model
            with model.in_use():
                _check_input(loaded.model, "".join(each for each in body.inputs if isinstance(each, str)))
                return embed(
                    model, loaded.embedder, body, salted(visit.namespace, body.cache_salt), lambda: visit.is_running
                )

        async def result() -> Results:
            # They wait here and not on threads, which other requests need.
            async with self._pool.using(body.model) as loaded, self._embedding_turn:
                try:
                    visit.is_running = True
                    answer = await asyncio.to_thread(compute, loaded)
                finally:
                    visit.is_running = False
            yield answer

        return WholeAnswer(result(), self._deliveries, SSEEncoder())

    async def tokenize(self, request: Request) -> Response:
        body = validated(TokenizeBody, await _fields(request))
        return self._with_model(
            body.model, lambda loaded: {"tokens": _tokenized(loaded.model, body.input)}, SSEEncoder()
        )

    async def count_tokens(self, request: Request) -> Response:
        body = validated(TokenizeBody, await _fields(request))
        return self._with_model(
            body.model, lambda loaded: {"count": len(_tokenized(loaded.model, body.input))}, SSEEncoder()
        )

    async def detokenize(self, request: Request) -> Response:
        body = validated(DetokenizeBody, await _fields(request))
        return self._with_model(
            body.model,
            lambda loaded: {"text": loaded.model.llm.detokenize(body.tokens).decode(errors="replace")},
            SSEEncoder(),
        )

    async def health(self) -> Response:
        """Answer 503 while the engine has failed and no new one has started."""
        if self._pool.has_lost_engine:
            return json_response({"status": "unavailable"}, 503)
        return json_response({"status": "ok"})

    async def list_models(self) -> Response:
        data = [self._pool.described(model) for model in self._pool.models]
        paging = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return json_response({"object": "list", "data": data} | paging)

    async def one_model(self, name: str) -> Response:
        if (served := self._pool.find(name)) is None:
            raise RefusalError(404, f"there is no model named {name!r:.100}; /v1/models lists them", "model_not_found")
        return json_response(self._pool.described(served))

    def _body(self, fields: Json) -> ChatBody | CompletionBody:
        fields = with_our_names(fields)
        usual = {name: value for name, value in self._limits.sampling.items() if fields.get(name) is None}
        if any(map(fields.get, ("response_format", "labels", "tools", "functions"))):
            usual.pop("grammar", None)
        body, cap = parse_body(fields | usual, _DEFAULTS), self._limits.max_tokens
        if body.adapters is not None:
            raise LlamaKVError("`adapters` would open the server's files; start the server with --lora")
        if isinstance(body, ChatBody):
            self._check_images(body)
        if cap is not None and (body.token_limit is None or body.token_limit > cap):
            body = body.model_copy(update={"max_tokens": cap, "max_completion_tokens": None})
        return body

    def _respond(
        self,
        request: Request,
        body: ChatBody | CompletionBody,
        wire: SSEEncoder,
        response: BlockResponse | None = None,
        translation: Translation | None = None,
    ) -> Response:
        visit = request_log_of(request.scope)
        visit.model_name, visit.choices_per_prompt = self._pool.named(body.model).name, body.n

        async def results() -> Results:
            async with self._pool.using(body.model) as loaded:
                answer = await asyncio.to_thread(loaded.responder.answer, body, visit.namespace, response)
                async with aclosing(answer.steps()) as steps:
                    async for index, event, chunks in steps:
                        visit.observe(index, event)
                        for chunk in chunks:
                            yield chunk
                        if isinstance(event, Started) and event.diverged_at is not None and index == 0:
                            place = await asyncio.to_thread(answer.locate, event.diverged_at)
                            if isinstance(place, int):
                                place = translation.places[place] if translation else f"messages[{place}]"
                            visit.divergence = f"left a stored prompt at token {event.diverged_at:,}, in {place}"

        if self._limits.interrupts:
            self._deliveries.interrupt_streams(visit.namespace)
        return (EventStream if body.stream else WholeAnswer)(results(), self._deliveries, wire)

    def _with_model(self, name: str | None, compute: Callable[[Loaded], Json], wire: SSEEncoder) -> Response:
        def guarded(loaded: Loaded) -> Json:
            with loaded.model.in_use():
                return compute(loaded)

        async def result() -> Results:
            async with self._pool.using(name) as loaded:
                yield await asyncio.to_thread(guarded, loaded)

        return WholeAnswer(result(), self._deliveries, wire)

    def _check_images(self, body: ChatBody) -> None:
        served = self._pool.named(body.model)
        for image in (part.get("image_url") for part in body.media_parts() if part["type"] == "image_url"):
            url = image.get("url") if isinstance(image, dict) else image
            if not served.takes_images:
                raise LlamaKVError(f"{served.name} cannot see images; serve it with its projector (--mmproj)")
            if not isinstance(url, str):
                raise LlamaKVError('an image must be like {"type": "image_url", "image_url": {"url": "data:..."}}')
            # The stock handlers open any URL, the server's own files included.
            if not (self._limits.fetch_images or url.startswith("data:")):
                raise LlamaKVError("images must be data: URIs; embed the image, or serve with --fetch-images")
            if url.startswith("data:") and "," not in url:
                raise LlamaKVError("an image's data: URI has no content; write it as data:image/png;base64,CONTENT")


async def _fields(request: Request) -> Json:
    """Read the request's body, and go on with the memos of its key and salt."""
    if int(request.headers.get("content-length") or 0) > _MAX_BODY_BYTES:
        raise RefusalError(413, _TOO_LARGE)
    body, parts = bytearray(), request.stream()
    while part := await _next_part(parts):
        body += part
        if len(body) > _MAX_BODY_BYTES:
            raise RefusalError(413, _TOO_LARGE)
    if body.count(b",") + body.count(b"[") + body.count(b"{") > _MAX_BODY_VALUES:
        raise RefusalError(413, _TOO_LARGE)
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise LlamaKVError("the request's body is not valid JSON; send one JSON object")
    # Checking the body already uses memos. That check refuses a salt that is not text.
    salt = fields.get("cache_salt")
    use_memos_of(salted(request_log_of(request.scope).namespace, salt if isinstance(salt, str) else None))
    return fields


async def _next_part(parts: AsyncIterator[bytes]) -> bytes:
    """Empty at the body's end."""
    try:
        return await asyncio.wait_for(anext(parts), _UPLOAD_IDLE_SECONDS)
    except asyncio.TimeoutError:
        message = f"no more of the request's body came for {_UPLOAD_IDLE_SECONDS:g} seconds; send it again"
        raise RefusalError(408, message) from None


def _tokenized(model: Model, text: str) -> list[int]:
    _check_input(model, text)
    return model.llm.tokenize(text.encode(), special=True)


def _check_input(model: Model, text: str) -> None:
    limit = max(_MAX_INPUT_TOKENS, model.context_tokens)
    try:
        check_length(model.llm, text.encode(), limit)
    except UnicodeEncodeError:
        raise LlamaKVError("`input` holds half of a surrogate pair, which is not text; remove or complete it") from None
    except ContextLengthError:
        raise RefusalError(413, f"`input` has over {limit:,} tokens; send it in parts") from None


class _Route(APIRoute):
    """Reports any error of its handler in the shape of the route's protocol."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_refuse(request: Request) -> Response:
            try:
                return await handle(request)
            except ClientDisconnect:
                return Response(status_code=CLIENT_LEFT)
            except Exception as error:
                return await _refuse(request, error)

        return handle_or_refuse


def create_app(routes: Routes, access: Access, visits: RequestTracker, root_path: str) -> FastAPI:
    async def let_in(request: Request) -> None:
        request.state.visit.namespace = access.namespace_of(request.headers)
        if request.method == "POST":
            visits.admit(request.state.visit)

    def metrics(request: Request) -> Response:
        namespace = None if access.sees_all_metrics(request.headers) else access.namespace_of(request.headers)
        return Response(visits.metrics(namespace), media_type=CONTENT_TYPE_LATEST)

    # The bearer scheme is only for /docs, which then asks for the key.
    bearer = [Depends(HTTPBearer(auto_error=False))] if access.keys or access.metrics_key else []
    router = APIRouter(dependencies=[Depends(let_in), *bearer], route_class=_Route)
    for path, handler, body in (
        ("/v1/chat/completions", routes.chat, ChatBody),
        ("/v1/completions", routes.complete, CompletionBody),
        ("/v1/engines/copilot-codex/completions", routes.complete, CompletionBody),
        ("/v1/messages", routes.message, ModelBody),
        ("/v1/messages/count_tokens", routes.count_message_tokens, ModelBody),
        ("/v1/responses", routes.response, ModelBody),
        ("/v1/embeddings", routes.embed, EmbeddingBody),
        ("/extras/tokenize", routes.tokenize, TokenizeBody),
        ("/extras/tokenize/count", routes.count_tokens, TokenizeBody),
        ("/extras/detokenize", routes.detokenize, DetokenizeBody),
    ):
        router.add_api_route(path, handler, methods=["POST"], openapi_extra=_described(body))
    router.add_api_route("/v1/models", routes.list_models)
    router.add_api_route("/v1/models/{name:path}", routes.one_model)
    with_own_guard = APIRouter(dependencies=bearer, route_class=_Route)
    with_own_guard.add_api_route("/metrics", metrics)

    app = FastAPI(title="llamakv", version=__version__)
    app.include_router(router)
    app.include_router(with_own_guard)
    app.add_api_route("/health", routes.health)
    app.openapi().setdefault("components", {})["schemas"] = {"StreamOptions": StreamOptions.model_json_schema()}
    app.root_path = root_path
    app.add_exception_handler(HTTPException, _refuse)  # For a path or a method that no route takes.
    # The last is the outermost, so only callers that the guard accepts get these headers.
    everything = ["*"]
    app.add_middleware(
        CORSMiddleware,
        allow_origins=everything,
        allow_credentials=True,
        allow_methods=everything,
        allow_headers=everything,
    )
    app.add_middleware(CallerGuard, access=access)
    app.add_middleware(RequestLogMiddleware, visits=visits)
    return app


def _described(body: type[BaseModel]) -> dict[str, Any]:
    """The handlers check their own bodies, as every other way into the engine does. This only documents them."""
    schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
    schema.pop("$defs", None)
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RefusalError(error.status_code, error.detail)
    elif isinstance(error, RecursionError):
        error = LlamaKVError("the request's body is nested too deeply; flatten it")
    return encoder_for(request.scope).error_response(error)
