"""Batch jobs on files: reading rows, writing answers, resuming, and running on Ray."""
