"""Finds out what a chat template can show, and how its model writes replies, by rendering sample conversations.

No template is known by its name, so a new model needs no code. Each fact is found when it is first needed.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from llamakv.cache.namespaces import memoized
from llamakv.output import tool_formats
from llamakv.output.reasoning_formats import ReasoningFormat, reasoning_format_in
from llamakv.output.tool_formats import SAMPLE_KEYS, SAMPLE_TOOLS, CallFormat, common_end, common_start, units
from llamakv.output.tools import MessageCall, Toolset
from llamakv.prompt.messages import REASONING_FIELDS, Message, text_part
from llamakv.prompt.template import ChatTemplate, TemplateError, TemplateValue
from llamakv.prompt.tokenizer import MEDIA

_THINKING_PART = "a part of the content"
_SHORT_ID_LENGTH = 9
_REPEATS = re.compile(r"(.{1,8}?)\1{2,}", re.DOTALL)

# The samples. Their texts are single words, which no template escapes.
_SYSTEM = Message("system", "systemtext")
_QUESTION = Message("user", "usertext")
_OTHER_QUESTION = Message("user", "othertext")
_ANSWER = Message("assistant", "replytext")
_THOUGHT = "thoughttext"
_KEY = SAMPLE_KEYS[0]
_CALL = MessageCall("idforcall", SAMPLE_TOOLS[0], {_KEY: "valuetext"})
_CALLING = Message("assistant", calls=(_CALL,))
_RESULT = Message("tool", "resulttext", call_id=_CALL.id, others={"name": _CALL.name})
_PROPERTIES = {key: {"type": "string", "description": "A key"} for key in SAMPLE_KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = Toolset.of([{"name": name, "description": "purposetext", "parameters": _PARAMETERS} for name in SAMPLE_TOOLS])


@dataclass(frozen=True)
class Spelling:
    """The shape in which a template needs its messages."""

    as_parts: bool = False
    """Whether content must be a list of parts, and not a string."""
    media_as_parts: bool = False
    """Whether content that has media is a list of parts."""
    media_type: str = "text"
    """The type of the part that holds a media mark."""
    reasoning_field: str | None = None
    """The field that holds a reply's reasoning, or `_THINKING_PART`. None means that the template shows none."""
    needs_reasoning: bool = False
    """Whether every reply must have that field, even if it is empty."""
    arguments_as_text: bool = False
    """Whether a call's arguments are JSON text, and not an object."""
    no_content: str | None = ""
    """The content of a reply that has only calls."""
    short_ids: bool = False
    """Whether a call's id must be nine letters or digits, as Mistral's templates demand."""

    def spell(self, message: Message) -> TemplateValue:
        """Return the message as the template takes it."""
        fields: TemplateValue = {"role": message.role, "content": message.content, **message.others}
        if message.reasoning and self.reasoning_field == _THINKING_PART:
            fields["content"] = [{"type": "thinking", "thinking": message.reasoning}, *self._parts(message.content)]
        elif self.as_parts or (self.media_as_parts and MEDIA.search(message.content)):
            fields["content"] = self._parts(message.content)
        has_field = message.role == "assistant" and (message.reasoning or self.needs_reasoning)
        if has_field and self.reasoning_field in REASONING_FIELDS:
            fields[self.reasoning_field] = message.reasoning or ""
        if message.calls:
            fields["content"] = fields["content"] or self.no_content
            fields["tool_calls"] = [self._call(call) for call in message.calls]
        if message.role == "tool":
            fields["tool_call_id"] = self._id(message.call_id)
        return fields

    def _parts(self, content: str) -> list[TemplateValue]:
        parts: list[TemplateValue] = []
        position = 0
        for mark in MEDIA.finditer(content):
            if position < mark.start():
                parts.append(text_part(content[position : mark.start()]))
            value = mark[0] if self.media_type == "text" else {"url": mark[0]}
            parts.append({"type": self.media_type, self.media_type: value})
            position = mark.end()
        if position < len(content) or not parts:
            parts.append(text_part(content[position:]))
        return parts

    def _call(self, call: MessageCall) -> TemplateValue:
        arguments = call.arguments_json if self.arguments_as_text else call.arguments
        return {"id": self._id(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _id(self, given: str) -> str:
        is_kept = not self.short_ids or (len(given) == _SHORT_ID_LENGTH and given.isalnum())
        return given if is_kept else hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID_LENGTH]


class TemplateCapabilities:
    """What one template can show under one set of variables, and the formats of its model's replies."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any]) -> None:
        self.template = template
        self._variables = variables
        self._remembered_dropped_role = memoized(256)(self._find_dropped_role)

    # How messages are spelled

    @cached_property
    def spelling(self) -> Spelling:
        """The spelling for conversations without calls or reasoning. It takes fewer samples than `full_spelling`."""
        parts = Spelling(as_parts=True)
        takes_parts = self._shows(_QUESTION, spelling=parts) and "'text'" not in self._sample(_QUESTION, spelling=parts)
        as_parts = takes_parts and not self._shows(_QUESTION, spelling=Spelling())
        spelling = Spelling(as_parts, media_as_parts=takes_parts)
        if self.template.shows_image_urls:
            spelling = replace(spelling, media_as_parts=True, media_type="image_url")
        with_reasoning = replace(spelling, reasoning_field=REASONING_FIELDS[0], needs_reasoning=True)
        turns = (_QUESTION, _ANSWER, _OTHER_QUESTION)
        needs_reasoning = not self._shows(*turns, spelling=spelling) and self._shows(*turns, spelling=with_reasoning)
        return with_reasoning if needs_reasoning else spelling

    @cached_property
    def full_spelling(self) -> Spelling:
        """The spelling for conversations with calls or reasoning."""
        options = product(("", None), (False, True))
        for_calls = (replace(self.spelling, no_content=empty, arguments_as_text=as_text) for empty, as_text in options)
        spelling = next(filter(self._shows_call, for_calls), self.spelling)
        long_id = replace(_CALLING, calls=(_CALL._replace(id="call_" + "a" * 24),))
        short_ids = self._shows_call(spelling) and not self._sample(_QUESTION, long_id, tools=_TOOLS, spelling=spelling)
        for_reasoning = (replace(spelling, reasoning_field=name) for name in (*REASONING_FIELDS, _THINKING_PART))
        return replace(next(filter(self._shows_reasoning, for_reasoning), spelling), short_ids=short_ids)

    def _shows_call(self, spelling: Spelling) -> bool:
        """Return whether a call's arguments come out, and neither as a Python dict nor escaped twice."""
        text = self._sample(_QUESTION, _CALLING, tools=_TOOLS, spelling=spelling, awaits_reply=False)
        return _CALL.arguments[_KEY] in text and repr(_CALL.arguments) not in text and '\\"valuetext' not in text

    def _shows_reasoning(self, spelling: Spelling) -> bool:
        """Return whether the reasoning of an answer or of a call comes out, and not as a printed dict."""
        replies = (replace(message, reasoning=_THOUGHT) for message in (_ANSWER, _CALLING))
        texts = (self._sample(_QUESTION, each, tools=_TOOLS, spelling=spelling, awaits_reply=False) for each in replies)
        return any(_THOUGHT in text and not re.search(rf"""thinking['"]: ?['"]{_THOUGHT}""", text) for text in texts)

    # Which conversations are shown whole

    @cached_property
    def is_understood(self) -> bool:
        """Whether a plain question comes out. If not, samples tell nothing, and messages go in as they are."""
        return self._shows(_QUESTION)

    @cached_property
    def takes_system(self) -> bool:
        """Whether a conversation may start with a system message."""
        return self._shows(_SYSTEM, _QUESTION)

    @cached_property
    def takes_late_system(self) -> bool:
        """Whether a system message may come after other messages."""
        late = replace(_SYSTEM, content="latetext")
        samples = ([_QUESTION, _ANSWER, late, _OTHER_QUESTION], [_SYSTEM, _QUESTION, late], [_SYSTEM, late, _QUESTION])
        return all(self._shows(*messages) for messages in samples)

    @cached_property
    def takes_any_order(self) -> bool:
        """Whether the user and the assistant need not take turns."""
        again = replace(_ANSWER, content="againtext")
        return self._shows(_ANSWER, _QUESTION, _OTHER_QUESTION, again, replace(again, content="moretext"), _QUESTION)

    @cached_property
    def needs_a_question(self) -> bool:
        """Whether a conversation must have a user's message."""
        return not self._shows(_SYSTEM)

    @cached_property
    def takes_empty_reply(self) -> bool:
        return self._shows(_QUESTION, Message("assistant"), _OTHER_QUESTION)

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the definitions of tools come out."""
        return "purposetext" in self._sample(_QUESTION, tools=_TOOLS)

    @cached_property
    def moves_tools(self) -> bool:
        """Whether the tools go with the latest question, so that each turn has them in another place."""
        text = self._sample(_QUESTION, _ANSWER, _OTHER_QUESTION, tools=_TOOLS)
        return text.find("purposetext") > text.find(_ANSWER.content) >= 0

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows_call(self.full_spelling)

    @cached_property
    def shows_results(self) -> bool:
        """Whether the role `tool` is known. A template that prints any role as it is has not taught its model this."""
        if not self.shows_tools and not re.search(r"""['"]tool['"]""", self.template.source):
            return False
        return self._shows_after_question(_CALLING if self.shows_calls else _ANSWER, _RESULT)

    @cached_property
    def takes_question_after_result(self) -> bool:
        return self._shows_after_question(_CALLING, _RESULT, _OTHER_QUESTION)

    @cached_property
    def shows_several_calls(self) -> bool:
        """Whether one message may have more than one call."""
        other = MessageCall("idofother", SAMPLE_TOOLS[1], {_KEY: "secondtext"})
        return self._shows_after_question(replace(_CALLING, calls=(_CALL, other)), _RESULT)

    @cached_property
    def shows_text_before_calls(self) -> bool:
        """Whether one message may have both content and calls."""
        return self._shows_after_question(replace(_CALLING, content=_ANSWER.content, reasoning=_THOUGHT), _RESULT)

    def dropped_role(self, roles: Sequence[str]) -> str | None:
        """Return the role of the first message that the template would drop from such a conversation, or None.

        In `roles`, "calls" stands for a reply with calls.
        """
        kinds = list(dict.fromkeys(roles))
        letters = {role: chr(index) for index, role in enumerate(kinds)}
        # An agent's history repeats a few patterns, and two rounds of one tell as much as hundreds.
        shortened = _REPEATS.sub(r"\1\1", "".join(letters[role] for role in roles))
        return self._remembered_dropped_role(tuple(kinds[ord(letter)] for letter in shortened))

    def _find_dropped_role(self, roles: Sequence[str]) -> str | None:
        messages = []
        for index, role in enumerate(roles):
            if role == "calls":
                messages.append(replace(_CALLING, calls=(_CALL._replace(id=f"call{index:05}"),)))
            else:
                message = replace(_RESULT, call_id=f"call{index - 1:05}") if role == "tool" else Message(role)
                messages.append(replace(message, content=f"text{index}of"))
        if "calls" in roles or "tool" in roles:
            text = self._sample(*messages, tools=_TOOLS, spelling=self.full_spelling)
        else:
            text = self._sample(*messages)
        shown = set(re.findall(r"text\d+of", text)) | {""}
        return next((each.role for each in messages if text and each.content not in shown), None)

    # How the model writes replies

    @cached_property
    def reasoning_format(self) -> ReasoningFormat:
        """The markers around reasoning, from the template's source or else from what it renders."""
        found = reasoning_format_in(self.template.source)
        return found or reasoning_format_in(self._sample(_QUESTION, _ANSWER, _OTHER_QUESTION)) or ReasoningFormat()

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether a prompt ends with the marker that starts reasoning."""
        return self.reasoning_format.is_reasoning_after(self.reasoning_format.opening_in(self._sample(_QUESTION)))

    @cached_property
    def before_answer(self) -> str:
        """The text between the end of a reasoning and the answer."""
        tags = self.reasoning_format
        reply = replace(_ANSWER, reasoning=_THOUGHT)
        sample = self._sample(_QUESTION, reply, spelling=self.full_spelling, awaits_reply=False)
        found = re.search(f"(?s){_THOUGHT}.*?{re.escape(tags.reasoning_end)}(.*?){_ANSWER.content}", sample)
        return found[1] if found else tags.joiner + "".join(tags.answer_starts[:1])

    @cached_property
    def around_reasoning_in_content(self) -> tuple[str, str] | None:
        """The texts before and after a reasoning that must go into a reply's content to be shown.

        None means that the template has a field for reasoning, would cut it out, or writes an empty one of its own.
        """
        tags = self.reasoning_format
        if self.full_spelling.reasoning_field or not tags.reasoning_start or tags.answer_starts:
            return None
        around = (tags.reasoning_start + tags.line_break, tags.closing)
        reply = replace(_ANSWER, content=_THOUGHT.join(around) + _ANSWER.content)
        shown = self._sample(_QUESTION, reply, _OTHER_QUESTION).partition(_QUESTION.content)[2]
        before, is_shown, _ = shown.partition(_THOUGHT)
        return around if is_shown and before.count(tags.reasoning_start) == 1 else None

    @cached_property
    def own_call_format(self) -> CallFormat | None:
        """The format in which the template writes calls. None means that it writes none that can be described."""
        return tool_formats.infer_tool_format(self._reply_with) if self.shows_calls else None

    @cached_property
    def call_formats(self) -> tuple[CallFormat, ...]:
        """All the formats that calls are parsed in. The first is the one that llamakv writes, and constrains to."""
        own = [self.own_call_format] if self.own_call_format else []
        formats = (*tool_formats.declared_formats(self.template.source), *own) or (tool_formats.HERMES,)
        return (*formats, *tool_formats.variants_of(formats[0]))

    def _reply_with(self, calls: list[MessageCall]) -> str:
        """Render a reply that has only these calls, without the header and the ending that every reply has."""
        calling = self._after_question(Message("assistant", calls=tuple(calls)))
        answering, awaiting = self._after_question(_ANSWER), self._after_question()
        header = common_start(common_start(calling, answering), awaiting)
        # Some templates put an instruction between the last message and the header of the reply.
        if awaiting and calling[len(header) :].startswith(last := units(awaiting)[-1]) and last[0] + last[-1] == "<>":
            header += last
        without_markers = self.reasoning_format.without_leading_markers
        ending = common_end(calling, without_markers(answering.partition(_ANSWER.content)[2]))
        return without_markers(calling[len(header) :]).removesuffix(ending).rstrip()

    # Rendering samples

    def _sample(
        self,
        *messages: Message,
        tools: Toolset | None = None,
        spelling: Spelling | None = None,
        awaits_reply: bool = True,
    ) -> str:
        """Render the messages, by default in the usual spelling. The text is empty if the template fails."""
        spelled = list(map((spelling or self.spelling).spell, messages))
        listed = tools.as_list() if tools else None
        try:
            return self.template.render(spelled, listed, self._variables, awaits_reply=awaits_reply).text
        except TemplateError:
            return ""

    def _shows(self, *messages: Message, tools: Toolset | None = None, spelling: Spelling | None = None) -> bool:
        """Return whether the texts and the arguments of all the messages come out, in order."""
        texts = [text for each in messages for text in (each.content, *(call.arguments[_KEY] for call in each.calls))]
        sample = self._sample(*messages, tools=tools, spelling=spelling)
        return bool(re.search(".*".join(filter(None, texts)), sample, re.DOTALL))

    def _shows_after_question(self, *messages: Message) -> bool:
        return self._shows(_QUESTION, *messages, tools=_TOOLS, spelling=self.full_spelling)

    def _after_question(self, *messages: Message) -> str:
        """Return what is rendered after a question with tools. With no further messages, that opens the reply."""
        text = self._sample(_QUESTION, *messages, tools=_TOOLS, spelling=self.full_spelling, awaits_reply=not messages)
        return text.partition(_QUESTION.content)[2]


def capabilities_of(template: ChatTemplate, variables: Mapping[str, Any]) -> TemplateCapabilities:
    """Return a template's capabilities. They are remembered for each set of variables, which can change its formats."""
    return _capabilities_of(template, json.dumps(variables, sort_keys=True, default=lambda value: None))


@memoized(32)
def _capabilities_of(template: ChatTemplate, variables: str) -> TemplateCapabilities:
    return TemplateCapabilities(template, json.loads(variables))
