"""At run time the wrapped methods have the stock signatures. Type checkers read `signatures.pyi` instead."""

from llama_cpp import Llama as Signatures

__all__ = ["Signatures"]
