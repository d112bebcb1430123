"""Reads the bodies of Ollama's protocol. `ollama_responses` builds the answers.

A chat becomes a chat body. So does a `generate` body, but with `raw` or a `suffix` that becomes a completion.
"""

import json
import math
import re
import struct
from contextlib import suppress
from itertools import count

from llamakv.errors import LlamaKVError
from llamakv.prompt.messages import text_part
from llamakv.protocols.bodies import with_our_names
from llamakv.protocols.completions import Json
from llamakv.protocols.translation import Translation, object_in, objects_in, text_in

# Any field or option that is in none of these three lists goes into our body as it is.
_TRANSLATED = ("format", "keep_alive", "messages", "options", "prompt", "raw", "system", "template", "think", "tools")
# These say how Ollama loads a model, or what it drops from a full context. Here the server's flags decide the former,
# and nothing is ever dropped.
_IGNORED = (
    *("draft_num_predict", "embedding_only", "f16_kv", "logits_all", "low_vram", "main_gpu", "num_batch", "num_ctx"),
    *("num_gpu", "num_gqa", "num_keep", "num_thread", "numa", "runner", "shift", "truncate", "use_mlock", "use_mmap"),
    "vocab_only",
)
# Ollama's answer has no place for several choices, or for the prompt.
_REFUSED = {"n": 1, "echo": False, "_debug_render_only": False}
_EFFORTS = {"minimal": "minimal", "low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_DURATION_PART = re.compile(r"([\d.]+)([^\d.]*)")
_MOST_DURATION_CHARS = 100
FOREVER_SECONDS = 100 * 365 * 86_400
"""A `keep_alive` that never ends. The protocol has to give a date for it."""


def with_options(fields: Json) -> Json:
    """Return a body's fields and its `options` as one object, without those that are null."""
    both = (*object_in(fields, "options").items(), *fields.items())
    return {name: value for name, value in both if value is not None}


def only_loads(fields: Json) -> bool:
    """Return whether a chat or a `generate` body is empty, which is how a client loads or unloads a model."""
    return not any(map(fields.get, ("messages", "prompt", "suffix", "images")))


def keep_alive_of(fields: Json) -> float | None:
    """Return for how many seconds the model should stay loaded after this request, or None if the body does not say."""
    given = fields.get("keep_alive")
    if given in (None, ""):
        return None
    seconds = _seconds_in(given) if isinstance(given, str) else given
    if not isinstance(seconds, int | float) or not -math.inf < seconds < math.inf:
        raise LlamaKVError(f'`keep_alive` is {given!r:.80}; give seconds, a duration such as "1h30m", or -1 for ever')
    return FOREVER_SECONDS if seconds < 0 else min(seconds, FOREVER_SECONDS)


def _seconds_in(duration: str) -> float | None:
    """Return the seconds in a duration as Go spells it, such as "-1m" or "1h30m", or None if it is not one."""
    unsigned = duration.removeprefix("-")
    if len(unsigned) <= _MOST_DURATION_CHARS and _DURATION_PART.match(unsigned):
        with suppress(ValueError, KeyError):
            seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(unsigned))
            return seconds if unsigned == duration else -seconds
    return None


def translate_chat(fields: Json) -> Translation:
    """Translate a body of /api/chat, as `with_options` returns it. Raise `LlamaKVError` for a bad one."""
    translation = Translation(_shared_fields(fields) | _thinking(fields))
    messages = objects_in(fields.get("messages"), "messages")
    if not messages:
        raise LlamaKVError("`messages` is empty; give one or more, or send `prompt` to /api/generate")
    # Open WebUI sends a model's system prompt in this field, and mostly as a message too.
    if fields.get("system") and all(message.get("role") != "system" for message in messages):
        translation.add("system", role="system", content=fields["system"])
    history = _History()
    for index, message in enumerate(messages):
        translation.add(f"messages[{index}]", **history.read(message, f"messages[{index}]"))
    if tools := objects_in(fields.get("tools") or [], "tools"):
        translation.fields["tools"] = list(map(_tool, tools))
    last = translation.messages[-1]
    if last["role"] == "assistant" and not last["tool_calls"]:
        if last["content"] or last["reasoning_content"]:
            translation.fields["continue_final_message"] = True
        else:  # Some clients send the empty bubble in which they will show the reply.
            translation.messages.pop()
    return translation


def translate_generate(fields: Json) -> Translation:
    """Translate a body of /api/generate, as `with_options` returns it. Raise `LlamaKVError` for a bad one.

    For a completion, the result has a `prompt` among its fields, and no messages.
    """
    if refused := next((name for name in ("messages", "tools") if fields.get(name)), None):
        raise LlamaKVError(f"this route takes `prompt`; send `{refused}` to /api/chat")
    template = "".join(str(fields.get("template", "")).split())
    if template not in ("", "{{.Prompt}}"):
        raise LlamaKVError("`template` is not supported; leave it out, or format the prompt yourself and set `raw`")
    shared = _shared_fields({name: value for name, value in fields.items() if name not in ("context", "images")})
    prompt = fields.get("prompt", "")
    if not isinstance(prompt, str):
        raise LlamaKVError(f"`prompt` is {prompt!r:.80}; give text")
    if fields.get("raw") or fields.get("suffix") or template:
        if refused := next((name for name in ("system", "context", "images") if fields.get(name)), None):
            raise LlamaKVError(
                f"`{refused}` needs the chat template, so it cannot go with `raw`, `suffix` or `template`"
            )
        return Translation(shared | {"prompt": prompt, "logprobs": _count_of_logprobs(shared), "top_logprobs": None})
    translation = Translation(shared | _thinking(fields))
    if fields.get("system"):
        translation.add("system", role="system", content=text_in(fields, "system", "the request"))
    for role, content in _turns_in(fields.get("context") or []):
        if role != "system" or not fields.get("system"):
            translation.add("context", role=role, content=content)
    translation.add("prompt", role="user", content=_with_images(prompt, fields.get("images"), "images"))
    return translation


def context_of(messages: list[Json], reply: str) -> list[int]:
    """Return the `context` with which a client goes on from this conversation and its reply.

    Ollama gives token ids, which clients only send back. These numbers are the turns' JSON, four bytes in each, so that
    the next request is an ordinary chat, whose text is kept from special-token injection. Images are left out.
    """
    turns = [[each["role"], _text_of(each["content"])] for each in messages]
    data = json.dumps([*turns, ["assistant", reply]]).encode()
    data += b" " * (-len(data) % 4)
    return list(struct.unpack(f"<{len(data) // 4}i", data))


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _turns_in(context: list[int]) -> list[tuple[str, str]]:
    """Return the role and the text of each turn in a result of `context_of`."""
    with suppress(TypeError, ValueError, struct.error):
        turns = json.loads(struct.pack(f"<{len(context)}i", *context) or b"[]")
        if all(isinstance(role, str) and isinstance(text, str) for role, text in turns):
            return [(role, text) for role, text in turns]
    raise LlamaKVError("`context` is not one that this server returned; leave it out, or send the turns to /api/chat")


def _shared_fields(fields: Json) -> Json:
    """Return the fields of our body that do not depend on the route: the model, the sampling and the format."""
    shared = with_our_names({name: value for name, value in fields.items() if name not in _TRANSLATED + _IGNORED})
    for name, neutral in _REFUSED.items():
        if shared.pop(name, neutral) != neutral:
            raise LlamaKVError(f"`{name}` is not supported in Ollama's protocol; leave it out")
    # In Ollama, 0 turns the limit and the penalty off.
    for name, neutral in (("max_tokens", -1), ("repeat_penalty", 1)):
        if shared.get(name) == 0:
            shared[name] = neutral
    shape = fields.get("format", "")
    if isinstance(shape, dict):
        shared["response_format"] = {"type": "json_schema", "schema": shape}
    elif shape == "json":
        shared["response_format"] = {"type": "json_object"}
    elif shape != "":
        raise LlamaKVError(f'`format` is {shape!r:.80}; give "json" or a JSON schema')
    return {"stream": True} | shared


def _count_of_logprobs(fields: Json) -> object:
    """Return a completion's `logprobs`, which is the number of alternatives, and None for no log probabilities."""
    return fields.get("top_logprobs", 0) if fields.get("logprobs") else None


def _thinking(fields: Json) -> Json:
    """Return the chat body's fields for `think`. Without it, the server's flag and the template decide."""
    think = fields.get("think")
    variables: Json
    if think is None:
        return {}
    if isinstance(think, bool) or think == "none":
        variables = {"enable_thinking": think is True}
    elif isinstance(think, str) and think in _EFFORTS:
        variables = {"enable_thinking": True, "reasoning_effort": _EFFORTS[think]}
    else:
        raise LlamaKVError(f"`think` is {think!r:.80}; give true, false, or a level such as low, medium or high")
    return {"chat_template_kwargs": variables | object_in(fields, "chat_template_kwargs")}


def _tool(tool: Json) -> Json:
    """Return a tool whose parameters are valid JSON Schema, which those of Ollama's own clients need not be."""
    function = object_in(tool, "function")
    # Go writes a field that is not set as null or as empty text.
    parameters = {name: value for name, value in object_in(function, "parameters").items() if value not in (None, "")}
    for schema in object_in(parameters, "properties").values():
        # For a Python function, the client writes a union as "string, integer".
        if isinstance(schema, dict) and isinstance(schema.get("type"), str) and ", " in schema["type"]:
            schema["type"] = sorted(schema["type"].split(", "))
    return {"type": tool.get("type") or "function", "function": function | {"parameters": parameters or None}}


def _with_images(content: object, images: object, name: str) -> object:
    """Return a message's content, with its images before the text. `name` is for the error."""
    if not images:
        return content
    if (
        not isinstance(content, str)
        or not isinstance(images, list)
        or not all(isinstance(each, str) for each in images)
    ):
        raise LlamaKVError(f"`{name}` must be a list of images in Base64, beside a text")
    # The decoder tells the kind of file from its bytes.
    urls = (each if each.startswith("data:") else f"data:application/octet-stream;base64,{each}" for each in images)
    return [*({"type": "image_url", "image_url": {"url": url}} for url in urls), text_part(content)]


class _History:
    """Reads a chat's messages in order. Most clients send no ids, so it pairs results with calls by the tool's name."""

    def __init__(self) -> None:
        self._numbers = count()
        self._unanswered: list[Json] = []

    def read(self, message: Json, place: str) -> Json:
        """Return the next message as a chat body has it."""
        role, content = text_in(message, "role", place).lower(), message.get("content")
        content = _with_images("" if content is None else content, message.get("images"), f"{place}.images")
        read = {"role": role, "content": content}
        if role == "assistant":
            calls = [self._call(each) for each in objects_in(message.get("tool_calls") or [], f"{place}.tool_calls")]
            self._unanswered = list(calls)
            return read | {"reasoning_content": message.get("thinking") or None, "tool_calls": calls}
        if role == "tool":
            name = message.get("tool_name") or message.get("name")
            return read | {"name": name, "tool_call_id": self._answered_id(message.get("tool_call_id"), name)}
        return read

    def _call(self, call: Json) -> Json:
        # An id that follows from the call's place is the same in every later request, so the prefix holds.
        call_id = call.get("id") or f"call{next(self._numbers):05}"
        return {"id": call_id, "type": "function", "function": object_in(call, "function")}

    def _answered_id(self, given_id: object, name: object) -> object:
        """Take the first unanswered call that has this id, or else this name, and return its id."""
        for index, call in enumerate(self._unanswered):
            if call["id"] == given_id or (not given_id and name in (None, call["function"].get("name"))):
                return self._unanswered.pop(index)["id"]
        return given_id
