"""A chat body's prompt, and the form that its reply must have."""

from dataclasses import replace
from typing import NamedTuple

from llamakv.llamacpp.guidance import Guide
from llamakv.model import Model
from llamakv.output.grammar import reasoning_grammar, reply_grammar
from llamakv.output.parser import ChatReplyReader
from llamakv.output.schemas import schema_of
from llamakv.output.tools import ToolChoice, Toolset
from llamakv.output.tools import tool_choice_of as tool_choice_of
from llamakv.output.validation import ReplySchemas, reply_schemas
from llamakv.prompt.render import ChatInput, RenderedChat, asks_for_reasoning, render_chat
from llamakv.prompt.tokenizer import specials_of
from llamakv.protocols.bodies import ChatBody
from llamakv.settings import TemplateSettings


class PlannedChat(NamedTuple):
    chat: RenderedChat
    reading: ChatReplyReader
    choice: ToolChoice
    guide: Guide | None
    banned_tokens: list[int]
    schemas: ReplySchemas | None


def chat_of(body: ChatBody, settings: TemplateSettings) -> ChatInput:
    tools = Toolset.of(body.functions or body.tools)
    chat = ChatInput(
        body.messages, settings, tools, body.reasoning_effort, body.chat_template_kwargs, bool(body.grammar)
    )
    if body.labels and not asks_for_reasoning(chat):
        return replace(chat, variables={**chat.variables, "enable_thinking": False})
    return chat


def plan_chat(model: Model, body: ChatBody, settings: TemplateSettings) -> PlannedChat:
    given = chat_of(body, settings)
    tools = given.tools
    choice = tool_choice_of(body.function_call or body.tool_choice, tools)
    choice = ToolChoice([]) if body.labels else choice
    # `response_format` shapes text, and a call has none.
    schema = None if choice.is_required else schema_of(body.response_format)
    schemas = reply_schemas(schema, tools if choice.names else None, choice.names if choice.is_required else ())
    chat, specials = render_chat(model, given), specials_of(model)
    call_formats = chat.reply_format.call_formats
    reply_format = replace(
        chat.reply_format,
        call_formats=call_formats if choice.names else (),
        allowed=tuple(choice.names) if choice.names != tools.names else None,
        is_constrained=choice.is_required,
        has_one_call=choice.is_named or not body.parallel_tool_calls or bool(body.functions),
    )
    markers, guide = specials.controls_in(reply_format.markers), None
    # Under channels, a call opens with the same token as an answer.
    must_answer = tools and not choice.names and reply_format.layout.joiner and not body.grammar
    if body.labels:
        layout, opening = reply_format.layout, reply_format.opening
        if chat.may_reason and layout.reasoning_start and (not opening or layout.is_reasoning_after(opening)):
            guide = Guide(reasoning_grammar(reply_format, chat.dialect.before_answer), tuple(sorted(markers)))
    elif choice.is_required or schema is not None or must_answer:
        lark = reply_grammar(
            reply_format,
            answer=schema,
            callable_tools=choice.names,
            may_reason=chat.may_reason,
            before_ending=specials.before_ending,
        )
        guide = Guide(lark, tuple(sorted(markers)))
    # Under "none" the tools stay in the prompt, which keeps its prefix, so the way into a call is closed instead.
    opener = specials.first_in(call_formats[0].start) if tools and not choice.names else None
    banned = [opener] if opener is not None and opener not in specials.in_text(reply_format.markers) else []
    reading = ChatReplyReader(reply_format, markers, list(chat.rendered.stop))
    return PlannedChat(chat, reading, choice, guide, banned, schemas)
