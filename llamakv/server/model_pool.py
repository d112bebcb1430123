"""Holds the loaded model, and switches to another when a request names it. One model is loaded at a time."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from llamakv.cache.store.store import Store
from llamakv.client.engine import Responder
from llamakv.engine.loop import EngineLoop
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.embedding import Embedder, own_pooling
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.prompt.template import has_template
from llamakv.server.config import ServedModel
from llamakv.server.errors import RefusalError
from llamakv.settings import SERVER_PARALLEL, CacheSettings


class LoadedModel(NamedTuple):
    """A served model in memory, with what answers its requests."""

    served: ServedModel
    model: Model
    responder: Responder
    embedder: Embedder | None


class ModelPool:
    """The models that clients can ask for. The first is loaded at once, and a failure raises `LlamaKVError`."""

    def __init__(
        self, models: Sequence[ServedModel], cache: CacheSettings, parallel: int | None, *, idle_work: bool = True
    ) -> None:
        self._does_idle_work = idle_work
        self.models = models
        self._cache = cache
        self._parallel = parallel
        self._users = 0
        self._switch_lock = asyncio.Lock()
        self._user_left = asyncio.Event()
        self._loaded: LoadedModel | None = self._load(models[0])

    def find(self, name: str) -> ServedModel | None:
        return next((model for model in self.models if name in (model.name, model.path_name)), None)

    def model_for(self, name: str | None) -> ServedModel:
        """Return the model that answers a request for `name`. A missing or unknown name gets the first model."""
        found = None if name is None else self.find(name)
        return found or self.models[0]

    @asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[LoadedModel]:
        """Load the model that answers to `name` if need be, and keep it loaded during the block.

        A switch waits for the loaded model's requests to end, and later requests wait for the switch.
        """
        served = self.model_for(name)
        async with self._switch_lock:
            if self._loaded and self._loaded.served is served:
                loaded = self._loaded
            else:
                loaded = await self._switch_when_unused(served)
            self._users += 1
        try:
            yield loaded
        finally:
            self._users -= 1
            self._user_left.set()

    @property
    def has_lost_engine(self) -> bool:
        """Whether the loaded model's engine has failed, and no new one could be started yet."""
        loaded = self._loaded
        return loaded is not None and loaded.responder.has_lost_engine

    def current_store(self) -> Store | None:
        """Return the loaded model's store. There is none during a switch, or after one that failed."""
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
            self._user_left.clear()
            await self._user_left.wait()
        switch = asyncio.ensure_future(asyncio.to_thread(self._switch, served))
        try:
            return await asyncio.shield(switch)
        finally:
            # The load goes on if its client leaves, and nobody else may start one meanwhile.
            await asyncio.gather(switch, return_exceptions=True)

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
            parallel=self._parallel or SERVER_PARALLEL,
            files=served.files,
            alias=served.name,
            config_entry=served.config_entry,
            needs_chat_template=not served.embeds,
        )
        if model.llm.chat_handler is None:
            served.takes_images = False  # The loader goes on without a projector that came with the model and fails.
        try:
            responder = Responder(model, self._parallel, served.settings.template, idle_work=self._does_idle_work)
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
