"""A vocabulary in which a token's id is its byte, so that tests can count tokens with `len`."""

from gguf import TokenType

TEXT_TOKENS = range(ord(" "), ord("~") + 1)
IM_START, IM_END = 256, 257
VOCABULARY_SIZE = 259

CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] or [] %}{{ part['text'] }}{% endfor %}"
    "{% endif %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def byte_tokens():
    """Byte-level BPE spells a visible Latin-1 byte as itself, and numbers the others from U+0100."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte)) if byte in hidden else chr(byte) for byte in range(256)]


def add_vocabulary(writer, chat_template=None, markers=(), pieces=()):
    tokens = byte_tokens()
    spelled = ["".join(tokens[byte] for byte in piece) for piece in pieces]
    # llama.cpp wants at least one merge. UTF-8 never holds these two bytes, so this one never applies.
    unused_pair = tokens[0xFE:]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*tokens, "<|im_start|>", "<|im_end|>", "".join(unused_pair), *spelled, *markers])
    types = [TokenType.NORMAL] * 256 + [TokenType.CONTROL] * 2 + [TokenType.NORMAL] * (1 + len(pieces))
    writer.add_token_types(types + [TokenType.CONTROL if "<" in marker else TokenType.NORMAL for marker in markers])
    writer.add_token_merges([" ".join(unused_pair)])
    writer.add_bos_token_id(IM_START)
    writer.add_eos_token_id(IM_END)
    writer.add_add_bos_token(False)
    if chat_template != "":
        writer.add_chat_template(chat_template or CHATML_TEMPLATE)
