"""`llamakv.Llama`, which takes the place of llama-cpp-python's class with one changed import."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import llama_cpp

from llamakv.files import StrPath
from llamakv.llamacpp.fit import SPLIT_MODES, experts_on_cpu
from llamakv.llamacpp.metadata import ggml_type
from llamakv.llamacpp.stock import Arguments
from llamakv.loader import (
    check_lora_path,
    check_projector,
    explaining_failure,
    find_files,
    plan_llama,
    settings_for,
    use_models_own_defaults,
)
from llamakv.model import Model
from llamakv.settings import KV_TYPES, CacheSettings, ModelSettings
from llamakv.wrapper.llama import CachedLlama, changed_settings, given_arguments, like
from llamakv.wrapper.runner import CallRunner

# The arguments of `Llama` that decide how much memory it takes, each with its field of `ModelSettings`.
_FIELDS = {
    "n_gpu_layers": "gpu_layers",
    "n_threads": "threads",
    "flash_attn": "flash_attention",
    "main_gpu": "main_gpu",
    "n_batch": "batch_tokens",
    "n_ubatch": "micro_batch_tokens",
}
# The defaults of a GGUF or a Modelfile that a plain completion has arguments for.
_SAMPLING_ARGUMENTS = frozenset(llama_cpp.Llama.create_completion.__annotations__)


class Llama(CachedLlama):
    """A `llama_cpp.Llama` that is cached from the start, and has the defaults of the `llamakv` commands.

    It fits the model and a context of 8,192 tokens to the free memory of any GPU, uses flash attention, and follows the
    settings in the GGUF. Its `create_chat_completion` gives `tool_calls` and `reasoning_content`.

    Args:
        model_path: A GGUF file, a name as `-m` takes it, or "hf:REPO[:QUANT]".
        cache_dir, ram_bytes, disk_bytes, read_only, namespace, results, drafts, exact, remote, remote_write: As for
            `wrap`.
        native_chat: False keeps llama-cpp-python's chat handlers.
        arguments: Those of `llama_cpp.Llama`. Each that is given wins over our default.
    """

    def __init__(
        self,
        model_path: StrPath,
        *,
        cache_dir: StrPath | None = None,
        ram_bytes: int | str | None = None,
        disk_bytes: int | str | None = None,
        read_only: bool | None = None,
        namespace: str | None = None,
        results: bool | None = None,
        drafts: bool | None = None,
        exact: bool | None = None,
        remote: StrPath | None = None,
        remote_write: bool | None = None,
        native_chat: bool = True,
        **arguments: Any,
    ) -> None:
        wrapping = {
            "cache_dir": cache_dir,
            "ram_bytes": ram_bytes,
            "disk_bytes": disk_bytes,
            "read_only": read_only,
            "namespace": namespace,
            "results": results,
            "drafts": drafts,
            "exact": exact,
            "remote": remote,
            "remote_write": remote_write,
        }
        cache = changed_settings(CacheSettings(), **wrapping)
        given = _completed({name: value for name, value in arguments.items() if value is not None})
        settings = _with_arguments(settings_for(model_path, given.get("n_ctx"), cache.exact), given)
        files = find_files(settings)
        with explaining_failure(files):
            plan = plan_llama(settings, files, parallel=1)
            with experts_on_cpu(plan.cpu_expert_layers):
                super(CachedLlama, self).__init__(str(files.weights), **plan.arguments | given)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            check_lora_path(self)
            use_models_own_defaults(self, files.modelfile, self.n_ctx(), given)
            model = Model(self, cache, modelfile=files.modelfile, name=files.name)
            self._llamakv = CallRunner(model)
            self._llamakv.has_native_chat = native_chat
            if "chat_handler" not in given:
                check_projector(model, settings, files)
            if files.adapters and "lora_path" not in given:
                self.kv.set_adapters(dict.fromkeys(files.adapters, 1.0))
            on_failure.pop_all()
        self._made_with = {"model_path": model_path, **wrapping, **given}
        self._as_loaded = {name: getattr(self, name) for name in ("chat_format", "chat_handler")}

    if not TYPE_CHECKING:  # Type checkers keep the wider signatures of `CachedLlama`.

        @like(CachedLlama.__call__)
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **self._with_usual_sampling(args, kwargs))

        @like(CachedLlama.create_completion)
        def create_completion(self, *args, **kwargs):
            return super().create_completion(*args, **self._with_usual_sampling(args, kwargs))

    def _with_usual_sampling(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """Return a completion's keyword arguments, with the model's own sampling settings where it gives none."""
        names = _SAMPLING_ARGUMENTS - given_arguments(llama_cpp.Llama.create_completion, args, kwargs).keys()
        return {name: value for name, value in self._llamakv.model.usual_sampling.items() if name in names} | kwargs

    def __getstate__(self) -> Arguments:
        """Return only what the program has chosen, so that a copy is fitted to the machine that it is loaded on."""
        changed = (name for name, value in self._as_loaded.items() if getattr(self, name) != value)
        return self._made_with | {name: getattr(self, name) for name in changed}


def _completed(given: Arguments) -> Arguments:
    """Return the arguments with those that they need in a context larger than a plain `Llama`'s 512 tokens."""
    if "draft_model" in given:
        # `Llama` then writes every token's logits, but makes room for them only if it is told to.
        given = given | {"logits_all": True}
    if given.get("embedding") and "n_batch" in given:
        # llama.cpp pools over one micro-batch, and aborts if an encoder's text is longer.
        given = {"n_ubatch": given["n_batch"]} | given
    return given


def _with_arguments(settings: ModelSettings, given: Arguments) -> ModelSettings:
    """Return the settings with those arguments of `Llama` that the fitting must know of."""
    changes = {field: given[name] for name, field in _FIELDS.items() if name in given}
    type_names = {ggml_type(name): name for name in KV_TYPES}
    mode_names = {number: name for name, number in SPLIT_MODES.items()}
    return replace(
        settings,
        key_type=type_names.get(given.get("type_k", -1), settings.key_type),
        value_type=type_names.get(given.get("type_v", -1), settings.value_type),
        split_mode=mode_names.get(given.get("split_mode", -1), settings.split_mode),
        adapters={given["lora_path"]: 1.0} if given.get("lora_path") else {},
        tensor_split=tuple(given.get("tensor_split", ())) or None,
        # A program may rewind the context by itself. Without the cells of an earlier window, the logits would be wrong.
        full_window=given.get("swa_full", True),
        finds_projector=not given.keys() & {"chat_handler", "chat_format"},
        **changes,
    )
