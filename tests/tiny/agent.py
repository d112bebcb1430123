"""A model with a real chat template that says one thing, and another once a tool's result is in its context."""

import re

import gguf
import numpy as np

from tests.tiny.vocabulary import byte_tokens

RESULT_SIGN = "\N{DEGREE SIGN}"
"""Its last byte is the one that the model looks for."""
MARKER = re.compile(
    r"<\|[\w\"]*\|?>|<\w+\|>|<\uff5c[^<>\s]*\uff5c>|</?(?:think|tool_call|tool_response|s)>|\[/?[A-Z][A-Z_]{2,}]"
)
_WIDTH = 64


def _pieces(text, markers, taken):
    """Each token alone decides the next, so none may come twice. A marker is its own token where it can be."""
    pieces, pending = [], ""
    for part in filter(None, re.split(f"({MARKER.pattern}|[a-z]{{1,9}})", text)):
        pending += part
        if pending not in taken and len(pending) > 1 and (pending in markers or len(pending) > 6):
            pieces.append(pending)
            taken.add(pending)
            pending = ""
    if pending:
        pieces[-1] += pending
    return pieces


def write_agent(path, template, first, second="", *, prompt_ends=("<think>", "</think>", "[/INST]", "<channel|>")):
    """Each reply ends with the text of the token that ends it. No token in `prompt_ends` is said as such."""
    replies = [re.fullmatch(f"(.*)({MARKER.pattern})", text, re.DOTALL).groups() for text in (first, second or first)]
    markers = sorted({*MARKER.findall(template + first + second), "<s>", "</s>"})
    taken = set(prompt_ends)
    scripts = [_pieces(text, markers, taken) for text, _ in replies[: 1 + bool(second)]]
    spelling, said = byte_tokens(), [piece for script in scripts for piece in script]
    plain = [piece for piece in said if piece not in markers]
    tokens = [*spelling, spelling[254] + spelling[255], *markers]
    ids = {text: index for index, text in enumerate([*tokens, *plain]) if index > 256}
    tokens += ["".join(spelling[byte] for byte in piece.encode()) for piece in plain]

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2**17)
    writer.add_rope_freq_base(1e12)  # The last dimensions then hardly turn with position.
    writer.add_block_count(1)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.NORMAL] * 257 + [kinds.CONTROL] * len(markers) + [kinds.NORMAL] * len(plain))
    writer.add_token_merges([f"{spelling[254]} {spelling[255]}"])
    writer.add_bos_token_id(ids["<s>"])
    writer.add_eot_token_id(ids[replies[0][1]])
    writer.add_eos_token_id(ids[replies[1][1]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)

    places, output = np.zeros(len(tokens), int), np.zeros((len(tokens), _WIDTH), np.float32)
    places[[ids[piece] for piece in said]] = range(1, len(said) + 1)
    sign, signal = _WIDTH - 2, _WIDTH - 1
    places[RESULT_SIGN.encode()[-1]] = sign
    for script, (_, ending) in zip(scripts, replies, strict=False):
        output[[ids[each] for each in (*script, ending)], [0, *(places[ids[piece]] for piece in script)]] = 8
    if second:
        output[ids[scripts[1][0]], [0, signal]] = 4, 6
    weights = {f"blk.0.{name}": np.zeros((_WIDTH, _WIDTH)) for name in ("attn_q", "attn_k", "attn_v", "attn_output")}
    weights |= {f"blk.0.ffn_{name}": np.zeros((_WIDTH, _WIDTH)) for name in ("gate", "up", "down")}
    # Every token attends to the sign alone, if there is one, and that tips the reply's first token.
    weights["blk.0.attn_q"][-1, :], weights["blk.0.attn_k"][-1, sign] = 1, 3
    weights["blk.0.attn_v"][0, sign], weights["blk.0.attn_output"][signal, 0] = 1, _WIDTH**-0.5
    weights |= {name: np.ones(_WIDTH) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name, tensor in (weights | {"token_embd": np.eye(_WIDTH)[places], "output": output}).items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
