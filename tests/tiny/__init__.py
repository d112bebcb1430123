"""Random-weight GGUF files that real llama.cpp loads, written in milliseconds."""

from tests.tiny.media import audio_uri, image_uri
from tests.tiny.models import (
    FAMILIES,
    LONGROPE_ORIGINAL_CONTEXT,
    WINDOW,
    write_dense,
    write_lora,
    write_model,
    write_scripted,
    write_wide_heads,
)
from tests.tiny.vision import VISION_KINDS, write_vision
from tests.tiny.vocabulary import CHATML_TEMPLATE, IM_END, IM_START, TEXT_TOKENS

__all__ = [
    "CHATML_TEMPLATE",
    "FAMILIES",
    "IM_END",
    "IM_START",
    "LONGROPE_ORIGINAL_CONTEXT",
    "TEXT_TOKENS",
    "VISION_KINDS",
    "WINDOW",
    "audio_uri",
    "image_uri",
    "write_dense",
    "write_lora",
    "write_model",
    "write_scripted",
    "write_vision",
    "write_wide_heads",
]
