"""Projectors for llama.cpp's mtmd, one for each way that media can sit in a context."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.tiny.models import SHAPE, write_model
from tests.tiny.random_file import RandomFile

_WIDTH = 32
# Not equal to the width: mtmd takes that for an old file with its up and down projections swapped.
_FEED_FORWARD = 64
_TILE_PIXELS, _PATCH_PIXELS, _MERGED_PER_SIDE = 32, 4, 2
_MERGED_WIDTH = _WIDTH * _MERGED_PER_SIDE**2
_PIXELS_PER_TOKEN = (_PATCH_PIXELS * _MERGED_PER_SIDE) ** 2
_MEL_BINS, _AUDIO_POSITIONS, _STACKED_FRAMES = 80, 1500, 50


def _add_linear(file, name, outputs, inputs):
    file.matrix(f"{name}.weight", outputs, inputs)
    file.floats(f"{name}.bias", np.zeros(outputs))


def _add_encoder(file, modality, projector_type, attention=("attn_q", "attn_k", "attn_v")):
    file.writer.add_bool(f"clip.has_{modality}_encoder", True)
    file.writer.add_string(f"clip.{modality}.projector_type", projector_type)
    file.writer.add_float32(f"clip.{modality}.attention.layer_norm_epsilon", 1e-6)
    file.writer.add_uint32(f"clip.{modality}.embedding_length", _WIDTH)
    file.writer.add_uint32(f"clip.{modality}.feed_forward_length", _FEED_FORWARD)
    file.writer.add_uint32(f"clip.{modality}.attention.head_count", 1)
    file.writer.add_uint32(f"clip.{modality}.block_count", 1)
    file.writer.add_uint32(f"clip.{modality}.projection_dim", SHAPE.width)
    block = f"{modality[0]}.blk.0"
    for norm in (f"{block}.ln1", f"{block}.ln2", f"{modality[0]}.post_ln"):
        file.norm(f"{norm}.weight", _WIDTH)
        file.floats(f"{norm}.bias", np.zeros(_WIDTH))
    for name in (*attention, "attn_out"):
        _add_linear(file, f"{block}.{name}", 3 * _WIDTH if name == "attn_qkv" else _WIDTH, _WIDTH)
    _add_linear(file, f"{block}.ffn_up", _FEED_FORWARD, _WIDTH)
    _add_linear(file, f"{block}.ffn_down", _WIDTH, _FEED_FORWARD)


def _add_patches(file, kernels=("v.patch_embd.weight",), *, learned_positions=True, pixels=_TILE_PIXELS):
    file.writer.add_uint32("clip.vision.image_size", pixels)
    file.writer.add_uint32("clip.vision.patch_size", _PATCH_PIXELS)
    file.writer.add_uint32("clip.vision.projector.scale_factor", _MERGED_PER_SIDE)
    file.writer.add_array("clip.vision.image_mean", [0.5] * 3)
    file.writer.add_array("clip.vision.image_std", [0.5] * 3)
    for name in kernels:
        file.floats(name, file.normal(_WIDTH, 3, _PATCH_PIXELS, _PATCH_PIXELS, deviation=0.15))
    if learned_positions:
        file.floats("v.patch_embd.bias", np.zeros(_WIDTH))
        file.floats("v.position_embd.weight", file.normal((pixels // _PATCH_PIXELS) ** 2, _WIDTH))


def _add_qwen_patches(file, *, learned_positions):
    _add_patches(file, ("v.patch_embd.weight", "v.patch_embd.weight.1"), learned_positions=learned_positions)
    file.writer.add_uint32("clip.vision.image_min_pixels", 4 * _PIXELS_PER_TOKEN)
    file.writer.add_uint32("clip.vision.image_max_pixels", 256 * _PIXELS_PER_TOKEN)
    _add_linear(file, "mm.0", _MERGED_WIDTH, _MERGED_WIDTH)
    _add_linear(file, "mm.2", SHAPE.width, _MERGED_WIDTH)


def _idefics3(file):
    """16-token chunks: an overview, after four tiles for a square image or two for one twice as wide as high."""
    _add_encoder(file, "vision", "idefics3")
    _add_patches(file)
    file.writer.add_uint32("clip.vision.preproc_image_size", 2 * _TILE_PIXELS)
    file.matrix("mm.model.fc.weight", SHAPE.width, _MERGED_WIDTH)


def _gemma3(file, side=4):
    """One chunk of `side` x `side` tokens, whatever the image's size."""
    _add_encoder(file, "vision", "gemma3")
    _add_patches(file, pixels=side * _PATCH_PIXELS * _MERGED_PER_SIDE)
    file.norm("mm.soft_emb_norm.weight", _WIDTH)
    file.matrix("mm.input_projection.weight", _WIDTH, SHAPE.width, 2.0, np.float32)


def _gemma4(file):
    """One chunk with a token per 8 x 8 pixels, from 70 to 1,120 of them."""
    _add_encoder(file, "vision", "gemma4uv")
    _add_patches(file, kernels=(), learned_positions=False)
    _add_linear(file, "v.patch_embd", _WIDTH, 3 * _PIXELS_PER_TOKEN)
    file.floats("v.position_embd.weight", file.normal(2, 1120, _WIDTH))
    for number, size in enumerate((3 * _PIXELS_PER_TOKEN, _WIDTH, _WIDTH), 1):
        file.norm(f"v.patch_norm.{number}.weight", size)
        file.floats(f"v.patch_norm.{number}.bias", np.zeros(size))
    file.matrix("mm.input_projection.weight", SHAPE.width, _WIDTH)


def _qwen2vl(file):
    """One chunk with a token per 8 x 8 pixels, 256 at most, and as many positions as its longer side has tokens."""
    _add_encoder(file, "vision", "qwen2vl_merger")
    _add_qwen_patches(file, learned_positions=False)


def _qwen3vl(file):
    """Chunks as for Qwen2-VL."""
    _add_encoder(file, "vision", "qwen3vl_merger", attention=["attn_qkv"])
    _add_qwen_patches(file, learned_positions=True)


def _idefics3_and_ultravox(file):
    """Images as for Idefics3, and a chunk of 30 tokens per 30 seconds of sound."""
    _idefics3(file)
    _add_encoder(file, "audio", "ultravox")
    del file.tensors["a.blk.0.attn_k.bias"]  # mtmd aborts on a Whisper encoder that has one.
    file.writer.add_uint32("clip.audio.num_mel_bins", _MEL_BINS)
    file.writer.add_uint32("clip.audio.projector.stack_factor", _STACKED_FRAMES)
    for number, inputs in ((1, _MEL_BINS), (2, _WIDTH)):
        kernel = file.normal(_WIDTH, inputs, 3, deviation=inputs**-0.5)
        file.tensors[f"a.conv1d.{number}.weight"] = kernel.astype(np.float16)
        file.floats(f"a.conv1d.{number}.bias", np.zeros((_WIDTH, 1)))
    file.floats("a.position_embd.weight", file.normal(_AUDIO_POSITIONS, _WIDTH, deviation=0.5))
    file.norm("mm.a.norm_pre.weight", _STACKED_FRAMES * _WIDTH)
    file.matrix("mm.a.mlp.1.weight", 2 * _FEED_FORWARD, _STACKED_FRAMES * _WIDTH)
    file.norm("mm.a.norm_mid.weight", _FEED_FORWARD)
    file.matrix("mm.a.mlp.2.weight", SHAPE.width, _FEED_FORWARD)


class _Kind(NamedTuple):
    family: str
    add_projector: Callable
    markers: tuple


# The first is two newlines, as byte-level BPE spells them. mtmd needs it as one token; no text tokenizes to it.
_IDEFICS3_MARKERS = ("\u010a\u010a", "<fake_token_around_image>", "<global-img>")
_QWEN_MARKERS = ("<|vision_start|>", "<|vision_end|>")
_KINDS = {
    "plain": _Kind("dense", _idefics3, _IDEFICS3_MARKERS),
    "non-causal": _Kind("swa", _gemma3, ("<start_of_image>", "<end_of_image>")),
    "mrope": _Kind("mrope", _qwen2vl, _QWEN_MARKERS),
    "mrope-hybrid": _Kind("qwen35", _qwen3vl, _QWEN_MARKERS),
    "audio": _Kind("dense", _idefics3_and_ultravox, _IDEFICS3_MARKERS),
}
VISION_KINDS = tuple(_KINDS)
# Longer than the window, and than all of a window's cache.
_KINDS["long"] = _KINDS["non-causal"]._replace(add_projector=partial(_gemma3, side=23))
_KINDS["scalable"] = _Kind("swa", _gemma4, ("<|image>", "<image|>"))


def write_vision(folder, kind="plain", seed=0):
    """Write a model and its projector, and return both paths. `seed` changes the projector alone."""
    family, add_projector, markers = _KINDS[kind]
    projector = RandomFile("clip", seed)
    add_projector(projector)
    model_path = write_model(Path(folder, f"{kind}.gguf"), family, markers=markers)
    return model_path, projector.save(Path(folder, f"{kind}-mmproj-{seed}.gguf"))
