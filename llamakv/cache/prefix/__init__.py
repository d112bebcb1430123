"""Stores the KV of token sequences, and finds and restores the longest stored prefix of a prompt."""
