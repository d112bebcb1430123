"""`-hf REPO[:QUANT]`: a ready-made GGUF model from Hugging Face."""

import logging
from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.hub.names import check_repo, choose_model, complete_models, quant_of, shard_names
from llamakv.hub.repository import Repository, downloaded_snapshots

logger = logging.getLogger(__name__)


def download_gguf(repo_and_quant: str) -> Path:
    """The hub's current version of the model, or an earlier download when that cannot be had."""
    repo, _, quant = repo_and_quant.partition(":")
    check_repo(repo)
    try:
        return _current(Repository.look_up(repo), quant)
    except LlamaKVError:
        earlier = _downloaded(repo, quant)
        if earlier is None:
            raise
        logger.warning("cannot get %s from the hub; using %s, downloaded earlier", repo, earlier.name)
        return earlier


def _current(repository: Repository, quant: str) -> Path:
    models = complete_models(repository.files)
    if not models:
        raise LlamaKVError(f"{repository.name} holds no GGUF model; name a repository that does, often ending in -GGUF")
    chosen = choose_model(models, quant)
    if chosen is None:
        available = ", ".join(sorted({quant_of(name) for name in models}))
        raise LlamaKVError(f"{repository.name} has no {quant!r} model; choose one of {available}")
    shards = [repository.download(name) for name in shard_names(chosen)]
    return shards[0]


def _downloaded(repo: str, quant: str) -> Path | None:
    newest: dict[str, Path] = {}
    for snapshot in downloaded_snapshots(repo):
        files = (file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.gguf") if file.is_file())
        for name in complete_models(files):
            newest.setdefault(name, snapshot / name)
    chosen = choose_model(sorted(newest), quant)
    return newest[chosen] if chosen else None
