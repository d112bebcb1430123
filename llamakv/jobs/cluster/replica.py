"""The actor that holds one copy of the model."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from llamakv.errors import LlamaKVError
from llamakv.hub import locate
from llamakv.hub.local import model_file
from llamakv.jobs.answers import Result
from llamakv.jobs.cluster.backlog import Numbered
from llamakv.jobs.job import Runner
from llamakv.jobs.local import RunSettings, local_runner
from llamakv.jobs.recipe import full_path
from llamakv.jobs.resume import ModelFingerprints, remembered_hash


def portable(settings: RunSettings) -> RunSettings:
    """`settings` with paths that hold in any working directory."""

    def absolute(path: Path | None) -> Path | None:
        return Path(full_path(path)) if path else None

    model, cache = settings.model, settings.cache
    adapters = {full_path(path): scale for path, scale in model.adapters.items()}
    path = model.path and model_file(model.path).absolute()
    model = replace(model, path=path, projector=absolute(model.projector), adapters=adapters)
    return replace(settings, model=model, cache=replace(cache, cache_dir=absolute(cache.cache_dir)))


class Replica:
    _runner: Runner

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._results: Iterator[tuple[int, Result]] = iter(())

    def locate(self) -> str:
        return f"{socket.gethostname()}, pid {os.getpid()}"

    def load(self, settings: RunSettings, expected: ModelFingerprints) -> str | None:
        """Load the model, or say why this worker must not run the job."""
        try:
            weights = locate(settings.model).weights
            for path, fingerprint in {str(weights): expected.weights, **expected.extras}.items():
                if remembered_hash(Path(path), settings.cache) != fingerprint:
                    return f"its {path} differs in content from the one that the job began with"
            self._runner = self._stack.enter_context(local_runner(settings))
        except (LlamaKVError, OSError) as error:
            return str(error)
        return None

    def advance(self, rows: list[Numbered] | None = None) -> tuple[int, Result] | None:
        """The next finished row of `rows`, or else of the rows given last. None once they are all done."""
        if rows is not None:
            self._results = self._runner(rows)
        return next(self._results, None)

    def close(self) -> None:
        self._stack.close()
