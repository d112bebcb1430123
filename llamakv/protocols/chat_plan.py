"""Plans the answer to a chat body: its prompt, and how the reply is constrained, parsed and validated."""

from dataclasses import replace
from typing import NamedTuple

from llamakv.llamacpp.guidance import Guide
from llamakv.model import Model
from llamakv.output.grammar import reasoning_grammar, reply_grammar
from llamakv.output.parser import ChatReplyReader
from llamakv.output.schemas import schema_of
from llamakv.output.tools import ToolChoice, tool_choice_of
from llamakv.output.validation import ReplySchemas, reply_schemas
from llamakv.prompt.render import ChatInput, RenderedChat, asks_for_reasoning, render_chat
from llamakv.prompt.tokenizer import special_tokens_of
from llamakv.protocols.bodies import ChatBody
from llamakv.settings import TemplateSettings


class PlannedChat(NamedTuple):
    """A rendered chat, and all that shapes its reply."""

    chat: RenderedChat
    reading: ChatReplyReader
    choice: ToolChoice
    guide: Guide | None
    """The grammar for constrained decoding. With `labels`, it covers only the reasoning before them."""
    banned_tokens: list[int]
    """The tokens that must never be sampled."""
    schemas: ReplySchemas | None


def plan_chat(model: Model, body: ChatBody, settings: TemplateSettings) -> PlannedChat:
    """Render a chat body and plan its reply. Raise `LlamaKVError` if that cannot be met."""
    given = chat_of(body, settings)
    tools = given.tools
    choice = tool_choice_of(body.function_call or body.tool_choice, tools)
    if body.labels:
        choice = ToolChoice([])
    # `response_format` shapes text, and a call has none.
    schema = None if choice.is_required else schema_of(body.response_format)
    schemas = reply_schemas(schema, tools if choice.names else None, choice.names if choice.is_required else ())
    chat = render_chat(model, given)
    reply_format = replace(
        chat.reply_format,
        call_formats=chat.reply_format.call_formats if choice.names else (),
        allowed=tuple(choice.names) if choice.names != tools.names else None,
        is_constrained=choice.is_required,
        has_one_call=choice.is_named or not body.parallel_tool_calls or bool(body.functions),
    )
    specials = special_tokens_of(model)
    tags = reply_format.reasoning_format

    # Where no tool may be called, the tools stay in the prompt, which keeps its prefix. So the token that opens a call
    # is banned instead. Under channels that token also opens an answer, and it takes a grammar.
    hides_calls = bool(tools) and not choice.names
    opener = specials.first_in(chat.reply_format.call_formats[0].start) if hides_calls else None
    banned = [] if opener is None or opener in specials.in_text(reply_format.markers) else [opener]
    lark = None
    if body.labels:
        can_reason = not reply_format.opening or tags.is_reasoning_after(reply_format.opening)
        if chat.may_reason and tags.reasoning_start and can_reason:
            lark = reasoning_grammar(reply_format, chat.capabilities.before_answer)
    elif choice.is_required or schema is not None or (hides_calls and tags.joiner and not body.grammar):
        lark = reply_grammar(reply_format, schema, choice.names, specials.before_ending, may_reason=chat.may_reason)
    markers = specials.controls_in(reply_format.markers)
    reading = ChatReplyReader(reply_format, markers, list(chat.rendered.stop))
    return PlannedChat(chat, reading, choice, Guide(lark, tuple(sorted(markers))) if lark else None, banned, schemas)


def chat_of(body: ChatBody, settings: TemplateSettings) -> ChatInput:
    """Return what a body's prompt is made from. `grammar` turns reasoning off, and `labels` do by default."""
    chat = ChatInput(body.messages, settings, body.toolset, body.reasoning_effort, body.chat_template_kwargs)
    if body.labels and not asks_for_reasoning(chat):
        return replace(chat, variables={**chat.variables, "enable_thinking": False})
    return replace(chat, answers_at_once=True) if body.grammar else chat
