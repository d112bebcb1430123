"""llamakv lets a local GGUF model compute a prompt once."""

__version__ = "0.1.0"
