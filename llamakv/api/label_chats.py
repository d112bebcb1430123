"""How a chat is asked for a label: the words that open its reply, and the probes that measure the model's bias."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import regex

from llamakv.api.bodies import ChatBody
from llamakv.api.chats import PlannedChat, chat_of
from llamakv.api.labels import OPENER, labels_after
from llamakv.conversation.messages import Messages
from llamakv.conversation.patterns import compiled
from llamakv.conversation.rendering import ChatInput, RenderedChat, render_chat
from llamakv.conversation.tools import Toolset
from llamakv.errors import LlamaKVError
from llamakv.llama.memos import memoized
from llamakv.llama.model import Model
from llamakv.llama.prompts import Prompt
from llamakv.prefix.tokens import as_tokens
from llamakv.request import Labels
from llamakv.settings import TemplateSettings

_NO_CONTENT = "N/A"
# Each label has a probe, and each probe scores every label, so the cost grows with the square of their length.
_MOST_PROBED_TOKENS = 200


def labelled_chat(
    model: Model, body: ChatBody, planned: PlannedChat, settings: TemplateSettings
) -> tuple[Prompt, Labels]:
    """Return the prompt of a chat that has `labels`, and those labels as the engine scores them."""
    assert body.labels
    chat, layout = planned.chat, planned.chat.dialect.layout
    # Examples show the model how to answer, and other words before the label would break their pattern.
    has_examples = any(each.role == "assistant" and each.content.strip() in body.labels for each in chat.messages)
    opener = "" if has_examples else OPENER
    if planned.guide:  # The model reasons first, so the engine writes the opener after that.
        lead = layout.reasoning_end + chat.dialect.before_answer
        return chat.prompt, labels_after(
            model, chat.prompt, body.labels, lead, layout.answer_end, opener=opener, has_examples=has_examples
        )
    prompt, labels = _opened(model, chat, body.labels, opener)
    if has_examples or sum(map(len, labels.spellings)) > _MOST_PROBED_TOKENS:
        return prompt, replace(labels, opener=())
    question = _question_of(body, chat_of(body, settings.dated()), labels.names)
    return prompt, _with_probes(weakref.ref(model), labels, _Keyed(repr(question), question))


def _opened(model: Model, chat: RenderedChat, names: Sequence[str], opener: str) -> tuple[Prompt, Labels]:
    """Return the chat's prompt with the labels' opener at its end, and the labels."""
    layout, has_examples = chat.dialect.layout, not opener
    # A template with channels leaves the choice of one to the model when there are tools.
    if layout.answer_starts and not layout.is_answering_after(chat.reply_format.opening):
        opener = layout.answer_starts[0] + opener
    labels = labels_after(model, chat.prompt, names, None, layout.answer_end, opener=opener, has_examples=has_examples)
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
class _Keyed:
    """A chat that a cache can use as a key."""

    key: str
    chat: ChatInput = field(compare=False)


@memoized(16)
def _with_probes(owner: weakref.ref[Model], labels: Labels, question: _Keyed) -> Labels:
    """Add a probe with each label as the text, and one with no content. A fair model favours no label over them all.

    A job's rows get the same object, so the engine runs its probes once.
    """
    model, probes = owner(), []
    assert model
    *earlier, last = question.chat.messages
    try:
        for text in (*labels.names, _NO_CONTENT):
            messages = [*earlier, {"role": "user", "content": last["content"].replace("{}", text)}]
            rendered = render_chat(model, replace(question.chat, messages=messages))
            probes.append(_opened(model, rendered, labels.names, OPENER)[0])
    except LlamaKVError:  # The context is too small for them, or the template takes no such message.
        probes = []
    return replace(labels, opener=(), probes=tuple(probes))
