"""Defaults and bounds of a batch, importable without llama.cpp."""

DEFAULT_PARALLEL = 16

# Rows are planned a window at a time, which bounds memory whatever the length of the job.
WINDOW_ROWS = 2048
WINDOW_TOKENS = 4 * 2**20
