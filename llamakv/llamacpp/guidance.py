"""Constrained decoding with llguidance, which serves far more JSON schemas than GBNF does, and faster.

A `Guide` is a grammar, and a `GuideMatcher` masks the logits of one reply with it.
"""

import functools
import re
import threading
import weakref
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from llamakv.cache.namespaces import memoized
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.handle import Logits
from llamakv.llamacpp.vocabulary import Vocabulary

# Most replies are free text, and should not wait for its import.
if TYPE_CHECKING:
    import llguidance

NO_LEGAL_TOKEN = "the grammar, schema or logits processor allows no token that the model may give here"
# Where the grammar allows only one text, the model still chooses its tokens, and so takes a marker's own token.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_PLACE_IN_GRAMMAR = re.compile(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \|.*", re.DOTALL)


class Guide(NamedTuple):
    """A grammar for llguidance. Its `repr` is part of the keys of cached results."""

    lark: str
    """The grammar of the reply's text in Lark syntax, with control tokens spelled out."""
    markers: tuple[int, ...] = ()
    """The control tokens that the reply may hold."""

    def problem(self) -> str | None:
        """Return why llguidance cannot follow this grammar, or None if it can. This needs no model."""
        import llguidance

        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(_OPTIONS + self.lark, limits=_limits())
        return _one_line(messages[0]) if failed else None

    def accepts(self, text: str) -> bool:
        """Return whether `text` is a whole reply of this grammar. This needs no model."""
        matcher = _byte_matcher(self.lark).deep_copy()
        return matcher.consume_tokens(list(text.encode(errors="surrogatepass"))) and matcher.is_accepting()

    def check(self, vocabulary: Vocabulary) -> None:
        """Raise if the grammar cannot be compiled for this vocabulary."""
        _compiler_for(vocabulary).matcher(self.lark)


class GuideMatcher:
    """The state of one reply within its `Guide`."""

    def __init__(self, guide: Guide, vocabulary: Vocabulary) -> None:
        compiler = _compiler_for(vocabulary)
        self._tokenizer, self._matcher = compiler.tokenizer, compiler.matcher(guide.lark)
        self._banned = np.setdiff1d(vocabulary.control_tokens, [*guide.markers, *vocabulary.ending_tokens])

    def mask(self, logits: Logits) -> None:
        """Set the logit of each token that may not come next to -inf, in place. Raise if no token is left."""
        is_allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(logits))
        if self._matcher.is_error():
            raise LlamaKVError(f"the schema cannot be followed any further: {_one_line(self._matcher.get_error())}")
        np.copyto(logits, -np.inf, where=is_allowed == 0)
        logits[self._banned] = -np.inf
        if not logits.max() > -np.inf:
            raise LlamaKVError(NO_LEGAL_TOKEN)

    @property
    def is_finished(self) -> bool:
        """Whether the grammar allows nothing but the end of the reply."""
        return self._matcher.is_stopped()

    @property
    def may_end(self) -> bool:
        """Whether the text so far is a whole reply of the grammar."""
        return self._matcher.is_accepting()

    def accept(self, token: int) -> None:
        """Advance past a sampled token."""
        self._matcher.consume_token(token)

    def accept_text(self, text: str) -> bool:
        """Advance past text that was written before the grammar began to apply. Return False if it does not fit."""
        return self._matcher.consume_tokens(self._tokenizer.greedy_tokenize(text) if text else [])


class _Tokenizer:
    """A vocabulary in the form that llguidance takes. Only the tokens that end a reply are special to it."""

    def __init__(self, pieces: list[bytes], endings: list[int]) -> None:
        self.tokens = pieces
        self.special_token_ids = endings
        self.eos_token_id, self.bos_token_id = endings[0], None

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("without forcing, llguidance has no text to tokenize")


class _Compiler:
    """The grammar compiler for one vocabulary. It keeps the latest few results."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        import llguidance

        endings = vocabulary.ending_tokens.tolist()
        if not endings:
            raise LlamaKVError("a schema needs a model with a token that ends a reply, and this has none")
        pieces = [vocabulary.piece(token, special=True) for token in range(vocabulary.size)]
        tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokenizer(pieces, endings)), eos_token=endings)
        self.tokenizer = tokenizer
        self._lock = threading.Lock()
        self._compiled = memoized(16)(functools.partial(llguidance.LLMatcher, tokenizer, log_level=0, limits=_limits()))

    def matcher(self, lark: str) -> "llguidance.LLMatcher":
        with self._lock:
            matcher = self._compiled(_OPTIONS + lark).deep_copy()
        if matcher.is_error():
            raise LlamaKVError(f"the JSON schema cannot be served: {_one_line(matcher.get_error())}")
        return matcher


_compilers: weakref.WeakKeyDictionary[Vocabulary, _Compiler] = weakref.WeakKeyDictionary()


def _compiler_for(vocabulary: Vocabulary) -> _Compiler:
    if vocabulary not in _compilers:
        _compilers[vocabulary] = _Compiler(vocabulary)
    return _compilers[vocabulary]


@memoized(16)
def _byte_matcher(lark: str) -> "llguidance.LLMatcher":
    """Return a matcher whose tokens are single bytes, so that it needs no model."""
    import llguidance

    return llguidance.LLMatcher(llguidance.LLTokenizer("byte"), _OPTIONS + lark, log_level=0, limits=_limits())


def _limits() -> "llguidance.LLParserLimits":
    import llguidance

    return llguidance.LLParserLimits(verbose_errors=False)


def _one_line(message: str) -> str:
    """Shorten an error of llguidance's to one line, without its quotation of a grammar that the user never wrote."""
    return " ".join(_PLACE_IN_GRAMMAR.sub("", message).replace("^^", "").split())[:300]
