"""Decoding many requests together, with each shared prefix computed once."""
