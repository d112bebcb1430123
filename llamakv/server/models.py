"""Loading the server's models, each wrapped."""

from collections.abc import Mapping

from llama_cpp import Llama
from llama_cpp.server.model import LlamaProxy
from llama_cpp.server.settings import ModelSettings

from llamakv.errors import LlamaKVError
from llamakv.server.errors import ServerError
from llamakv.settings import CacheSettings
from llamakv.wrapper.llama import CachedLlama, session_of, wrap_with

_TEMPLATE = "tokenizer.chat_template"


def _load_plain(settings: ModelSettings) -> Llama:
    if not (settings.clip_model_path and settings.chat_template_kwargs):
        return LlamaProxy.load_llama_from_model_settings(settings)
    # The stock loader would hide the multimodal handler in a closure, where the cache cannot follow it. The handlers
    # that use these variables read the template from the metadata at each call, so it can set them itself.
    llm = LlamaProxy.load_llama_from_model_settings(settings.model_copy(update={"chat_template_kwargs": None}))
    if _TEMPLATE in llm.metadata:
        variables = settings.chat_template_kwargs.items()
        preamble = "".join(f"{{% set {name} = {value!r} +%}}" for name, value in variables if name.isidentifier())
        llm.metadata[_TEMPLATE] = preamble + llm.metadata[_TEMPLATE]
    return llm


class CachingProxy(LlamaProxy):
    """Holds one model at a time. Switching closes the last one, which writes its cache to disk."""

    def __init__(self, models: list[ModelSettings], cache: CacheSettings, adapters: Mapping[str, float]) -> None:
        self._cache = cache
        self._adapters = adapters
        self._latest: CachedLlama | None = None
        super().__init__(models)

    def load_llama_from_model_settings(self, settings: ModelSettings) -> CachedLlama:  # type: ignore[override]
        self._latest = None
        try:
            self._latest = self._load(settings)
        except LlamaKVError as error:
            raise ServerError(str(error)) from error
        except Exception as error:  # The stock loader asserts, imports, downloads and reads files.
            reason = str(error).partition("\n")[0]
            fix = "try a smaller context or fewer GPU layers" if "llama_context" in reason else "check its files"
            raise ServerError(f"cannot load {settings.model} ({reason}); {fix}, and check its settings") from error
        return self._latest

    def _load(self, settings: ModelSettings) -> CachedLlama:
        plain = _load_plain(settings)
        try:
            llm = wrap_with(plain, self._cache)
            if settings.clip_model_path and llm.chat_handler is None:
                raise LlamaKVError(f"chat_format {settings.chat_format} would ignore the projector; use mtmd")
            if self._adapters:
                llm.kv.set_adapters(dict(self._adapters.items()))
            session_of(llm).projector()  # A projector of another model fails now, not at every request.
        except BaseException:
            plain.close()
            raise
        return llm

    def close(self) -> None:
        if self._latest is not None:
            self._latest.kv.flush()  # This also waits for a call that a forced exit left running.
            self._latest.close()
