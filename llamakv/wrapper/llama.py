"""`wrap`, and the class that it gives a `Llama`.

What a wrapped `Llama` does around the stock `generate`, `create_chat_completion` and `embed`.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, cast

from llama_cpp import Llama
from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamakv.cache.values import MISSING
from llamakv.engine.replay import StoredResult
from llamakv.errors import ContextLengthError, LlamaKVError, UnavailableError
from llamakv.files import StrPath, absolute_path
from llamakv.llamacpp.handle import CLOSED, Logits, is_closed, keeps_all_logits
from llamakv.llamacpp.log import checked_step
from llamakv.llamacpp.prompts import check_length
from llamakv.llamacpp.sampling import CheckedSampler, Grammar, GuidedGrammar, apply_processors
from llamakv.llamacpp.stock import Arguments
from llamakv.llamacpp.vocabulary import WholeTokenizer
from llamakv.model import Model
from llamakv.settings import CacheSettings
from llamakv.units import parse_size
from llamakv.wrapper.chat import chat, with_valid_strings
from llamakv.wrapper.completion import complete, generate, with_usage_chunk
from llamakv.wrapper.kv import KVCache
from llamakv.wrapper.runner import CallRunner

if TYPE_CHECKING:
    from llamakv.wrapper.signatures import Signatures
else:
    # At run time the wrapped methods have the stock signatures. Type checkers read wider ones from a stub.
    Signatures = Llama

_Method = TypeVar("_Method", bound=Callable[..., Any])
_signature = functools.cache(inspect.signature)


def _like(stock: _Method) -> Callable[[Callable[..., Any]], _Method]:
    """Give an override the signature, types and documentation of the stock method."""
    return lambda override: cast(_Method, functools.wraps(stock)(override))


def arguments_for(stock: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Every argument of a call to a `Llama` method by name, defaults included."""
    bound = _signature(stock).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


class CachedLlama(Llama):
    """A `Llama` after `wrap`. It comes after any subclass in the method order, so overrides there keep working."""

    _llamakv: CallRunner

    @_like(Llama.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._llamakv = CallRunner(Model(self, CacheSettings()))

    @property
    def kv(self) -> KVCache:
        return KVCache(self, self._llamakv)

    @_like(Signatures.__call__)
    def __call__(self, *args: Any, stream_options: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        start = functools.partial(super().__call__, *args, **kwargs)
        return with_usage_chunk(self._llamakv, stream_options, start)

    @_like(Signatures.create_completion)
    def create_completion(self, *args: Any, stream_options: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        start = functools.partial(super().create_completion, *args, **kwargs)
        return with_usage_chunk(self._llamakv, stream_options, start)

    @_like(Llama._create_completion)
    def _create_completion(self, *args: Any, **kwargs: Any) -> Any:
        return complete(self._llamakv, arguments_for(Llama._create_completion, args, kwargs))

    @_like(Signatures.create_chat_completion)
    def create_chat_completion(self, *args: Any, stream_options: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        arguments = arguments_for(Llama.create_chat_completion, args, kwargs)
        stock, is_subclassed = super().create_chat_completion, type(self) is not CachedLlama
        start = functools.partial(chat, self._llamakv, arguments, stock, is_subclassed=is_subclassed)
        return with_usage_chunk(self._llamakv, stream_options, start)

    @_like(Llama.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return generate(self._llamakv, arguments_for(Llama.generate, args, kwargs), super().generate)

    @_like(Llama.eval)
    def eval(self, tokens: Any) -> None:
        self._llamakv.evaluate(tokens, super().eval)

    @_like(Llama.sample)
    def sample(self, *args: Any, **kwargs: Any) -> Any:
        runner, stock = self._llamakv, super().sample
        if runner.stepping:  # Generation has the turn and the logits already, and comes here for every token.
            return stock(*args, **kwargs)

        def sample() -> Any:
            runner.ensure_logits()
            return stock(*args, **kwargs)

        return runner.locked(sample)

    @_like(Llama._init_sampler)
    def _init_sampler(self, *args: Any, **kwargs: Any) -> Any:
        arguments = arguments_for(Llama._init_sampler, args, kwargs)
        grammar, processors, model = arguments["grammar"], arguments["logits_processor"], self._llamakv.model
        if len(model.vocabulary.suppressed_tokens):
            processors = [*(processors or ()), model.vocabulary.suppress]
        if grammar is None and processors is None:
            return super()._init_sampler(**arguments)
        guide = None
        if isinstance(grammar, GuidedGrammar):
            guide, grammar = grammar.guide, None
        elif grammar is not None:
            Grammar.of(grammar).check(model.vocabulary)
            grammar = with_valid_strings(grammar)

        def process(logits: Logits) -> None:
            apply_processors(processors or (), model.llm.input_ids[: model.llm.n_tokens], logits)

        arguments.update(grammar=grammar, logits_processor=None)
        return CheckedSampler(super()._init_sampler(**arguments), model.vocabulary, guide, process)

    @_like(Llama.set_seed)
    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        if not self._llamakv.stepping:
            self._llamakv.model.reseed(seed)

    @_like(Llama.tokenizer)
    def tokenizer(self) -> LlamaTokenizer:
        return WholeTokenizer(self)

    @_like(Llama.close)
    def close(self) -> None:
        if runner := getattr(self, "_llamakv", None):  # A Llama that failed to load has none.
            runner.close()  # First, since a chat handler frees its projector before our own callback runs.
        super().close()

    @_like(Llama.embed)
    def embed(self, *args: Any, **kwargs: Any) -> Any:
        arguments = arguments_for(Llama.embed, args, kwargs)
        return self._llamakv.between_calls(functools.partial(embed, self._llamakv, arguments, super().embed))

    @_like(Llama.reset)
    def reset(self) -> None:
        self._llamakv.between_calls(super().reset)

    @_like(Llama.save_state)
    def save_state(self) -> Any:
        self._complete_scores()
        return self._llamakv.without_draft(super().save_state)

    @_like(Llama.load_state)
    def load_state(self, state: Any) -> None:
        load = functools.partial(super().load_state, state)
        if live := self._llamakv.live:
            load = functools.partial(live.load, load)
        self._llamakv.between_calls(load)

    @property
    def eval_logits(self) -> Any:
        self._complete_scores()
        return super().eval_logits

    def _complete_scores(self) -> None:
        """Restored positions have no logits, so they are decoded again for whoever reads them all."""
        runner, live = self._llamakv, self._llamakv.live
        if live and keeps_all_logits(self) and live.scored < self.n_tokens and not runner.stepping:
            runner.between_calls(live.rescore)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        model = self._llamakv.model
        plain_class = vars(type(self)).get("_plain_class", Llama if type(self) is CachedLlama else type(self))
        is_swapped = model.adapters != model.identities.initial_adapters
        adapters = {adapter.path: adapter.scale for adapter in model.adapters} if is_swapped else None
        return _load_copy, (plain_class, self.__getstate__(), model.settings, adapters)  # type: ignore[no-untyped-call]


def _load_copy(
    plain_class: type[Llama], state: Any, settings: CacheSettings, adapters: dict[StrPath, float] | None
) -> CachedLlama:
    llm = plain_class.__new__(plain_class)
    llm.__setstate__(state)
    wrapped = wrap_with(llm, settings)
    if adapters is not None:
        wrapped.kv.set_adapters(adapters)
    return wrapped


@functools.cache
def _cached_class(plain_class: type[Llama]) -> type[CachedLlama]:
    if plain_class is Llama:
        return CachedLlama
    members = {"__module__": plain_class.__module__, "__doc__": plain_class.__doc__, "_plain_class": plain_class}
    return type(plain_class.__name__, (plain_class, CachedLlama), members)


def runner_of(llm: CachedLlama) -> CallRunner:
    return llm._llamakv


def model_of(llm: CachedLlama) -> Model:
    return llm._llamakv.model


def attach(model: Model) -> CachedLlama:
    """Turn the model's `Llama` into a `CachedLlama`, in place, unless it is one already."""
    llm = cast(CachedLlama, model.llm)
    if not isinstance(model.llm, CachedLlama):
        llm._llamakv = CallRunner(model)
        llm.__class__ = _cached_class(llm.__class__)  # type: ignore[arg-type]
    return llm


def wrap_with(llm: Llama, settings: CacheSettings) -> CachedLlama:
    if not isinstance(llm, Llama):
        raise LlamaKVError(f"cannot wrap a {type(llm).__name__}; give a llama_cpp.Llama (in LangChain, `.client`)")
    if is_closed(llm):
        raise UnavailableError(CLOSED)
    if llm.cache is not None:
        logging.getLogger("llamakv").warning("wrap() takes the place of this Llama's %s", type(llm.cache).__name__)
        llm.set_cache(None)
    if isinstance(llm, CachedLlama):
        runner_of(llm).reconfigure(settings)
        return llm
    return attach(Model(llm, settings))


def wrap(
    llm: Llama,
    cache_dir: StrPath | None = None,
    *,
    ram_bytes: int | str | None = None,
    disk_bytes: int | str | None = None,
    read_only: bool | None = None,
    namespace: str | None = None,
    results: bool | None = None,
    drafts: bool | None = None,
    exact: bool | None = None,
) -> CachedLlama:
    """Give `llm` a prefix cache, in place, and return it. Wrapping again changes only the settings that are given.

    Args:
        cache_dir: By default $LLAMAKV_CACHE_DIR, else the user's cache directory.
        ram_bytes: This process's RAM budget, such as "2GiB". 0 turns the tier off.
        disk_bytes: The directory's budget, which it keeps for later users. 0 turns the tier off for this model.
        read_only: Write nothing to the directory.
        namespace: Keeps entries apart from those of other namespaces, for example one for each user.
        results: Answer repeated deterministic requests and embeddings without decoding.
        drafts: Speed up replies that repeat earlier text. By default only `Engine` and `batch` do.
        exact: Give the same logits to the bit, cached or not. It is slower, and needs flash attention off.
    """
    if namespace is not None and not isinstance(namespace, str):
        raise LlamaKVError(f"namespace is {namespace!r}; give a string")
    given: dict[str, Any] = {
        "cache_dir": None if cache_dir is None else absolute_path(cache_dir),
        "ram_bytes": None if ram_bytes is None else parse_size(ram_bytes),
        "disk_bytes": None if disk_bytes is None else parse_size(disk_bytes),
        "read_only": read_only,
        "namespace": namespace,
        "results": results,
        "drafts": drafts,
        "exact": exact,
    }
    before = model_of(llm).settings if isinstance(llm, CachedLlama) else CacheSettings()
    return wrap_with(llm, replace(before, **{name: value for name, value in given.items() if value is not None}))


def embed(runner: CallRunner, arguments: Arguments, stock: Callable[..., Any]) -> Any:
    llm, is_private = runner.model.llm, runner.model.is_private
    texts = arguments["input"] if isinstance(arguments["input"], list | tuple) else [arguments["input"]]
    for text in (each for each in texts if isinstance(each, str) and not arguments["truncate"]):
        try:
            check_length(llm, text.encode(), llm.n_batch + 1)
        except ContextLengthError as error:  # In a plain `Llama`'s words.
            raise ValueError(f"Requested tokens ({error.prompt_tokens}) exceed batch size of {llm.n_batch}") from None
    settings = [llm.n_batch, llm.context_params.embeddings, llm.context_params.pooling_type]
    runner.model.identities.probe_once(llm)
    writer = runner.new_writer()
    stored = StoredResult.of(runner.model, arguments | {"embedding": settings}, runner.scope.identity)
    if stored and (result := stored.get(is_private=is_private)) is not MISSING:
        return result
    if runner.live and llm.context_params.embeddings:
        runner.forget_context()
    with checked_step():
        result = stock(**arguments)
    if stored and not is_private:
        stored.put(result, map(str, texts), writer)
    return result
