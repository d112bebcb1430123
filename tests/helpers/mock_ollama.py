"""Writes models into a folder as `ollama pull` does."""

import hashlib
import json
from pathlib import Path

import gguf

LIBRARY = "manifests/registry.ollama.ai/library"


class OllamaStore:
    def __init__(self, folder):
        self.folder = Path(folder)

    def blob(self, content):
        digest = hashlib.sha256(content).hexdigest()
        self._write(f"blobs/sha256-{digest}", content)
        return {"digest": f"sha256:{digest}", "size": len(content)}

    def manifest(self, **files):
        """`files` are by the kind of layer: model, projector, adapter, system, params. Each is a path or bytes."""
        contents = {kind: file if isinstance(file, bytes) else Path(file).read_bytes() for kind, file in files.items()}
        contents["license"] = b"Free."
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", **self.blob(content)}
            for kind, content in contents.items()
        ]
        return {"schemaVersion": 2, "layers": layers}

    def put(self, place, manifest):
        return self._write(place, json.dumps(manifest).encode())

    def pull(self, name, **files):
        return self.put(f"{LIBRARY}/{name.replace(':', '/')}", self.manifest(**files))

    def contents(self):
        return {path: path.stat().st_mtime_ns for path in self.folder.rglob("*")}

    def _write(self, place, content):
        path = self.folder / place
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path


def write_ollamas_own(path):
    """A GGUF with the architecture that Ollama gives gpt-oss, which llama.cpp knows by another name."""
    writer = gguf.GGUFWriter(path, "gptoss")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
