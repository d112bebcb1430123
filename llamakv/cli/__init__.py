"""The command line, which only parses flags and prints. `main.py` says which file has each command."""
