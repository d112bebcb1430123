"""Holds the loaded model, switches to another when a request names it, and unloads one that is idle.

One model is loaded at a time.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, TypeVar

from llamakv.cache.store.store import Store
from llamakv.client.engine import Responder
from llamakv.documents.text import printable
from llamakv.engine.loop import EngineLoop
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.embedding import Embedder, own_pooling
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.prompt.template import has_template
from llamakv.server.catalog import ServedModel, name_key
from llamakv.server.config import ServerFlags
from llamakv.server.errors import RefusalError
from llamakv.server.request_log import LOG
from llamakv.settings import SERVER_PARALLEL, CacheSettings

_Result = TypeVar("_Result")


class LoadedModel(NamedTuple):
    """A served model in memory, with what answers its requests."""

    served: ServedModel
    model: Model
    responder: Responder
    embedder: Embedder | None


class ModelPool:
    """The models that clients can ask for. With `preloads`, the first loads now, or raises `LlamaKVError`."""

    def __init__(
        self, models: Sequence[ServedModel], cache: CacheSettings, flags: ServerFlags, *, preloads: bool
    ) -> None:
        self.models = models
        self._cache = cache
        self._flags = flags
        self._users = 0
        self._switch_lock = asyncio.Lock()
        self._use_changed = asyncio.Event()
        self._loaded = self._load(models[0]) if preloads else None
        self._last_used = time.monotonic()
        self._keep_alive: float | None = None
        """How long a request has asked the loaded model to stay, in place of --idle-unload."""

    @property
    def loaded(self) -> LoadedModel | None:
        return self._loaded

    def named(self, name: str) -> ServedModel:
        """Return the model of this name, or raise a 404."""
        if (served := self._find(name)) is None:
            message = f"model {name!r:.100} not found; /v1/models and /api/tags list those that are served"
            raise RefusalError(404, message, "model_not_found")
        return served

    def model_for(self, name: str | None) -> ServedModel:
        """Return the model that answers a request for `name`. A missing or unknown name gets the first model.

        With --all, an unknown name is a 404, since which model comes first is then a matter of chance.
        """
        if not name:
            return self.models[0]
        return self.named(name) if self._flags.serves_all else self._find(name) or self.models[0]

    def _find(self, name: str) -> ServedModel | None:
        exact = (model for model in self.models if name in (model.name, model.path_name))
        key = name_key(name)
        return next(exact, None) or next((model for model in self.models if name_key(model.name) == key), None)

    @asynccontextmanager
    async def using(self, name: str | None, keep_alive: float | None = None) -> AsyncIterator[LoadedModel]:
        """Load the model that answers to `name` if need be, and keep it loaded during the block.

        A switch waits for the loaded model's requests to end, and later requests wait for the switch. `keep_alive` is
        the number of idle seconds after which the model is unloaded, from now until that has happened.
        """
        served = self.model_for(name)
        async with self._switch_lock:
            if self._loaded and self._loaded.served is served:
                loaded = self._loaded
            else:
                loaded = await self._switch_when_unused(served)
            self._users += 1
            if keep_alive is not None:
                self._keep_alive = keep_alive
        try:
            yield loaded
        finally:
            self._users -= 1
            self._note_use()

    @property
    def seconds_until_unload(self) -> float:
        """How much longer the loaded model stays if no request comes. While it is in use, the time does not run."""
        allowed = self._flags.idle_seconds if self._keep_alive is None else self._keep_alive
        if allowed is None:
            return math.inf
        return allowed if self._users else self._last_used + allowed - time.monotonic()

    async def unload_when_idle(self) -> None:
        """Unload each model once it has been idle for its time. This runs until it is cancelled."""
        while True:
            self._use_changed.clear()
            await self._unload_if_due()
            seconds = self.seconds_until_unload if self._loaded and not self._users else math.inf
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._use_changed.wait(), None if seconds == math.inf else seconds)

    async def release(self, served: ServedModel) -> None:
        """Unload a model if it is the loaded one: now, or else as soon as its requests have ended."""
        if self._loaded and self._loaded.served is served:
            self._keep_alive = 0
            await self._unload_if_due()

    async def _unload_if_due(self) -> None:
        async with self._switch_lock:
            if self._loaded and not self._users and self.seconds_until_unload <= 0:
                name = self._loaded.served.name
                await self._to_the_end(self.close)
                LOG.info("unloaded %s, which was idle", printable(name))

    def _note_use(self) -> None:
        self._last_used = time.monotonic()
        self._use_changed.set()

    @property
    def has_lost_engine(self) -> bool:
        """Whether the loaded model's engine has failed, and no new one could be started yet."""
        loaded = self._loaded
        return loaded is not None and loaded.responder.has_lost_engine

    def current_store(self) -> Store | None:
        """Return the loaded model's store. There is none while no model is loaded."""
        loaded = self._loaded
        return loaded.model.store if loaded else None

    def current_engine(self) -> tuple[Model, EngineLoop] | None:
        """Return the loaded model and its engine, if there is a model and its engine has started."""
        loaded = self._loaded
        return (loaded.model, loaded.responder.loop) if loaded and loaded.responder.loop else None

    def is_cached(self, namespace: str) -> bool:
        """Return whether anything is stored for the loaded model in this namespace."""
        if self._loaded is None:
            return False
        model = self._loaded.model
        identity = model.identity(wait=False, namespace=namespace)
        return identity is not None and model.store.first(identity.key) is not None

    def close(self) -> None:
        """Unload the loaded model, which writes its cache to disk."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded.model.close()

    async def _switch_when_unused(self, served: ServedModel) -> LoadedModel:
        while self._users:
            self._use_changed.clear()
            await self._use_changed.wait()
        return await self._to_the_end(lambda: self._switch(served))

    async def _to_the_end(self, change: Callable[[], _Result]) -> _Result:
        """Load or unload on a thread. That goes on if its client leaves, and nobody else may start one meanwhile."""
        self._keep_alive = None
        task = asyncio.ensure_future(asyncio.to_thread(change))
        try:
            return await asyncio.shield(task)
        finally:
            await asyncio.gather(task, return_exceptions=True)
            self._note_use()

    def _switch(self, served: ServedModel) -> LoadedModel:
        self.close()
        try:
            self._loaded = self._load(served)
        except LlamaKVError as error:
            # Only the log gets the reason, which can name any of the server's files.
            logging.getLogger("llamakv").error("%s", error)
            message = f"cannot load {served.name} (the server's log says why); use another model"
            raise RefusalError(500, message) from None
        return self._loaded

    def _load(self, served: ServedModel) -> LoadedModel:
        model = load_model(
            served.settings,
            self._cache,
            parallel=self._flags.parallel or SERVER_PARALLEL,
            files=served.files,
            alias=served.name,
            config_entry=served.config_entry,
            needs_chat_template=not served.embeds,
        )
        served.context_tokens = model.context_tokens
        if model.llm.chat_handler is None:
            served.takes_images = False  # The loader goes on without a projector that came with the model and fails.
        try:
            responder = Responder(
                model, self._flags.parallel, served.settings.template, idle_work=self._flags.idle_work
            )
            embedder = None
            if served.embeds:
                # llama-cpp-python's server, whose config files these are, gives a vector for each token.
                usual_pooling = "none" if served.config_entry else "mean"
                embedder = model.new_embedder(served.pooling or own_pooling(model.llm) or usual_pooling)
            elif model.family and has_template(model, served.settings.template):
                responder.start()  # Any other model may never need the engine's context, so its first request makes it.
        except BaseException:
            model.close()
            raise
        return LoadedModel(served, model, responder, embedder)
