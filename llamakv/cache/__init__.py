"""The prompt cache: KV in RAM and on disk, found by the longest prefix. Nothing here knows llama.cpp."""
