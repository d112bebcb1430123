"""Anthropic's Messages protocol."""

import json
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.protocols.completions import Json
from llamakv.protocols.translation import (
    Block,
    BlockResponse,
    Translation,
    joined_paragraphs,
    object_in,
    objects_in,
    paragraphs,
    text_in,
    warn_of_hosted_tool,
)
from llamakv.request import Done
from llamakv.settings import ReasoningMode

# Claude Code puts it first, and it changes from one request to the next.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_TRANSLATED = (
    "messages",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "stop_sequences",
    "output_config",
    "output_format",
)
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
# Clients only send it back.
_SIGNATURE = "unsigned"


def translate_messages(fields: Json, reasoning: ReasoningMode, *, awaits_reply: bool = True) -> Translation:
    """`reasoning` is the server's own setting. A conversation that is only counted awaits no reply."""
    if refused := next((name for name in _REFUSED if fields.get(name)), None):
        raise LlamaKVError(f"`{refused}` is not supported; leave it out")
    translation = Translation({name: value for name, value in fields.items() if name not in _TRANSLATED + _IGNORED})
    system = _blocks(fields.get("system") or [], "system")
    if system := [block for block in system if not str(block.get("text")).startswith(_BILLING_BLOCK)]:
        translation.add("system", role="system", content=_parts(system, "system"))
    messages = objects_in(fields.get("messages"), "messages")
    for index, message in enumerate(messages):
        _add_message(translation, message, f"messages[{index}]")
    if not messages:
        raise LlamaKVError("`messages` is empty; give one or more")
    if awaits_reply and messages[-1]["role"] == "assistant":
        raise LlamaKVError("`messages` must end with a user's message; prefilling the reply is not supported")
    output = object_in(fields, "output_config")
    shape = object_in(output, "format") or object_in(fields, "output_format")
    translation.fields |= _tool_fields(fields) | {
        "stop": fields.get("stop_sequences"),
        "response_format": shape or None,
        "chat_template_kwargs": _thinking(fields, output, reasoning) | object_in(fields, "chat_template_kwargs"),
    }
    return translation


def _thinking(fields: Json, output: Json, reasoning: ReasoningMode) -> Json:
    kind = object_in(fields, "thinking").get("type")
    if kind == "disabled" or (kind is None and reasoning != "on"):
        return {"enable_thinking": False}
    effort = "high" if output.get("effort") in ("max", "xhigh") else output.get("effort")
    return ({"enable_thinking": True} if kind == "enabled" else {}) | ({"reasoning_effort": effort} if effort else {})


def _tool_fields(fields: Json) -> Json:
    tools, choice = [], object_in(fields, "tool_choice")
    for tool in objects_in(fields.get("tools") or [], "tools"):
        if tool.get("type") in (None, "custom"):
            function = {
                "name": tool.get("name"),
                "description": tool.get("description"),
                "parameters": tool.get("input_schema"),
                "strict": tool.get("strict") or None,
            }
            tools.append({"type": "function", "function": function})
        else:
            warn_of_hosted_tool(f"{tool['type']!s:.80}")
    kind = str(choice.get("type", "auto"))
    if kind != "tool" and kind not in _TOOL_CHOICES:
        raise LlamaKVError(f"`tool_choice` has the type {kind!r:.80}; give auto, any, tool or none")
    return {
        "tools": tools or None,
        "tool_choice": _TOOL_CHOICES.get(kind) or {"type": "function", "function": {"name": choice.get("name")}},
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
    }


def _blocks(content: Any, place: str) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects_in(content, place)


def _add_message(translation: Translation, message: Json, place: str) -> None:
    role, blocks = message.get("role"), _blocks(message.get("content"), f"{place}.content")
    if role == "assistant":
        translation.add(place, role=role, **_reply(blocks, place))
        return
    if role not in ("user", "system"):
        raise LlamaKVError(f"{place} has the role {role!r:.80}; give user or assistant")
    others = [block for block in blocks if block.get("type") != "tool_result"]
    for result in (block for block in blocks if block.get("type") == "tool_result"):
        failure = [{"type": "text", "text": "Error: "}] * bool(result.get("is_error"))
        parts = failure + _parts(_blocks(result.get("content") or [], f"{place}.content"), place)
        translation.add(place, role="tool", tool_call_id=result.get("tool_use_id"), content=parts)
    if others or not blocks:
        translation.add(place, role=role, content=_parts(others, place))


def _reply(blocks: list[Json], place: str) -> Json:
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
            raise LlamaKVError(f"{place} has a block of type {kind!r:.80}, which is not supported; leave it out")
    reasoning = joined_paragraphs(thoughts) or None
    return {"content": joined_paragraphs(texts), "reasoning_content": reasoning, "tool_calls": calls}


def _parts(blocks: list[Json], place: str) -> list[Json]:
    return paragraphs([_part(block, place) for block in blocks])


def _part(block: Json, place: str) -> Json:
    kind, source = block.get("type"), object_in(block, "source")
    if kind == "text":
        return {"type": "text", "text": text_in(block, "text", place)}
    if kind == "tool_reference":
        return {"type": "text", "text": f"The tool {text_in(block, 'tool_name', place)} is available."}
    if kind == "document" and source.get("type") == "text":
        labels = [str(block[name]) for name in ("title", "context") if block.get(name)]
        return {"type": "text", "text": "\n".join([*labels, text_in(source, "data", place)])}
    if kind == "image" and source.get("type") in ("base64", "url"):
        is_link = source["type"] == "url"
        start = "" if is_link else f"data:{source.get('media_type')};base64,"
        return {"type": "image_url", "image_url": {"url": start + text_in(source, "url" if is_link else "data", place)}}
    raise LlamaKVError(f"{place} has a block of type {kind!r:.80} that is not supported; give text or an image")


class MessageResponse(BlockResponse):
    _CALL_PREFIX = "toolu_"

    def __init__(self, translation: Translation, fields: Json) -> None:
        super().__init__(translation)
        self._shows_thinking = object_in(fields, "thinking").get("type") not in (None, "disabled")

    def whole(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        message = {"id": f"msg_{self.unique}", "type": "message", "role": "assistant", "model": self.model_name}
        return message | {"content": content, **self._stop(), "usage": self._usage()}

    def _shows(self, block: Block) -> bool:
        """A client that did not ask for thinking takes the first block for the answer."""
        return self._shows_thinking or block.kind != "reasoning"

    def _stop(self) -> Json:
        done, reason = self.done, None
        if done and done.finish_reason != "stop":
            reason = "max_tokens"
        elif done:
            has_calls = any(block.kind == "call" for block in self.blocks)
            reason = "tool_use" if has_calls else "stop_sequence" if done.stop_string else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": done.stop_string if done and reason == "stop_sequence" else None,
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.stats.prompt_tokens - self.stats.cached_tokens,
            "cache_read_input_tokens": self.stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.stats.completion_tokens if self.done else 0,
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE * bool(block.pieces)}
        try:
            arguments = json.loads(block.text)
        except ValueError:  # It has not begun, or was cut off.
            arguments = {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def _block_start(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block)}]

    def _delta(self, block: Block, text: str) -> list[Json]:
        kind, name = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}]

    def _block_end(self, block: Block) -> list[Json]:
        delta = {"type": "signature_delta", "signature": _SIGNATURE}
        signing = [{"type": "content_block_delta", "index": block.index, "delta": delta}] * (block.kind == "reasoning")
        return [*signing, {"type": "content_block_stop", "index": block.index}]

    def _closing(self, done: Done) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]
