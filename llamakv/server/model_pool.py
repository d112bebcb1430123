"""The server's models, of which one is loaded at a time."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import NamedTuple

from llama_cpp import Llama
from llama_cpp.server.model import LlamaProxy

from llamakv.cache.store.store import Store
from llamakv.client.engine import Responder
from llamakv.errors import LlamaKVError, ProjectorError, UnavailableError
from llamakv.llamacpp.embedding import Embedder, own_pooling
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.metadata import overridden_yarn
from llamakv.llamacpp.prompts import tolerating_bad_templates
from llamakv.loader import (
    NO_CONTEXT,
    load_failure,
    use_models_own_defaults,
    warn_of_unusable_projector,
    with_own_adapters,
)
from llamakv.model import ContextSize
from llamakv.prompt.template import check_template, checked_template_settings
from llamakv.protocols.completions import Json
from llamakv.server.config import ServedModel
from llamakv.server.errors import RefusalError
from llamakv.settings import CacheSettings, Pooling, TemplateSettings
from llamakv.wrapper.llama import CachedLlama, model_of, wrap_with

_FORMATS_WITH_OWN_HANDLER = ("functionary", "chatml-function-calling")


@dataclass(frozen=True)
class LoadSettings:
    """What the command line says of every model."""

    cache: CacheSettings
    adapters: Mapping[str, float]
    parallel: int
    full_window: bool
    template: TemplateSettings
    usual_pooling: Pooling
    """For a model that has none of its own."""


class Loaded(NamedTuple):
    served: ServedModel
    llm: CachedLlama
    responder: Responder
    embedder: Embedder | None


class ModelPool:
    def __init__(self, models: Sequence[ServedModel], settings: LoadSettings) -> None:
        self.models = models
        self.settings = settings
        self._loaded: Loaded | None = None
        self._started_at = int(time.time())
        self._users = 0
        self._turn = asyncio.Lock()
        self._is_unused = asyncio.Event()
        self._switch_to(models[0])

    def find(self, name: str | None) -> ServedModel | None:
        return next((model for model in self.models if model.answers_to(name)), None)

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
        return model_of(loaded.llm).store if loaded else None

    def is_cached(self, namespace: str) -> bool:
        """Return whether anything is stored for the loaded model in this namespace."""
        if self._loaded is None:
            return False
        model = model_of(self._loaded.llm)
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
            loaded.llm.close()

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

    def _switch_to(self, model: ServedModel) -> Loaded:
        self.close()
        try:
            with logged_errors() as reason:
                self._loaded = _load(model, self.settings)
        except LlamaKVError as error:
            if isinstance(error, ProjectorError) and model._files and model._files.projector:
                warn_of_unusable_projector(error)
                model.clip_model_path = model.chat_format = None
                return self._switch_to(model)
            raise UnavailableError(str(error)) from error
        except Exception as error:  # The stock loader asserts, imports, downloads and reads files.
            raise UnavailableError(load_failure(model.model, error, reason)) from error
        return self._loaded


def _load_llama(served: ServedModel, context_tokens: int) -> Llama:
    """Load with llama-cpp-python's own loader, which gives every key of a config file its stock meaning."""
    changes = {"chat_template_kwargs": None, "logits_all": False, "draft_model": None, "embedding": False}
    with tolerating_bad_templates():
        plain = LlamaProxy.load_llama_from_model_settings(served.model_copy(update=changes | {"n_ctx": context_tokens}))
    # That loader may download the model, so its own YaRN settings cannot be read beforehand.
    yarn = {name: value for name, value in overridden_yarn(plain).items() if name not in served.model_fields_set}
    if not yarn:
        return plain
    plain.close()
    return _load_llama(served.model_copy(update=yarn), context_tokens)


def _load(served: ServedModel, settings: LoadSettings) -> Loaded:
    uses_own_context = (served.chat_format or "").startswith(_FORMATS_WITH_OWN_HANDLER)
    plain = _load_llama(served, served.n_ctx if uses_own_context else NO_CONTEXT)
    try:
        # The stock check compares a null pointer with None, and so lets a failed load through.
        if served.lora_path and not plain._lora_adapter:
            raise LlamaKVError(
                f"lora_path {served.lora_path} is not a LoRA adapter for this model; give one made for it"
            )
        size = ContextSize(served.n_ctx, served.n_batch, served.n_ubatch, settings.full_window)
        llm = wrap_with(plain, settings.cache, size)
        if served.clip_model_path and llm.chat_handler is None:
            raise LlamaKVError(f"chat_format {served.chat_format} would ignore the projector; use mtmd")
        use_models_own_defaults(llm, served._files, chosen=served.model_dump(exclude_unset=True, exclude_none=True))
        model_of(llm).alias = served.name
        variables = {**settings.template.variables, **(served.chat_template_kwargs or {})}
        template = checked_template_settings(replace(settings.template, variables=variables))
        if adapters := with_own_adapters(served._files, settings.adapters):
            llm.kv.set_adapters(adapters)
        model_of(llm).projector()  # A projector of another model fails now, not at every request.
        responder = Responder(llm, settings.parallel, template)
        embedder = None
        if served.embedding:
            embedder = Embedder(model_of(llm), served.pooling or own_pooling(model_of(llm)) or settings.usual_pooling)
        elif not uses_own_context and model_of(llm).family:
            check_template(model_of(llm), template)
            responder.start()
    except BaseException:
        plain.close()
        raise
    return Loaded(served, llm, responder, embedder)
