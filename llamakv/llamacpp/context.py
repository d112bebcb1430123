"""The llama.cpp context of an engine, in which many sequences decode together."""

from typing import NamedTuple

import llama_cpp
from llama_cpp import Llama, _internals

from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.adapters import Adapter, apply_adapters
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.exact import ExactPadding, new_batch
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.memory import SharedMemory, SoleMemory, main_memory
from llamakv.llamacpp.metadata import recurrent_bytes

# A row of logits is up to a megabyte, so prompt tokens that want theirs go a few at a time.
MAX_SCORED_TOKENS = 64
_MIN_STEP_TOKENS = 64
# A recurrent state is kept once more for each token that can be taken back.
_MOST_ROLLBACK_TOKENS = 7
_LEAST_ROLLBACK_BUDGET = 256 * 2**20


class EngineContext:
    """A second context on the weights of a `Llama`, whose sequences share one pool of KV cells.

    It may have fewer sequences than were asked for. Exact mode has one, and so has a model whose memory is opaque.
    """

    def __init__(
        self,
        llm: Llama,
        base_params: llama_cpp.llama_context_params,
        family: MemoryFamily,
        *,
        tokens: int,
        sequences: int,
        least_step_tokens: int,
        takes_drafts: bool,
        exact_padding: ExactPadding | None,
    ) -> None:
        if llama_cpp.llama_model_has_encoder(llm.model) or not llama_cpp.llama_get_memory(llm.ctx):
            raise LlamaKVError("this model is no text generator that llamakv can run; use it for embeddings")
        params = llama_cpp.llama_context_params.from_buffer_copy(base_params)
        params.embeddings = False
        params.n_ctx = tokens
        params.n_rs_seq = 0
        # With one micro-batch to a step, no cell leaves a sliding window before it can be saved.
        params.n_ubatch = max(int(params.n_ubatch), _MIN_STEP_TOKENS, least_step_tokens)
        params.n_batch = max(params.n_batch, params.n_ubatch)
        if family.is_opaque or exact_padding:
            params.n_seq_max = 1
        else:
            # llama.cpp reserves its graph for one token of every sequence in a micro-batch.
            most = min(llama_cpp.llama_max_parallel_sequences(), params.n_ubatch // 2)
            params.n_seq_max = min(sequences + SharedMemory.SPARE_SEQUENCES, most)
            params.kv_unified = True
            params.n_outputs_max = min(params.n_batch, params.n_seq_max + MAX_SCORED_TOKENS)
            if family.is_hybrid and takes_drafts:
                budget = max(_LEAST_ROLLBACK_BUDGET, llama_cpp.llama_model_size(llm.model) // 2)
                params.n_rs_seq = min(_MOST_ROLLBACK_TOKENS, budget // (params.n_seq_max * recurrent_bytes(llm)))
        try:
            with logged_errors() as reason:
                self._context = _internals.LlamaContext(model=llm._model, params=params, verbose=llm.verbose)
        except ValueError as error:
            raise LlamaKVError(
                f"llama.cpp cannot make a context of {tokens:,} tokens{reason}; "
                "try a smaller -c (n_ctx), -ngl or --parallel, or other -ctk and -ctv"
            ) from error
        self.is_closed = False
        self.family = family
        self.pointer = self._context.ctx
        self.cells = self._context.n_ctx()
        self.has_flash_attention = params.flash_attn_type == llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        window_cells = family.window * params.n_seq_max + params.n_ubatch
        self.has_small_window = bool(family.window) and not params.swa_full and window_cells < self.cells
        """Whether the sliding-window layers have room for only one window for each sequence."""
        usable = range(params.n_seq_max - SharedMemory.SPARE_SEQUENCES)
        self.memories: list[SoleMemory | SharedMemory] = [SharedMemory(self.pointer, family, each) for each in usable]
        """The sequences that requests can run in."""
        if not self.memories:
            self.memories.append(SoleMemory(self.pointer, family))
        self.batch = new_batch(self.pointer, params.n_ubatch, llm.n_vocab(), exact_padding)
        self.step_tokens = self.batch.size
        self.rollback_tokens = self.step_tokens - 1 if family.rewinds else llama_cpp.llama_n_rs_seq(self.pointer)
        """How many of a step's tokens a sequence can take back, which bounds the length of a draft."""

    def use_adapters(self, adapters: list[Adapter]) -> None:
        apply_adapters(self.pointer, adapters)

    def close(self) -> None:
        self.is_closed = True
        self._context.close()


class StateSize(NamedTuple):
    """The size of one sequence's saved state."""

    fixed_bytes: int
    bytes_per_token: int
    window_bytes_per_token: int
    """The part of `bytes_per_token` that sliding-window layers take. A context keeps only their last window."""


def measure_state(llm: Llama, family: MemoryFamily) -> StateSize:
    """Measure the state by decoding two tokens, since headers do not say which layers keep KV, or in what form.

    This uses the `Llama`'s own context, and leaves that empty.
    """
    memory, batch = main_memory(llm.ctx, family), Batch(llm.ctx, 1, llm.n_vocab())
    sizes, windows = [], []
    memory.clear()
    for position in range(2):
        batch.decode([TokenSpan(memory.sequence, position, as_tokens([0]), 1)])
        sizes.append(memory.sequence_bytes())
        windows.append(memory.window_bytes())
    memory.clear()
    return StateSize(sizes[0], sizes[1] - sizes[0], windows[1] - windows[0])
