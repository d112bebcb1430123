"""`wrap`, and `CachedLlama`, the class that it gives a `Llama`.

The overrides here are thin. They pass their work to `completion.py`, `chat.py` and the `Llama`'s `CallRunner`.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, cast

import numpy as np
from llama_cpp import Llama
from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamakv.cache.values import MISSING
from llamakv.engine.replay import StoredResult
from llamakv.errors import ContextLengthError, LlamaKVError, UnavailableError
from llamakv.files import StrPath, absolute_path
from llamakv.llamacpp.handle import CLOSED, Logits, can_close, is_closed, keeps_all_logits
from llamakv.llamacpp.log import checked_step
from llamakv.llamacpp.prompts import check_length
from llamakv.llamacpp.sampling import CheckedSampler, Grammar, GuidedGrammar, apply_processors
from llamakv.llamacpp.stock import Arguments
from llamakv.llamacpp.vocabulary import WholeTokenizer
from llamakv.model import Model
from llamakv.prompt.template import has_template
from llamakv.settings import CacheSettings, TemplateSettings
from llamakv.units import parse_size
from llamakv.wrapper.chat import chat, with_valid_strings
from llamakv.wrapper.completion import complete, generate, with_usage_chunk
from llamakv.wrapper.kv import KVCache
from llamakv.wrapper.native_chat import answer_chat
from llamakv.wrapper.runner import CallRunner

if TYPE_CHECKING:
    from llamakv.wrapper.signatures import Signatures
else:
    # At run time the wrapped methods have the stock signatures. Type checkers read wider ones from a stub.
    Signatures = Llama

_Method = TypeVar("_Method", bound=Callable[..., Any])
_signature = functools.cache(inspect.signature)


def like(stock: _Method) -> Callable[[Callable[..., Any]], _Method]:
    """Return a decorator that gives an override the signature, types and documentation of the stock method."""
    return lambda override: cast(_Method, functools.wraps(stock)(override))


class CachedLlama(Llama):
    """A `Llama` whose calls restore cached prefixes and store new ones. `wrap` gives a `Llama` this class.

    It has every method of a `Llama`, and `kv` besides. A wrapped subclass keeps its overrides, which run first.
    """

    _llamakv: CallRunner

    @like(Llama.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._llamakv = CallRunner(Model(self, CacheSettings()))

    @property
    def kv(self) -> KVCache:
        """The cache of this `Llama`: the statistics of its last call, warming, pins, adapters and management."""
        return KVCache(self, self._llamakv)

    @like(Signatures.__call__)
    def __call__(self, *args: Any, stream_options: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        start = functools.partial(super().__call__, *args, **kwargs)
        return with_usage_chunk(self._llamakv, stream_options, start)

    @like(Signatures.create_completion)
    def create_completion(self, *args: Any, stream_options: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        start = functools.partial(super().create_completion, *args, **kwargs)
        return with_usage_chunk(self._llamakv, stream_options, start)

    @like(Llama._create_completion)
    def _create_completion(self, *args: Any, **kwargs: Any) -> Any:
        return complete(self._llamakv, _arguments_for(Llama._create_completion, args, kwargs))

    @like(Signatures.create_chat_completion)
    def create_chat_completion(self, *args: Any, stream_options: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        runner = self._llamakv
        if runner.has_native_chat and runner.locked(
            lambda: has_template(runner.model, TemplateSettings()), queue=False
        ):
            return answer_chat(
                runner, given_arguments(Llama.create_chat_completion, args, kwargs) | {"stream_options": stream_options}
            )
        if unknown := kwargs.keys() - _signature(Llama.create_chat_completion).parameters.keys():
            fix = "use the model's own template" if runner.has_native_chat else "wrap it with native_chat=True"
            raise TypeError(f"this Llama's chat handler does not take `{min(unknown)}`; leave it out, or {fix}")
        arguments = _arguments_for(Llama.create_chat_completion, args, kwargs)
        stock = super().create_chat_completion
        start = functools.partial(chat, self._llamakv, arguments, stock, is_subclassed=type(self) is not CachedLlama)
        return with_usage_chunk(self._llamakv, stream_options, start)

    @like(Llama.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return generate(self._llamakv, _arguments_for(Llama.generate, args, kwargs), super().generate)

    @like(Llama.eval)
    def eval(self, tokens: Any) -> None:
        self._llamakv.evaluate(tokens, super().eval)

    @like(Llama.sample)
    def sample(self, *args: Any, **kwargs: Any) -> Any:
        runner, stock = self._llamakv, super().sample
        if runner.stepping:  # Generation has the turn and the logits already, and comes here for every token.
            return stock(*args, **kwargs)

        def sample() -> Any:
            runner.ensure_logits()
            return stock(*args, **kwargs)

        return runner.locked(sample)

    @like(Llama._init_sampler)
    def _init_sampler(self, *args: Any, **kwargs: Any) -> Any:
        if (call := self._llamakv.stepping) and call.sampler:
            return call.sampler
        # Grammars and logits processors go through `CheckedSampler`, which raises where the stock sampler aborts.
        model = self._llamakv.model
        arguments = _arguments_for(Llama._init_sampler, args, kwargs)
        grammar, processors = arguments["grammar"], arguments["logits_processor"]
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

    @like(Llama.set_seed)
    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        if not self._llamakv.stepping:  # Each completion sets a seed too, which must not restart an engine's seeds.
            self._llamakv.model.reseed(seed)

    @like(Llama.tokenizer)
    def tokenizer(self) -> LlamaTokenizer:
        return WholeTokenizer(self)

    @like(Llama.close)
    def close(self) -> None:
        if runner := getattr(self, "_llamakv", None):  # A Llama that failed to load has none.
            runner.close()  # First, since a chat handler frees its projector before our own callback runs.
        if can_close(self):
            super().close()

    @like(Llama.embed)
    def embed(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _arguments_for(Llama.embed, args, kwargs)
        return self._llamakv.between_calls(functools.partial(_embed, self._llamakv, arguments, super().embed))

    @like(Llama.reset)
    def reset(self) -> None:
        self._llamakv.between_calls(super().reset)

    @like(Llama.save_state)
    def save_state(self) -> Any:
        self._complete_scores()
        return self._llamakv.without_draft(super().save_state)

    @like(Llama.load_state)
    def load_state(self, state: Any) -> None:
        # The stock method adopts this array whole, and the state may be from a context of another size.
        state = copy(state)
        state.input_ids = np.resize(state.input_ids, len(self.input_ids))
        load = functools.partial(super().load_state, state)
        if live := self._llamakv.live:
            load = functools.partial(live.load, load)
        self._llamakv.between_calls(load)

    @property
    def eval_logits(self) -> Any:
        self._complete_scores()
        return super().eval_logits

    def _complete_scores(self) -> None:
        """Fill every row of `scores`, if the `Llama` keeps them all. Restored positions have none, so are decoded."""
        runner, live = self._llamakv, self._llamakv.live
        if live and keeps_all_logits(self) and live.scored_tokens < self.n_tokens and not runner.stepping:
            runner.between_calls(live.rescore)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle or copy as a plain `Llama`, which is then wrapped with the same settings and adapters."""
        model = self._llamakv.model
        plain_class = vars(type(self)).get("_plain_class", Llama if type(self) is CachedLlama else type(self))
        is_swapped = model.adapters != model.identities.initial_adapters
        adapters = {adapter.path: adapter.scale for adapter in model.adapters} if is_swapped else None
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return _load_copy, (plain_class, state, model.settings, adapters, self._llamakv.has_native_chat)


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
    remote: StrPath | None = None,
    remote_write: bool | None = None,
    native_chat: bool | None = None,
) -> CachedLlama:
    """Give `llm` a prefix cache in RAM and on disk, and return the same object.

    From then on, each completion, chat and `generate` restores the KV of the longest stored prefix of its prompt,
    prefills only the rest, and stores what is new. Later runs and other processes reuse it too. Call the `Llama` as
    before: `llm.kv.last` tells what a call reused, and `llm.kv` manages the cache.

    Wrapping a `Llama` again changes only the settings that are given. A size is a number of bytes, or text such as
    "500MB" or "2GiB".

    Args:
        llm: An open `Llama`, or an instance of a subclass. A state cache that is set on it is removed.
        cache_dir: The directory, which any number of models and processes can share. The default is $LLAMAKV_CACHE_DIR,
            or else the user's cache directory.
        ram_bytes: The budget of this object's RAM tier. The default is the directory's setting, or else 1 GiB. 0 turns
            the tier off.
        disk_bytes: The directory's budget, which it keeps for later users. The default is its present one, or else 20
            GB. 0 turns the disk tier off for this object.
        read_only: Write nothing to the directory. The RAM tier still works.
        namespace: Keep entries apart from those of other namespaces, for example with one for each user.
        results: Also cache whole results, so that a repeated embedding, or a repeated request with temperature 0 or a
            fixed seed, decodes nothing.
        drafts: Use speculative decoding, which speeds up replies that repeat earlier text. By default only `Engine` and
            `batch` use it.
        exact: Give the same logits to the bit, cached or not. This is slower, and needs flash attention off.
        remote: A folder or a bucket's URL, from which prompts that other machines have computed are fetched. The
            default is $LLAMAKV_REMOTE, and "" means none.
        remote_write: Also upload what this model computes to the remote.
        native_chat: Let `create_chat_completion` use llamakv's templates and parser, as `llamakv.Llama` does. It then
            gives `tool_calls` and `reasoning_content`, and takes the fields of a request to the server.

    Raises:
        LlamaKVError: An argument is invalid, `llm` is closed, or exact mode is not possible. Faults of the cache itself
            never raise: they cost a miss, and are logged under "llamakv".
    """
    before = model_of(llm).settings if isinstance(llm, CachedLlama) else CacheSettings()
    settings = changed_settings(
        before,
        cache_dir=cache_dir,
        ram_bytes=ram_bytes,
        disk_bytes=disk_bytes,
        read_only=read_only,
        namespace=namespace,
        results=results,
        drafts=drafts,
        exact=exact,
        remote=remote,
        remote_write=remote_write,
    )
    wrapped = _wrap_with(llm, settings)
    if native_chat is not None:
        runner_of(wrapped).has_native_chat = native_chat
    return wrapped


def changed_settings(before: CacheSettings, **arguments: Any) -> CacheSettings:
    """Return the settings with those of `wrap`'s arguments that are not None."""
    converters = {"cache_dir": absolute_path, "ram_bytes": parse_size, "disk_bytes": parse_size, "remote": str}
    given = {name: value for name, value in arguments.items() if value is not None}
    given |= {name: convert(given[name]) for name, convert in converters.items() if name in given}
    if not isinstance(given.get("namespace", ""), str):
        raise LlamaKVError(f"namespace is {given['namespace']!r}; give a string")
    if given.get("remote", before.remote) != before.remote:
        given.setdefault("remote_write", False)  # Leave to write was given for the earlier remote.
    return replace(before, **given)


def attach(model: Model) -> CachedLlama:
    """Turn the model's `Llama` into a `CachedLlama` in place, unless it is one already, and return it."""
    llm = cast(CachedLlama, model.llm)
    if not isinstance(model.llm, CachedLlama):
        llm._llamakv = CallRunner(model)
        llm.__class__ = _cached_class(llm.__class__)  # type: ignore[arg-type]
    return llm


def runner_of(llm: CachedLlama) -> CallRunner:
    return llm._llamakv


def model_of(llm: CachedLlama) -> Model:
    return llm._llamakv.model


def _wrap_with(llm: Llama, settings: CacheSettings) -> CachedLlama:
    if not isinstance(llm, Llama):
        place = _place_of_llama(llm)
        fix = f"its Llama is in `.{place}`, so wrap that" if place else "give a llama_cpp.Llama"
        raise LlamaKVError(f"cannot wrap a {type(llm).__name__}; {fix}")
    if is_closed(llm):
        raise UnavailableError(CLOSED)
    if llm.cache is not None:
        logging.getLogger("llamakv").warning("wrap() takes the place of this Llama's %s", type(llm.cache).__name__)
        llm.set_cache(None)
    if isinstance(llm, CachedLlama):
        runner_of(llm).reconfigure(settings)
        return llm
    return attach(Model(llm, settings))


def _place_of_llama(holder: object, depth: int = 3) -> str | None:
    """Return the dotted path of the attribute in which a framework's object keeps a `Llama`, or None."""
    # Frameworks build on pydantic, which keeps attributes whose names start with an underscore apart.
    attributes = {**getattr(holder, "__dict__", {}), **(getattr(holder, "__pydantic_private__", None) or {})}
    for name, value in attributes.items():
        if isinstance(value, Llama):
            return str(name)
    for name, value in attributes.items():
        if depth > 1 and not isinstance(value, type | ModuleType) and (place := _place_of_llama(value, depth - 1)):
            return f"{name}.{place}"
    return None


@functools.cache
def _cached_class(plain_class: type[Llama]) -> type[CachedLlama]:
    """Return the class that a wrapped `plain_class` gets. `CachedLlama` comes just before `Llama` in its bases."""
    if plain_class is Llama:
        return CachedLlama
    members = {"__module__": plain_class.__module__, "__doc__": plain_class.__doc__, "_plain_class": plain_class}
    return type(plain_class.__name__, (plain_class, CachedLlama), members)


def _load_copy(
    plain_class: type[Llama],
    state: Any,
    settings: CacheSettings,
    adapters: dict[StrPath, float] | None,
    has_native_chat: bool,
) -> CachedLlama:
    """Load the `Llama` that `CachedLlama.__reduce_ex__` has described, and wrap it."""
    llm = plain_class.__new__(plain_class)
    llm.__setstate__(state)
    wrapped = _wrap_with(llm, settings)
    runner_of(wrapped).has_native_chat = has_native_chat
    if adapters is not None:
        wrapped.kv.set_adapters(adapters)
    return wrapped


def _embed(runner: CallRunner, arguments: Arguments, stock: Callable[..., Any]) -> Any:
    """Run the stock `embed`, or answer from the result cache."""
    llm = runner.model.llm
    is_private = runner.model.is_private
    texts = arguments["input"] if isinstance(arguments["input"], list | tuple) else [arguments["input"]]
    try:
        for text in texts:
            if isinstance(text, str) and not arguments["truncate"]:
                check_length(llm, text.encode(), llm.n_batch + 1)
    except ContextLengthError as error:  # Programs look for a plain `Llama`'s words.
        raise ValueError(f"Requested tokens ({error.prompt_tokens}) exceed batch size of {llm.n_batch}") from None
    settings = [llm.n_batch, llm.context_params.embeddings, llm.context_params.pooling_type]
    runner.model.identities.probe_once(llm)
    write_origin = runner.new_write_origin()
    stored = StoredResult.of(runner.model, arguments | {"embedding": settings}, runner.scope.identity)
    if stored and (result := stored.get(is_private=is_private)) is not MISSING:
        return result
    if runner.live and llm.context_params.embeddings:
        runner.forget_context()
    with checked_step():
        result = stock(**arguments)
    if stored and not is_private:
        stored.put(result, map(str, texts), write_origin)
    return result


def _arguments_for(stock: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Return every argument of a call to a `Llama` method by name, defaults included."""
    bound = _signature(stock).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


def given_arguments(stock: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Return the arguments that a call to a `Llama` method gave, by name. It may have names that the method lacks."""
    positional = _signature(stock).bind_partial(None, *args).arguments
    return dict(**{name: value for name, value in positional.items() if name != "self"}, **kwargs)
