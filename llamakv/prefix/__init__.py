"""Token prefixes in the store: their keys, how they are matched, and what to save. No llama.cpp here."""
