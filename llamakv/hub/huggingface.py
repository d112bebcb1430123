"""A Hugging Face repository and its ready-made GGUF files, with the hub's many failures reduced to one line each."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors

from llamakv.errors import LlamaKVError
from llamakv.hub.local import (
    ModelFiles,
    check_repo,
    choose_model,
    choose_projector,
    complete_models,
    gguf_names,
    quant_of,
    shard_names,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repository:
    """One revision, so that files fetched minutes apart belong together."""

    name: str
    revision: str | None
    files: list[str]

    @classmethod
    def look_up(cls, name: str) -> "Repository":
        """One request with no retries: without a network this fails at once, where a download would keep trying."""
        with _explained(name):
            info = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return cls(name, info.sha, [sibling.rfilename for sibling in info.siblings or []])

    def download(self, file: str) -> Path:
        with _explained(self.name):
            return Path(HfApi().hf_hub_download(self.name, file, revision=self.revision))


def downloaded_snapshots(repo: str, cache: Path | None = None) -> list[Path]:
    """A folder for each revision of `repo` in Hugging Face's local cache, newest first."""
    folder = Path(cache or constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    return sorted(folder.glob("*"), key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP library, and so its exceptions, differ between huggingface_hub releases.
        raise LlamaKVError(f"cannot download {repo}: {_cause_and_fix(error, repo)}") from error


def _cause_and_fix(error: BaseException, repo: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated; accept its terms at {constants.ENDPOINT}/{repo} and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "no such repository; check the name, or set HF_TOKEN if it is private"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set; unset it, or give a local GGUF file with -m"
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
        fix = "try again later" if status == 429 or status >= 500 else "check the name and HF_TOKEN"
        return f"the hub answered HTTP {status}; {fix}, or give a local GGUF file with -m"
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
        return f"{error.strerror} in {constants.HF_HUB_CACHE}; fix that, or set HF_HUB_CACHE to another folder"
    detail = str(error).partition("\n")[0][:120] or type(error).__name__
    return f"no answer from {constants.ENDPOINT} ({detail}); check the network, or give a local GGUF file with -m"


def download_gguf(repo_and_quant: str, file: str | None = None, *, with_projector: bool = False) -> ModelFiles:
    """The hub's current version of the model, or an earlier download when that cannot be had.

    A `file` overrides the quantization.
    """
    repo, _, quant = repo_and_quant.partition(":")
    check_repo(repo)
    try:
        return _current(Repository.look_up(repo), quant, file, with_projector)
    except LlamaKVError:
        earlier = downloaded_models(repo)
        files = earlier.get(file or choose_model(list(earlier), quant) or "")
        if files is None:
            raise
        logger.warning("cannot get %s from the hub; using %s, downloaded earlier", repo, files.weights.name)
        return files


def _current(repository: Repository, quant: str, file: str | None, with_projector: bool) -> ModelFiles:
    chosen = _choose(repository, quant, file)
    shards = [repository.download(name) for name in shard_names(chosen)]
    projector = choose_projector(repository.files, chosen) if with_projector else None
    try:
        return ModelFiles(shards[0], repository.download(projector) if projector else None)
    except LlamaKVError as error:
        logger.warning("going on without %s: %s", projector, error)
        return ModelFiles(shards[0])


def _choose(repository: Repository, quant: str, file: str | None) -> str:
    if file and file.endswith(".gguf") and set(repository.files).issuperset(shard_names(file)):
        return file
    models = complete_models(repository.files)
    if not models:
        raise LlamaKVError(f"{repository.name} holds no GGUF model; name a repository that does, often ending in -GGUF")
    if file:
        raise LlamaKVError(f"{repository.name} has no model {file!r}; choose one of {', '.join(models)}")
    chosen = choose_model(models, quant)
    if chosen is None:
        available = ", ".join(sorted({quant_of(name) for name in models}))
        raise LlamaKVError(f"{repository.name} has no {quant!r} model; choose one of {available}")
    return chosen


def downloaded_models(repo: str, cache: Path | None = None) -> dict[str, ModelFiles]:
    """The newest download of each model, in order of their names in the repository."""
    newest: dict[str, ModelFiles] = {}
    for snapshot in downloaded_snapshots(repo, cache):
        names = gguf_names(snapshot)
        for name in complete_models(names):
            projector = choose_projector(names, name)
            newest.setdefault(name, ModelFiles(snapshot / name, snapshot / projector if projector else None))
    return dict(sorted(newest.items()))
