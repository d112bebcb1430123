"""Imports the libraries of the `tables` extra, which may not be installed."""

import importlib
from typing import Any

from llamakv.errors import LlamaKVError


def table_library(name: str, purpose: str) -> Any:
    """Import a library of the `tables` extra. If it is missing, raise an error that says `purpose` needs it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        fix = "in llamakv's checkout, run: pip install '.[tables]'"
        raise LlamaKVError(f"{purpose} needs {name.partition('.')[0]}, which is not installed; {fix}") from error
