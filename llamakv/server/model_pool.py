"""The server's models, of which one is loaded at a time."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, timezone
from typing import NamedTuple

from llamakv.cache.store.store import Store
from llamakv.client.engine import Responder
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.llamacpp.embedding import Embedder, own_pooling
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.prompt.template import has_template
from llamakv.protocols.completions import Json
from llamakv.server.config import ServedModel
from llamakv.server.errors import RefusalError
from llamakv.settings import CacheSettings


class Loaded(NamedTuple):
    served: ServedModel
    model: Model
    responder: Responder
    embedder: Embedder | None


class ModelPool:
    def __init__(self, models: Sequence[ServedModel], cache: CacheSettings, parallel: int) -> None:
        self.models = models
        self._cache = cache
        self._parallel = parallel
        self._loaded: Loaded | None = None
        self._started_at = int(time.time())
        self._users = 0
        self._turn = asyncio.Lock()
        self._is_unused = asyncio.Event()
        self._switch_to(models[0])

    def find(self, name: str | None) -> ServedModel | None:
        if name is None:
            return None
        return next((model for model in self.models if name in (model.name, model.other_name)), None)

    def named(self, name: str | None) -> ServedModel:
        return self.find(name) or self.models[0]

    @property
    def has_lost_engine(self) -> bool:
        """Whether the loaded model's engine has failed, and no new one could be started yet."""
        loaded = self._loaded
        return loaded is not None and loaded.responder.has_lost_engine

    def described(self, model: ServedModel) -> Json:
        """With the fields of both OpenAI's and Anthropic's lists."""
        created = datetime.fromtimestamp(self._started_at, timezone.utc).isoformat()
        anthropic = {"type": "model", "display_name": model.name, "created_at": created, "lifecycle": "active"}
        return {
            "id": model.name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "me",
            "permissions": [],
        } | anthropic

    def current_store(self) -> Store | None:
        loaded = self._loaded
        return loaded.model.store if loaded else None

    def is_cached(self, namespace: str) -> bool:
        """Return whether anything is stored for the loaded model in this namespace."""
        if self._loaded is None:
            return False
        model = self._loaded.model
        identity = model.identity(False, namespace=namespace)
        return identity is not None and model.store.first(identity.key) is not None

    @asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[Loaded]:
        """A switch waits for the loaded model's requests to end, and later requests wait for the switch."""
        model = self.named(name)
        async with self._turn:
            if self._loaded and self._loaded.served is model:
                loaded = self._loaded
            else:
                while self._users:
                    self._is_unused.clear()
                    await self._is_unused.wait()
                loaded = await self._switch_in_thread(model)
            self._users += 1
        try:
            yield loaded
        finally:
            self._users -= 1
            self._is_unused.set()

    def close(self) -> None:
        """This writes the model's cache to disk."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded.model.close()

    async def _switch_in_thread(self, model: ServedModel) -> Loaded:
        switch = asyncio.ensure_future(asyncio.to_thread(self._switch_for_client, model))
        try:
            return await asyncio.shield(switch)
        finally:
            # The load goes on if its client leaves, and nobody else may start one meanwhile.
            await asyncio.gather(switch, return_exceptions=True)

    def _switch_for_client(self, model: ServedModel) -> Loaded:
        """Only the log gets the reason, which can name any of the server's files."""
        try:
            return self._switch_to(model)
        except UnavailableError as error:
            logging.getLogger("llamakv").error("%s", error)
            raise RefusalError(
                500, f"cannot load {model.name} (the server's log says why); use another model"
            ) from None

    def _switch_to(self, served: ServedModel) -> Loaded:
        self.close()
        try:
            self._loaded = self._load(served)
        except LlamaKVError as error:
            raise UnavailableError(str(error)) from error
        return self._loaded

    def _load(self, served: ServedModel) -> Loaded:
        entry, template = served.config_entry, served.settings.template
        model = load_model(
            served.settings,
            self._cache,
            files=served.files,
            alias=served.name,
            config_entry=entry,
            needs_chat_template=not served.embeds,
        )
        if model.llm.chat_handler is None:
            served.takes_images = False  # The loader goes on without a projector that came with the model and fails.
        try:
            responder, embedder = Responder(model, self._parallel, template), None
            if served.embeds:
                # llama-cpp-python's server, whose config files these are, gives a vector for each token.
                usual_pooling = "none" if entry else "mean"
                embedder = model.new_embedder(served.pooling or own_pooling(model.llm) or usual_pooling)
            elif model.family and has_template(model, template):
                responder.start()
        except BaseException:
            model.close()
            raise
        return Loaded(served, model, responder, embedder)
