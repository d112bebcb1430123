"""One small language model for each kind of memory that llama.cpp has."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np

from tests.tiny import blocks
from tests.tiny.blocks import Shape
from tests.tiny.random_file import RandomFile
from tests.tiny.vocabulary import IM_END, VOCABULARY_SIZE, add_vocabulary

FAMILIES = ("dense", "swa", "lfm2", "qwen35", "mamba")
WINDOW = 64
LONGROPE_ORIGINAL_CONTEXT = 256
SHAPE = Shape()
_MROPE_SECTIONS = [6, 5, 5, 0]


def _dense(seed, shape=SHAPE, architecture="llama"):
    file = RandomFile(architecture, seed)
    blocks.add_trunk(file, shape)
    blocks.add_heads(file, shape)
    for layer in range(shape.layers):
        blocks.add_attention(file, f"blk.{layer}", shape)
        blocks.add_feed_forward(file, f"blk.{layer}", shape)
    return file


def _longrope(seed):
    file = _dense(seed)
    file.writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
    file.writer.add_rope_scaling_orig_ctx_len(LONGROPE_ORIGINAL_CONTEXT)
    file.floats("rope_factors_short.weight", np.ones(SHAPE.head_size // 2))
    file.floats("rope_factors_long.weight", np.linspace(2, 16, SHAPE.head_size // 2))
    return file


def _yarn(seed):
    """Its header has a YaRN setting that differs from `Llama`'s default."""
    file = _dense(seed, architecture="mistral3")
    file.writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    file.writer.add_rope_scaling_factor(32.0)
    file.writer.add_rope_scaling_orig_ctx_len(256)
    file.writer.add_float32("mistral3.rope.scaling.yarn_beta_fast", 4.0)
    return file


def _mrope(seed):
    file = _dense(seed, architecture="qwen2vl")
    file.writer.add_rope_dimension_sections(_MROPE_SECTIONS)
    return file


def _gemma3(seed, shape=SHAPE):
    """Layer 0 is local and layer 1 is global."""
    file = RandomFile("gemma3", seed)
    # Gemma multiplies its embeddings by the square root of the width.
    blocks.add_trunk(file, shape, embedding_gain=shape.width**-0.5)
    blocks.add_heads(file, shape)
    file.writer.add_sliding_window(WINDOW)
    file.writer.add_uint32("gemma3.attention.sliding_window_pattern", 2)
    for layer in range(shape.layers):
        blocks.add_attention(file, f"blk.{layer}", shape, head_norms=True)
        blocks.add_feed_forward(file, f"blk.{layer}", shape)
        file.norm(f"blk.{layer}.post_attention_norm.weight", shape.width, 0.5)
        file.norm(f"blk.{layer}.post_ffw_norm.weight", shape.width, 0.3)
    return file


def _lfm2(seed, shape=SHAPE, window=0):
    shape = replace(shape, layers=4)
    kv_heads_by_layer = [0, shape.kv_heads] * 2
    file = RandomFile("lfm2", seed)
    blocks.add_trunk(file, shape, final_norm="token_embd_norm")
    blocks.add_heads(file, shape, kv_heads_by_layer)
    file.writer.add_shortconv_l_cache(blocks.CONVOLUTION_TOKENS)
    if window:
        file.writer.add_sliding_window(window)
    for layer, kv_heads in enumerate(kv_heads_by_layer):
        if kv_heads:
            blocks.add_attention(file, f"blk.{layer}", shape, head_norms=True)
        else:
            blocks.add_short_convolution(file, f"blk.{layer}", shape)
        blocks.add_feed_forward(file, f"blk.{layer}", shape)
    return file


def _qwen35(seed, shape=SHAPE):
    file = RandomFile("qwen35", seed)
    blocks.add_trunk(file, shape)
    blocks.add_heads(file, shape)
    blocks.add_state_space_sizes(file, inner=shape.heads * shape.head_size, state=shape.head_size, rank=shape.heads)
    file.writer.add_ssm_group_count(shape.kv_heads)
    file.writer.add_rope_dimension_sections(_MROPE_SECTIONS)
    file.writer.add_uint32("qwen35.full_attention_interval", 2)
    blocks.add_delta_net(file, "blk.0", shape)
    blocks.add_attention(file, "blk.1", shape, head_norms=True, gated=True)
    for layer in range(shape.layers):
        blocks.add_feed_forward(file, f"blk.{layer}", shape, norm="post_attention_norm")
    return file


def _mamba(seed):
    shape, state, rank = Shape(heads=0, width=64, feed_forward=0), 16, 8
    file = RandomFile("mamba", seed)
    blocks.add_trunk(file, shape, dtype=np.float32)
    blocks.add_state_space_sizes(file, inner=2 * shape.width, state=state, rank=rank)
    for layer in range(shape.layers):
        blocks.add_selective_scan(file, f"blk.{layer}", shape, state=state, rank=rank)
    return file


_BUILDERS = {
    "dense": _dense,
    "swa": _gemma3,
    "lfm2": _lfm2,
    "qwen35": _qwen35,
    "mamba": _mamba,
    "lfm2-swa": partial(_lfm2, window=WINDOW),
    "longrope": _longrope,
    "mrope": _mrope,
    "yarn": _yarn,
}


def write_model(path, family="dense", seed=0, *, chat_template=None, shards=1, markers=(), floats=None, edit=None):
    """Write a model and return its path, or its first shard's. `chat_template=""` leaves the template out.

    `markers` are further tokens, for a projector to put around its media. `floats` are further header values.
    `edit` gets the `GGUFWriter`, for any other change to the header.
    """
    file = _BUILDERS[family](seed)
    add_vocabulary(file.writer, chat_template, markers)
    for key, value in (floats or {}).items():
        file.writer.add_float32(key, value)
    if edit:
        edit(file.writer)
    embeddings, output = file.tensors["token_embd.weight"], file.tensors["output.weight"]
    # A negated embedding is a new one of the right size.
    file.tensors["token_embd.weight"] = np.vstack([embeddings, -embeddings[: len(markers)]])
    file.tensors["output.weight"] = np.pad(output, [(0, len(markers)), (0, 0)])
    return file.save(path, shards)


def write_wide_heads(path, family):
    """A model of one of `FAMILIES` whose heads are as wide as CUDA's flash attention needs, if it has any."""
    file = _mamba(0) if family == "mamba" else _BUILDERS[family](0, Shape(head_size=64, width=256))
    add_vocabulary(file.writer)
    return file.save(path)


def write_dense(path, *, layers, heads, kv_heads, head_size, width, feed_forward):
    """A dense model of any shape. A small `width` gives a large model's KV without its weights."""
    file = _dense(0, Shape(layers, heads, kv_heads, head_size, width, feed_forward))
    add_vocabulary(file.writer)
    return file.save(path)


def write_scripted(path, pieces, chat_template=None):
    """A model that answers any prompt with these pieces of bytes, a token for each, and then ends its reply.

    Its layers do nothing, so each token alone decides the next. No piece may come twice, or end a prompt. A tuple of
    one token id stands for that token.
    """
    long_pieces = [piece for piece in pieces if len(piece) > 1]
    file = _dense(0, Shape(layers=1))
    add_vocabulary(file.writer, chat_template, pieces=long_pieces)
    script = [VOCABULARY_SIZE + long_pieces.index(piece) if len(piece) > 1 else piece[0] for piece in pieces]
    places = np.zeros(VOCABULARY_SIZE + len(long_pieces), int)
    places[script] = range(1, len(script) + 1)
    output = np.zeros((len(places), SHAPE.width), np.float16)
    output[[*script, IM_END], range(len(script) + 1)] = 3
    file.tensors |= {"token_embd.weight": np.eye(SHAPE.width, dtype=np.float16)[places], "output.weight": output}
    for name in ("blk.0.attn_output.weight", "blk.0.ffn_down.weight"):
        file.tensors[name][:] = 0
    return file.save(path)


def write_lora(path, seed=0):
    """An adapter on the dense model's K and V, so that it changes what is cached."""
    rank = 8
    # Another stream than the model of the same seed draws from.
    file = RandomFile("llama", (seed, rank))
    file.writer.add_type(gguf.GGUFType.ADAPTER)
    file.writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    file.writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)
    for layer in range(SHAPE.layers):
        for projection in ("attn_k", "attn_v"):
            name = f"blk.{layer}.{projection}.weight"
            file.matrix(f"{name}.lora_a", rank, SHAPE.width)
            file.matrix(f"{name}.lora_b", SHAPE.kv_heads * SHAPE.head_size, rank, 0.5)
    return file.save(path)
