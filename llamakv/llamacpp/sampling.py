"""Samples tokens from logits. With the same settings and seed, the choice is that of a plain `Llama`.

`Sampler` serves an engine's requests, and `CheckedSampler` a wrapped `Llama`'s own calls. Both do constrained decoding,
with a GBNF `Grammar` or with llguidance's `Guide`.

llama.cpp's backend sampling (`llama_set_sampler`) is not used, since it is slower on a CPU. It has not been tried on a
GPU, where it would spare copying the logits.
"""

import ctypes
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import llama_cpp
import numpy as np
import numpy.typing as npt
from llama_cpp import _internals
from llama_cpp.llama_grammar import LlamaGrammar

from llamakv.documents.text import printable
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.guidance import NO_LEGAL_TOKEN, Guide, GuideMatcher
from llamakv.llamacpp.handle import Logits, logits_at
from llamakv.llamacpp.vocabulary import Vocabulary

_CANDIDATE = np.dtype([("id", np.intc), ("logit", np.single), ("p", np.single)])
_MIROSTAT_CANDIDATES = 100
_FIRST_GRAMMAR_CANDIDATES = 64
_NEGLIGIBLE_PROBABILITY = 1e-4
_LEAST_COLUMNS = 2048
_LOWEST_LOGIT = np.finfo(np.single).min
_GRAMMAR_PART = re.compile(r""""(?:\\.|[^"\\])*"?|\[(?:\\.|[^]\\])*]?|#[^\r\n]*|[^"[#]+""", re.DOTALL)
_ESCAPE = re.compile(r"\\.", re.DOTALL)
Candidates = npt.NDArray[np.void]
"""Tokens with their logits, laid out as llama.cpp's samplers take them."""
TokenIds = npt.NDArray[np.intc]
LogitsProcessor = Callable[[TokenIds, Logits], Logits]
SEEDS = llama_cpp.LLAMA_DEFAULT_SEED
"""The number of seeds. They lie below this value, which itself asks llama.cpp for a random seed."""
_FIELD_OF_KEY: dict[str, tuple[str, Callable[[str], float]]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repeat_penalty", float),
    "mirostat": ("mirostat_mode", int),
    "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
}


class Grammar(NamedTuple):
    """A GBNF grammar, and the rule that it starts from. Its `repr` is part of the keys of cached results."""

    text: str
    root: str = "root"

    @classmethod
    def of(cls, grammar: LlamaGrammar) -> "Grammar":
        return cls(grammar._grammar, grammar._root)

    def new_sampler(self, vocabulary: Vocabulary) -> Any:
        """Return llama.cpp's sampler for the grammar, which the caller must free, or raise if it is invalid.

        `Llama` would put the null sampler of a bad grammar into its chain, and crash on it.
        """
        text = _without_control_characters(self.text)
        sampler = llama_cpp.llama_sampler_init_grammar(vocabulary.pointer, text.encode(), self.root.encode())
        if not sampler:
            raise LlamaKVError("llama.cpp cannot parse the grammar; it needs valid GBNF with a rule named root")
        return sampler

    def check(self, vocabulary: Vocabulary) -> None:
        """Raise if llama.cpp cannot parse the grammar."""
        llama_cpp.llama_sampler_free(self.new_sampler(vocabulary))


class GuidedGrammar(LlamaGrammar):
    """A `LlamaGrammar` that carries a `Guide` through the stock chat handlers to a wrapped `Llama`'s sampler."""

    def __init__(self, guide: Guide) -> None:
        super().__init__(_grammar=guide.lark)
        self.guide = guide


@dataclass(frozen=True)
class Sampling:
    """The sampling settings of one request. Their order and `repr` are part of the keys of cached results."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_tokens: int = 64
    mirostat_mode: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    min_tokens: int = 0
    """The number of tokens that must come before any token that ends the reply."""
    grammar: Grammar | Guide | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    logits_processors: tuple[LogitsProcessor, ...] = ()


class Steering(Protocol):
    """A constraint on one reply that its `Sampling` cannot describe. It applies after the reply's guide."""

    def mask(self, logits: Logits) -> None: ...

    def accept(self, token: int) -> None: ...


class Sampler:
    """The sampler of one reply. It keeps the state of the penalties, the grammar and the random numbers."""

    def __init__(self, sampling: Sampling, vocabulary: Vocabulary, steering: Steering | None = None) -> None:
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._sampled = 0
        self._biased_tokens = np.array([token for token, _ in sampling.logit_bias], np.intp)
        self._biases = np.array([bias for _, bias in sampling.logit_bias], np.single)
        penalties = (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        self._guide = GuideMatcher(sampling.grammar, vocabulary) if isinstance(sampling.grammar, Guide) else None
        self._constraints: list[Steering] = [each for each in (self._guide, steering) if each]
        has_penalties = penalties != (1, 0, 0)
        self._penalized: deque[int] = deque(maxlen=max(0, sampling.penalty_tokens) if has_penalties else 0)
        """The latest tokens, whose logits the penalties change."""
        self._gbnf = None
        if isinstance(sampling.grammar, Grammar):
            self._gbnf = _internals.LlamaSampler()
            llama_cpp.llama_sampler_chain_add(self._gbnf.sampler, sampling.grammar.new_sampler(vocabulary))
        is_argmax = sampling.temperature == 0 and not has_penalties and self._gbnf is None
        self._chain = None if is_argmax else _chain(sampling, vocabulary)
        self._most_kept = _most_kept(sampling)

    @property
    def is_finished(self) -> bool:
        """Whether the reply's guide allows nothing but its end."""
        return self._guide is not None and self._guide.is_finished

    def sample(self, logits: Logits, input_ids: TokenIds) -> int:
        """Return the next token. `logits` are changed in place.

        `input_ids` are the tokens so far, which only logits processors read.
        """
        apply_processors(self._sampling.logits_processors, input_ids, logits)
        if len(self._biases):
            logits[self._biased_tokens] += self._biases
        self._vocabulary.suppress(input_ids, logits)
        if self._sampled < self._sampling.min_tokens:
            logits[self._vocabulary.ending_tokens] = -np.inf
        self._sampled += 1
        for constraint in self._constraints:
            constraint.mask(logits)
        token = int(logits.argmax()) if self._chain is None else self._choose(self._chain, logits)
        for constraint in self._constraints:
            constraint.accept(token)
        return token

    def _choose(self, chain: _internals.LlamaSampler, logits: Logits) -> int:
        token = _sample_legal(chain, self._candidates(logits))
        self._penalized.append(token)
        if self._gbnf:
            self._gbnf.accept(token)
        return token

    def _candidates(self, logits: Logits) -> Candidates:
        """Return the few tokens among which the chain will choose just as it would among all.

        llama.cpp's samplers take milliseconds over a large vocabulary, and its grammars tens of them, which is longer
        than a GPU's whole step. But only the best tokens survive top-k, and only recent ones are penalized. So those
        are picked out first, and the list grows only if the grammar refuses too many of them. Under a strict
        grammar, tokens whose probabilities add up to less than 1 in 10,000 may be left out.
        """
        penalized = np.array(self._penalized, np.intp)
        wanted = self._most_kept + len(set(self._penalized))
        count = max(wanted, _FIRST_GRAMMAR_CANDIDATES) if self._gbnf else wanted
        while True:
            is_all = 4 * count >= len(logits)
            tokens = np.arange(len(logits)) if is_all else _best_tokens(logits, count)
            lowest = logits[tokens].min(initial=np.inf)
            if len(penalized) and not is_all:
                tokens = np.union1d(tokens, penalized)
            candidates = _as_candidates(logits, tokens)
            if self._gbnf is None:
                return candidates
            _apply(self._gbnf, candidates)
            # The grammar gives the tokens that it refuses a logit of minus infinity.
            legal = candidates[candidates["logit"] >= lowest]
            if is_all or len(legal) >= wanted:
                return candidates
            # A strict grammar never allows that many. But the rest cannot matter if a far likelier token is legal.
            best = legal["logit"][~np.isin(legal["id"], penalized)].max(initial=-np.inf)
            if best - lowest > max(1.0, self._sampling.temperature) * math.log(wanted / _NEGLIGIBLE_PROBABILITY):
                return candidates
            count *= 16


class CheckedSampler:
    """The replacement for a `Llama`'s own sampler chain in a call that has a grammar or logits processors.

    The stock chain aborts when a grammar allows no token. It also runs processors inside a C callback, which swallows
    their exceptions, so that the reply would go on without them.
    """

    def __init__(
        self,
        chain: _internals.LlamaSampler,
        vocabulary: Vocabulary,
        guide: Guide | None,
        process: Callable[[Logits], None],
    ) -> None:
        """Wrap `chain`, which has neither the guide nor the processors. `process` applies the latter in place."""
        self._chain = chain
        self._guide = GuideMatcher(guide, vocabulary) if guide else None
        self._process = process
        self._vocabulary_size = vocabulary.size

    def sample(self, ctx: _internals.LlamaContext, idx: int = -1) -> int:
        logits = logits_at(ctx.ctx, idx, self._vocabulary_size).copy()
        self._process(logits)
        if self._guide:
            self._guide.mask(logits)
        token = _sample_legal(self._chain, _as_candidates(logits, np.arange(len(logits))))
        if self._guide:
            self._guide.accept(token)
        return token

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chain, name)


def apply_processors(processors: Iterable[LogitsProcessor], input_ids: TokenIds, logits: Logits) -> None:
    """Run the user's logits processors in turn, and leave their result in `logits`."""
    for processor in processors:
        result = processor(input_ids, logits)
        if result is None:  # numpy would take that for a row of NaN.
            raise LlamaKVError(
                "a logits processor returned None; return the scores, even if they were changed in place"
            )
        logits[:] = result


def fixed_seed(seed: object) -> int | None:
    """Return a seed as llama.cpp reads it, or None if it leaves the choice to chance."""
    return seed % 2**32 if isinstance(seed, int) and seed % 2**32 != SEEDS else None


def sampling_in(metadata: Mapping[str, str]) -> dict[str, float]:
    """Return the sampling settings that a GGUF's makers recommend, as fields of a request. Bad ones are left out."""
    found = {}
    for key, (name, kind) in _FIELD_OF_KEY.items():
        with suppress(KeyError, ValueError):
            value = kind(metadata[f"general.sampling.{key}"])
            # The sampler divides by the penalty.
            if math.isfinite(value) and (value > 0 or name != "repeat_penalty"):
                found[name] = value
    return found


def penalty_tokens_in(metadata: Mapping[str, str]) -> int | None:
    """Return how many of the latest tokens a GGUF's makers want the penalties to count, if they say."""
    with suppress(KeyError, ValueError):
        return int(metadata["general.sampling.penalty_last_n"])
    return None


def _chain(sampling: Sampling, vocabulary: Vocabulary) -> _internals.LlamaSampler:
    """Build llama.cpp's chain of samplers, in the order that `Llama` uses. A grammar is applied before it."""
    chain = _internals.LlamaSampler()
    penalties = (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty)
    chain.add_penalties(vocabulary.size, sampling.penalty_tokens, *penalties)
    mirostat = (sampling.seed, sampling.mirostat_tau, sampling.mirostat_eta)
    if sampling.temperature == 0:
        chain.add_greedy()
    elif sampling.temperature < 0:
        chain.add_dist(sampling.seed)
    elif sampling.mirostat_mode == 1:
        chain.add_mirostat(vocabulary.size, *mirostat, _MIROSTAT_CANDIDATES)
    elif sampling.mirostat_mode == 2:
        chain.add_mirostat_v2(*mirostat)
    else:
        chain.add_top_k(sampling.top_k)
        chain.add_typical(sampling.typical_p)
        chain.add_top_p(sampling.top_p)
        chain.add_min_p(sampling.min_p)
        chain.add_temp(sampling.temperature)
        chain.add_dist(sampling.seed)
    return chain


def _most_kept(sampling: Sampling) -> int:
    """Return how many of the best tokens the chain can choose among. Some settings weigh the whole vocabulary."""
    if sampling.temperature == 0:
        return 1
    if sampling.temperature < 0 or sampling.mirostat_mode in (1, 2) or sampling.top_k <= 0:
        return sys.maxsize
    return sampling.top_k


def _best_tokens(logits: Logits, count: int) -> npt.NDArray[np.intp]:
    """Return at least the `count` best tokens, and few more, in the order of their ids. None has a logit of -inf.

    The vocabulary is dealt into columns. The `count` best columns have that many tokens, so their worst maximum bounds
    the logits from below. Finding it is about ten times as quick as a partial sort of everything.
    """
    columns = max(_LEAST_COLUMNS, 4 * count)
    rows = len(logits) // columns
    best = logits[: rows * columns].reshape(rows, columns).max(axis=0) if rows else logits
    bound = np.partition(best, -count)[-count]
    return np.flatnonzero(logits >= max(bound, _LOWEST_LOGIT))


def _as_candidates(logits: Logits, tokens: npt.NDArray[np.intp]) -> Candidates:
    candidates = np.zeros(len(tokens), _CANDIDATE)
    candidates["id"] = tokens
    candidates["logit"] = logits[tokens]
    return candidates


def _apply(chain: _internals.LlamaSampler, candidates: Candidates) -> llama_cpp.llama_token_data_array:
    data = ctypes.cast(candidates.ctypes.data, llama_cpp.llama_token_data_p)
    array = llama_cpp.llama_token_data_array(data, len(candidates), -1, False)
    if len(candidates):
        llama_cpp.llama_sampler_apply(chain.sampler, ctypes.byref(array))
    return array


def _sample_legal(chain: _internals.LlamaSampler, candidates: Candidates) -> int:
    """Sample with `chain`, and raise if it allows no token.

    llama.cpp's own sampling takes some token even when the grammar allows none, and then aborts.
    """
    array = _apply(chain, candidates)
    if not 0 <= array.selected < array.size or not array.data[array.selected].logit > -math.inf:
        raise LlamaKVError(NO_LEGAL_TOKEN)
    token = int(array.data[array.selected].id)
    chain.accept(token)
    return token


def _without_control_characters(grammar: str) -> str:
    """Return an equivalent grammar with its control characters escaped.

    llama.cpp prints a grammar that it cannot parse straight to the terminal.
    """

    def spelled(found: re.Match[str]) -> str:
        part = found[0]
        if part[0] not in '"[':  # Outside quotes and brackets, a carriage return ends a line.
            part = part.replace("\r", "\n")
        # A backslash before a control character is an error, and must not become an escaped backslash.
        return printable(_ESCAPE.sub(lambda pair: pair[0] if printable(pair[0]) == pair[0] else "\\?", part))

    return grammar if printable(grammar) == grammar else _GRAMMAR_PART.sub(spelled, grammar)
