"""Anthropic's Messages protocol: `translate_messages` reads a body, and `MessageResponse` builds the response."""

import json

from llamakv.errors import LlamaKVError
from llamakv.prompt.history import result_parts, stand_in_for_part
from llamakv.prompt.messages import text_part
from llamakv.protocols.client_tools import client_function
from llamakv.protocols.completions import Json
from llamakv.protocols.translation import (
    Block,
    BlockResponse,
    Translation,
    blocks_in,
    joined_paragraphs,
    object_in,
    objects_in,
    paragraphs,
    text_in,
    warn_of_hosted_tool,
)
from llamakv.settings import ReasoningMode

# Claude Code puts this block first, and it changes from one request to the next, so it would defeat the cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"
# Any field that is in none of these three lists goes into the chat body as it is.
_TRANSLATED = ("system", "tools", "tool_choice", "thinking", "stop_sequences", "output_config", "output_format")
_IGNORED = (
    "cache_control",
    "context_management",
    "diagnostics",
    "inference_geo",
    "speed",
    "user_profile_id",
    "workspace_id",
)
_REFUSED = ("container", "mcp_servers", "n")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# A thinking block must have a signature, but clients only send it back.
_SIGNATURE = "unsigned"
# For each kind of block: the type of its deltas, and their field that has the text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def translate_messages(fields: Json, reasoning: ReasoningMode, *, awaits_reply: bool = True) -> Translation:
    """Translate a Messages body to a chat body. Raise `LlamaKVError` for what is malformed or not supported.

    `reasoning` is the server's own setting. A last message of the assistant's is continued, unless the conversation is
    only counted, and so awaits no reply.
    """
    if refused := next((name for name in _REFUSED if fields.get(name)), None):
        raise LlamaKVError(f"`{refused}` is not supported; leave it out")
    dropped = ("messages", *_TRANSLATED, *_IGNORED)
    translation = Translation({name: value for name, value in fields.items() if name not in dropped})
    system = blocks_in(fields.get("system") or [], "system")
    if system := [block for block in system if not str(block.get("text")).startswith(_BILLING_BLOCK)]:
        translation.add("system", role="system", content=_parts(system, "system"))
    messages = objects_in(fields.get("messages"), "messages")
    for index, message in enumerate(messages):
        _add_message(translation, message, f"messages[{index}]")
    if not messages:
        raise LlamaKVError("`messages` is empty; give one or more")
    if awaits_reply and messages[-1]["role"] == "assistant":
        translation.fields["continue_final_message"] = True
    if (budget := object_in(fields, "thinking").get("budget_tokens")) is not None:
        translation.fields["reasoning_budget"] = budget
    output = object_in(fields, "output_config")
    translation.fields |= _tool_fields(fields) | {
        "stop": fields.get("stop_sequences"),
        "response_format": object_in(output, "format") or object_in(fields, "output_format") or None,
        "chat_template_kwargs": _thinking(fields, output, reasoning) | object_in(fields, "chat_template_kwargs"),
    }
    return translation


def _thinking(fields: Json, output: Json, reasoning: ReasoningMode) -> Json:
    """Return the template's variables for `thinking` and for the effort in `output`."""
    kind = object_in(fields, "thinking").get("type")
    if kind == "disabled" or (kind is None and reasoning != "on"):
        return {"enable_thinking": False}
    variables: Json = {"enable_thinking": True} if kind == "enabled" else {}
    if effort := output.get("effort"):
        variables["reasoning_effort"] = "high" if effort in ("max", "xhigh") else effort
    return variables


def _tool_fields(fields: Json) -> Json:
    """Return the chat body's fields for `tools` and `tool_choice`."""
    tools = []
    for tool in objects_in(fields.get("tools") or [], "tools"):
        if tool.get("type") in (None, "custom"):
            function = {"name": tool.get("name"), "description": tool.get("description")}
            function |= {"parameters": tool.get("input_schema"), "strict": tool.get("strict") or None}
            tools.append({"type": "function", "function": function})
        elif described := client_function(tool):
            tools.append({"type": "function", "function": {"name": tool.get("name")} | described})
        else:
            warn_of_hosted_tool(f"{tool['type']!s:.80}")
    choice = object_in(fields, "tool_choice")
    kind = str(choice.get("type", "auto"))
    if kind != "tool" and kind not in _TOOL_CHOICES:
        raise LlamaKVError(f"`tool_choice` has the type {kind!r:.80}; give auto, any, tool or none")
    return {
        "tools": tools or None,
        "tool_choice": _TOOL_CHOICES.get(kind, {"type": "function", "function": {"name": choice.get("name")}}),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
    }


def _add_message(translation: Translation, message: Json, place: str) -> None:
    """Add one message. Each tool result in it becomes a message of its own, before the rest."""
    role = message.get("role")
    blocks = blocks_in(message.get("content"), f"{place}.content")
    if role == "assistant":
        translation.add(place, role=role, **_reply(blocks, place))
        return
    if role not in ("user", "system"):
        raise LlamaKVError(f"{place} has the role {role!r:.80}; give user or assistant")
    for result in (block for block in blocks if block.get("type") == "tool_result"):
        parts = _parts(result_parts(result.get("content")), place)
        if result.get("is_error"):
            parts.insert(0, text_part("Error: "))
        translation.add(place, role="tool", tool_call_id=result.get("tool_use_id"), content=parts)
    others = [block for block in blocks if block.get("type") != "tool_result"]
    if others or not blocks:
        translation.add(place, role=role, content=_parts(others, place))


def _reply(blocks: list[Json], place: str) -> Json:
    """Return the fields of a chat message for the assistant's blocks."""
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if (kind := block.get("type")) == "text":
            texts.append(text_in(block, "text", place))
        elif kind == "thinking":
            thoughts.append(text_in(block, "thinking", place))
        elif kind == "tool_use":
            function = {"name": text_in(block, "name", place), "arguments": block.get("input")}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif kind != "redacted_thinking":
            is_summary = kind == "compaction" and isinstance(block.get("content"), str)
            texts.append(block["content"] if is_summary else stand_in_for_part(block))
    reasoning = joined_paragraphs(thoughts) or None
    return {"content": joined_paragraphs(texts), "reasoning_content": reasoning, "tool_calls": calls}


def _parts(blocks: list[Json], place: str) -> list[Json]:
    """Return blocks that are not the assistant's as the parts of a chat message."""
    return paragraphs([_part(block, place) for block in blocks])


def _part(block: Json, place: str) -> Json:
    """Translate one block. One that has no translation stays as it is, and is refused only in the question."""
    kind = block.get("type")
    source = block["source"] if isinstance(block.get("source"), dict) else {}
    if kind == "text":
        return text_part(text_in(block, "text", place))
    if kind == "tool_reference" and block.get("tool_name"):
        return text_part(f"The tool {block['tool_name']} is available.")
    if kind in ("document", "search_result") and (text := _text_of(block, source)) is not None:
        headings = [block[name] for name in ("title", "source", "context") if isinstance(block.get(name), str)]
        return text_part("\n".join([*filter(None, headings), text]))
    if kind == "image" and isinstance(source.get("url"), str):
        return {"type": "image_url", "image_url": {"url": source["url"]}}
    if kind == "image" and isinstance(source.get("data"), str):
        return {"type": "image_url", "image_url": {"url": f"data:{source.get('media_type')};base64,{source['data']}"}}
    return block


def _text_of(block: Json, source: Json) -> str | None:
    """Return the text of a document or a search result, or None if it has none, as a PDF has not."""
    content = source.get("data") if source.get("type") == "text" else (source or block).get("content")
    if isinstance(content, list):
        return "\n".join(part.get("text") or stand_in_for_part(part) for part in result_parts(content))
    return content if isinstance(content, str) else None


class MessageResponse(BlockResponse):
    """Builds the `message` that answers the body `fields`, or the events of its stream."""

    _CALL_PREFIX = "toolu_"

    def __init__(self, translation: Translation, fields: Json) -> None:
        super().__init__(translation)
        # A client that did not ask for thinking takes the first block for the answer.
        self._shows_reasoning = object_in(fields, "thinking").get("type") not in (None, "disabled")

    def whole(self) -> Json:
        content = [self._content(block) for block in self._blocks]
        message = {"id": f"msg_{self._unique}", "type": "message", "role": "assistant", "model": self.model_name}
        return message | {"content": content, **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        """Return the fields that say why the reply ended. Both are null until it has."""
        if self._done is None or self._done.finish_reason != "stop":
            limit = "model_context_window_exceeded" if self.is_limited_by_context else "max_tokens"
            return {"stop_reason": limit if self._done else None, "stop_sequence": None}
        if any(block.kind == "call" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        stop_string = self._done.stop_string
        return {"stop_reason": "stop_sequence" if stop_string else "end_turn", "stop_sequence": stop_string}

    def _usage(self) -> Json:
        return {
            "input_tokens": self._stats.prompt_tokens - self._stats.cached_tokens,
            "cache_read_input_tokens": self._stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._stats.completion_tokens if self._done else 0,
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return text_part(block.text)
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
        try:
            arguments = json.loads(block.text)
        except ValueError:  # The arguments have not begun, or were cut off.
            arguments = {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def _block_start(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block)}]

    def _delta(self, block: Block, text: str) -> list[Json]:
        kind, name = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}]

    def _block_end(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return [{"type": "content_block_delta", "index": block.index, "delta": signature}, stop]

    def _closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]
