"""The stock application, with both completion routes answered through the cache."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from llama_cpp import Llama
from llama_cpp.server import app as stock

from llamakv.errors import LlamaKVError
from llamakv.server.bodies import ChatBody, CompletionBody
from llamakv.server.config import Config
from llamakv.server.errors import DescribingRoute
from llamakv.server.models import CachingProxy
from llamakv.server.streaming import Stream, plain_data


def create_app(config: Config, proxy: CachingProxy, *, fetch_images: bool) -> FastAPI:
    # The stock factory takes no proxy, and would prefer $CONFIG_FILE to its arguments.
    with mock.patch.object(stock, "LlamaProxy", return_value=proxy), mock.patch.dict(os.environ):
        os.environ.pop("CONFIG_FILE", None)
        app: FastAPI = stock.create_app(server_settings=config, model_settings=list(config.models))
    stock_routes, app.router.routes = app.router.routes, []
    app.include_router(_completion_routes(config, fetch_images))
    app.router.routes.extend(stock_routes)  # The first route that matches answers.
    return app


def _completion_routes(config: Config, fetch_images: bool) -> APIRouter:
    """The stock handlers without their response models, which strip `cached_tokens`."""
    router = APIRouter(route_class=DescribingRoute, dependencies=[Depends(stock.authenticate)], include_in_schema=False)

    @router.post("/v1/completions")
    @router.post("/v1/engines/copilot-codex/completions")
    async def complete(request: Request, body: CompletionBody) -> Response:
        return _respond(await stock.create_completion(request, body), lambda llama: llama)

    @router.post("/v1/chat/completions")
    async def chat(request: Request, body: ChatBody) -> Response:
        _check_images(body, config, fetch_images)
        return _respond(await stock.create_chat_completion(request, body), lambda llama: llama.create_chat_completion)

    return router


def _respond(result: object, method_of: Callable[[Llama], Callable[..., Any]]) -> Response:
    return Stream(result, method_of) if isinstance(result, Response) else JSONResponse(plain_data(result))


def _check_images(body: ChatBody, config: Config, fetch_images: bool) -> None:
    urls = body.image_urls()
    model = next((model for model in config.models if model.model_alias == body.model), config.models[0])
    if urls and not model.clip_model_path:
        raise LlamaKVError(f"{model.model_alias} cannot see images; serve it with its projector (--mmproj)")
    # The stock handlers open any URL, the server's own files included.
    if not fetch_images and not all(url.startswith("data:") for url in urls):
        raise LlamaKVError("images must be data: URIs; embed the image, or start the server with --fetch-images")
    if any(url.startswith("data:") and "," not in url for url in urls):
        raise LlamaKVError("an image's data: URI has no content; write it as data:image/png;base64,CONTENT")
