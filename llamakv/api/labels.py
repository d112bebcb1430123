"""A body's `labels` as tokens."""

import functools
import re
import unicodedata
import weakref
from collections.abc import Sequence

from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llama.model import Model
from llamakv.llama.prompts import Prompt
from llamakv.request import Labels

_LEADING_TOKENS = 4
_REMEMBERED_SETS = 16
# What a template's markers end with. An arrow is none.
_MARKER_END = re.compile(r"((?<![-=])>|\])\Z")
_OPENING = re.compile(r"""([(\[{“«]|[\s:=](["'`]|\*\*))\Z""")


def labels_after(model: Model, prompt: Prompt, labels: Sequence[str], lead: str | None = None, end: str = "") -> Labels:
    """Each as it would be tokenized at the prompt's end, or after `lead`. `end` closes an answer too."""
    lead = model.vocabulary.describe(prompt.tokens[-_LEADING_TOKENS:]) if lead is None else lead
    is_marker = bool(_MARKER_END.search(lead))
    # A tokenizer starts afresh after a marker. Elsewhere, a line break stands for the text before.
    anchor, space = (b"", "") if is_marker else (b"\n", " " * _takes_a_space(lead))
    found = _tokenized(weakref.ref(model), tuple(labels), anchor, space, end)
    if prompt.cells + found.longest >= model.context_tokens:
        raise ContextLengthError(prompt.cells + found.longest, model.context_tokens)
    return found


def _takes_a_space(lead: str) -> bool:
    """A word does after `Label:`, but not after an opening quote, nor in Chinese or Japanese."""
    last = lead[-1:] or "a"
    is_unspaced = unicodedata.east_asian_width(last) in "WF" and not unicodedata.name(last, "").startswith("HANGUL")
    return not (last.isspace() or is_unspaced or _OPENING.search(lead))


@functools.lru_cache(_REMEMBERED_SETS)
def _tokenized(owner: weakref.ref[Model], labels: tuple[str, ...], anchor: bytes, space: str, end: str) -> Labels:
    """A job's rows share their labels. The reference is weak, so that remembering them keeps no model loaded."""
    model = owner()
    assert model
    llm = model.llm
    skipped = len(llm.tokenize(anchor, add_bos=False))
    tokens = {}
    for label in labels:
        text = (label if label[0].isspace() else space + label).encode()
        anchored = llm.tokenize(anchor + text, add_bos=False)
        is_apart = llm.detokenize(anchored[skipped:]) == text
        tokens[label] = tuple(anchored[skipped:] if is_apart else llm.tokenize(text, add_bos=False))
    if len(set(tokens.values())) < len(tokens) or not all(tokens.values()):
        raise LlamaKVError("this model cannot tell two of the `labels` apart; reword one")
    endings = {*model.vocabulary.ending_tokens.tolist(), *llm.tokenize(end.encode(), add_bos=False, special=True)[:1]}
    if not endings:
        raise LlamaKVError("`labels` need a model with a token that ends a reply, and this has none")
    return Labels(tokens, tuple(sorted(endings)))
