"""OpenAI's Responses protocol, without stored state.

`translate_response` reads a body, and `ItemResponse` builds the response. The model knows only functions, so a tool of
a namespace gets a flat name, a custom tool becomes a function of one string, and a typed tool that the client runs
becomes a function that is named after its type.
"""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from llamakv.errors import LlamaKVError
from llamakv.output.tools import INPUT_GRAMMAR
from llamakv.prompt.history import result_parts, stand_in_for_part
from llamakv.prompt.messages import arguments_of, text_part
from llamakv.protocols.client_tools import client_function
from llamakv.protocols.completions import Json
from llamakv.protocols.translation import (
    Block,
    BlockResponse,
    Translation,
    blocks_in,
    events_in,
    joined_paragraphs,
    object_in,
    objects_in,
    paragraphs,
    text_in,
    warn_of_hosted_tool,
)
from llamakv.request import Done

# Any field that is in none of these four lists goes into the chat body as it is.
_TRANSLATED = ("input", "instructions", "max_output_tokens", "reasoning", "text", "tools", "tool_choice")
_IGNORED = (
    *("access_programs", "client_metadata", "context_management", "include", "max_tool_calls", "moderation"),
    *("prompt_cache_options", "storage_routing", "stream_options", "truncation"),
)
_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background")
_REFUSED = ("messages", "n", "logprobs", "top_logprobs")
# The fields of a request that its response repeats.
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
# A custom tool takes free text, which the model gives as this one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# For each type of tool that the client runs: the field of a call's item that has the arguments.
_ARGUMENT_FIELDS = {"local_shell": "action", "shell": "action", "apply_patch": "operation", "tool_search": "arguments"}
_TYPED_CALLS = {f"{kind}_call": kind for kind in _ARGUMENT_FIELDS}
_OUTPUTS = ("function_call_output", "custom_tool_call_output", *(f"{call}_output" for call in _TYPED_CALLS))
_EXEC = ("type", "exec")
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
_DELTA_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Tool(NamedTuple):
    """A tool as the client gave it, and the namespace that it was in."""

    given: Json
    namespace: str | None


def translate_response(fields: Json) -> Translation:
    """Translate a Responses body to a chat body. Raise `LlamaKVError` for what is malformed or not supported."""
    if name := next((name for name in _NEED_STATE if fields.get(name)), None):
        raise LlamaKVError(f"`{name}` is not supported, since no response is stored; send the whole `input` each time")
    if name := next((name for name in _REFUSED if fields.get(name)), None):
        raise LlamaKVError(f"`{name}` is not supported for a response; leave it out, or ask for a chat completion")
    dropped = _TRANSLATED + _IGNORED + _NEED_STATE + _REFUSED
    translation = Translation({name: value for name, value in fields.items() if name not in dropped})
    if fields.get("instructions"):
        translation.add("instructions", role="system", content=text_in(fields, "instructions", "the request"))
    given = fields.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else objects_in(given, "input")
    for index, item in enumerate(items):
        _add_item(translation, item, f"input[{index}]")
    if not translation.messages:
        raise LlamaKVError("`input` is empty; give text or a list of items")
    for reply in (message for message in translation.messages if message["role"] == "assistant"):
        reply["content"] = paragraphs(reply["content"])
        reply["reasoning_content"] = joined_paragraphs(reply["reasoning_content"]) or None
    tools = _all_tools(fields)
    functions = [_function_for(name, tool.given) for name, tool in tools]
    translated = {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": _tool_choice(fields.get("tool_choice"), dict(tools)),
        "reasoning_effort": object_in(fields, "reasoning").get("effort"),
        "response_format": object_in(object_in(fields, "text"), "format"),
        "max_completion_tokens": fields.get("max_output_tokens"),
    }
    translation.fields |= {name: value for name, value in translated.items() if value}
    return translation


def _all_tools(fields: Json) -> list[tuple[str, _Tool]]:
    """Return a body's tools, and then those that items of its `input` have added since."""
    tools = list(_tools(fields.get("tools")))
    items = fields["input"] if isinstance(fields["input"], list) else []
    added = {
        name: tool
        for item in items
        if item.get("type") in _ITEMS_WITH_TOOLS
        for name, tool in _tools(item.get("tools"))
    }
    known = dict(tools)
    return tools + [(name, tool) for name, tool in added.items() if name not in known]


def _tools(tools: Any, namespace: str | None = None) -> Iterator[tuple[str, _Tool]]:
    """Yield the tools of a list and of its namespaces, each with the name that the model sees."""
    for tool in objects_in(tools or [], "tools"):
        if tool.get("type") == "namespace":
            yield from _tools(tool.get("tools"), text_in(tool, "name", "`tools`"))
        elif tool.get("type") in ("function", "custom"):
            yield _flat_name(text_in(tool, "name", "`tools`"), namespace), _Tool(tool, namespace)
        elif client_function(tool) and tool["type"] in _ARGUMENT_FIELDS:
            yield tool["type"], _Tool(tool, None)
        else:
            warn_of_hosted_tool(f"{tool.get('type')!s:.80}")


def _flat_name(name: object, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace else str(name)


def _function_for(name: str, tool: Json) -> Json:
    """Return a tool as a function of a chat request."""
    if described := client_function(tool):
        return {"name": name} | described
    function = {"name": name, "description": tool.get("description")}
    if tool["type"] != "custom":
        return function | {"parameters": tool.get("parameters"), "strict": tool.get("strict") or None}
    function["parameters"] = _FREE_TEXT
    shape = object_in(tool, "format")
    if shape.get("type", "text") == "text":
        return function
    syntax, definition = shape.get("syntax"), shape.get("definition")
    if shape["type"] != "grammar" or syntax not in ("lark", "regex") or not isinstance(definition, str):
        raise LlamaKVError(
            f"the `format` of the tool {name!r:.80} must be text, or a grammar with a `syntax` of lark or regex "
            "and a `definition`"
        )
    try:
        definition.encode()
    except UnicodeEncodeError:
        raise LlamaKVError(f"the grammar of the tool {name!r:.80} holds half of a surrogate pair; remove it") from None
    # Codex explains its patch format nowhere but in the grammar, so the model must see that.
    kind = "Lark grammar" if syntax == "lark" else "regular expression"
    rule = f"The text of `input` must follow this {kind}:\n{definition}"
    return function | {
        "description": joined_paragraphs([str(tool.get("description") or ""), rule]),
        INPUT_GRAMMAR: definition if syntax == "lark" else _regex_as_lark(definition),
    }


def _regex_as_lark(pattern: str) -> str:
    from llguidance import regex_to_lark  # It is slow to import, and most requests have no such tool.

    return f"start: /{regex_to_lark(pattern, '')}/"


def _tool_choice(choice: Any, tools: dict[str, _Tool]) -> Any:
    """Return a `tool_choice` as a chat body spells it."""
    if not isinstance(choice, dict):
        return choice
    if "tools" not in choice:
        return _chosen_tool(choice, tools)
    allowed = [_chosen_tool(each, tools) for each in objects_in(choice["tools"], "tool_choice.tools")]
    return {"allowed_tools": choice | {"tools": allowed}}


def _chosen_tool(choice: Json, tools: dict[str, _Tool]) -> Json:
    """Return one chosen tool under its flat name. Its namespace may be left out, as long as that leaves no doubt."""
    if str(choice.get("type")) in _ARGUMENT_FIELDS:
        choice = {"name": choice["type"]}
    name = _flat_name(text_in(choice, "name", "`tool_choice`"), choice.get("namespace"))
    found = [name] if name in tools else [flat for flat, tool in tools.items() if tool.given["name"] == name]
    if len(found) > 1:
        raise LlamaKVError(f"`tool_choice` names {name!r:.80}, which several namespaces have; add its `namespace`")
    return {"type": "function", "function": {"name": found[0] if found else name}}


def _add_item(translation: Translation, item: Json, place: str) -> None:
    """Add one item of `input` as a message, or to the assistant's message that it goes on with."""
    kind = str(item.get("type", "message"))
    if kind == "item_reference":
        raise LlamaKVError(
            f"{place} is an item_reference, and no item is stored; send the item itself (`store: false`)"
        )
    if kind == "message" and item.get("role") != "assistant":
        translation.add(place, role=item.get("role"), content=paragraphs(_parts(item.get("content"), place)))
    elif kind in _OUTPUTS or kind == "tool_search_output":
        output = paragraphs(_parts(result_parts(_output_of(item, kind)), place))
        translation.add(place, role="tool", tool_call_id=item.get("call_id") or item.get("id"), content=output)
    elif kind in ("message", "reasoning", "function_call", "custom_tool_call", *_TYPED_CALLS):
        # One reply is several items. Its texts stay lists until `translate_response` has seen them all.
        if not translation.messages or translation.messages[-1]["role"] != "assistant":
            translation.add(place, role="assistant", content=[], reasoning_content=[], tool_calls=[])
        _add_to_reply(translation.messages[-1], item, kind, place)
    elif kind not in _ITEMS_WITH_TOOLS:
        _add_unknown_item(translation, item, place)


def _output_of(item: Json, kind: str) -> object:
    """Return what a tool returned. A patch may have only its status to show, and a search has tools."""
    if kind == "tool_search_output":
        return "\n".join(f"The tool {name} is available." for name, _ in _tools(item.get("tools"))) or "None found."
    if kind == "apply_patch_call_output":
        return ": ".join(str(item[name]) for name in ("status", "output") if item.get(name))
    return item.get("output")


def _add_unknown_item(translation: Translation, item: Json, place: str) -> None:
    """Add the JSON of an item that has no translation to the message before it.

    A message of its own would part calls from their results.
    """
    part = text_part(stand_in_for_part(item))
    if translation.messages and isinstance((last := translation.messages[-1])["content"], list):
        last["content"] = paragraphs([*last["content"], part])
    else:
        translation.add(place, role="user", content=[part])


def _add_to_reply(reply: Json, item: Json, kind: str, place: str) -> None:
    if kind == "message":
        reply["content"] += _parts(item.get("content"), place)
    elif kind == "reasoning":
        parts = objects_in(item.get("content") or item.get("summary") or [], f"{place}.content")
        reply["reasoning_content"] += [part["text"] for part in parts if isinstance(part.get("text"), str)]
    elif name := _TYPED_CALLS.get(kind):
        given = object_in(item, _ARGUMENT_FIELDS[name])
        # The model wrote neither the nulls nor what `_typed_call` adds.
        written = {key: value for key, value in given.items() if value not in (None, {}) and (key, value) != _EXEC}
        reply["tool_calls"].append({"id": item.get("call_id"), "function": {"name": name, "arguments": written}})
    else:
        name = _flat_name(text_in(item, "name", place), item.get("namespace"))
        arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
        reply["tool_calls"].append({"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}})


def _parts(content: Any, place: str) -> list[Json]:
    """Return an item's content as the parts of a chat message."""
    return [_part(block, place) for block in blocks_in(content, f"{place}.content")]


def _part(block: Json, place: str) -> Json:
    kind = block.get("type")
    if kind in ("text", "input_text", "output_text", "refusal"):
        return text_part(text_in(block, "refusal" if kind == "refusal" else "text", place))
    if kind == "input_image" and isinstance(block.get("image_url"), str):
        return {"type": "image_url", "image_url": {"url": text_in(block, "image_url", place)}}
    return block  # This is refused only in the question.


def _typed_call(kind: str, arguments: Json) -> Json:
    """Return the fields of the item for a call of a typed tool."""
    if kind == "local_shell":
        arguments = dict([_EXEC]) | {"env": {}} | arguments
    item = {"type": f"{kind}_call", _ARGUMENT_FIELDS[kind]: arguments}
    return item | {"execution": "client"} if kind == "tool_search" else item


def response_for(fields: Json, completion: Json) -> Json:
    """Return the response to the body `fields`, given the chat completion that answered its translation."""
    response = ItemResponse(translate_response(fields), fields)
    response.model_name = completion["model"]
    for event in events_in(completion, completion["choices"][0]["finish_reason"]):
        response.take(0, event)
    return response.whole()


class ItemResponse(BlockResponse):
    """Builds the `response` that answers the body `fields`, or the events of its stream. Each block is an item."""

    def __init__(self, translation: Translation, fields: Json) -> None:
        super().__init__(translation)
        self._tools = dict(_all_tools(fields))
        self._sequence_numbers = count()
        self._echoed = {name: fields.get(name) for name in _ECHOED} | {
            "created_at": int(time.time()),
            "tools": fields.get("tools") or [],
            "tool_choice": fields.get("tool_choice") or "auto",
            "parallel_tool_calls": fields.get("parallel_tool_calls") is not False,
            "store": False,
        }

    def whole(self) -> Json:
        status = "in_progress"
        if self._done:
            status = "completed" if self._done.finish_reason == "stop" else "incomplete"
        return self._echoed | {
            "id": f"resp_{self._unique}",
            "object": "response",
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, is_done=True) for block in self._blocks] if self._done else [],
            "usage": self._usage(self._done) if self._done else None,
        }

    def keep_alive(self) -> Json:
        """Return an event that only shows that the stream is alive."""
        return self._event("in_progress", response=self.whole())

    def failure(self, message: str, code: str) -> Json:
        """Return the event that ends a stream with an error."""
        failed = {"status": "failed", "error": {"code": code, "message": message}}
        return self._event("failed", response=self.whole() | failed)

    def _usage(self, done: Done) -> Json:
        return {
            "input_tokens": done.stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": done.stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": done.stats.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
            "total_tokens": done.stats.prompt_tokens + done.stats.completion_tokens,
        }

    def _tool_type(self, block: Block) -> str:
        """Return the type of the tool that a block calls. Any other block counts as a function's."""
        return str(self._tools[block.name].given["type"]) if block.name in self._tools else "function"

    def _is_custom(self, block: Block) -> bool:
        return self._tool_type(block) == "custom"

    def _id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "ctc" if self._is_custom(block) else "fc"}[block.kind]
        return f"{prefix}_{self._unique}{block.index}"

    def _part(self, block: Block) -> Json:
        """Return a block of text or reasoning as the one content part of its item."""
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    def _item(self, block: Block, *, is_done: bool) -> Json:
        """Return a block as an output item. One that is not done is as a stream first announces it."""
        status = "completed" if is_done else "in_progress"
        item: Json = {"id": self._id(block), "status": "incomplete" if block.is_cut_off else status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)] if is_done else []}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)] if is_done else []}
        item["call_id"] = block.call_id
        if (kind := self._tool_type(block)) in _ARGUMENT_FIELDS:
            return item | _typed_call(kind, arguments_of(block.text))
        item["name"] = block.name
        if (tool := self._tools.get(block.name)) and tool.namespace:
            item |= {"name": tool.given["name"], "namespace": tool.namespace}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": str(arguments_of(block.text).get("input", block.text))}
        return item | {"type": "function_call", "arguments": block.text}

    def _event(self, kind: str, block: Block | None = None, **fields: Any) -> Json:
        """Return the stream's next event. With a block, it says which item and which part it is about."""
        place: Json = {"item_id": self._id(block), "output_index": block.index} if block else {}
        if block and block.kind != "call":
            place["content_index"] = 0
        if kind.startswith("output_text"):
            place["logprobs"] = []
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **place, **fields}

    def _opening(self) -> list[Json]:
        return [self._event("created", response=self.whole()), self.keep_alive()]

    def _block_start(self, block: Block) -> list[Json]:
        added = self._event("output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if block.kind == "call":
            return [added]
        return [added, self._event("content_part.added", block, part=self._part(block))]

    def _delta(self, block: Block, text: str) -> list[Json]:
        # The input of any tool but a function is taken out of the JSON of its arguments, once that is whole.
        if self._tool_type(block) != "function":
            return []
        return [self._event(f"{_DELTA_EVENTS[block.kind]}.delta", block, delta=text)]

    def _block_end(self, block: Block) -> list[Json]:
        item = self._item(block, is_done=True)
        if block.kind != "call":
            part = self._part(block)
            text_done = self._event(f"{part['type']}.done", block, text=block.text)
            ends = [text_done, self._event("content_part.done", block, part=part)]
        elif self._is_custom(block):
            ends = [self._event("custom_tool_call_input.done", block, input=item["input"])]
        elif self._tool_type(block) != "function":
            ends = []
        else:
            ends = [self._event("function_call_arguments.done", block, name=item["name"], arguments=block.text)]
        return [*ends, self._event("output_item.done", output_index=block.index, item=item)]

    def _closing(self) -> list[Json]:
        whole = self.whole()
        return [self._event(whole["status"], response=whole)]
