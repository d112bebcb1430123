"""The llama.cpp context of an engine, in which many sequences decode together."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import llama_cpp
from llama_cpp import Llama, _internals

from llamakv.cache.prefix.memory import MemoryFamily
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.errors import ContextCreationError, LlamaKVError
from llamakv.llamacpp.adapters import Adapter, apply_adapters
from llamakv.llamacpp.batch import Batch, TokenSpan
from llamakv.llamacpp.exact import ExactPadding, new_batch
from llamakv.llamacpp.fit import spare_memory
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.memory import SharedMemory, SoleMemory, main_memory, spare_sequences

# A row of logits is up to a megabyte, so prompt tokens that want theirs go a few at a time.
MAX_SCORED_TOKENS = 64
MIN_STEP_TOKENS = 64
# A recurrent state is kept once more for each token that can be taken back.
_MOST_ROLLBACK_TOKENS = 7
# Idle slots and drafts may add this share to the memory that llama-server would take, and always this many bytes.
_EXTRA_SHARE = 1 / 4
_TRIFLING_BYTES = 64 * 2**20
_PROBE_CELLS = 512
_UNKNOWN_BYTES = 2**40


class SlotRequest(NamedTuple):
    """How many sequences an engine would like. It gets the idle ones only where they cost little memory."""

    parallel: int
    idle: int = 0
    least_idle: int = 0


class EngineContext:
    """A second context on the weights of a `Llama`, whose sequences share one pool of KV cells.

    It may have fewer sequences than were asked for. Exact mode has one, and so has a model whose memory is opaque.

    Args:
        drafts: Whether a hybrid keeps the copies of its recurrent state that drafts need. None means if they are small,
            and True if memory is spare.
    """

    def __init__(
        self,
        llm: Llama,
        base_params: llama_cpp.llama_context_params,
        family: MemoryFamily,
        *,
        tokens: int,
        slots: SlotRequest,
        least_step_tokens: int,
        drafts: bool | None,
        exact_padding: ExactPadding | None,
    ) -> None:
        if llama_cpp.llama_model_has_encoder(llm.model) or not llama_cpp.llama_get_memory(llm.ctx):
            raise LlamaKVError("this model is no text generator that llamakv can run; use it for embeddings")
        params = llama_cpp.llama_context_params.from_buffer_copy(base_params)
        params.embeddings = False
        params.n_ctx = tokens
        # With one micro-batch to a step, no cell leaves a sliding window before it can be saved.
        params.n_ubatch = max(int(params.n_ubatch), MIN_STEP_TOKENS, least_step_tokens)
        params.n_batch = max(params.n_batch, params.n_ubatch)
        params.n_seq_max = 1
        params.n_rs_seq = 0
        if not (family.is_opaque or exact_padding):
            params.n_seq_max, params.n_rs_seq = _affordable_sequences(llm, params, family, slots, drafts)
            params.kv_unified = True
            params.n_outputs_max = min(params.n_batch, params.n_seq_max + MAX_SCORED_TOKENS)
        try:
            self._context, log = _new_context(llm, params)
        except ContextCreationError:
            # Free memory is only an estimate, so do without what is not needed before giving up.
            least = sequences_for(slots.parallel + slots.least_idle, family)
            if params.n_seq_max <= least and not params.n_rs_seq:
                raise
            params.n_seq_max, params.n_rs_seq = min(least, params.n_seq_max), 0
            self._context, log = _new_context(llm, params)
        self.is_closed = False
        self.family = family
        self.pointer = self._context.ctx
        self.cells = self._context.n_ctx()
        has_flash_attention = params.flash_attn_type == llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.attends_to_own_cells = has_flash_attention and "over K/V rows not supported" not in log
        """Whether a sequence's attention can skip the others' cells. Only some devices' flash attention does that."""
        window_cells = family.window * params.n_seq_max + params.n_ubatch
        self.has_small_window = bool(family.window) and not params.swa_full and window_cells < self.cells
        """Whether the sliding-window layers have room for only one window for each sequence."""
        self.memories: list[SoleMemory | SharedMemory] = [SoleMemory(self.pointer, family)]
        """The sequences that requests can run in."""
        if params.n_seq_max > 1:
            usable = range(params.n_seq_max - spare_sequences(family))
            self.memories = [SharedMemory(self.pointer, family, each) for each in usable]
        self.batch = new_batch(self.pointer, params.n_ubatch, llm.n_vocab(), exact_padding)
        self.step_tokens = self.batch.size
        self.rollback_tokens = self.step_tokens - 1 if family.rewinds else llama_cpp.llama_n_rs_seq(self.pointer)
        """How many of a step's tokens a sequence can take back, which bounds the length of a draft."""

    def use_adapters(self, adapters: list[Adapter]) -> None:
        apply_adapters(self.pointer, adapters)

    @contextmanager
    def aborting_when(self, is_due: Callable[[], bool]) -> Iterator[None]:
        """Make a decode in the block raise `AbortedStepError` once `is_due`, which the CPU keeps asking, says so."""
        callback = llama_cpp.ggml_abort_callback(lambda _: is_due())
        with logged_errors(is_quiet=True):  # llama.cpp logs an abort as an error.
            llama_cpp.llama_set_abort_callback(self.pointer, callback, ctypes.c_void_p())
            try:
                yield
            finally:
                llama_cpp.llama_set_abort_callback(self.pointer, llama_cpp.ggml_abort_callback(), ctypes.c_void_p())

    def close(self) -> None:
        self.is_closed = True
        self._context.close()


def sequences_for(slots: int, family: MemoryFamily) -> int:
    """Return the `n_seq_max` of a context with this many slots. A lone slot needs no spare sequences."""
    return slots + spare_sequences(family) if slots > 1 else 1


def _new_context(llm: Llama, params: llama_cpp.llama_context_params) -> tuple[_internals.LlamaContext, str]:
    """Make a context, and return it with what llama.cpp logged meanwhile."""
    try:
        with logged_errors() as log:
            context = _internals.LlamaContext(model=llm._model, params=params, verbose=llm.verbose)
    except ValueError as error:
        raise ContextCreationError(
            f"llama.cpp cannot make a context of {params.n_ctx:,} tokens{log}; "
            "try a smaller -c (n_ctx), -ngl or --parallel, or other -ctk and -ctv"
        ) from error
    return context, log.whole_log


def _affordable_sequences(
    llm: Llama, params: llama_cpp.llama_context_params, family: MemoryFamily, slots: SlotRequest, drafts: bool | None
) -> tuple[int, int]:
    """Return how many sequences a context gets, and how many tokens its recurrent states can take back.

    A dense model's sequences cost nothing. But llama.cpp gives each one a sliding window or a recurrent state, and
    keeps that state once more for each token that can be taken back. On a large model each is hundreds of megabytes.
    """
    # llama.cpp reserves its graph for one token of every sequence in a micro-batch.
    most = min(llama_cpp.llama_max_parallel_sequences(), params.n_ubatch // 2)
    choices = [
        min(most, sequences_for(slots.parallel + idle, family)) for idle in range(slots.idle, slots.least_idle - 1, -1)
    ]
    if family.forks_anywhere or (family.window and params.swa_full):
        return choices[0], 0
    token_bytes, sequence_bytes = _memory_costs(llm, params, family)
    needed = params.n_ctx * token_bytes + slots.parallel * sequence_bytes
    spare = spare_memory(llm) - needed
    # The `Llama`'s own context has a recurrent state too, which counts as extra.
    extra = needed * _EXTRA_SHARE - (sequence_bytes if family.is_hybrid else 0)
    extra = max(_TRIFLING_BYTES, spare if drafts and family.is_hybrid else min(spare, extra))
    allowed = slots.parallel + int(extra / sequence_bytes)
    sequences = next((each for each in choices if each <= allowed), choices[-1])
    # `SoleMemory` has no spare sequence, and llama.cpp aborts if it must do without one where states roll back.
    if drafts is False or not family.is_hybrid or sequences == 1:
        return sequences, 0
    return sequences, max(0, min(_MOST_ROLLBACK_TOKENS, allowed // sequences - 1))


def _memory_costs(llm: Llama, base_params: llama_cpp.llama_context_params, family: MemoryFamily) -> tuple[float, float]:
    """Return the bytes that a context takes for each token and for each sequence, from the log of a small one.

    Headers do not say which layers keep what. If the log does not either, a sequence is taken to be unaffordable.
    """
    params = llama_cpp.llama_context_params.from_buffer_copy(base_params)
    params.n_ctx = _PROBE_CELLS
    params.n_batch = params.n_ubatch = 1
    params.offload_kqv = False
    with logged_errors(is_quiet=True) as log, suppress(ValueError):
        _internals.LlamaContext(model=llm._model, params=params, verbose=False).close()
    # The last part is the sliding window or the recurrent state.
    *others, last = [part.size / part.cells for part in log.memory_parts()] or [_UNKNOWN_BYTES]
    return sum(others), max(1.0, last * (family.window or 1))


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
