"""Reads users' files as text: `text` decodes a file, `pdf` extracts a PDF's text, and `folders` finds the files."""
