"""The libraries of the `tables` extra."""

import importlib
from typing import Any

from llamakv.errors import LlamaKVError


def table_library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        fix = "in llamakv's checkout, run: pip install '.[tables]'"
        raise LlamaKVError(f"{purpose} needs {name.partition('.')[0]}, which is not installed; {fix}") from error
