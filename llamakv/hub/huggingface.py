"""Downloads files from Hugging Face, and reduces each of the hub's many failures to a line with a cause and a fix."""

import logging
import os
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
    models_in,
    quant_of,
    shard_names,
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repository:
    """A Hugging Face repository at one revision, so that files fetched minutes apart belong together."""

    name: str
    revision: str | None
    files: list[str]

    @classmethod
    def look_up(cls, name: str) -> "Repository":
        """Fetch a repository's current revision and the names of its files.

        This is one request with no retries. Without a network it fails at once, where a download would keep trying.
        """
        with _explaining_errors(name):
            info = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return cls(name, info.sha, [sibling.rfilename for sibling in info.siblings or []])

    def download(self, file: str) -> Path:
        """Return the path of a file in Hugging Face's cache, after downloading it if it is not there."""
        with _explaining_errors(self.name):
            return Path(HfApi().hf_hub_download(self.name, file, revision=self.revision))


def download_gguf(repo_and_quant: str, file: str | None = None, *, with_projector: bool = False) -> ModelFiles:
    """Download the hub's current version of the model `OWNER/NAME[:QUANT]`. A `file` overrides the quantization.

    If that fails, return an earlier download with a warning, or raise if there is none.
    """
    repo, _, quant = repo_and_quant.partition(":")
    check_repo(repo)
    try:
        return _download_current(Repository.look_up(repo), quant, file, with_projector)
    except LlamaKVError:
        earlier = downloaded_models(repo)
        files = earlier.get(file or choose_model(list(earlier), quant) or "")
        if files is None:
            raise
        _log.warning("cannot get %s from the hub; using %s, downloaded earlier", repo, files.weights.name)
        return files


def _download_current(repository: Repository, quant: str, file: str | None, with_projector: bool) -> ModelFiles:
    """Download the chosen model's shards. A projector that cannot be downloaded is left out with a warning."""
    chosen = _choose_file(repository, quant, file)
    shards = [repository.download(name) for name in shard_names(chosen)]
    projector = choose_projector(repository.files, chosen) if with_projector else None
    try:
        return ModelFiles(shards[0], repository.download(projector) if projector else None)
    except LlamaKVError as error:
        _log.warning("going on without %s: %s", projector, error)
        return ModelFiles(shards[0])


def _choose_file(repository: Repository, quant: str, file: str | None) -> str:
    """Return the name of the first shard of the model that is asked for, or raise with the choices that there are."""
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
    """Return the newest download of each of a repository's models, by its name there, sorted.

    `cache` is a folder with the layout of Hugging Face's cache, and by default that cache itself.
    """
    snapshots = Path(cache or constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots").glob("*")
    newest: dict[str, ModelFiles] = {}
    for snapshot in sorted(snapshots, key=os.path.getmtime, reverse=True):
        newest = models_in(snapshot) | newest
    return dict(sorted(newest.items()))


@contextmanager
def _explaining_errors(repo: str) -> Iterator[None]:
    """Turn any exception in the block into a `LlamaKVError` that names the cause and the fix."""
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
