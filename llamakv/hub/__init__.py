"""Finding, downloading and converting models. Importing this loads no third-party network or array library."""

from llamakv.hub.local import check_gguf, models_dir
from llamakv.hub.resolve import DEFAULT_REPO, converted_model, locate, resolve_model

__all__ = ["DEFAULT_REPO", "check_gguf", "converted_model", "locate", "models_dir", "resolve_model"]
