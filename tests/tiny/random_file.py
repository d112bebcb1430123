"""A GGUF file under construction, filled from one seeded generator."""

from pathlib import Path

import gguf
import numpy as np


class RandomFile:
    """Shapes are in numpy's order, the reverse of the order in llama.cpp's source."""

    def __init__(self, architecture, seed):
        self.writer = gguf.GGUFWriter(None, architecture)
        self.random = np.random.default_rng(seed)
        self.tensors = {}

    def normal(self, *shape, deviation=1.0):
        return self.random.standard_normal(shape, dtype=np.float32) * np.float32(deviation)

    def matrix(self, name, outputs, inputs, gain=1.0, dtype=np.float16):
        """A projection that multiplies the typical size of its input by `gain`."""
        self.tensors[name] = self.normal(outputs, inputs, deviation=gain / inputs**0.5).astype(dtype)

    def floats(self, name, values):
        self.tensors[name] = np.asarray(values, dtype=np.float32)

    def norm(self, name, size, gain=1.0):
        self.floats(name, np.full(size, gain))

    def save(self, path, shards=1):
        """Write the file, or its shards beside `path`, and return the first."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        for shard, names in enumerate(np.array_split(list(self.tensors), shards)):
            if shard:
                self.writer.tensors.append({})
            for name in names:
                self.writer.add_tensor(str(name), self.tensors[name])
        first = self.writer.format_shard_names(path)[0]
        self.writer.write_header_to_file(path)
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()
        return first
