"""The application: its paths, and the layers that a request passes on its way to them."""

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
from llamakv.api.bodies import ChatBody, CompletionBody, StreamOptions
from llamakv.api.embeddings import EmbeddingBody
from llamakv.errors import LlamaKVError
from llamakv.server.errors import RefusalError
from llamakv.server.guards import Access, CallerGuard
from llamakv.server.routes import DetokenizeBody, ModelBody, Routes, TokenizeBody
from llamakv.server.visits import CLIENT_LEFT, RequestLogMiddleware, RequestTracker
from llamakv.server.wire import encoder_for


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
