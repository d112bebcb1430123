"""The server's models, of which one is loaded at a time."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from llama_cpp.server.model import LlamaProxy

from llamakv.conversation.choosing import checked
from llamakv.engine.responder import Responder
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.llama.model import ContextSize
from llamakv.loading import NO_CONTEXT
from llamakv.server.config import ServedModel
from llamakv.settings import CacheSettings, TemplateSettings
from llamakv.wrapper.llama import model_of, wrap_with

_FORMATS_WITH_OWN_HANDLER = ("functionary", "chatml-function-calling")


@dataclass(frozen=True)
class LoadSettings:
    """What the command line says of every model."""

    cache: CacheSettings
    adapters: Mapping[str, float]
    parallel: int
    full_window: bool
    template: TemplateSettings


class ModelPool:
    def __init__(self, models: Sequence[ServedModel], settings: LoadSettings) -> None:
        self.models = models
        self._settings = settings
        self._loaded: tuple[ServedModel, Responder] | None = None
        self._users = 0
        self._turn = asyncio.Lock()
        self._is_unused = asyncio.Event()
        self._switch_to(models[0])

    def named(self, name: str | None) -> ServedModel:
        return next((model for model in self.models if model.model_alias == name), self.models[0])

    @asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[Responder]:
        """A switch waits for the loaded model's requests to end, and later requests wait for the switch."""
        model = self.named(name)
        async with self._turn:
            if self._loaded and self._loaded[0] is model:
                responder = self._loaded[1]
            else:
                while self._users:
                    self._is_unused.clear()
                    await self._is_unused.wait()
                responder = await self._switch_in_thread(model)
            self._users += 1
        try:
            yield responder
        finally:
            self._users -= 1
            self._is_unused.set()

    def close(self) -> None:
        """This writes the model's cache to disk."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded[1].llm.close()

    async def _switch_in_thread(self, model: ServedModel) -> Responder:
        switch = asyncio.ensure_future(asyncio.to_thread(self._switch_to, model))
        try:
            return await asyncio.shield(switch)
        finally:
            # The load goes on if its client leaves, and nobody else may start one meanwhile.
            await asyncio.gather(switch, return_exceptions=True)

    def _switch_to(self, model: ServedModel) -> Responder:
        self.close()
        try:
            self._loaded = model, _load(model, self._settings)
        except LlamaKVError as error:
            raise UnavailableError(str(error)) from error
        except Exception as error:  # The stock loader asserts, imports, downloads and reads files.
            reason = str(error).partition("\n")[0]
            fix = "try a smaller context or fewer GPU layers" if "llama_context" in reason else "check its files"
            raise UnavailableError(f"cannot load {model.model} ({reason}); {fix}, and check its settings") from error
        return self._loaded[1]


def _load(served: ServedModel, settings: LoadSettings) -> Responder:
    """The stock loader gives every key of a config file its stock meaning."""
    uses_own_context = served.embedding or (served.chat_format or "").startswith(_FORMATS_WITH_OWN_HANDLER)
    changes = {"chat_template_kwargs": None, "logits_all": False, "draft_model": None}
    plain = LlamaProxy.load_llama_from_model_settings(
        served.model_copy(update=changes | {"n_ctx": served.n_ctx if uses_own_context else NO_CONTEXT})
    )
    try:
        size = ContextSize(served.n_ctx, served.n_batch, served.n_ubatch, settings.full_window)
        llm = wrap_with(plain, settings.cache, size)
        variables = {**settings.template.variables, **(served.chat_template_kwargs or {})}
        template = checked(replace(settings.template, variables=variables))
        if served.clip_model_path and llm.chat_handler is None:
            raise LlamaKVError(f"chat_format {served.chat_format} would ignore the projector; use mtmd")
        if settings.adapters:
            llm.kv.set_adapters(dict(settings.adapters.items()))
        model_of(llm).projector()  # A projector of another model fails now, not at every request.
        responder = Responder(llm, settings.parallel, template)
        if not uses_own_context and model_of(llm).family:
            responder.start()
    except BaseException:
        plain.close()
        raise
    return responder
