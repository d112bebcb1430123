"""Lists the models that a server offers: those of a config file, the one of the flags, or all on this machine."""

import logging
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path

from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.hub import ollama
from llamakv.hub.inventory import FoundModel, models_on_this_machine
from llamakv.hub.local import ModelFiles, check_gguf
from llamakv.llamacpp.summary import ModelSummary, summarize
from llamakv.llamacpp.trial import load_problems
from llamakv.loader import find_files, planned_context_tokens
from llamakv.server.config import ConfigEntry, ServerConfig, ServerFlags
from llamakv.settings import ModelSettings, Pooling

# The server has a cache and speculative decoding of its own, and `logprobs` always work.
_IGNORED_KEYS = ("cache", "cache_type", "cache_size", "draft_model", "logits_all")
# llama.cpp's numbers for pooling by the mean, the first token and the last. The next number is a reranker's.
_EMBEDDING_POOLINGS = (1, 2, 3)
_log = logging.getLogger("llamakv")


@dataclass
class ServedModel:
    """A model that clients can ask for, and all that `load_model` needs to load it."""

    name: str
    """What clients call the model. This is never a path, which would tell them about the machine."""
    settings: ModelSettings
    files: ModelFiles
    summary: ModelSummary
    takes_images: bool
    embeds: bool
    pooling: Pooling | None
    config_entry: ConfigEntry | None = None
    path_name: str | None = None
    """The path as the config file gives it, to which a model with no alias also answers."""
    context_tokens: int | None = field(init=False)
    """The size of the model's context. Until its first load, which may shrink it to fit, this is the planned size."""

    def __post_init__(self) -> None:
        trained = self.summary.count("context_length")
        asked = self.config_entry.n_ctx if self.config_entry else self.settings.context_tokens
        self.context_tokens = planned_context_tokens(asked, self.files.modelfile, trained) or None


def is_embedder(summary: ModelSummary) -> bool:
    """Return whether a model was trained to give embeddings."""
    return summary.count("pooling_type") in _EMBEDDING_POOLINGS


def name_key(name: str) -> str:
    """Return what is equal for all spellings of a model's name. As in Ollama, case and `:latest` do not count."""
    return ollama.short_name(name).lower()


def models_from_flags(settings: ModelSettings, flags: ServerFlags) -> list[ServedModel]:
    """Return the model that the flags name, downloaded or converted if need be, and with --all, those found here."""
    if not flags.serves_all:
        return [_served(settings, find_files(settings), flags)]
    if not settings.is_chosen and (settings.adapters or settings.projector or settings.template.source is not None):
        raise LlamaKVError("--lora, --mmproj and --chat-template-file are for one model; name it with -m, beside --all")
    models = [_served(settings, find_files(settings), flags)] if settings.is_chosen else []
    chosen = {_source_of(model.files) for model in models}
    found = [each.files for each in _loadable_models() if _source_of(each.files) not in chosen]
    # Ollama's models come by their names, so a file with such a name is the one to get another.
    taken = {model.name for model in models} | {files.name for files in found if files.name}
    for files in found:
        model = _found_model(settings, files, flags)
        # llama.cpp needs this key of every model, and a request for such a file would unload the one that works.
        if not model.summary.count("context_length"):
            _log.warning("leaving out %s, which is damaged or is no language model", printable(str(files.weights)))
            continue
        if not files.name or any(name_key(files.name) == name_key(each.name) for each in models):
            model.name = _free_name(model.name, taken)
        taken.add(model.name)
        models.append(model)
    if not models:
        raise LlamaKVError("--all found no model on this machine; get one with -hf REPO, or name a file with -m")
    return models


def _source_of(files: ModelFiles) -> tuple[Path, str | None]:
    return files.weights.resolve(), files.name


def _loadable_models() -> list[FoundModel]:
    """Return the models on this machine, and warn of those of Ollama's that are left out."""
    found = models_on_this_machine()
    problems = load_problems(each.files.weights for each in found if each.files.name)
    for files in (each.files for each in found if each.files.weights in problems):
        warning = f"leaving out {files.name}, since {problems[files.weights]}; {ollama.OTHER_COPY_ADVICE}"
        _log.warning("%s", printable(warning))
    return [each for each in found if each.files.weights not in problems]


def _found_model(settings: ModelSettings, files: ModelFiles, flags: ServerFlags) -> ServedModel:
    """Return a model that --all has found, with those of the flags that suit any model."""
    files = files if settings.finds_projector else replace(files, projector=None)
    summary = summarize(files.weights)
    trained, asked = summary.count("context_length"), settings.context_tokens
    own = replace(
        settings,
        # One -c is for models of all sizes, and past its trained context a model writes nonsense.
        context_tokens=min(asked, trained) if asked and trained else asked,
        adapters={},
        projector=None,
        template=replace(settings.template, source=None),
    )
    return _served(own, files, flags, summary)


def _served(
    settings: ModelSettings, files: ModelFiles, flags: ServerFlags, summary: ModelSummary | None = None
) -> ServedModel:
    if flags.max_tokens is not None:  # The flag -n wins over the Modelfile's limit.
        sampling = {name: value for name, value in files.modelfile.sampling.items() if name != "max_tokens"}
        files = replace(files, modelfile=replace(files.modelfile, sampling=sampling))
    name = files.name or files.weights.stem
    summary = summary or summarize(files.weights)
    embeds = flags.embeds or is_embedder(summary)
    return ServedModel(name, settings, files, summary, bool(files.projector), embeds, flags.pooling)


def models_from_config(config: ServerConfig, settings: ModelSettings) -> list[ServedModel]:
    """Return a config file's models. `settings` has the flags that apply to all of them.

    Their files are checked now, so that a bad one does not wait for its first request to fail.
    """
    taken = {entry.model_alias for entry in config.models if entry.model_alias}
    models = []
    for entry in config.models:
        name = entry.model_alias or _free_name(Path(entry.model).stem, taken)
        taken.add(name)
        path_name = None if entry.model_alias else entry.model
        _prepare_entry(entry, name)
        variables = {**settings.template.variables, **(entry.chat_template_kwargs or {})}
        own = replace(settings, template=replace(settings.template, variables=variables))
        files = ModelFiles(Path(entry.model))
        takes_images = bool(entry.clip_model_path)
        summary = summarize(files.weights)
        models.append(
            ServedModel(name, own, files, summary, takes_images, entry.embedding, entry.pooling, entry, path_name)
        )
    return models


def _free_name(stem: str, taken: set[str]) -> str:
    """Return `stem`, or if that is taken, the first free one of `stem-2`, `stem-3` and so on."""
    numbered = (f"{stem}-{number}" for number in count(2))
    keys = set(map(name_key, taken))
    return next(name for name in chain([stem], numbered) if name_key(name) not in keys)


def _prepare_entry(entry: ConfigEntry, name: str) -> None:
    """Check an entry's local files, make their paths absolute, and adjust the entry for the stock loader."""
    if entry.lora_path:
        entry.lora_path = str(check_gguf(Path(entry.lora_path), "adapter"))
    if entry.hf_model_repo_id is None:
        entry.model = str(check_gguf(Path(entry.model)))
        if entry.clip_model_path:
            entry.clip_model_path = str(check_gguf(Path(entry.clip_model_path), "projector"))
    if ignored := [key for key in _IGNORED_KEYS if key in entry.model_fields_set and getattr(entry, key)]:
        _log.warning("%s: ignoring `%s`, which llamakv does not need", name, "`, `".join(ignored))
    entry.cache = False
    if entry.clip_model_path and not entry.chat_format:
        # Without a format, the stock loader drops the projector and the model answers without seeing the image.
        entry.chat_format = "mtmd"
