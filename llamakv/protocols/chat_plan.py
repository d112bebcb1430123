"""Plans the answer to a chat body: its prompt, and how the reply is constrained, parsed and validated."""

from dataclasses import replace
from typing import NamedTuple

from llamakv.llamacpp.guidance import Guide
from llamakv.model import Model
from llamakv.output.grammar import reasoning_grammar, reply_grammar
from llamakv.output.parser import ReplyFormat
from llamakv.output.reader import ChatReplyReader
from llamakv.output.schemas import schema_of
from llamakv.output.steering import ReasoningBudget
from llamakv.output.tools import ToolChoice, tool_choice_of
from llamakv.output.validation import ReplySchemas, reply_schemas
from llamakv.prompt.render import ChatInput, RenderedChat, asks_for_reasoning, render_chat
from llamakv.prompt.tokenizer import continuation_tokenizer, special_tokens_of
from llamakv.protocols.bodies import ChatBody
from llamakv.settings import TemplateSettings

# A model whose reasoning just breaks off tends to go on with it in the answer, or to repeat its last step.
_TIME_IS_UP = "...\n\nI have thought enough, and will now reply."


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
    # Under a schema, the grammar covers calls too. But without a marker, an answer in JSON may begin as one does.
    has_marked_calls = bool(choice.names) and not chat.reply_format.call_formats[0].is_bare
    reply_format = replace(
        chat.reply_format,
        call_formats=chat.reply_format.call_formats if choice.names else (),
        allowed=tuple(choice.names) if choice.names != tools.names else None,
        is_constrained=choice.is_required or (schema is not None and has_marked_calls),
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
    holds_calls = bool(choice.names) and not (lark or body.grammar)
    budget = None if body.grammar else _reasoning_budget(model, reply_format, body.reasoning_budget)
    reading = ChatReplyReader(reply_format, markers, list(chat.rendered.stop), holds_calls, budget)
    return PlannedChat(chat, reading, choice, Guide(lark, tuple(sorted(markers))) if lark else None, banned, schemas)


def _reasoning_budget(model: Model, reply_format: ReplyFormat, tokens: int | None) -> ReasoningBudget | None:
    """Return the limit on a reply's reasoning, or None if it has none, or if the model does not reason."""
    tags = reply_format.reasoning_format
    if tokens is None or tokens < 0 or not tags.reasoning_start:
        return None
    closing = (_TIME_IS_UP if tokens else "") + tags.closing
    if tags.answer_starts and not reply_format.call_formats:
        # A model with channels could otherwise open another reasoning.
        closing += tags.joiner + tags.answer_starts[0]
    opener = None if tags.joiner else special_tokens_of(model).first_in(tags.reasoning_start)
    return ReasoningBudget(tokens, tuple(continuation_tokenizer(model)(closing)), opener)


def chat_of(body: ChatBody, settings: TemplateSettings) -> ChatInput:
    """Return what a body's prompt is made from. `grammar` turns reasoning off, and `labels` do by default."""
    chat = ChatInput(body.messages, settings, body.toolset, body.reasoning_effort, body.chat_template_kwargs)
    if body.continue_final_message:
        chat = replace(chat, continues_last=True)
    if body.labels and not asks_for_reasoning(chat):
        return replace(chat, variables={**chat.variables, "enable_thinking": False})
    return replace(chat, answers_at_once=True) if body.grammar else chat
