"""A Hugging Face repository and its ready-made GGUF files, with the hub's many failures reduced to one line each."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors

from llamakv.errors import LlamaKVError
from llamakv.hub.names import check_repo, choose_model, complete_models, quant_of, shard_names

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


def downloaded_snapshots(repo: str) -> list[Path]:
    """A folder for each revision of `repo` in Hugging Face's local cache, newest first."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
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
