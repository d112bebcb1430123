"""Gives a request's body to its model, whichever protocol it came in.

Each method that answers returns a response which does the work while it is being sent.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing

from fastapi import Request, Response

from llamakv.cache.namespaces import salted
from llamakv.errors import LlamaKVError
from llamakv.prompt.history import usable_messages
from llamakv.protocols.bodies import ChatBody, CompletionBody, parse_body, with_our_names
from llamakv.protocols.completions import Json
from llamakv.protocols.embeddings import EmbeddingBody, embed
from llamakv.protocols.translation import BlockResponse, Translation
from llamakv.request import Started
from llamakv.reuse.misses import has_long_miss
from llamakv.server.config import ServerFlags
from llamakv.server.encoders import StreamEncoder
from llamakv.server.errors import error_format_for
from llamakv.server.model_pool import LoadedModel, ModelPool
from llamakv.server.reading import check_input
from llamakv.server.request_log import request_log_of
from llamakv.server.streaming import EventStream, OpenAnswers, Results, WholeAnswer

# With this temperature, every sampling default is that of llama.cpp's server.
_SAMPLING_DEFAULTS = {"temperature": 0.8}

ModelUse = AbstractAsyncContextManager[LoadedModel]
"""A block during which a request has its model, as `ModelPool.using` gives one."""


class Dispatcher:
    """What the handlers of all protocols share.

    With `interrupts`, a new request cuts off the streams in progress that have the same API key.
    """

    def __init__(self, pool: ModelPool, answers: OpenAnswers, flags: ServerFlags, *, interrupts: bool) -> None:
        self.pool = pool
        self._answers = answers
        self._flags = flags
        self._interrupts = interrupts
        self._embedding_lock = asyncio.Lock()

    def parse(self, fields: Json, defaults: Json | None = None) -> ChatBody | CompletionBody:
        """Validate a chat or a completion, and apply the server's sampling defaults and its cap on tokens.

        `defaults` are those of the protocol, over which the flags and the model's own win.
        """
        fields = with_our_names(fields)
        from_flags = {name: value for name, value in self._flags.sampling.items() if fields.get(name) is None}
        if any(map(fields.get, ("response_format", "json_schema", "labels", "tools", "functions"))):
            from_flags.pop("grammar", None)  # The request constrains its answer by itself.
        body = parse_body(fields | from_flags, _SAMPLING_DEFAULTS | (defaults or {}))
        if body.adapters is not None:
            raise LlamaKVError("`adapters` would open the server's files; start the server with --lora")
        if isinstance(body, ChatBody):
            body = self._with_usable_images(body)
            # Agents ask for budgets of tens of thousands, so the flag would do nothing if it were only a default.
            budget = self._flags.sampling.get("reasoning_budget", -1)
            if budget >= 0 and not 0 <= (body.reasoning_budget or 0) <= budget:
                body = body.model_copy(update={"reasoning_budget": budget})
        cap = self._flags.max_tokens
        if cap is not None and (body.token_limit is None or body.token_limit > cap):
            body = body.model_copy(update={"max_tokens": cap, "max_completion_tokens": None})
        return body

    def _with_usable_images(self, body: ChatBody) -> ChatBody:
        """Refuse images that the model cannot see, or that the server would have to fetch without --fetch-images.

        In the history, such an image gets a placeholder instead.
        """
        served = self.pool.model_for(body.model)

        def takes(url: str) -> bool:
            return served.takes_images and ("," in url if url.startswith("data:") else self._flags.fetch_images)

        if body.media_parts():
            body = body.model_copy(update={"messages": usable_messages(body.messages, takes)})
        for image in (part.get("image_url") for part in body.media_parts() if part.get("type") == "image_url"):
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
        return body

    def generate(
        self,
        request: Request,
        body: ChatBody | CompletionBody,
        encoder: StreamEncoder,
        response: BlockResponse | None = None,
        translation: Translation | None = None,
        use: ModelUse | None = None,
    ) -> Response:
        """Return a response that submits `body` to the engine, and sends the answer, streamed or whole.

        A translated protocol gives the later arguments. `response` builds its answer from the engine's events, and
        `translation` says where each chat message came from in the client's own body. `use` takes the place of the
        usual use of the model.
        """
        log = request_log_of(request.scope)
        log.model_name = self.pool.model_for(body.model).name
        log.choices_per_prompt = body.n
        if response:
            response.model_name = log.model_name  # A stream may speak before its model is loaded.

        async def results() -> Results:
            async with use or self.pool.using(body.model) as loaded:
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
        return self.respond(request, results(), encoder if body.stream else None)

    def embed(
        self,
        request: Request,
        body: EmbeddingBody,
        compute: Callable[..., Json] = embed,
        use: ModelUse | None = None,
    ) -> Response:
        """Return a response that embeds a body's inputs. `compute` takes the arguments of `embeddings.embed`."""
        if not (served := self.pool.model_for(body.model)).embeds:
            fix = "serve with --embeddings, or set `embedding: true` in a --config file"
            raise LlamaKVError(f"{served.name} gives no embeddings; {fix}")
        log = request_log_of(request.scope)
        namespace = salted(log.namespace, body.cache_salt)

        def compute_in_use(loaded: LoadedModel) -> Json:
            assert loaded.embedder
            with loaded.model.in_use():
                check_input(loaded.model, "".join(each for each in body.inputs if isinstance(each, str)))
                return compute(loaded.model, loaded.embedder, body, namespace, lambda: log.is_running)

        async def result() -> Results:
            # Embeddings take turns. They wait here and not on threads, which other requests need.
            async with use or self.pool.using(body.model) as loaded, self._embedding_lock:
                try:
                    log.is_running = True
                    answer = await asyncio.to_thread(compute_in_use, loaded)
                finally:
                    log.is_running = False  # If the client has left, this stops the thread at its next decode.
            yield answer

        return self.respond(request, result())

    def compute(self, request: Request, model_name: str | None, compute: Callable[[LoadedModel], Json]) -> Response:
        """Return a response that runs `compute` with the model on a thread, and sends its result."""

        def compute_in_use(loaded: LoadedModel) -> Json:
            with loaded.model.in_use():
                return compute(loaded)

        async def result() -> Results:
            async with self.pool.using(model_name) as loaded:
                yield await asyncio.to_thread(compute_in_use, loaded)

        return self.respond(request, result())

    def respond(self, request: Request, results: Results, encoder: StreamEncoder | None = None) -> Response:
        """Return a response that streams the results through `encoder`, or without one, sends the first."""
        if encoder:
            return EventStream(results, self._answers, encoder)
        return WholeAnswer(results, self._answers, error_format_for(request.scope))
