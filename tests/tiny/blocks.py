"""The layers that language models are made of.

The gains are a balance: attention spread over the whole prompt lets a distant token move the logits, and moderate
logits keep f16 rounding, which differs between batch splits, inside the tests' tolerance.
"""

from dataclasses import dataclass

import numpy as np

from tests.tiny.vocabulary import TEXT_TOKENS, VOCABULARY_SIZE

TRAINED_CONTEXT = 32768
CONVOLUTION_TOKENS = 4
QUERY_GAIN = 1.0
ATTENTION_GAIN = 5.0
LOGIT_GAIN = 5.0


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    width: int = 128
    feed_forward: int = 128


def add_trunk(file, shape, *, final_norm="output_norm", embedding_gain=1.0, dtype=np.float16):
    file.writer.add_context_length(TRAINED_CONTEXT)
    file.writer.add_block_count(shape.layers)
    file.writer.add_embedding_length(shape.width)
    file.writer.add_feed_forward_length(shape.feed_forward)
    file.writer.add_head_count(shape.heads)
    file.writer.add_layer_norm_rms_eps(1e-5)
    file.matrix("token_embd.weight", VOCABULARY_SIZE, shape.width, embedding_gain * shape.width**0.5)
    file.norm(f"{final_norm}.weight", shape.width)
    file.matrix("output.weight", VOCABULARY_SIZE, shape.width, LOGIT_GAIN, dtype)
    # A token speaks against itself, or greedy text would stick on one character.
    file.tensors["output.weight"] -= file.tensors["token_embd.weight"] * (4 * LOGIT_GAIN / shape.width / embedding_gain)
    # Every other token, the EOS included, gets a logit of 0, which some printable token always beats.
    file.tensors["output.weight"][np.setdiff1d(range(VOCABULARY_SIZE), TEXT_TOKENS)] = 0


def add_heads(file, shape, kv_heads_by_layer=None):
    file.writer.add_head_count_kv(kv_heads_by_layer or shape.kv_heads)
    file.writer.add_key_length(shape.head_size)
    file.writer.add_value_length(shape.head_size)
    file.writer.add_rope_dimension_count(shape.head_size)
    file.writer.add_rope_freq_base(10_000.0)


def add_attention(file, block, shape, *, head_norms=False, gated=False):
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    file.norm(f"{block}.attn_norm.weight", shape.width)
    file.matrix(f"{block}.attn_q.weight", queries * (2 if gated else 1), shape.width, QUERY_GAIN)
    file.matrix(f"{block}.attn_k.weight", keys, shape.width)
    file.matrix(f"{block}.attn_v.weight", keys, shape.width)
    file.matrix(f"{block}.attn_output.weight", shape.width, queries, ATTENTION_GAIN * (2 if gated else 1))
    if head_norms:
        file.norm(f"{block}.attn_q_norm.weight", shape.head_size, QUERY_GAIN)
        file.norm(f"{block}.attn_k_norm.weight", shape.head_size)


def add_feed_forward(file, block, shape, norm="ffn_norm"):
    file.norm(f"{block}.{norm}.weight", shape.width)
    file.matrix(f"{block}.ffn_gate.weight", shape.feed_forward, shape.width)
    file.matrix(f"{block}.ffn_up.weight", shape.feed_forward, shape.width)
    file.matrix(f"{block}.ffn_down.weight", shape.width, shape.feed_forward, 0.5)


def add_short_convolution(file, block, shape):
    file.norm(f"{block}.attn_norm.weight", shape.width)
    file.matrix(f"{block}.shortconv.conv.weight", shape.width, CONVOLUTION_TOKENS, dtype=np.float32)
    file.matrix(f"{block}.shortconv.in_proj.weight", 3 * shape.width, shape.width)
    file.matrix(f"{block}.shortconv.out_proj.weight", shape.width, shape.width, 0.4)


def add_state_space_sizes(file, *, inner, state, rank):
    file.writer.add_ssm_conv_kernel(CONVOLUTION_TOKENS)
    file.writer.add_ssm_inner_size(inner)
    file.writer.add_ssm_state_size(state)
    file.writer.add_ssm_time_step_rank(rank)


def add_delta_net(file, block, shape):
    inner = shape.heads * shape.head_size
    mixed = inner + 2 * shape.kv_heads * shape.head_size
    file.norm(f"{block}.attn_norm.weight", shape.width)
    file.matrix(f"{block}.attn_qkv.weight", mixed, shape.width)
    file.matrix(f"{block}.attn_gate.weight", inner, shape.width)
    file.matrix(f"{block}.ssm_conv1d.weight", mixed, CONVOLUTION_TOKENS, dtype=np.float32)
    file.floats(f"{block}.ssm_dt.bias", np.zeros(shape.heads))
    # Slow decay, so that the state remembers further back than the convolution does.
    file.floats(f"{block}.ssm_a", -np.geomspace(0.001, 0.03, shape.heads))
    file.matrix(f"{block}.ssm_beta.weight", shape.heads, shape.width)
    file.matrix(f"{block}.ssm_alpha.weight", shape.heads, shape.width)
    file.norm(f"{block}.ssm_norm.weight", shape.head_size)
    file.matrix(f"{block}.ssm_out.weight", shape.width, inner, 0.7)


def add_selective_scan(file, block, shape, *, state, rank):
    """In f32: ggml rounds an f16 matrix's input to f16, and one flipped rounding is beyond Mamba's tolerance."""
    inner = 2 * shape.width
    file.norm(f"{block}.attn_norm.weight", shape.width)
    file.matrix(f"{block}.ssm_in.weight", 2 * inner, shape.width, dtype=np.float32)
    file.matrix(f"{block}.ssm_conv1d.weight", inner, CONVOLUTION_TOKENS, dtype=np.float32)
    file.floats(f"{block}.ssm_conv1d.bias", np.zeros(inner))
    file.matrix(f"{block}.ssm_x.weight", rank + 2 * state, inner, dtype=np.float32)
    file.matrix(f"{block}.ssm_dt.weight", inner, rank, dtype=np.float32)
    file.floats(f"{block}.ssm_dt.bias", np.full(inner, -3.0))
    file.floats(f"{block}.ssm_a", -np.tile(np.geomspace(0.02, 1.0, state), (inner, 1)))
    file.norm(f"{block}.ssm_d", inner)
    file.matrix(f"{block}.ssm_out.weight", shape.width, inner, dtype=np.float32)
