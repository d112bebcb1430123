"""The HTTP application: its paths, and the handler of each.

`create_app` maps the paths to the methods of `Handlers`, and puts the middleware in front. Chats, completions, Messages
and Responses all become a `ChatBody` or a `CompletionBody`, which `Handlers._generate` gives to the engine.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from datetime import datetime, timezone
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
from llamakv.cache.namespaces import salted, use_memos_of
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
from llamakv.reuse.misses import has_long_miss
from llamakv.server.access import AccessPolicy, CallerGuard
from llamakv.server.config import ServedModel, ServerFlags
from llamakv.server.errors import (
    ErrorFormat,
    RefusalError,
    anthropic_error,
    error_format_for,
    error_response,
    json_response,
    openai_error,
)
from llamakv.server.model_pool import LoadedModel, ModelPool
from llamakv.server.request_log import CLIENT_LEFT, RequestLogMiddleware, RequestTracker, request_log_of
from llamakv.server.streaming import (
    AnthropicEncoder,
    EventStream,
    OpenAnswers,
    ResponsesEncoder,
    Results,
    SSEEncoder,
    WholeAnswer,
)

# With this temperature, every sampling default is that of llama.cpp's server.
_SAMPLING_DEFAULTS = {"temperature": 0.8}
_MAX_BODY_BYTES = 32 * 2**20
# Each JSON value takes about a hundred bytes once it is parsed, so their number has a limit too.
_MAX_BODY_VALUES = 1_000_000
_TOO_LARGE = (
    f"the request's body has over {_MAX_BODY_BYTES >> 20} MiB or {_MAX_BODY_VALUES:,} commas and brackets; send less"
)
# A stalled upload is dropped after this long, since it holds a place in the queue.
_UPLOAD_IDLE_SECONDS = 15.0
# Text that is counted, or embedded in parts, need not fit in the context, and has this limit instead.
_MAX_INPUT_TOKENS = 2**18


# These three have no docstrings, which would show in /openapi.json.
class ModelBody(BaseModel):
    model: str | None = Field(None, description="a name")


class TokenizeBody(ModelBody):
    input: str = Field(description="text")


class DetokenizeBody(ModelBody):
    tokens: TokenIdList = Field(description="a list of token ids")


def create_app(handlers: "Handlers", access: AccessPolicy, tracker: RequestTracker, root_path: str) -> FastAPI:
    """Build the ASGI application. `root_path` is the prefix under which a proxy shows it."""

    async def check_key_and_queue(request: Request) -> None:
        log = request_log_of(request.scope)
        log.namespace = access.namespace_of(request.headers)
        if request.method == "POST":
            tracker.admit(log)

    def metrics(request: Request) -> Response:
        return Response(tracker.metrics(access.metrics_namespace(request.headers)), media_type=CONTENT_TYPE_LATEST)

    # The bearer scheme is only for /docs, which then asks for the key.
    bearer = [Depends(HTTPBearer(auto_error=False))] if access.keys or access.metrics_key else []
    router = APIRouter(dependencies=[Depends(check_key_and_queue), *bearer], route_class=_ErrorReportingRoute)
    for path, handler, body in (
        ("/v1/chat/completions", handlers.chat, ChatBody),
        ("/v1/completions", handlers.complete, CompletionBody),
        ("/v1/engines/copilot-codex/completions", handlers.complete, CompletionBody),
        ("/v1/messages", handlers.message, ModelBody),
        ("/v1/messages/count_tokens", handlers.count_message_tokens, ModelBody),
        ("/v1/responses", handlers.response, ModelBody),
        ("/v1/embeddings", handlers.embed, EmbeddingBody),
        ("/extras/tokenize", handlers.tokenize, TokenizeBody),
        ("/extras/tokenize/count", handlers.count_tokens, TokenizeBody),
        ("/extras/detokenize", handlers.detokenize, DetokenizeBody),
    ):
        router.add_api_route(path, handler, methods=["POST"], openapi_extra=_openapi_body(body))
    router.add_api_route("/v1/models", handlers.list_models)
    router.add_api_route("/v1/models/{name:path}", handlers.one_model)
    metrics_router = APIRouter(dependencies=bearer, route_class=_ErrorReportingRoute)
    metrics_router.add_api_route("/metrics", metrics)

    app = FastAPI(title="llamakv", version=__version__)
    app.include_router(router)
    app.include_router(metrics_router)
    app.add_api_route("/health", handlers.health)
    app.openapi().setdefault("components", {})["schemas"] = {"StreamOptions": StreamOptions.model_json_schema()}
    app.root_path = root_path
    app.add_exception_handler(HTTPException, _report_error)  # This is for a path or a method that no route takes.
    # The middleware that is added last runs first, so only callers that the guard accepts get the CORS headers.
    app.add_middleware(
        CORSMiddleware, allow_origins=["*"], allow_credentials=True, allow_methods=["*"], allow_headers=["*"]
    )
    app.add_middleware(CallerGuard, access=access)
    app.add_middleware(RequestLogMiddleware, tracker=tracker)
    return app


class Handlers:
    """The handlers of requests that have passed the access checks. Their docstrings also show in /docs.

    A handler reads and validates the body, and returns a response that does the work while it is being sent. With
    `interrupts`, a new request cuts off the streams in progress that have the same API key.
    """

    def __init__(self, pool: ModelPool, answers: OpenAnswers, flags: ServerFlags, *, interrupts: bool) -> None:
        self._pool = pool
        self._answers = answers
        self._flags = flags
        self._interrupts = interrupts
        self._reasoning = pool.models[0].settings.template.reasoning  # The flag is the same for every model.
        self._started_at = datetime.now(timezone.utc).replace(microsecond=0)
        self._embedding_lock = asyncio.Lock()

    async def chat(self, request: Request) -> Response:
        """Answer an OpenAI chat completion request."""
        fields = await _read_json(request)
        if fields.get("messages") is None:
            raise LlamaKVError("`messages` is missing; give a list of one or more objects, each with a role")
        return self._generate(request, self._parse(fields), SSEEncoder())

    async def complete(self, request: Request) -> Response:
        """Answer an OpenAI text completion request."""
        fields = await _read_json(request)
        if fields.pop("messages", None):
            raise LlamaKVError("this route takes `prompt`; send `messages` to /v1/chat/completions")
        if fields.get("prompt") is None:
            fields["prompt"] = ""
        return self._generate(request, self._parse(fields), SSEEncoder())

    async def message(self, request: Request) -> Response:
        """Answer an Anthropic Messages request."""
        fields = await _read_json(request)
        translation = translate_messages(fields, self._reasoning)
        body = self._parse(translation.chat_fields())
        return self._generate(request, body, AnthropicEncoder(), MessageResponse(translation, fields), translation)

    async def count_message_tokens(self, request: Request) -> Response:
        """Count the prompt tokens of an Anthropic Messages request."""
        translation = translate_messages(await _read_json(request), self._reasoning, awaits_reply=False)
        body = self._parse(translation.chat_fields())
        return self._compute(
            body.model, lambda loaded: {"input_tokens": loaded.responder.count_tokens(body)}, anthropic_error
        )

    async def response(self, request: Request) -> Response:
        """Answer an OpenAI Responses request."""
        fields = await _read_json(request)
        translation = translate_response(fields)
        body = self._parse(translation.chat_fields())
        response = ItemResponse(translation, fields)
        return self._generate(request, body, ResponsesEncoder(response), response, translation)

    async def embed(self, request: Request) -> Response:
        """Answer an OpenAI embeddings request."""
        body = validated(EmbeddingBody, await _read_json(request))
        if not (served := self._pool.model_for(body.model)).embeds:
            fix = "serve with --embeddings, or set `embedding: true` in a --config file"
            raise LlamaKVError(f"{served.name} gives no embeddings; {fix}")
        log = request_log_of(request.scope)
        namespace = salted(log.namespace, body.cache_salt)

        def compute(loaded: LoadedModel) -> Json:
            assert loaded.embedder
            with loaded.model.in_use():
                _check_input(loaded.model, "".join(each for each in body.inputs if isinstance(each, str)))
                return embed(loaded.model, loaded.embedder, body, namespace, lambda: log.is_running)

        async def result() -> Results:
            # Embeddings take turns. They wait here and not on threads, which other requests need.
            async with self._pool.using(body.model) as loaded, self._embedding_lock:
                try:
                    log.is_running = True
                    answer = await asyncio.to_thread(compute, loaded)
                finally:
                    log.is_running = False  # If the client has left, this stops the thread at its next decode.
            yield answer

        return WholeAnswer(result(), self._answers)

    async def tokenize(self, request: Request) -> Response:
        body = validated(TokenizeBody, await _read_json(request))
        return self._compute(body.model, lambda loaded: {"tokens": _tokenize(loaded.model, body.input)})

    async def count_tokens(self, request: Request) -> Response:
        body = validated(TokenizeBody, await _read_json(request))
        return self._compute(body.model, lambda loaded: {"count": len(_tokenize(loaded.model, body.input))})

    async def detokenize(self, request: Request) -> Response:
        body = validated(DetokenizeBody, await _read_json(request))
        return self._compute(
            body.model, lambda loaded: {"text": loaded.model.llm.detokenize(body.tokens).decode(errors="replace")}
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
        if (served := self._pool.find(name)) is None:
            raise RefusalError(404, f"there is no model named {name!r:.100}; /v1/models lists them", "model_not_found")
        return json_response(self._describe_model(served))

    def _describe_model(self, served: ServedModel) -> Json:
        """Return a model's entry in /v1/models, with the fields of both OpenAI's and Anthropic's lists."""
        name, time = served.name, self._started_at
        openai = {"id": name, "object": "model", "created": int(time.timestamp()), "owned_by": "me", "permissions": []}
        return openai | {"type": "model", "display_name": name, "created_at": time.isoformat(), "lifecycle": "active"}

    def _parse(self, fields: Json) -> ChatBody | CompletionBody:
        """Validate a chat or a completion, and apply the server's sampling defaults and its cap on tokens."""
        fields = with_our_names(fields)
        from_flags = {name: value for name, value in self._flags.sampling.items() if fields.get(name) is None}
        if any(map(fields.get, ("response_format", "labels", "tools", "functions"))):
            from_flags.pop("grammar", None)  # The request constrains its answer by itself.
        body = parse_body(fields | from_flags, _SAMPLING_DEFAULTS)
        if body.adapters is not None:
            raise LlamaKVError("`adapters` would open the server's files; start the server with --lora")
        if isinstance(body, ChatBody):
            self._check_images(body)
        cap = self._flags.max_tokens
        if cap is not None and (body.token_limit is None or body.token_limit > cap):
            body = body.model_copy(update={"max_tokens": cap, "max_completion_tokens": None})
        return body

    def _check_images(self, body: ChatBody) -> None:
        """Refuse images that the model cannot see, or that the server would have to fetch without --fetch-images."""
        served = self._pool.model_for(body.model)
        for image in (part.get("image_url") for part in body.media_parts() if part["type"] == "image_url"):
            url = image.get("url") if isinstance(image, dict) else image
            if not served.takes_images:
                raise LlamaKVError(f"{served.name} cannot see images; serve it with its projector (--mmproj)")
            if not isinstance(url, str):
                raise LlamaKVError('an image must be like {"type": "image_url", "image_url": {"url": "data:..."}}')
            # The stock chat handlers open any URL, the server's own files included.
            if not (self._flags.fetch_images or url.startswith("data:")):
                raise LlamaKVError("images must be data: URIs; embed the image, or serve with --fetch-images")
            if url.startswith("data:") and "," not in url:
                raise LlamaKVError("an image's data: URI has no content; write it as data:image/png;base64,CONTENT")

    def _generate(
        self,
        request: Request,
        body: ChatBody | CompletionBody,
        encoder: SSEEncoder,
        response: BlockResponse | None = None,
        translation: Translation | None = None,
    ) -> Response:
        """Return a response that submits `body` to the engine, and sends the answer, streamed or whole.

        Messages and Responses give the last two arguments. `response` builds their answer from the engine's events,
        and `translation` says where each chat message came from in the client's own body.
        """
        log = request_log_of(request.scope)
        log.model_name = self._pool.model_for(body.model).name
        log.choices_per_prompt = body.n

        async def results() -> Results:
            async with self._pool.using(body.model) as loaded:
                answer = await asyncio.to_thread(loaded.responder.answer, body, log.namespace, response)
                async with aclosing(answer.steps()) as steps:
                    async for index, event, chunks in steps:
                        log.observe(index, event)
                        for chunk in chunks:
                            yield chunk
                        if isinstance(event, Started) and index == 0 and has_long_miss(event):
                            log.miss = await asyncio.to_thread(answer.why_missed, index, event)
                        if isinstance(event, Started) and index == 0 and event.diverged_at is not None:
                            place = await asyncio.to_thread(answer.locate, event.diverged_at)
                            if isinstance(place, int):
                                place = translation.places[place] if translation else f"messages[{place}]"
                            log.divergence = f"left a stored prompt at token {event.diverged_at:,}, in {place}"

        if self._interrupts:
            self._answers.interrupt_streams(log.namespace)
        if body.stream:
            return EventStream(results(), self._answers, encoder)
        return WholeAnswer(results(), self._answers, encoder.error_format)

    def _compute(
        self, model_name: str | None, compute: Callable[[LoadedModel], Json], error_format: ErrorFormat = openai_error
    ) -> Response:
        """Return a response that runs `compute` with the model on a thread, and sends its result."""

        def compute_in_use(loaded: LoadedModel) -> Json:
            with loaded.model.in_use():
                return compute(loaded)

        async def result() -> Results:
            async with self._pool.using(model_name) as loaded:
                yield await asyncio.to_thread(compute_in_use, loaded)

        return WholeAnswer(result(), self._answers, error_format)


async def _read_json(request: Request) -> Json:
    """Read the request's body as a JSON object, within the limits on its size and on stalls.

    This also switches the running task to the memos of the request's API key and `cache_salt`, so that no client can
    time what another has had compiled.
    """
    if int(request.headers.get("content-length") or 0) > _MAX_BODY_BYTES:
        raise RefusalError(413, _TOO_LARGE)
    body = bytearray()
    parts = request.stream()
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
    # Validation already uses memos, so this cannot wait for it. Validation then refuses a salt that is not text.
    salt = fields.get("cache_salt")
    use_memos_of(salted(request_log_of(request.scope).namespace, salt if isinstance(salt, str) else None))
    return fields


async def _next_part(parts: AsyncIterator[bytes]) -> bytes:
    """Return the next part of a body, which is empty at its end. Raise a 408 if the upload has stalled."""
    try:
        return await asyncio.wait_for(anext(parts), _UPLOAD_IDLE_SECONDS)
    except asyncio.TimeoutError:
        message = f"no more of the request's body came for {_UPLOAD_IDLE_SECONDS:g} seconds; send it again"
        raise RefusalError(408, message) from None


def _tokenize(model: Model, text: str) -> list[int]:
    _check_input(model, text)
    return model.llm.tokenize(text.encode(), special=True)


def _check_input(model: Model, text: str) -> None:
    """Refuse an `input` that is not valid Unicode, or is too long to tokenize."""
    limit = max(_MAX_INPUT_TOKENS, model.context_tokens)
    try:
        check_length(model.llm, text.encode(), limit)
    except UnicodeEncodeError:
        raise LlamaKVError("`input` holds half of a surrogate pair, which is not text; remove or complete it") from None
    except ContextLengthError:
        raise RefusalError(413, f"`input` has over {limit:,} tokens; send it in parts") from None


class _ErrorReportingRoute(APIRoute):
    """A route that answers any error of its handler in the format of the request's protocol."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_report(request: Request) -> Response:
            try:
                return await handle(request)
            except ClientDisconnect:
                return Response(status_code=CLIENT_LEFT)
            except Exception as error:
                return await _report_error(request, error)

        return handle_or_report


async def _report_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RefusalError(error.status_code, error.detail)
    elif isinstance(error, RecursionError):
        error = LlamaKVError("the request's body is nested too deeply; flatten it")
    return error_response(error, error_format_for(request.scope))


def _openapi_body(body: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI description of a body. It only documents: each handler validates its own body."""
    schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
    schema.pop("$defs", None)
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
