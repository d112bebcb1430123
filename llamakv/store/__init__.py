"""Bytes under a budget, in RAM and on disk. This layer knows neither tokens nor llama.cpp."""
