"""A body's `labels` as tokens."""

from collections.abc import Sequence

from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llama.model import Model
from llamakv.llama.prompts import Prompt
from llamakv.request import Labels

_LEADING_TOKENS = 4
# What a template's markers end with. After anything else, such as `Label:`, a word comes with its space.
_MARKER_ENDS = (">", "]")


def labels_after(model: Model, prompt: Prompt, labels: Sequence[str], lead: str | None = None, end: str = "") -> Labels:
    """Each as it would be tokenized at the prompt's end, or after `lead`. `end` closes an answer too."""
    llm, vocabulary = model.llm, model.vocabulary
    lead = vocabulary.describe(prompt.tokens[-_LEADING_TOKENS:]) if lead is None else lead
    space = "" if lead[-1:].isspace() or lead.endswith(_MARKER_ENDS) else " "
    # A tokenizer starts afresh after a marker. Elsewhere, a line break stands for the text before.
    anchor = b"" if lead.endswith(_MARKER_ENDS) else b"\n"
    skipped = len(llm.tokenize(anchor, add_bos=False))
    tokens = {}
    for label in labels:
        text = (label if label[0].isspace() else space + label).encode()
        anchored = llm.tokenize(anchor + text, add_bos=False)
        is_apart = llm.detokenize(anchored[skipped:]) == text
        tokens[label] = tuple(anchored[skipped:] if is_apart else llm.tokenize(text, add_bos=False))
    if len(set(tokens.values())) < len(tokens) or not all(tokens.values()):
        raise LlamaKVError("this model cannot tell two of the `labels` apart; reword one")
    endings = {*vocabulary.ending_tokens.tolist(), *llm.tokenize(end.encode(), add_bos=False, special=True)[:1]}
    if not endings:
        raise LlamaKVError("`labels` need a model with a token that ends a reply, and this has none")
    found = Labels(tokens, tuple(sorted(endings)))
    if prompt.cells + found.longest >= model.context_tokens:
        raise ContextLengthError(prompt.cells + found.longest, model.context_tokens)
    return found
