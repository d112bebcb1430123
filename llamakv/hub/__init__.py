"""Finds a model's files, and downloads or converts them if need be.

`resolve` turns the model flags into files, which come from the disk (`local`), Ollama's store (`ollama`), a GGUF
repository (`huggingface`) or a safetensors checkpoint (`convert`). `inventory` lists the models on this machine.
Importing this package loads no third-party network or array library.
"""

from llamakv.hub.local import check_gguf, models_dir
from llamakv.hub.resolve import DEFAULT_REPO, converted_model, locate, resolve_model

__all__ = ["DEFAULT_REPO", "check_gguf", "converted_model", "locate", "models_dir", "resolve_model"]
