"""A model's vocabulary: the text of each token, and which tokens are special."""

import ctypes
from collections.abc import Iterable
from functools import cached_property
from itertools import repeat

import llama_cpp
import numpy as np
import numpy.typing as npt
from llama_cpp import Llama
from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamakv.cache.prefix.tokens import Tokens
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.metadata import ggml_function

# How far after the end of one message the next one's opening token may come: a newline or two.
_MESSAGE_GAP = 3


class Vocabulary:
    """The tokens of one loaded model. It is valid until the model is closed."""

    def __init__(self, llm: Llama) -> None:
        self._model = llm._model
        self.pointer = llm._model.vocab
        self.size = llm.n_vocab()
        self.chat_template: str = llm.metadata.get("tokenizer.chat_template", "")
        self._stop_tokens: set[int] = set()

    def contains(self, token: int) -> bool:
        return 0 <= token < self.size

    def check(self, tokens: Iterable[int]) -> None:
        """Raise if any of these is no token id of the model. llama.cpp would abort the process on it."""
        for token in tokens:
            if not self.contains(token):
                raise LlamaKVError(f"{token} is not a token id of this model; give ids from 0 to {self.size - 1}")

    @cached_property
    def ending_tokens(self) -> npt.NDArray[np.intp]:
        """The tokens that end a reply."""
        return np.fromiter(filter(self.ends_generation, range(self.size)), np.intp)

    @cached_property
    def suppressed_tokens(self) -> npt.NDArray[np.intp]:
        """The tokens that the GGUF says must never be sampled."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.pointer, ctypes.pointer(count))
        return np.array(tokens[: count.value] if tokens else [], np.intp)

    def suppress(self, input_ids: object, logits: npt.NDArray[np.single]) -> npt.NDArray[np.single]:
        """Rule out the suppressed tokens, in place. This has the signature of a logits processor."""
        if len(self.suppressed_tokens):
            logits[self.suppressed_tokens] = -np.inf
        return logits

    def with_bos(self, tokens: list[int]) -> list[int]:
        """Put BOS before the tokens of a rendered chat, if the model wants one and the template wrote none."""
        bos = llama_cpp.llama_vocab_bos(self.pointer)
        if bos >= 0 and llama_cpp.llama_vocab_get_add_bos(self.pointer) and tokens[:1] != [bos]:
            return [bos, *tokens]
        return tokens

    @cached_property
    def control_tokens(self) -> npt.NDArray[np.intp]:
        return np.flatnonzero(self._attributes & llama_cpp.LLAMA_TOKEN_ATTR_CONTROL)

    def special_texts(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return the control tokens, and the tokens that were added to the vocabulary, each by its text.

        The tokenizer looks for both kinds before anything else, which is what makes special-token injection possible.
        """
        controls = (self._attributes & (llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN)) > 0
        added = ~controls & ((self._attributes & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED) > 0)
        return self._by_text(controls), self._by_text(added)

    def _by_text(self, is_chosen: npt.NDArray[np.bool_]) -> dict[str, int]:
        return {self.text_of(token): token for token in np.flatnonzero(is_chosen).tolist()}

    def text_of(self, token: int) -> str:
        """Return a token as the vocabulary spells it. The id -1, of a special token that the model lacks, gives ""."""
        return llama_cpp.llama_vocab_get_text(self.pointer, token).decode(errors="replace") if token >= 0 else ""

    @cached_property
    def _attributes(self) -> npt.NDArray[np.intc]:
        # Without declared argument types, these many calls take half as long.
        attribute_of = ggml_function("llama_vocab_get_attr", ctypes.c_int)
        return np.fromiter(map(attribute_of, repeat(ctypes.c_void_p(self.pointer)), range(self.size)), np.intc)

    def infill_tokens(self) -> tuple[int, int, int] | None:
        """Return the tokens that open the prefix, the suffix and the middle, or None if the model cannot infill."""
        getters = (llama_cpp.llama_vocab_fim_pre, llama_cpp.llama_vocab_fim_suf, llama_cpp.llama_vocab_fim_mid)
        prefix, suffix, middle = (int(getter(self.pointer)) for getter in getters)
        return (prefix, suffix, middle) if min(prefix, suffix, middle) >= 0 else None

    def ends_generation(self, token: int) -> bool:
        """Return whether a token ends a reply: it is an end token, or was named to `stop_at_control_tokens`."""
        return token in self._stop_tokens or self.ends_turn(token)

    def ends_turn(self, token: int) -> bool:
        """Return whether llama.cpp knows a token as an end-of-generation token."""
        return self.contains(token) and llama_cpp.llama_vocab_is_eog(self.pointer, token)

    def stop_at_control_tokens(self, stop_strings: Iterable[str]) -> None:
        """End replies at the control tokens that these strings name, which a reply's text never shows."""
        controls, _ = self.special_texts()
        self._stop_tokens = {controls[text] for text in stop_strings if text in controls}
        vars(self).pop("ending_tokens", None)

    def piece(self, token_id: int, *, special: bool = False) -> bytes:
        """Return the bytes of a token, however many. A control token has none, unless `special` is set."""
        token = llama_cpp.llama_token(token_id)
        size = 64
        while True:
            buffer = (ctypes.c_char * size)()
            length = llama_cpp.llama_token_to_piece(self.pointer, token, buffer, size, 0, special)
            if length >= 0:
                return buffer.raw[:length]
            size = -length

    def describe(self, tokens: Tokens) -> str:
        """Return text for people to read, with special tokens spelled out, and "[media]" for each image or clip."""
        pieces = []
        for token in tokens.tolist():
            if self.contains(token):
                pieces.append(self.piece(token, special=True))
            elif token % 2 == 0:  # Only the first of a media chunk's numbers is even.
                pieces.append(b"[media]")
        return b"".join(pieces).decode(errors="replace")

    def message_starts(self, tokens: Tokens) -> list[int]:
        """Return the positions at which the chat messages after the first begin.

        Templates close each message with an end-of-turn token, and most open the next with a control token soon after.
        """
        closers = [token for token in np.unique(tokens).tolist() if self.ends_turn(token)]
        starts = []
        for end in np.flatnonzero(np.isin(tokens, closers)).tolist():
            following = enumerate(tokens[end + 1 : end + 1 + _MESSAGE_GAP].tolist(), end + 1)
            starts.append(next((position for position, token in following if self._is_control(token)), end + 1))
        return [start for start in starts if start < len(tokens)]

    def _is_control(self, token: int) -> bool:
        return self.contains(token) and llama_cpp.llama_vocab_is_control(self.pointer, token)


class WholeTokenizer(LlamaTokenizer):
    """The stock tokenizer without its faults, which are to drop tokens of over 32 bytes and abort on unknown ids."""

    def __init__(self, llm: Llama) -> None:
        super().__init__(llm)
        self._vocabulary = Vocabulary(llm)
        self._first_token = llm.token_bos()

    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        self._vocabulary.check(tokens)
        text = b"".join(self._vocabulary.piece(token, special=special) for token in tokens)
        # SentencePiece models put a space before the first word.
        return text.removeprefix(b" ") if len(tokens) and tokens[0] == self._first_token else text
