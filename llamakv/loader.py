"""Loading and wrapping the model that the command line's flags describe."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import Llama
from llama_cpp.llama_chat_format import MTMDChatHandler, get_chat_completion_handler

from llamakv.errors import LlamaKVError, ProjectorError
from llamakv.files import StrPath
from llamakv.hub import check_gguf, locate
from llamakv.hub.local import ModelFiles
from llamakv.llamacpp.log import LoggedErrors, logged_errors, spell_out_control_characters
from llamakv.llamacpp.metadata import ggml_type, read_header
from llamakv.llamacpp.prompts import tolerating_bad_templates
from llamakv.llamacpp.sampling import penalty_tokens_in
from llamakv.model import ContextSize
from llamakv.prompt.template import check_template, checked_template_settings
from llamakv.settings import CacheSettings, Modelfile, ModelSettings
from llamakv.wrapper.llama import CachedLlama, model_of, wrap_with

DEFAULT_CONTEXT_TOKENS = 8192
NO_CONTEXT = 1
"""The `n_ctx` of a `Llama` whose work an engine does, so that the KV is not held twice."""
_UNQUANTIZED_TYPES = ("f32", "f16", "bf16")


def _default_threads() -> int:
    """Generation gains nothing from hyperthreads, so a large machine gets half its cores."""
    cores = _usable_cores()
    return cores if cores <= 4 else max(4, cores // 2)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def llama_arguments(model: ModelSettings, files: ModelFiles) -> dict[str, Any]:
    """The arguments of `Llama` for these settings, without the adapters and the projector."""
    if model.flash_attention is False and model.value_type not in _UNQUANTIZED_TYPES:
        raise LlamaKVError(f"-ctv {model.value_type} needs flash attention; drop `-fa off` or use -ctv f16")
    if model.exact and model.value_type not in _UNQUANTIZED_TYPES:
        raise LlamaKVError(f"-ctv {model.value_type} needs flash attention, which --exact turns off; use -ctv f16")
    header, modelfile = read_header(files.weights), files.modelfile
    default_context = modelfile.context_tokens or DEFAULT_CONTEXT_TOKENS
    default_context = min(default_context, header.trained_context or default_context)
    gpu_layers = 0
    if llama_cpp.llama_supports_gpu_offload():
        gpu_layers = -1 if modelfile.gpu_layers is None else modelfile.gpu_layers
    # A Modelfile may have been written for a larger machine.
    threads = model.threads or min(modelfile.threads or 0, _usable_cores())
    return {
        "model_path": str(files.weights),
        "n_ctx": default_context if model.context_tokens is None else model.context_tokens or header.trained_context,
        "n_gpu_layers": gpu_layers if model.gpu_layers is None else model.gpu_layers,
        "n_threads": threads or _default_threads(),
        "n_threads_batch": threads or _usable_cores(),
        "flash_attn": header.supports_flash_attention and not model.exact
        if model.flash_attention is None
        else model.flash_attention,
        "type_k": ggml_type(model.key_type),
        "type_v": ggml_type(model.value_type),
        "verbose": False,
        **header.yarn_arguments,
    }


def load_failure(name: str, error: Exception, reason: LoggedErrors) -> str:
    """The line for an `error` from making a `Llama`, whose own text never says why."""
    summary = str(error).partition("\n")[0]
    if reason.is_unsupported:
        fix = "upgrade llama-cpp-python, or choose another model"
    elif "llama_context" in summary:
        fix = "try a smaller -c or -ngl, or other -ctk and -ctv"
    elif "alloc" in str(reason):
        fix = "try a smaller model or -ngl"
    elif "file bounds" in str(reason):
        fix = "download it again"
    else:
        fix = "check its file and settings, or try another GGUF of it"
    return f"cannot load {name}{str(reason) or f' ({summary})'}; {fix}"


def with_own_adapters(files: ModelFiles | None, adapters: Mapping[str, float]) -> dict[StrPath, float]:
    return dict([*((path, 1.0) for path in (files.adapters if files else ())), *adapters.items()])


def use_models_own_defaults(llm: CachedLlama, files: ModelFiles | None, chosen: Collection[str] = ()) -> None:
    """Replace the fallbacks of `Llama` with what the GGUF and the Modelfile say.

    `chosen` names the arguments of `Llama` that the user gave, which stay as they are.
    """
    model, modelfile = model_of(llm), files.modelfile if files else Modelfile()
    if files and files.name:
        model.rename(files.name)
    model.use_modelfile(modelfile)
    if llm.chat_format == "llama-2" and llm.chat_handler is None:
        if "chat_format" in chosen:
            llm.chat_handler = get_chat_completion_handler(llm.chat_format)
        else:
            llm.chat_format = None
    penalty_tokens = penalty_tokens_in(llm.metadata) if modelfile.penalty_tokens is None else modelfile.penalty_tokens
    if penalty_tokens is not None and "last_n_tokens_size" not in chosen:
        most = max(model.context_tokens, llama_cpp.llama_model_n_ctx_train(llm.model))
        llm.last_n_tokens_size = most if penalty_tokens < 0 else min(penalty_tokens, most)


def warn_of_unusable_projector(error: ProjectorError) -> None:
    """Nobody asked for a projector that came with the model, so one that fails must not stop work on text."""
    cause = str(error).rpartition(";")[0]
    logging.getLogger("llamakv").warning("going on without images: %s; --no-mmproj skips it", cause)


def load_model(model: ModelSettings, cache: CacheSettings, *, for_engine: bool = True) -> CachedLlama:
    spell_out_control_characters()
    checked_template_settings(model.template)
    for adapter in model.adapters:
        check_gguf(Path(adapter), "adapter")
    given_projector = model.projector and check_gguf(model.projector, "projector")
    files = locate(model)
    try:
        return _load(model, files, given_projector or files.projector, cache, for_engine)
    except ProjectorError as error:
        if given_projector:
            raise
        warn_of_unusable_projector(error)
    return _load(model, files, None, cache, for_engine)


def _load(
    model: ModelSettings, files: ModelFiles, projector: Path | None, cache: CacheSettings, for_engine: bool
) -> CachedLlama:
    handler = MTMDChatHandler(str(projector), verbose=False) if projector else None
    arguments = llama_arguments(model, files)
    size = ContextSize(arguments["n_ctx"], full_window=model.full_window) if for_engine else None
    arguments |= {"n_ctx": NO_CONTEXT} if for_engine else {}
    try:
        with logged_errors() as reason, tolerating_bad_templates():
            plain = Llama(**arguments, swa_full=model.full_window or model.exact, chat_handler=handler)
    except ValueError as error:
        raise LlamaKVError(load_failure(files.name or str(files.weights), error, reason)) from error
    llm = wrap_with(plain, replace(cache, exact=model.exact), size)
    use_models_own_defaults(llm, files)
    model_of(llm).template = model_of(llm).engine_template = model.template
    try:
        llm.kv.set_adapters(with_own_adapters(files, model.adapters))
        model_of(llm).projector()
        check_template(model_of(llm), model.template)
    except BaseException:
        llm.close()
        raise
    return llm
