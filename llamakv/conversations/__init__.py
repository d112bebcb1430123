"""Saved conversations and the input history, which chat keeps in the data folder. Nothing here loads a model.

Start with the types and the file format in `conversation.py`. `folder.py` saves them, also from several terminals.
"""
