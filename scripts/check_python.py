"""Prints why this Python will not do, or nothing. It has to run on any Python, 2 included."""

import sys

version = ".".join(map(str, sys.version_info[:2]))
if sys.version_info < (3, 10):  # noqa: UP036
    print("llamakv needs Python 3.10 or newer, and " + sys.executable + " is " + version)
elif sys.prefix == sys.base_prefix:
    import importlib.util

    if not importlib.util.find_spec("ensurepip"):
        print(sys.executable + " cannot make a virtual environment without the package python" + version + "-venv")
