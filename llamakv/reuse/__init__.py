"""Helps prompts to hit: `warm` stores one ahead of time, `explain` says why one misses, `order` sorts documents."""
