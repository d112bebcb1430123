"""Models with a real one's memory or vocabulary, and with weights so narrow that they take no time or room."""

import gguf
import numpy as np

from tests.tiny import blocks
from tests.tiny.blocks import Shape
from tests.tiny.random_file import RandomFile
from tests.tiny.vocabulary import add_vocabulary

_WIDTH = 32


def write_windowed(path, *, layers, window, kv_heads=16):
    """Gemma 3, in which five of every six layers have a sliding window. The 27B has 62 layers and a window of 1024."""
    shape = Shape(layers, kv_heads, kv_heads, 128, _WIDTH, _WIDTH)
    file = _trunk("gemma3", shape)
    file.writer.add_sliding_window(window)
    for layer in range(layers):
        blocks.add_attention(file, f"blk.{layer}", shape, head_norms=True)
        blocks.add_feed_forward(file, f"blk.{layer}", shape)
        file.norm(f"blk.{layer}.post_attention_norm.weight", shape.width)
        file.norm(f"blk.{layer}.post_ffw_norm.weight", shape.width)
    return file.save(path)


def write_hybrid(path, *, layers):
    """Qwen3.5, in which three of every four layers have a recurrent state of 3 MiB. The 27B has 64 layers."""
    attention, recurrent = Shape(layers, 4, 4, 256, _WIDTH, _WIDTH), Shape(layers, 48, 16, 128, _WIDTH, _WIDTH)
    file = _trunk("qwen35", attention)
    blocks.add_state_space_sizes(file, inner=48 * 128, state=128, rank=48)
    file.writer.add_ssm_group_count(16)
    file.writer.add_rope_dimension_sections([11, 11, 10, 0])
    for layer in range(layers):
        if layer % 4 == 3:
            blocks.add_attention(file, f"blk.{layer}", attention, head_norms=True, gated=True)
        else:
            blocks.add_delta_net(file, f"blk.{layer}", recurrent)
        blocks.add_feed_forward(file, f"blk.{layer}", attention, norm="post_attention_norm")
    return file.save(path)


def write_experts(path, *, layers, experts):
    """A mixture of experts. Each has 0.75 MiB in each layer, so they are most of its weights."""
    shape = Shape(layers, head_size=64, width=256, feed_forward=512)
    file = _trunk("llama", shape)
    file.writer.add_expert_count(experts)
    # With all in use, rounding cannot choose another expert, which would change the logits by far more.
    file.writer.add_expert_used_count(experts)
    for layer in range(layers):
        blocks.add_attention(file, f"blk.{layer}", shape)
        file.norm(f"blk.{layer}.ffn_norm.weight", shape.width)
        file.matrix(f"blk.{layer}.ffn_gate_inp.weight", experts, shape.width, dtype=np.float32)
        for part, rows, columns in (("gate", 512, 256), ("up", 512, 256), ("down", 256, 512)):
            weights = file.normal(experts, rows, columns, deviation=columns**-0.5)
            file.tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = weights.astype(np.float16)
    return file.save(path)


def write_one_layer(path, vocabulary_path):
    """One layer under the tokenizer of another GGUF. A step takes a CPU about as long as a real model's takes a GPU."""
    shape = Shape(1, 2, 2, 32, _WIDTH, _WIDTH)
    file = RandomFile("llama", 0)
    blocks.add_trunk(file, shape)
    blocks.add_heads(file, shape)
    blocks.add_attention(file, "blk.0", shape)
    blocks.add_feed_forward(file, "blk.0", shape)
    fields = gguf.GGUFReader(vocabulary_path).fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            file.writer.add_key_value(name, field.contents(), *field.types)
    size = len(fields["tokenizer.ggml.tokens"].data)
    file.matrix("token_embd.weight", size, shape.width, shape.width**0.5)
    file.matrix("output.weight", size, shape.width, 3.0)
    return file.save(path)


def _trunk(architecture, shape):
    file = RandomFile(architecture, 0)
    blocks.add_trunk(file, shape)
    blocks.add_heads(file, shape)
    add_vocabulary(file.writer)
    return file
