"""From the `-m` and `-hf` flags to a file."""

from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.hub.converted import DEFAULT_REPO, converted_model
from llamakv.hub.local import check_gguf, find_model


def resolve_model(path: Path | None, hf_repo: str | None) -> Path:
    """The GGUF file to load (a split model's first shard), downloaded or converted first if need be."""
    if path is not None and hf_repo is not None:
        raise LlamaKVError("-m and -hf both name a model; give one of them")
    if path is not None:
        return find_model(path)
    if hf_repo is None:
        return converted_model(DEFAULT_REPO)
    from llamakv.hub.quantized import download_gguf

    return check_gguf(download_gguf(hf_repo))
