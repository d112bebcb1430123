"""The routes."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import Callable
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamakv import __version__
from llamakv.api.bodies import ChatBody, CompletionBody, StreamOptions, Texts, TokenIds, parse_body, validated
from llamakv.api.responses import Json
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llama.prompts import check_length
from llamakv.server.config import Config
from llamakv.server.delivery import Deliveries, EventStream, Results, WholeAnswer
from llamakv.server.errors import BodyTooLargeError, error_object, error_response
from llamakv.server.models import ModelPool
from llamakv.wrapper.llama import CachedLlama, model_of

# Those of llama-cpp-python's server, where they differ from a `Llama`'s.
_DEFAULTS = {"temperature": 0.8, "repeat_penalty": 1.1}
_MAX_BODY_BYTES = 32 * 2**20
# Parsed, each value takes about a hundred bytes.
_MAX_BODY_VALUES = 1_000_000
# Text that is counted or embedded need not fit in the context.
_MAX_INPUT_TOKENS = 2**18


class ModelBody(BaseModel):
    model: str | None = Field(None, description="a name")


class EmbeddingBody(ModelBody):
    input: str | Texts = Field(description="text, or a list of texts")


class TokenizeBody(ModelBody):
    input: str = Field(description="text")


class DetokenizeBody(ModelBody):
    tokens: TokenIds = Field(description="a list of token ids")


def create_app(config: Config, pool: ModelPool, deliveries: Deliveries, *, fetch_images: bool) -> FastAPI:
    def check_key(given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), (config.api_key or "").encode())):
            raise HTTPException(401, "Invalid API key")

    routes = _Routes(config, pool, deliveries, fetch_images)
    router = APIRouter(dependencies=[] if config.api_key is None else [Depends(check_key)])
    for path, handler, body in (
        ("/v1/chat/completions", routes.chat, ChatBody),
        ("/v1/completions", routes.complete, CompletionBody),
        ("/v1/engines/copilot-codex/completions", routes.complete, CompletionBody),
        ("/v1/embeddings", routes.embed, EmbeddingBody),
        ("/extras/tokenize", routes.tokenize, TokenizeBody),
        ("/extras/tokenize/count", routes.count_tokens, TokenizeBody),
        ("/extras/detokenize", routes.detokenize, DetokenizeBody),
    ):
        # The handlers check their own bodies, as every other way into the engine does. This only documents them.
        schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
        schema.pop("$defs", None)
        described = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        router.add_api_route(path, handler, methods=["POST"], openapi_extra=described)
    router.add_api_route("/v1/models", routes.list_models, methods=["GET"])

    app = FastAPI(title="llamakv", version=__version__)
    app.include_router(router)
    app.openapi().setdefault("components", {})["schemas"] = {"StreamOptions": StreamOptions.model_json_schema()}
    app.root_path = config.root_path
    app.add_exception_handler(LlamaKVError, lambda request, error: error_response(error))
    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=400))
    app.add_exception_handler(401, _refuse_key)
    app.add_middleware(_RequestHeaders)
    everything = ["*"]
    app.add_middleware(
        CORSMiddleware,
        allow_origins=everything,
        allow_credentials=True,
        allow_methods=everything,
        allow_headers=everything,
    )
    return app


class _Routes:
    def __init__(self, config: Config, pool: ModelPool, deliveries: Deliveries, fetch_images: bool) -> None:
        self._interrupts = config.interrupt_requests
        self._pool = pool
        self._deliveries = deliveries
        self._fetch_images = fetch_images

    async def chat(self, request: Request) -> Response:
        fields = await _fields(request)
        if fields.get("messages") is None:
            raise LlamaKVError("`messages` is missing; give a list of one or more objects, each with a role")
        return self._respond(fields)

    async def complete(self, request: Request) -> Response:
        fields = await _fields(request)
        if fields.pop("messages", None):
            raise LlamaKVError("this route takes `prompt`; send `messages` to /v1/chat/completions")
        return self._respond(fields if fields.get("prompt") is not None else fields | {"prompt": ""})

    async def embed(self, request: Request) -> Response:
        body = validated(EmbeddingBody, await _fields(request))
        if not (served := self._pool.named(body.model)).embedding:
            raise LlamaKVError(f"{served.model_alias} gives no embeddings; set `embedding: true` in a --config file")

        def embed(llm: CachedLlama) -> Json:
            _check_input(llm, "".join(body.input))
            return dict(llm.create_embedding(body.input, body.model))

        return self._with_model(body, embed)

    async def tokenize(self, request: Request) -> Response:
        body = validated(TokenizeBody, await _fields(request))
        return self._with_model(body, lambda llm: {"tokens": _tokenized(llm, body.input)})

    async def count_tokens(self, request: Request) -> Response:
        body = validated(TokenizeBody, await _fields(request))
        return self._with_model(body, lambda llm: {"count": len(_tokenized(llm, body.input))})

    async def detokenize(self, request: Request) -> Response:
        body = validated(DetokenizeBody, await _fields(request))
        return self._with_model(body, lambda llm: {"text": llm.detokenize(body.tokens).decode(errors="replace")})

    async def list_models(self) -> Response:
        rest = {"object": "model", "owned_by": "me", "permissions": []}
        return JSONResponse({"object": "list", "data": [{"id": each.model_alias} | rest for each in self._pool.models]})

    def _respond(self, fields: Json) -> Response:
        body = parse_body(fields, _DEFAULTS)
        if body.adapters is not None:
            raise LlamaKVError("`adapters` would open the server's files; start the server with --lora")
        if isinstance(body, ChatBody):
            self._check_images(body)
        if self._interrupts:
            self._deliveries.end_streams()
        return (EventStream if body.stream else WholeAnswer)(self._results(body), self._deliveries)

    async def _results(self, body: ChatBody | CompletionBody) -> Results:
        async with self._pool.using(body.model) as responder:
            answer = await asyncio.to_thread(responder.answer, body)
            async with aclosing(answer.aresults()) as results:
                async for result in results:
                    yield result

    def _with_model(self, body: ModelBody, compute: Callable[[CachedLlama], Json]) -> Response:
        def guarded(llm: CachedLlama) -> Json:
            with model_of(llm).in_use():
                return compute(llm)

        async def result() -> Results:
            async with self._pool.using(body.model) as responder:
                yield await asyncio.to_thread(guarded, responder.llm)

        return WholeAnswer(result(), self._deliveries)

    def _check_images(self, body: ChatBody) -> None:
        parts, served = body.media_parts(), self._pool.named(body.model)
        if parts and not served.clip_model_path:
            raise LlamaKVError(f"{served.model_alias} cannot see images; serve it with its projector (--mmproj)")
        for image in (part.get("image_url") for part in parts if part["type"] == "image_url"):
            url = image.get("url") if isinstance(image, dict) else image
            if not isinstance(url, str):
                raise LlamaKVError('an image must be like {"type": "image_url", "image_url": {"url": "data:..."}}')
            # The stock handlers open any URL, the server's own files included.
            if not (self._fetch_images or url.startswith("data:")):
                raise LlamaKVError("images must be data: URIs; embed the image, or serve with --fetch-images")
            if url.startswith("data:") and "," not in url:
                raise LlamaKVError("an image's data: URI has no content; write it as data:image/png;base64,CONTENT")


async def _fields(request: Request) -> Json:
    body, size = bytearray(), 0
    # The rest is read and dropped, or the client would get a broken connection in place of the reason.
    async for part in request.stream():
        size += len(part)
        body += part if size <= _MAX_BODY_BYTES else b""
    if size > _MAX_BODY_BYTES or body.count(b",") + body.count(b"[") + body.count(b"{") > _MAX_BODY_VALUES:
        limits = f"{_MAX_BODY_BYTES >> 20} MiB or {_MAX_BODY_VALUES:,} commas and brackets"
        raise BodyTooLargeError(f"the request's body has over {limits}; send less")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise LlamaKVError("the request's body is not valid JSON; send one JSON object")
    return fields


def _tokenized(llm: CachedLlama, text: str) -> list[int]:
    _check_input(llm, text)
    return llm.tokenize(text.encode(), special=True)


def _check_input(llm: CachedLlama, text: str) -> None:
    limit = max(_MAX_INPUT_TOKENS, model_of(llm).context_tokens)
    try:
        check_length(llm, text.encode(), limit)
    except ContextLengthError:
        raise BodyTooLargeError(f"`input` has over {limit:,} tokens; send it in parts") from None


def _refuse_key(request: Request, error: Any) -> Response:
    described = error_object(error.detail, code="invalid_api_key")
    return JSONResponse({"detail": error.detail, "error": described}, 401)


class _RequestHeaders:
    """Gives each response the request's id, and the time until its status line."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = Headers(scope=scope).get("x-request-id") or uuid.uuid4().hex
                headers["openai-processing-ms"] = str(int(1000 * (time.perf_counter() - started)))
            await send(message)

        await self._app(scope, receive, send_with_headers)
