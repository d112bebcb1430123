"""Loads a `Model`, for every command and for a Python program that gives a model's path or name."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import llama_cpp
from llama_cpp import Llama
from llama_cpp.llama_chat_format import MTMDChatHandler, get_chat_completion_handler

from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.errors import LlamaKVError, ProjectorError
from llamakv.files import StrPath
from llamakv.hub import check_gguf, locate
from llamakv.hub.local import ModelFiles
from llamakv.hub.ollama import OTHER_COPY_ADVICE
from llamakv.hub.resolve import with_model_named
from llamakv.llamacpp.context import MAX_SCORED_TOKENS, MIN_STEP_TOKENS, sequences_for
from llamakv.llamacpp.fit import SPLIT_MODES, experts_on_cpu, fit
from llamakv.llamacpp.handle import has_lora
from llamakv.llamacpp.log import LoggedErrors, logged_errors, spell_out_control_characters
from llamakv.llamacpp.metadata import ModelHeader, ggml_type, overridden_yarn, read_header
from llamakv.llamacpp.sampling import penalty_tokens_in
from llamakv.llamacpp.stock import chat_handler_of, tolerating_bad_templates
from llamakv.model import LoadInfo, Model
from llamakv.process import usable_cores
from llamakv.prompt.template import check_template, checked_template_settings
from llamakv.settings import MOST_CONTEXT_TOKENS, CacheSettings, Modelfile, ModelSettings

if TYPE_CHECKING:
    from llama_cpp.server.settings import ModelSettings as ConfigEntry

DEFAULT_CONTEXT_TOKENS = 8192
_FLASH_ATTENTION_TYPES = {
    None: llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
# The `Llama` gets the smallest context there is, since engines make their own, and the KV should be held only once.
_NO_CONTEXT = 1
# These chat handlers decode in the `Llama`'s own context, so there it has the real size.
_FORMATS_WITH_OWN_HANDLER = ("functionary", "chatml-function-calling")
_UNQUANTIZED_TYPES = ("f32", "f16", "bf16")


def load_model(
    settings: ModelSettings,
    cache: CacheSettings,
    *,
    parallel: int = 1,
    files: ModelFiles | None = None,
    alias: str | None = None,
    config_entry: "ConfigEntry | None" = None,
    needs_chat_template: bool = True,
    owns_log: bool = True,
) -> Model:
    """Find, download or convert a model, and load it. Whatever is wrong with it raises `LlamaKVError` now.

    Args:
        parallel: How many requests its engine will run at once, which counts towards the memory that must be free.
            A batch counts one more, for the slot that keeps what its rows share.
        files: What `find_files` returned, if the caller has needed that already.
        alias: What responses call the model.
        config_entry: The model's entry in a config file of llama-cpp-python's server. It takes the place of the flags
            that describe a `Llama`, such as `-c` and `-ngl`.
        needs_chat_template: False for a model that may serve only embeddings.
        owns_log: False inside a user's program, whose own callback for llama.cpp's log must stay.
    """
    if owns_log:
        spell_out_control_characters()
    checked_template_settings(settings.template)
    files = files or find_files(settings)
    with ExitStack() as on_failure:
        llm, loaded = _new_llama(settings, files, parallel, alias, config_entry)
        on_failure.callback(llm.close)
        model = Model(llm, replace(cache, exact=settings.exact), loaded, modelfile=files.modelfile, name=files.name)
        check_projector(model, settings, files)
        adapters: dict[StrPath, float] = dict([*((path, 1.0) for path in files.adapters), *settings.adapters.items()])
        if adapters:
            model.set_adapters(adapters)
        if needs_chat_template and model.family:
            check_template(model, settings.template)
        on_failure.pop_all()
    return model


def check_projector(model: Model, settings: ModelSettings, files: ModelFiles) -> None:
    """Load the projector, so that one of another model fails now, and not at every request."""
    try:
        model.projector()
    except ProjectorError as error:
        if settings.projector or not files.projector:
            raise
        # Nobody asked for the projector that came with the model, so it must not stop work on text.
        cause = str(error).rpartition(";")[0]
        logging.getLogger("llamakv").warning("going on without images: %s; --no-mmproj skips it", cause)
        model.llm.chat_handler = None
        model.llm.chat_format = None


def check_lora_path(llm: Llama) -> None:
    """Raise if a new `Llama` could not load its `lora_path`. It does not notice, and would crash at its first step."""
    if llm.lora_path and not has_lora(llm):
        raise LlamaKVError(f"lora_path {llm.lora_path} is not a LoRA adapter for this model; give one made for it")


def settings_for(name: StrPath, n_ctx: int | None, exact: bool) -> ModelSettings:
    """Return the settings for a model that a Python program has named, after checking its arguments."""
    if n_ctx is not None and not (isinstance(n_ctx, Integral) and 0 <= n_ctx <= MOST_CONTEXT_TOKENS):
        raise LlamaKVError(
            f"n_ctx is {n_ctx!r}; give a whole number up to {MOST_CONTEXT_TOKENS:,}, or 0 for the model's"
        )
    if not os.fspath(name):
        raise LlamaKVError("the model's name is empty; give a .gguf file, or a name that `llamakv models` lists")
    return with_model_named(ModelSettings(context_tokens=n_ctx, exact=exact), os.fspath(name))


def find_files(settings: ModelSettings) -> ModelFiles:
    """Return a model's files, downloaded or converted if need be. Local files are checked before any download."""
    for adapter in settings.adapters:
        check_gguf(Path(adapter), "adapter")
    if settings.projector is None:
        return locate(settings)
    projector = check_gguf(settings.projector, "projector")
    return replace(locate(settings), projector=projector)


class LlamaPlan(NamedTuple):
    """How to make a `Llama` that fits the free memory."""

    arguments: dict[str, Any]
    """The arguments of `Llama`, but for the model's path."""
    cpu_expert_layers: int
    """The argument of `experts_on_cpu`, inside which the `Llama` must be made."""


def plan_llama(settings: ModelSettings, files: ModelFiles, parallel: int) -> LlamaPlan:
    """Choose where a model's layers go, the size of its context, and the other defaults of the commands.

    A flag wins over the Modelfile, and that wins over our default.
    """
    if settings.value_type not in _UNQUANTIZED_TYPES:
        problem = f"-ctv {settings.value_type} needs flash attention"
        if settings.flash_attention is False:
            raise LlamaKVError(f"{problem}; drop `-fa off` or use -ctv f16")
        if settings.exact:
            raise LlamaKVError(f"{problem}, which --exact turns off; use -ctv f16")
    header, modelfile = _header_of(files), files.modelfile
    if settings.gpu_layers is None:
        settings = replace(settings, gpu_layers=modelfile.gpu_layers)
    if settings.flash_attention is None and (settings.exact or not header.supports_flash_attention):
        settings = replace(settings, flash_attention=False)
    context = _planned_context(settings, modelfile, header, parallel)
    companions = [*files.adapters, *map(Path, settings.adapters)]
    if files.projector and settings.offloads_projector:
        companions.append(files.projector)
    placement = fit(
        files.weights,
        settings,
        context,
        other_bytes=sum(path.stat().st_size for path in companions),
        may_shrink=settings.context_tokens is None and not modelfile.context_tokens,
    )
    handler = None
    if files.projector:
        uses_gpu = settings.offloads_projector and settings.gpu_layers != 0
        handler = MTMDChatHandler(str(files.projector), verbose=False, use_gpu=uses_gpu)
    cores = usable_cores()
    # A Modelfile may have been written for a larger machine.
    threads = settings.threads or min(modelfile.threads or 0, cores)
    arguments = {
        "n_gpu_layers": placement.gpu_layers,
        "split_mode": SPLIT_MODES[settings.split_mode] if placement.gpu_layers else SPLIT_MODES["layer"],
        "main_gpu": settings.main_gpu,
        "tensor_split": list(placement.tensor_split) if placement.tensor_split else None,
        "n_ctx": placement.context_tokens,
        # Generation gains nothing from hyperthreads, so a large machine uses half its cores for that.
        "n_threads": threads or min(cores, max(4, cores // 2)),
        "n_threads_batch": threads or cores,
        "flash_attn": settings.flash_attention is not False and placement.supports_flash_attention,
        "type_k": context.type_k,
        "type_v": context.type_v,
        "swa_full": context.swa_full,
        "chat_handler": handler,
        "verbose": False,
    }
    return LlamaPlan(arguments | header.yarn_arguments, placement.cpu_expert_layers)


def _llama_from_flags(settings: ModelSettings, files: ModelFiles, parallel: int) -> tuple[Llama, int]:
    """Make a `Llama` that has no context to speak of, and return it with the size of context that its engines get."""
    plan = plan_llama(settings, files, parallel)
    with experts_on_cpu(plan.cpu_expert_layers):
        # Even the smallest context has a whole recurrent state, which should not take a GPU's memory.
        arguments: dict[str, Any] = plan.arguments | {"n_ctx": _NO_CONTEXT, "offload_kqv": False}
        llm = Llama(str(files.weights), **arguments)
    llm.context_params.offload_kqv = True
    return llm, plan.arguments["n_ctx"]


def _header_of(files: ModelFiles) -> ModelHeader:
    try:
        return read_header(files.weights)
    except LlamaKVError as error:
        if not files.name:
            raise
        # A file with a tensor type of Ollama's own looks damaged, and another pull would bring the same one.
        raise LlamaKVError(f"{files.name}: {str(error).rpartition(';')[0]}; {OTHER_COPY_ADVICE}") from error


def planned_context_tokens(asked: int | None, modelfile: Modelfile, trained: int) -> int:
    """Return a context's size before it is fitted to the memory. `asked` is -c, and 0 there means the trained size."""
    usual = modelfile.context_tokens or DEFAULT_CONTEXT_TOKENS
    return min(usual, trained or usual) if asked is None else asked or trained


def _planned_context(
    settings: ModelSettings, modelfile: Modelfile, header: ModelHeader, parallel: int
) -> llama_cpp.llama_context_params:
    """Return the parameters of an engine's context, as far as they decide how much memory it takes."""
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_ctx = planned_context_tokens(settings.context_tokens, modelfile, header.trained_context)
    step_tokens = max(MIN_STEP_TOKENS, min(settings.batch_tokens, settings.micro_batch_tokens))
    params.n_batch = params.n_ubatch = max(1, min(params.n_ctx, step_tokens))
    # The family is not known yet. All but a purely recurrent one have a spare sequence, as a dense one does.
    sequences = sequences_for(1 if settings.exact else parallel, MemoryFamily("dense"))
    params.n_seq_max = max(1, min(sequences, params.n_ubatch // 2, llama_cpp.llama_max_parallel_sequences()))
    params.kv_unified = True
    params.n_outputs_max = min(params.n_batch, params.n_seq_max + MAX_SCORED_TOKENS)
    params.type_k = ggml_type(settings.key_type)
    params.type_v = ggml_type(settings.value_type)
    params.swa_full = settings.full_window or settings.exact
    params.flash_attn_type = _FLASH_ATTENTION_TYPES[settings.flash_attention]
    return params


def load_failure(files: ModelFiles, error: Exception, reason: LoggedErrors) -> str:
    """Return the message for a failed load. `error` never says why, so the cause comes from llama.cpp's log."""
    summary = str(error).partition("\n")[0]
    if reason.is_unsupported:
        fix = OTHER_COPY_ADVICE if files.name else "upgrade llama-cpp-python, or choose another model"
    elif "split buffers" in str(reason) or "SPLIT_MODE" in str(reason):
        fix = "use -sm layer"
    elif "llama_context" in summary:
        fix = "try a smaller -c or -ngl, or other -ctk and -ctv"
    elif "alloc" in str(reason):
        fix = "try a smaller model or -ngl"
    elif "file bounds" in str(reason):
        fix = "download it again"
    else:
        fix = OTHER_COPY_ADVICE if files.name else "check its file and settings, or try another GGUF of it"
    return f"cannot load {files.name or files.weights}{str(reason) or f' ({summary})'}; {fix}"


@contextmanager
def explaining_failure(files: ModelFiles) -> Iterator[None]:
    """Return a context manager to make a `Llama` in. Whatever goes wrong there becomes a `LlamaKVError`."""
    try:
        with logged_errors() as reason, tolerating_bad_templates():
            yield
    except LlamaKVError:
        raise
    except Exception as error:  # The config file's loader also asserts, imports, downloads and reads files.
        raise LlamaKVError(load_failure(files, error, reason)) from error


def _new_llama(
    settings: ModelSettings, files: ModelFiles, parallel: int, alias: str | None, entry: "ConfigEntry | None"
) -> tuple[Llama, LoadInfo]:
    with explaining_failure(files):
        if entry:
            llm, sizes = _llama_from_config(entry), (entry.n_ctx, entry.n_batch, entry.n_ubatch)
        else:
            llm, tokens = _llama_from_flags(settings, files, parallel)
            sizes = (tokens, settings.batch_tokens, settings.micro_batch_tokens)
    context_tokens = sizes[0] or llama_cpp.llama_model_n_ctx_train(llm.model)
    chosen = entry.model_dump(exclude_unset=True, exclude_none=True) if entry else {}
    use_models_own_defaults(llm, files.modelfile, context_tokens, chosen)
    full_window = settings.full_window or settings.exact
    return llm, LoadInfo(context_tokens, *sizes[1:], full_window, alias)


def _llama_from_config(entry: "ConfigEntry") -> Llama:
    """Make a `Llama` with llama-cpp-python's own code, which gives every key of a config file its stock meaning."""
    from llama_cpp.server.model import LlamaProxy

    # Engines do these things in their own contexts.
    changes = {"chat_template_kwargs": None, "logits_all": False, "draft_model": None, "embedding": False}
    has_own_handler = (entry.chat_format or "").startswith(_FORMATS_WITH_OWN_HANDLER)
    context = {} if has_own_handler else {"n_ctx": _NO_CONTEXT}
    llm = LlamaProxy.load_llama_from_model_settings(entry.model_copy(update=changes | context))
    with ExitStack() as unwanted:
        unwanted.callback(llm.close)
        check_lora_path(llm)
        if entry.clip_model_path and llm.chat_handler is None:
            raise LlamaKVError(f"chat_format {entry.chat_format} would ignore the projector; use mtmd")
        chat_handler_of(llm)  # This raises for a `chat_format` that does not exist.
        # That code may download the model, so its own YaRN settings cannot be read beforehand.
        yarn = {name: value for name, value in overridden_yarn(llm).items() if name not in entry.model_fields_set}
        if not yarn:
            unwanted.pop_all()
            return llm
    return _llama_from_config(entry.model_copy(update=yarn))


def use_models_own_defaults(llm: Llama, modelfile: Modelfile, context_tokens: int, chosen: Collection[str]) -> None:
    """Replace the fallbacks of `Llama` with what the GGUF and the Modelfile say.

    `chosen` names the arguments of `Llama` that the user gave, which stay as they are.
    """
    if llm.chat_format == "llama-2" and llm.chat_handler is None:
        if "chat_format" in chosen:
            llm.chat_handler = get_chat_completion_handler(llm.chat_format)
        else:
            llm.chat_format = None
    penalty_tokens = penalty_tokens_in(llm.metadata) if modelfile.penalty_tokens is None else modelfile.penalty_tokens
    if penalty_tokens is not None and "last_n_tokens_size" not in chosen:
        most = max(context_tokens, llama_cpp.llama_model_n_ctx_train(llm.model))
        llm.last_n_tokens_size = most if penalty_tokens < 0 else min(penalty_tokens, most)
