"""Reads users' files as text. Start at `read_text` in `text`.

`formats` tells a document from plain text. `extraction` sends a document to a child process, where `converter` calls
`pdf`, `office`, `web` or `notebook`. `folders` finds the files.
"""
