"""Reads users' files as text."""
