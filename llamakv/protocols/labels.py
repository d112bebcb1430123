"""Prepares a body's `labels` for the engine, which scores them in place of sampling.

`labels_after` tokenizes each way to spell a label, and finds the tokens that may close one. For a chat, `labelled_chat`
also opens the reply with words that lead to a label, and adds the probes that measure the model's bias among them.
"""

import re
import unicodedata
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import numpy.typing as npt
import regex

from llamakv.cache.namespaces import compiled, memoized
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.prompts import Prompt
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.model import Model
from llamakv.output.tools import Toolset
from llamakv.prompt.messages import Messages
from llamakv.prompt.render import ChatInput, RenderedChat, render_chat
from llamakv.protocols.bodies import ChatBody
from llamakv.protocols.chat_plan import PlannedChat, chat_of
from llamakv.request import Labels
from llamakv.settings import TemplateSettings

OPENER = 'The answer is "'
"""The words that open a chat's reply. A chat model means to write a sentence, so a bare label is improbable."""

_LEADING_TOKENS = 4
# Scoring may take a step for each of these tokens, and the latest sets stay in memory.
_MOST_TOKENS = 128_000
_REMEMBERED_SETS = 16
_NO_CONTENT = "N/A"
# Each label has a probe, and each probe scores every label, so the cost grows with the square of their length.
_MOST_PROBED_TOKENS = 200
# What a template's markers end with. An arrow is none.
_MARKER_END = re.compile(r"((?<![-=])>|\])\Z")
# An opening bracket or quote, which no space follows.
_OPENING = re.compile(r"""([(\[{“«]|[\s:=](["'`]|\*\*))\Z""")
# A comma closes nothing within quotes, where the model may be repeating the whole list of labels.
_CLOSES_QUOTE = re.compile(r'[.,!]?["”]')
_CLOSES_WORD = re.compile(r""" ?[\r\n]|[.,;:!)\]}"'`*”»\u3001\u3002\uff0c\uff01\uff09]""")

# The closing tokens of each vocabulary, by whether the label is in quotes.
_closers: weakref.WeakKeyDictionary[Vocabulary, dict[bool, npt.NDArray[np.intp]]] = weakref.WeakKeyDictionary()


def labels_after(
    model: Model,
    prompt: Prompt,
    labels: Sequence[str],
    lead: str | None = None,
    end: str = "",
    *,
    opener: str = "",
    has_examples: bool = False,
) -> Labels:
    """Tokenize `labels` as they would follow the prompt, and check that they fit in the context.

    Args:
        lead: The text that they follow, if that is not the prompt's end.
        end: A marker that closes an answer.
        opener: Text to write between the lead and the label.
        has_examples: Whether the prompt shows how to spell the labels, so no other letter case is tried.
    """
    lead = model.vocabulary.describe(prompt.tokens[-_LEADING_TOKENS:]) if lead is None else lead
    full_lead = lead + opener
    anchor = _anchor_after(full_lead)
    space = " " if anchor and _takes_a_space(full_lead) else ""
    opening = (_anchor_after(lead), opener) if opener else None
    is_quoted = full_lead.endswith(OPENER)
    found = _tokenized(weakref.ref(model), tuple(labels), anchor, space, end, opening, is_quoted, has_examples)
    if prompt.cells + found.longest >= model.context_tokens:
        raise ContextLengthError(prompt.cells + found.longest, model.context_tokens)
    return found


def _anchor_after(lead: str) -> bytes:
    """Return the text to tokenize before a label, so that the label gets the tokens that it has after `lead`.

    A tokenizer starts afresh after a marker. Elsewhere, a line break stands for the text before.
    """
    return b"" if _MARKER_END.search(lead) else b"\n"


def _takes_a_space(lead: str) -> bool:
    """Return whether a space follows `lead`. One does after `Label:`, but not after a quote, Chinese or Japanese."""
    last = lead[-1:] or "a"
    is_unspaced = unicodedata.east_asian_width(last) in "WF" and not unicodedata.name(last, "").startswith("HANGUL")
    return not (last.isspace() or is_unspaced or _OPENING.search(lead))


@memoized(_REMEMBERED_SETS)
def _tokenized(
    owner: weakref.ref[Model],
    labels: tuple[str, ...],
    anchor: bytes,
    space: str,
    end: str,
    opening: tuple[bytes, str] | None,
    is_quoted: bool,
    has_examples: bool,
) -> Labels:
    """Tokenize each spelling of the labels after `anchor` and `space`. `opening` is the opener with its own anchor.

    The result is remembered, since a job's rows share their labels. The reference to the model is weak, so that this
    keeps no model loaded.
    """
    model = owner()
    assert model

    def tokens_of(text: str) -> tuple[int, ...]:
        return _tokens_after(model, anchor, text if text[0].isspace() else space + text)

    spellings: dict[tuple[int, ...], str] = {}
    count = 0
    for label in labels:
        tokens = tokens_of(label)
        spellings[tokens] = label
        count += len(tokens)
        if count > _MOST_TOKENS:
            raise LlamaKVError(f"`labels` have over {_MOST_TOKENS:,} tokens in all; give fewer or shorter ones")
    if len(spellings) < len(labels) or () in spellings:
        raise LlamaKVError("this model cannot tell two of the `labels` apart; reword one")
    # Where labels differ only in their case, the case is part of the answer.
    if not has_examples and len({label.lower() for label in labels}) == len(labels):
        for label in labels:
            other_case = label.lower() if label.isupper() else label[0].swapcase() + label[1:]
            spellings.setdefault(tokens_of(other_case), label)
    if not len(model.vocabulary.ending_tokens):
        raise LlamaKVError("`labels` need a model with a token that ends a reply, and this has none")
    marker = np.array(model.llm.tokenize(end.encode(), add_bos=False, special=True)[:1], np.intp)
    opener = _tokens_after(model, *opening, special=True) if opening else ()
    return Labels(labels, spellings, np.union1d(_closing_tokens(model.vocabulary, is_quoted), marker), opener)


def _tokens_after(model: Model, anchor: bytes, text: str, *, special: bool = False) -> tuple[int, ...]:
    """Return the tokens that `text` has after `anchor`, or by itself if the two would share a token."""
    llm = model.llm
    encoded = text.encode()
    skipped = len(llm.tokenize(anchor, add_bos=False))
    anchored = llm.tokenize(anchor + encoded, add_bos=False, special=special)[skipped:]
    if llm.detokenize(anchored, special=special) == encoded:
        return tuple(anchored)
    return tuple(llm.tokenize(encoded, add_bos=False, special=special))


def _closing_tokens(vocabulary: Vocabulary, is_quoted: bool) -> npt.NDArray[np.intp]:
    """Return the tokens which show that a label is complete: punctuation, and those that end a reply."""
    known = _closers.setdefault(vocabulary, {})
    if is_quoted not in known:
        closes = (_CLOSES_QUOTE if is_quoted else _CLOSES_WORD).match
        tokens = [token for token in range(vocabulary.size) if closes(vocabulary.piece(token).decode(errors="replace"))]
        known[is_quoted] = np.union1d(np.array(tokens, np.intp), vocabulary.ending_tokens)
    return known[is_quoted]


def labelled_chat(
    model: Model, body: ChatBody, planned: PlannedChat, settings: TemplateSettings
) -> tuple[Prompt, Labels]:
    """Return the prompt of a chat that has `labels`, and those labels as the engine scores them."""
    assert body.labels
    chat = planned.chat
    # Examples show the model how to answer, and other words before the label would break their pattern.
    has_examples = any(each.role == "assistant" and each.content.strip() in body.labels for each in chat.messages)
    opener = "" if has_examples else OPENER
    if planned.guide:  # The model reasons first, so the engine writes the opener after that.
        tags = chat.capabilities.reasoning_format
        lead = tags.reasoning_end + chat.capabilities.before_answer
        end = tags.answer_end
        found = labels_after(model, chat.prompt, body.labels, lead, end, opener=opener, has_examples=has_examples)
        return chat.prompt, found
    prompt, labels = _opened(model, chat, body.labels, opener)
    if has_examples or sum(map(len, labels.spellings)) > _MOST_PROBED_TOKENS:
        return prompt, replace(labels, opener=())
    question = _question_of(body, chat_of(body, settings.dated()), labels.names)
    return prompt, _with_probes(weakref.ref(model), labels, _ChatKey(repr(question), question))


def _opened(model: Model, chat: RenderedChat, names: Sequence[str], opener: str) -> tuple[Prompt, Labels]:
    """Return the chat's prompt with `opener` at its end, and the labels. A chat that has examples has no opener."""
    tags = chat.capabilities.reasoning_format
    has_examples = not opener
    # A template with channels leaves the choice of one to the model when there are tools.
    if tags.answer_starts and not tags.is_answering_after(chat.reply_format.opening):
        opener = tags.answer_starts[0] + opener
    labels = labels_after(model, chat.prompt, names, None, tags.answer_end, opener=opener, has_examples=has_examples)
    return Prompt(np.concatenate([chat.prompt.tokens, as_tokens(labels.opener)]), chat.prompt.media), labels


def _question_of(body: ChatBody, chat: ChatInput, names: Sequence[str]) -> ChatInput:
    """Return a chat that asks for these labels, and whose last message has `{}` in place of the text to sort.

    It must hold nothing of the row, or the correction would cancel the row's own evidence. So it is the request's own
    question only where `label_template` tells the two apart. That question must also name the labels. Otherwise a
    label makes no sense as its text: "Does this mention an animal? yes" rightly gets a no.
    """
    if body.label_template and not body.media_parts():
        messages: Messages = [*body.messages[:-1], {"role": "user", "content": body.label_template}]
        text = " ".join(str(message.get("content")) for message in messages)
        if all(compiled(rf"(?<!\w){regex.escape(name)}(?!\w)", regex.IGNORECASE).search(text) for name in names):
            return replace(chat, messages=messages)
    content = f"Which is it: {', '.join(names)}?\n{{}}"
    return replace(chat, messages=[{"role": "user", "content": content}], tools=Toolset())


@dataclass(frozen=True)
class _ChatKey:
    """A chat that a memo can use as a key. A `ChatInput` holds lists and dicts, so only `key` is compared."""

    key: str
    chat: ChatInput = field(compare=False)


@memoized(16)
def _with_probes(owner: weakref.ref[Model], labels: Labels, question: _ChatKey) -> Labels:
    """Add a probe with each label as the text, and one with no content. A fair model favours no label over them all.

    A job's rows get the same object, so the engine runs its probes once.
    """
    model = owner()
    assert model
    probes = []
    *earlier, last = question.chat.messages
    try:
        for text in (*labels.names, _NO_CONTENT):
            messages = [*earlier, {"role": "user", "content": last["content"].replace("{}", text)}]
            rendered = render_chat(model, replace(question.chat, messages=messages))
            probes.append(_opened(model, rendered, labels.names, OPENER)[0])
    except LlamaKVError:  # The context is too small for them, or the template takes no such message.
        probes = []
    return replace(labels, opener=(), probes=tuple(probes))
