"""The work of `llamakv warm` and `llamakv explain`, and of the flags `--pin` and `--watch` elsewhere.

`files.py` turns flags into recipes, and `prompts.py` prefills a recipe's prompt. `pinned.py` finds the model and the
text of a stored pin, `refresh.py` brings pins up to date, and `watch.py` does that whenever a file is saved.
"""
