"""Reads a request's body, and checks the text in it, within the server's limits."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable

from fastapi import Request

from llamakv.cache.namespaces import salted, use_memos_of
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.prompts import check_length
from llamakv.model import Model
from llamakv.protocols.completions import Json
from llamakv.server.errors import RefusalError
from llamakv.server.request_log import request_log_of

_MAX_BODY_BYTES = 32 * 2**20
# Each JSON value takes about a hundred bytes once it is parsed, so their number has a limit too.
_MAX_BODY_VALUES = 1_000_000
_TOO_LARGE = (
    f"the request's body has over {_MAX_BODY_BYTES >> 20} MiB or {_MAX_BODY_VALUES:,} commas and brackets; send less"
)
# A stalled upload is dropped after this long, since it holds a place in the queue.
_UPLOAD_IDLE_SECONDS = 15.0
# Text that is counted, or embedded in parts, need not fit in the context, and has this limit instead.
_MAX_INPUT_TOKENS = 2**18


async def read_json(request: Request, flatten: Callable[[Json], Json] = dict) -> Json:
    """Read the request's body as a JSON object, within the limits on its size and on stalls.

    This also switches the running task to the memos of the request's API key and `cache_salt`, so that no client can
    time what another has had compiled. `flatten` brings up the fields that a protocol nests, such as that salt.
    """
    if int(request.headers.get("content-length") or 0) > _MAX_BODY_BYTES:
        raise RefusalError(413, _TOO_LARGE)
    body = bytearray()
    parts = request.stream()
    while part := await _next_part(parts):
        body += part
        if len(body) > _MAX_BODY_BYTES:
            raise RefusalError(413, _TOO_LARGE)
    if body.count(b",") + body.count(b"[") + body.count(b"{") > _MAX_BODY_VALUES:
        raise RefusalError(413, _TOO_LARGE)
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise LlamaKVError("the request's body is not valid JSON; send one JSON object")
    fields = flatten(fields)
    # Validation already uses memos, so this cannot wait for it. Validation then refuses a salt that is not text.
    salt = fields.get("cache_salt")
    use_memos_of(salted(request_log_of(request.scope).namespace, salt if isinstance(salt, str) else None))
    return fields


async def _next_part(parts: AsyncIterator[bytes]) -> bytes:
    """Return the next part of a body, which is empty at its end. Raise a 408 if the upload has stalled."""
    try:
        return await asyncio.wait_for(anext(parts), _UPLOAD_IDLE_SECONDS)
    except asyncio.TimeoutError:
        message = f"no more of the request's body came for {_UPLOAD_IDLE_SECONDS:g} seconds; send it again"
        raise RefusalError(408, message) from None


def check_input(model: Model, text: str) -> None:
    """Refuse an `input` that is not valid Unicode, or is too long to tokenize."""
    limit = max(_MAX_INPUT_TOKENS, model.context_tokens)
    try:
        check_length(model.llm, text.encode(), limit)
    except UnicodeEncodeError:
        raise LlamaKVError("`input` holds half of a surrogate pair, which is not text; remove or complete it") from None
    except ContextLengthError:
        raise RefusalError(413, f"`input` has over {limit:,} tokens; send it in parts") from None
