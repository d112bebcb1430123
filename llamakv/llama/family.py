"""Which kind of memory a model has. It is read from the model, never found by trying: a wrong try aborts."""

import llama_cpp
from llama_cpp import Llama

from llamakv.prefix.memory import MemoryFamily

# Under the tested revisions, `llama_model::create_memory` gives these a memory class of their own.
_UNFAMILIAR = frozenset(
    {
        "deepseek32",
        "deepseek4",
        "deepseek41",
        "dflash",
        "dots3note",
        "eagle3",
        "gemma4-assistant",
        "glm-dsa",
        "glm5-next",
        "hy_v4",
        "kimi-k31",
        "minimax-m3",
        "mistral-large4",
        "moshi",
        "qwen4exp",
    }
)
_MIN_WINDOW = 16


def architecture(llm: Llama) -> str:
    return llm.metadata.get("general.architecture", "")


def model_setting(llm: Llama, name: str) -> object:
    """A value from the GGUF's header under the model's architecture, or from `kv_overrides`."""
    key = f"{architecture(llm)}.{name}"
    return (llm.kv_overrides or {}).get(key, llm.metadata.get(key))


def recurrent_bytes(llm: Llama) -> int:
    """About the most that one sequence's recurrent state can take."""
    width = llama_cpp.llama_model_n_embd(llm.model)
    inner, state = (str(model_setting(llm, f"ssm.{name}_size")) for name in ("inner", "state"))
    # Short convolutions keep a few rows, and other linear attention has a square for each head.
    usual = width * (4 if model_setting(llm, "shortconv.l_cache") else 256)
    floats = int(inner) * (int(state) + 8) if inner.isdecimal() and state.isdecimal() else usual
    return int(4 * floats * llama_cpp.llama_model_n_layer(llm.model))


def _is_causal_decoder(llm: Llama) -> bool:
    attention = llm.context_params.attention_type
    if attention == llama_cpp.LLAMA_ATTENTION_TYPE_UNSPECIFIED:
        causal = model_setting(llm, "attention.causal") not in ("false", False)
    else:
        causal = attention == llama_cpp.LLAMA_ATTENTION_TYPE_CAUSAL
    has_memory = not llm.model_params.vocab_only and llama_cpp.llama_get_memory(llm.ctx) is not None
    return causal and has_memory and not llama_cpp.llama_model_has_encoder(llm.model)


def rewinds_into_window(llm: Llama) -> bool:
    """Whether a plain `Llama` will go back to positions whose window may be gone."""
    return bool(llama_cpp.llama_model_n_swa(llm.model)) and not llama_cpp.llama_model_is_hybrid(llm.model)


def family_of(llm: Llama) -> MemoryFamily | None:
    """None: a prefix's state depends on what follows it, or there is no state, so nothing can be reused."""
    if not _is_causal_decoder(llm):
        return None
    if architecture(llm) in _UNFAMILIAR:
        return MemoryFamily("snapshot")
    if llama_cpp.llama_model_is_recurrent(llm.model):
        return MemoryFamily("recurrent")
    window = llama_cpp.llama_model_n_swa(llm.model)
    if llama_cpp.llama_model_is_hybrid(llm.model):
        # One sequence or three leave a way to set the recurrent state aside; two do not.
        return MemoryFamily("snapshot" if window or llama_cpp.llama_n_seq_max(llm.ctx) == 2 else "hybrid")
    if not window:
        return MemoryFamily("dense")
    family = MemoryFamily("window", window)
    # Llama 4 attends within fixed chunks, and a saved range must not cross one.
    crosses_chunks = architecture(llm) == "llama4" and window % family.grid != 0
    return MemoryFamily("snapshot") if window < _MIN_WINDOW or crosses_chunks else family
