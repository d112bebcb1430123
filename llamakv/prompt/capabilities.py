"""What one template can show, and how its model replies. Each fact is found when first needed, by rendering samples."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llamakv.cache.namespaces import memoized
from llamakv.output.reasoning_formats import ReasoningFormat, reasoning_format_of
from llamakv.output.tool_formats import (
    FIRST,
    HERMES,
    KEYS,
    SECOND,
    CallFormat,
    common_end,
    common_start,
    declared_formats,
    infer_tool_format,
    units,
    variants_of,
)
from llamakv.output.tools import MessageCall, Toolset
from llamakv.prompt.messages import REASONING_FIELDS, Message
from llamakv.prompt.template import ChatTemplate, TemplateError, TemplateValue
from llamakv.prompt.tokenizer import MEDIA

_THINKING_PART = "a part of the content"
_SHORT_ID = 9
_REPEATS = re.compile(r"(.{1,8}?)\1{2,}", re.DOTALL)
_SYSTEM, _QUESTION, _ANSWER = (
    Message("system", "systemtext"),
    Message("user", "usertext"),
    Message("assistant", "replytext"),
)
_OTHER_QUESTION = Message("user", "othertext")
_CALL = MessageCall("idforcall", FIRST, {KEYS[0]: "valuetext"})
_CALLING = Message("assistant", calls=(_CALL,))
_RESULT = Message("tool", "resulttext", call_id=_CALL.id, others={"name": FIRST})
_THOUGHT = "thoughttext"
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "A key"} for key in KEYS}}
_TOOLS = Toolset.of(
    [
        {"name": name, "description": "purposetext", "parameters": _PARAMETERS | {"required": []}}
        for name in (FIRST, SECOND)
    ]
)


@dataclass(frozen=True)
class Spelling:
    """How a message must be given to a template."""

    as_parts: bool = False
    media_as_parts: bool = False
    media_type: str = "text"
    reasoning_field: str | None = None
    needs_reasoning: bool = False
    arguments_as_text: bool = False
    no_content: str | None = ""
    """Beside calls."""
    short_ids: bool = False

    def spell(self, message: Message) -> TemplateValue:
        fields: TemplateValue = {"role": message.role, "content": message.content, **message.others}
        reasoning, has_media = message.reasoning, MEDIA.search(message.content)
        thoughts = [{"type": "thinking", "thinking": reasoning}] * bool(
            reasoning and self.reasoning_field == _THINKING_PART
        )
        if self.as_parts or thoughts or (has_media and self.media_as_parts):
            fields["content"] = thoughts + self._parts(message.content)
        if (
            message.role == "assistant"
            and self.reasoning_field in REASONING_FIELDS
            and (reasoning or self.needs_reasoning)
        ):
            fields[self.reasoning_field] = reasoning or ""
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
            parts += [{"type": "text", "text": text} for text in [content[position : mark.start()]] if text]
            value = mark[0] if self.media_type == "text" else {"url": mark[0]}
            parts.append({"type": self.media_type, self.media_type: value})
            position = mark.end()
        return parts + [{"type": "text", "text": content[position:]}] * (position < len(content) or not parts)

    def _call(self, call: MessageCall) -> TemplateValue:
        arguments = call.arguments_json if self.arguments_as_text else call.arguments
        return {"id": self._id(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _id(self, given: str) -> str:
        is_kept = not self.short_ids or (len(given) == _SHORT_ID and given.isalnum())
        return given if is_kept else hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID]


def capabilities_of(template: ChatTemplate, variables: Mapping[str, Any]) -> "TemplateCapabilities":
    """Variables can change a template's formats, so each set of them has a dialect."""
    return _dialect(template, json.dumps(variables, sort_keys=True, default=lambda value: None))


@memoized(32)
def _dialect(template: ChatTemplate, variables: str) -> "TemplateCapabilities":
    return TemplateCapabilities(template, json.loads(variables))


class TemplateCapabilities:
    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any]) -> None:
        self.template = template
        self._variables = variables
        self._left_out_of = memoized(256)(self._left_out)

    def sample(
        self,
        *messages: Message,
        tools: Toolset | None = None,
        spelling: Spelling | None = None,
        awaits_reply: bool = True,
    ) -> str:
        """Empty if the template fails."""
        spelled = list(map((spelling or self.spelling).spell, messages))
        try:
            return self.template.render(
                spelled, tools.as_list() if tools else None, self._variables, awaits_reply=awaits_reply
            ).text
        except TemplateError:
            return ""

    def shows(self, *messages: Message, tools: Toolset | None = None, spelling: Spelling | None = None) -> bool:
        """Whether all their texts come out, in order."""
        texts = (
            text for each in messages for text in (each.content, *(call.arguments[KEYS[0]] for call in each.calls))
        )
        return bool(
            re.search(".*".join(filter(None, texts)), self.sample(*messages, tools=tools, spelling=spelling), re.DOTALL)
        )

    @cached_property
    def spelling(self) -> Spelling:
        parts = Spelling(as_parts=True)
        takes_parts = self.shows(_QUESTION, spelling=parts) and "'text'" not in self.sample(_QUESTION, spelling=parts)
        as_parts = takes_parts and not self.shows(_QUESTION, spelling=Spelling())
        spelling = Spelling(as_parts, takes_parts)
        if self.template.shows_image_urls:
            spelling = replace(spelling, media_as_parts=True, media_type="image_url")
        always = replace(spelling, reasoning_field=REASONING_FIELDS[0], needs_reasoning=True)
        turns = (_QUESTION, _ANSWER, _OTHER_QUESTION)
        return always if not self.shows(*turns, spelling=spelling) and self.shows(*turns, spelling=always) else spelling

    @cached_property
    def full_spelling(self) -> Spelling:
        """For conversations with calls or reasoning."""
        spelling = self.spelling
        options = (
            replace(spelling, arguments_as_text=text, no_content=none) for none in ("", None) for text in (False, True)
        )
        spelling = next(filter(self._shows_call, options), spelling)
        long_id = [replace(_CALLING, calls=(_CALL._replace(id="call_" + "a" * 24),))]
        short_ids = self._shows_call(spelling) and not self.sample(_QUESTION, *long_id, tools=_TOOLS, spelling=spelling)
        fields = (replace(spelling, reasoning_field=name) for name in (*REASONING_FIELDS, _THINKING_PART))
        return replace(next(filter(self._shows_reasoning, fields), spelling), short_ids=short_ids)

    def _shows_call(self, spelling: Spelling) -> bool:
        text = self.sample(_QUESTION, _CALLING, tools=_TOOLS, spelling=spelling, awaits_reply=False)
        return _CALL.arguments[KEYS[0]] in text and repr(_CALL.arguments) not in text and '\\"valuetext' not in text

    def _shows_reasoning(self, spelling: Spelling) -> bool:
        replies = (replace(message, reasoning=_THOUGHT) for message in (_ANSWER, _CALLING))
        texts = (self.sample(_QUESTION, each, tools=_TOOLS, spelling=spelling, awaits_reply=False) for each in replies)
        return any(_THOUGHT in text and not re.search(rf"""thinking['"]: ?['"]{_THOUGHT}""", text) for text in texts)

    @cached_property
    def is_understood(self) -> bool:
        """Otherwise samples tell nothing, and messages go in as they are."""
        return self.shows(_QUESTION)

    @cached_property
    def takes_system(self) -> bool:
        return self.shows(_SYSTEM, _QUESTION)

    @cached_property
    def takes_late_system(self) -> bool:
        late = replace(_SYSTEM, content="latetext")
        conversations = (
            [_QUESTION, _ANSWER, late, _OTHER_QUESTION],
            [_SYSTEM, _QUESTION, late],
            [_SYSTEM, late, _QUESTION],
        )
        return all(self.shows(*messages) for messages in conversations)

    @cached_property
    def takes_any_order(self) -> bool:
        again = replace(_ANSWER, content="againtext")
        return self.shows(_ANSWER, _QUESTION, _OTHER_QUESTION, again, replace(again, content="moretext"), _QUESTION)

    @cached_property
    def needs_a_question(self) -> bool:
        return not self.shows(_SYSTEM)

    @cached_property
    def takes_empty_reply(self) -> bool:
        return self.shows(_QUESTION, Message("assistant"), _OTHER_QUESTION)

    @cached_property
    def shows_tools(self) -> bool:
        return "purposetext" in self.sample(_QUESTION, tools=_TOOLS)

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows_call(self.full_spelling)

    @cached_property
    def shows_results(self) -> bool:
        """A template that prints any role as it is has not taught its model this one."""
        calling = _CALLING if self.shows_calls else _ANSWER
        is_known = self.shows_tools or re.search(r"""['"]tool['"]""", self.template.source)
        return bool(is_known) and self.shows(_QUESTION, calling, _RESULT, tools=_TOOLS, spelling=self.full_spelling)

    @cached_property
    def takes_question_after_result(self) -> bool:
        return self.shows(_QUESTION, _CALLING, _RESULT, _OTHER_QUESTION, tools=_TOOLS, spelling=self.full_spelling)

    @cached_property
    def shows_several_calls(self) -> bool:
        other = MessageCall("idofother", SECOND, {KEYS[0]: "secondtext"})
        both = replace(_CALLING, calls=(_CALL, other))
        return self.shows(_QUESTION, both, _RESULT, tools=_TOOLS, spelling=self.full_spelling)

    @cached_property
    def shows_text_before_calls(self) -> bool:
        both = replace(_CALLING, content=_ANSWER.content, reasoning=_THOUGHT)
        return self.shows(_QUESTION, both, _RESULT, tools=_TOOLS, spelling=self.full_spelling)

    @cached_property
    def layout(self) -> ReasoningFormat:
        def texts() -> Iterator[str]:
            yield self.template.source
            yield self.sample(_QUESTION, _ANSWER, _OTHER_QUESTION)

        return reasoning_format_of(texts())

    @cached_property
    def opens_reasoning(self) -> bool:
        return self.layout.is_reasoning_after(self.layout.opening_in(self.sample(_QUESTION)))

    @cached_property
    def before_answer(self) -> str:
        """What comes between the end of a reasoning and the answer."""
        layout = self.layout
        sample = self.sample(
            _QUESTION, replace(_ANSWER, reasoning=_THOUGHT), spelling=self.full_spelling, awaits_reply=False
        )
        found = re.search(f"(?s){_THOUGHT}.*?{re.escape(layout.reasoning_end)}(.*?){_ANSWER.content}", sample)
        return found[1] if found else layout.joiner + "".join(layout.answer_starts[:1])

    @cached_property
    def own_call_format(self) -> CallFormat | None:
        return infer_tool_format(self._reply_with) if self.shows_calls else None

    @cached_property
    def call_formats(self) -> tuple[CallFormat, ...]:
        """All that replies are read by. The first is the one to write."""
        own = [self.own_call_format] if self.own_call_format else []
        formats = (*declared_formats(self.template.source), *own) or (HERMES,)
        return (*formats, *variants_of(formats[0]))

    def _reply_with(self, calls: list[MessageCall]) -> str:
        def after_question(*messages: Message) -> str:
            text = self.sample(
                _QUESTION, *messages, tools=_TOOLS, spelling=self.full_spelling, awaits_reply=not messages
            )
            return text.partition(_QUESTION.content)[2]

        calling, answering = after_question(Message("assistant", calls=tuple(calls))), after_question(_ANSWER)
        awaiting = after_question()
        header = common_start(common_start(calling, answering), awaiting)
        # Some templates put an instruction between the last message and the header of the reply.
        if awaiting and calling[len(header) :].startswith(last := units(awaiting)[-1]) and last[0] + last[-1] == "<>":
            header += last
        ending = common_end(calling, self.layout.without_leading_markers(answering.partition(_ANSWER.content)[2]))
        return self.layout.without_leading_markers(calling[len(header) :]).removesuffix(ending).rstrip()

    def left_out(self, roles: Sequence[str]) -> str | None:
        """The role of the first message that the template would drop from a conversation of these roles."""
        kinds = list(dict.fromkeys(roles))
        letters = {role: chr(index) for index, role in enumerate(kinds)}
        # An agent's history repeats a few patterns, and two rounds of one tell as much as hundreds.
        shortened = _REPEATS.sub(r"\1\1", "".join(map(letters.__getitem__, roles)))
        return self._left_out_of(tuple(kinds[ord(letter)] for letter in shortened))

    def _left_out(self, roles: Sequence[str]) -> str | None:
        messages = []
        for index, role in enumerate(roles):
            if role == "calls":
                messages.append(replace(_CALLING, calls=(_CALL._replace(id=f"call{index:05}"),)))
            else:
                message = replace(_RESULT, call_id=f"call{index - 1:05}") if role == "tool" else Message(role)
                messages.append(replace(message, content=f"text{index}of"))
        has_tools = "calls" in roles or "tool" in roles
        text = self.sample(
            *messages, tools=_TOOLS if has_tools else None, spelling=self.full_spelling if has_tools else None
        )
        shown = set(re.findall(r"text\d+of", text)) | {""}
        return next((each.role for each in messages if text and each.content not in shown), None)
