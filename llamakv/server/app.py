"""The HTTP application. `create_app` maps each path to its handler, and puts the middleware in front."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llamakv import __version__
from llamakv.errors import LlamaKVError
from llamakv.protocols.bodies import ChatBody, CompletionBody, StreamOptions
from llamakv.protocols.embeddings import EmbeddingBody
from llamakv.server.access import AccessPolicy, CallerGuard
from llamakv.server.dispatch import Dispatcher
from llamakv.server.errors import RefusalError, error_format_for, error_response
from llamakv.server.handlers import DetokenizeBody, Handlers, ModelBody, TokenizeBody
from llamakv.server.ollama_handlers import MANAGING_PATHS, OllamaHandlers
from llamakv.server.request_log import CLIENT_LEFT, RequestLogMiddleware, RequestTracker, request_log_of


def create_app(dispatcher: Dispatcher, access: AccessPolicy, tracker: RequestTracker, root_path: str) -> FastAPI:
    """Build the ASGI application. `root_path` is the prefix under which a proxy shows it."""
    handlers, ollama = Handlers(dispatcher), OllamaHandlers(dispatcher)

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
        ("/api/chat", ollama.chat, ModelBody),
        ("/api/generate", ollama.generate, ModelBody),
        ("/api/embed", ollama.embed, ModelBody),
        ("/api/embeddings", ollama.embed_one, ModelBody),
        ("/api/show", ollama.show, ModelBody),
    ):
        router.add_api_route(path, handler, methods=["POST"], openapi_extra=_openapi_body(body))
    router.add_api_route("/v1/models", handlers.list_models)
    router.add_api_route("/v1/models/{name:path}", handlers.one_model)
    for path, describe in (("/api/tags", ollama.tags), ("/api/ps", ollama.loaded), ("/api/version", ollama.version)):
        router.add_api_route(path, describe)
        router.add_api_route(path, describe, methods=["HEAD"], include_in_schema=False)
    for path in MANAGING_PATHS:
        router.add_api_route(path, ollama.refuse, methods=["POST", "DELETE", "HEAD"], include_in_schema=False)
    metrics_router = APIRouter(dependencies=bearer, route_class=_ErrorReportingRoute)
    metrics_router.add_api_route("/metrics", metrics)

    app = FastAPI(title="llamakv", version=__version__)
    app.include_router(router)
    app.include_router(metrics_router)
    app.add_api_route("/health", handlers.health)
    app.add_api_route("/", ollama.greet, methods=["GET", "HEAD"], include_in_schema=False)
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
