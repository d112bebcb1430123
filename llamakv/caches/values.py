"""JSON-like data with numpy arrays nested anywhere, as bytes. No pickle."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamakv.errors import LlamaKVError
from llamakv.store.record import Payload

_TREE_SIZE = struct.Struct("<Q")


def encode(value: object, *, canonical: bool = False) -> bytes:
    """Distinct values give distinct bytes. With `canonical`, the order of a mapping's keys does not count."""
    buffers: list[Payload] = []

    def flatten(node: object) -> object:
        # Every container is a tagged list, so no data can pass for a tag.
        if isinstance(node, np.ndarray | np.generic) and not hasattr(node, "mask"):
            if node.dtype.hasobject:
                raise LlamaKVError("an array of Python objects cannot be stored; give it a numeric or text dtype")
            buffers.append(node.tobytes() if isinstance(node, np.generic) else np.ascontiguousarray(node).tobytes())
            shape = list(node.shape) if isinstance(node, np.ndarray) else None
            return ["array", np.lib.format.dtype_to_descr(node.dtype), shape, len(buffers[-1])]
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, bytes | memoryview):
            buffers.append(bytes(node))
            return ["bytes", len(buffers[-1])]
        if isinstance(node, list | tuple):
            return ["list" if isinstance(node, list) else "tuple", *map(flatten, node)]
        if isinstance(node, Mapping):
            items = sorted(node.items(), key=lambda item: repr(item[0])) if canonical else node.items()
            return ["dict", *(flatten(part) for item in items for part in item)]
        raise LlamaKVError(f"a {type(node).__name__} cannot be stored; use JSON-like data and numpy arrays")

    try:
        tree = json.dumps(flatten(value), separators=(",", ":")).encode()
    except RecursionError:
        raise LlamaKVError("a value that contains itself, or is nested this deeply, cannot be stored") from None
    return b"".join([_TREE_SIZE.pack(len(tree)), tree, *buffers])


def decode(payload: Payload) -> Any:
    """A copy that shares nothing with `payload`. Raises ValueError if `encode` did not make it."""
    view = memoryview(payload)
    offset = 0

    def take(size: int) -> memoryview:
        nonlocal offset
        if not 0 <= size <= len(view) - offset:
            raise ValueError("a length runs past the end")
        offset += size
        return view[offset - size : offset]

    def build(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        tag, *parts = node
        if tag == "array":
            description, shape, size = parts
            dtype = np.lib.format.descr_to_dtype(description)
            array = np.frombuffer(take(size), dtype).copy() if size else np.zeros(0 if shape else 1, dtype)
            return array[0] if shape is None else array.reshape(shape)
        if tag == "bytes":
            return bytes(take(parts[0]))
        items = [build(part) for part in parts]
        if tag == "dict":
            return dict(zip(items[::2], items[1::2], strict=True))
        return tuple(items) if tag == "tuple" else items

    try:
        return build(json.loads(bytes(take(*_TREE_SIZE.unpack(take(_TREE_SIZE.size))))))
    except (TypeError, IndexError, RecursionError) as error:
        raise ValueError(f"not a stored value: {error}") from error
