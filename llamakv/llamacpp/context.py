"""A context of the engine's own on a loaded model, in which many sequences decode together."""

import llama_cpp
from llama_cpp import _internals

from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.adapters import Adapter, apply_adapters
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.memory import SharedMemory, SoleMemory
from llamakv.llamacpp.metadata import recurrent_bytes
from llamakv.model import Model

# A row of logits is up to a megabyte, so prompt tokens that want theirs go a few at a time.
MAX_SCORED_TOKENS = 64
_MIN_STEP_TOKENS = 64
# A recurrent state is kept once more for each token that can be taken back.
_MOST_ROLLBACK_TOKENS = 7
_LEAST_ROLLBACK_BUDGET = 256 * 2**20


class EngineContext:
    def __init__(self, model: Model, sequences: int) -> None:
        """It may have fewer sequences than asked for. Exact mode has one, and so has unfamiliar memory."""
        llm = model.llm
        if llama_cpp.llama_model_has_encoder(llm.model) or not llama_cpp.llama_get_memory(llm.ctx):
            raise LlamaKVError("this model is no text generator that llamakv can run; use it for embeddings")
        self.family = family = model.family or MemoryFamily("snapshot")
        params = llama_cpp.llama_context_params.from_buffer_copy(model.context_params)
        params.embeddings, params.n_ctx, params.n_rs_seq = False, model.context_tokens, 0
        # With one micro-batch to a step, no cell leaves a sliding window before it can be saved.
        params.n_ubatch = max(int(params.n_ubatch), _MIN_STEP_TOKENS)
        if projector := model.projector():
            params.n_ubatch = max(params.n_ubatch, projector.whole_image_tokens)
        params.n_batch = max(params.n_batch, params.n_ubatch)
        if family.name == "snapshot" or model.padding:
            params.n_seq_max = 1
        else:
            # llama.cpp reserves its graph for one token of every sequence in a micro-batch.
            most = min(llama_cpp.llama_max_parallel_sequences(), params.n_ubatch // 2)
            params.n_seq_max, params.kv_unified = min(sequences + SharedMemory.SPARE_SEQUENCES, most), True
            params.n_outputs_max = min(params.n_batch, params.n_seq_max + MAX_SCORED_TOKENS)
        if family.name == "hybrid" and model.settings.drafts is not False and not model.padding:
            budget = max(_LEAST_ROLLBACK_BUDGET, llama_cpp.llama_model_size(llm.model) // 2)
            params.n_rs_seq = min(_MOST_ROLLBACK_TOKENS, budget // (params.n_seq_max * recurrent_bytes(llm)))
        try:
            with logged_errors() as reason:
                self._context = _internals.LlamaContext(model=llm._model, params=params, verbose=llm.verbose)
        except ValueError as error:
            raise LlamaKVError(
                f"llama.cpp cannot make a context of {model.context_tokens:,} tokens{reason}; "
                "try a smaller -c (n_ctx), -ngl or --parallel, or other -ctk and -ctv"
            ) from error
        self.pointer = self._context.ctx
        self.cells = self._context.n_ctx()
        self.has_flash_attention = params.flash_attn_type == llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        window_cells = family.window * params.n_seq_max + params.n_ubatch
        self.has_small_window = bool(family.window) and not params.swa_full and window_cells < self.cells
        """Whether the sliding-window layers have room for only a window for each sequence."""
        self.memories: list[SoleMemory | SharedMemory] = [
            SharedMemory(self.pointer, family, sequence)
            for sequence in range(params.n_seq_max - SharedMemory.SPARE_SEQUENCES)
        ] or [SoleMemory(self.pointer, family)]
        self.batch = model.new_batch(self.pointer, params.n_ubatch)
        self.step_tokens = self.batch.size
        self.rollback_tokens = self.step_tokens - 1 if family.rewinds else llama_cpp.llama_n_rs_seq(self.pointer)
        """How many of a step's tokens a sequence can give back."""
        self._open_contexts = model.contexts
        model.contexts.add(self)

    def use_adapters(self, adapters: list[Adapter]) -> None:
        apply_adapters(self.pointer, adapters)

    def close(self) -> None:
        self._open_contexts.discard(self)
        self._context.close()
