"""The one exception that llamakv raises for bad input."""


class LlamaKVError(ValueError):
    """A request that cannot be met. The message is one line that names the cause and the fix."""
