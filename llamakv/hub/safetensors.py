"""Reading safetensors files. The format's own library needs torch for bfloat16, which numpy lacks."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llamakv.errors import LlamaKVError

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * np.dtype(_STORED_AS[self.dtype]).itemsize

    def read(self) -> NDArray[np.float32]:
        values = np.fromfile(self.path, _STORED_AS[self.dtype], math.prod(self.shape), offset=self.offset)
        if self.dtype == "BF16":  # The upper half of a float32.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(self.shape)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    damaged = LlamaKVError(f"{path} is damaged or does not hold floats; delete {path.resolve()} and try again")
    size = path.stat().st_size
    with path.open("rb") as file:
        data_start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if data_start > size:
            raise damaged
        header = file.read(data_start - _LENGTH_BYTES)
    try:
        tensors = {
            name: StoredTensor(path, data_start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
            for name, entry in json.loads(header).items()
            if name != "__metadata__"
        }
        complete = max(tensor.end for tensor in tensors.values()) <= size
    except (ValueError, KeyError) as error:
        raise damaged from error
    if not complete:
        raise damaged
    return tensors
