"""Fits a model and its context to the free memory of the GPUs, as llama.cpp's `--fit` does.

That code is not in the library that Python loads. So this reads each layer's weights from the GGUF, and the size of the
context from the log of a dry run, in which llama.cpp goes through loading without allocating anything. What does not
fit is made to, in the order that costs least speed: a smaller context, then experts on the CPU, then whole layers.
"""

import ctypes
import logging
import re
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, get_args

import llama_cpp
from llama_cpp import Llama, _internals

from llamakv.cache.fingerprint import shard_paths
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.log import LoggedErrors, logged_errors
from llamakv.llamacpp.metadata import ggml_function, read_header
from llamakv.process import available_memory
from llamakv.settings import ModelSettings, SplitMode
from llamakv.units import format_size

SPLIT_MODES = {name: number for number, name in enumerate(get_args(SplitMode))}
# This much stays free on each device, for its driver and for other programs, as with llama.cpp.
_MARGIN_BYTES = 2**30
_LEAST_CONTEXT_TOKENS = 4096
_CONTEXT_STEP_TOKENS = 1024
# A dry run takes up to half a second, so on a CPU it is left out where the RAM holds any usual context.
_AMPLE_RAM_BYTES = 4 * 2**30
_DISCRETE_GPU, _INTEGRATED_GPU = 1, 2
_GPU_LIBRARY = re.compile(r"ggml-(cuda|hip|metal|vulkan|sycl|opencl|musa|cann)\b")
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_COMPUTE_LINE = re.compile(r"(\S+) compute buffer size = +([\d.]+) MiB")

_log = logging.getLogger("llamakv.devices")
_patching = threading.Lock()
# By the name of a GPU that other processes share, how many of its bytes are this one's.
_allowances: dict[str, int] = {}


class Gpu(NamedTuple):
    """One of ggml's devices."""

    name: str
    description: str
    pointer: int

    def free_bytes(self) -> int:
        """Return the device's free memory. One that cannot tell is taken to share the system's."""
        free, total = self._memory()
        return free if total else available_memory()

    def usable_bytes(self, taken: float = 0) -> int:
        """Return how much of the free memory this process may use, if it has `taken` this much there already."""
        free = self.free_bytes()
        return min(free, int(_allowances[self.name] - taken)) if self.name in _allowances else free

    def total_bytes(self) -> int:
        return self._memory()[1]

    def _memory(self) -> tuple[int, int]:
        free, total, size_pointer = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.POINTER(ctypes.c_size_t)
        ask = ggml_function("ggml_backend_dev_memory", None, ctypes.c_void_p, size_pointer, size_pointer)
        ask(self.pointer, ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value


class Placement(NamedTuple):
    """Where a model's parts go. llama.cpp counts the output as a last layer, and offloads from the last one down."""

    context_tokens: int
    gpu_layers: int = 0
    cpu_expert_layers: int = 0
    tensor_split: tuple[float, ...] | None = None
    supports_flash_attention: bool = True


class LayerBytes(NamedTuple):
    """The size of one layer's weights."""

    experts: int
    rest: int


class ContextBytes(NamedTuple):
    """What a context takes, over all layers."""

    fixed: int
    """Recurrent state, which does not grow with the context."""
    per_token: float
    compute: int
    """The buffer for intermediate results, on the GPU that needs the largest."""
    per_window_token: float = 0.0
    window_tokens: int = 0
    """The sliding-window layers grow with the context only up to this size."""

    def at(self, tokens: int) -> int:
        return self.fixed + int(self.per_token * tokens + self.per_window_token * min(tokens, self.window_tokens))


def fit(
    weights: Path,
    settings: ModelSettings,
    context: llama_cpp.llama_context_params,
    *,
    other_bytes: int,
    may_shrink: bool,
) -> Placement:
    """Choose what `settings` leave open, and log one line that says what runs where.

    Args:
        context: The parameters of the engine's context.
        other_bytes: What else goes on the first GPU, such as a projector.
        may_shrink: Whether the context may get smaller than `context` asks.
    """
    sizes = [int(context.n_ctx)]
    if may_shrink:
        least = _LEAST_CONTEXT_TOKENS
        # A LongRoPE model computes differently once the context is no larger than the one that it was first trained on.
        if (original := read_header(weights).original_context) < sizes[0]:
            least = max(least, original + 1)
        sizes += range(sizes[0] - _CONTEXT_STEP_TOKENS, least - 1, -_CONTEXT_STEP_TOKENS)
    if settings.gpu_layers == 0 or not llama_cpp.llama_supports_gpu_offload():
        _warn_if_gpu_is_missing(settings)
        return Placement(_context_for_ram(weights, settings, context, sizes))
    devices = gpus(SPLIT_MODES[settings.split_mode], settings.main_gpu)
    if not devices and gpus():
        raise LlamaKVError(f"-mg {settings.main_gpu} names no GPU; give a number below {len(gpus())}")
    if settings.split_mode == "none":
        settings = replace(settings, tensor_split=None)
    elif settings.exact and len(devices) > 1 and not settings.tensor_split:
        settings = replace(settings, tensor_split=tuple(float(max(1, gpu.total_bytes())) for gpu in devices))
    layers = _layers_of(weights)
    gpu_layers = -1 if settings.gpu_layers is None else settings.gpu_layers
    placement = Placement(sizes[0], gpu_layers, settings.cpu_expert_layers or 0, settings.tensor_split)
    needs, log = _dry_run(weights, settings, placement, context)
    # llama.cpp uses a card only once if two of its backends see it.
    devices = [gpu for gpu in devices if f"using device {gpu.name} " in log] or devices
    if settings.gpu_layers is None and devices:
        free = [gpu.usable_bytes() - _MARGIN_BYTES for gpu in devices]
        free[0] -= other_bytes
        placement = place(layers, free, needs, sizes, settings)
        if placement.cpu_expert_layers or placement.gpu_layers < len(layers):
            # A GPU still computes large batches for the weights that are on the CPU, and needs room to copy those in.
            compute = _dry_run(weights, settings, placement, context)[0].compute
            placement = place(layers, free, needs._replace(compute=max(compute, needs.compute)), sizes, settings)
            if settings.exact:
                _refuse_chance_placement(placement, layers, settings)
    if needs.at(sizes[0]):  # Otherwise llama.cpp has refused the model, and nothing will run anywhere.
        _log.info("%s", _described(placement, layers, devices))
    return placement._replace(supports_flash_attention="Flash Attention not supported" not in log)


def place(
    layers: Sequence[LayerBytes],
    free: Sequence[int],
    needs: ContextBytes,
    sizes: Sequence[int],
    settings: ModelSettings,
) -> Placement:
    """Return the fastest placement that fits in the `free` bytes of each GPU, with a context of one of these `sizes`.

    A smaller context is taken only if all layers then fit, since it saves little on a model that is split anyway.
    """
    room = [each - needs.compute for each in free]
    attempts = [(size, settings.cpu_expert_layers or 0) for size in sizes]
    if settings.cpu_expert_layers is None and any(layer.experts for layer in layers):
        attempts += [(sizes[0], count) for count in range(1, len(layers))]
    else:
        attempts.append(attempts[0])
    for size, cpu_expert_layers in attempts:
        memory = needs.at(size) // max(1, len(layers) - 1)
        costs = [layer.rest + memory for layer in layers[:-1]] + [layers[-1].rest]
        for index in range(cpu_expert_layers, len(layers)):
            costs[index] += layers[index].experts
        counts = _layers_on_each(costs, room, settings)
        if sum(counts) == len(layers):
            # What is left over is shared out too, so that the context can grow on every GPU.
            fill = sum(costs) / sum(max(0, each) for each in room)
            even = _layers_on_each(costs, [min(each, int(each * fill) + max(costs)) for each in room], settings)
            if sum(even) == len(layers):
                counts = even
            break
    split = settings.tensor_split
    if len(counts) > 1 and any(counts):
        split = tuple(map(float, counts))
    return Placement(size, sum(counts), cpu_expert_layers, split)


def gpus(split_mode: int = SPLIT_MODES["layer"], main_gpu: int = 0) -> list[Gpu]:
    """Return the GPUs that llama.cpp uses: the discrete ones, or else those that are integrated."""
    device = ctypes.c_void_p
    get = ggml_function("ggml_backend_dev_get", device, ctypes.c_size_t)
    type_of = ggml_function("ggml_backend_dev_type", ctypes.c_int, device)
    name_of = ggml_function("ggml_backend_dev_name", ctypes.c_char_p, device)
    describe = ggml_function("ggml_backend_dev_description", ctypes.c_char_p, device)
    devices = [get(index) for index in range(ggml_function("ggml_backend_dev_count", ctypes.c_size_t)())]
    chosen = [each for each in devices if type_of(each) == _DISCRETE_GPU]
    chosen = chosen or [each for each in devices if type_of(each) == _INTEGRATED_GPU]
    if split_mode == SPLIT_MODES["none"]:
        chosen = chosen[main_gpu : main_gpu + 1]
    return [Gpu(name_of(each).decode(), describe(each).decode(errors="replace"), each) for each in chosen]


def limit_gpu_memory(allowances: Mapping[str, int]) -> None:
    """Make this process fit its model and its context to these many bytes of each GPU, given by name."""
    _allowances.update(allowances)


def spare_memory(llm: Llama) -> int:
    """Return how many more bytes a loaded model's contexts may take. Each layer's part is where that layer runs."""
    params, layers = llm.model_params, max(1, llama_cpp.llama_model_n_layer(llm.model))
    devices = gpus(params.split_mode, params.main_gpu) if params.n_gpu_layers else []
    gpu_share = 0.0
    if devices:
        gpu_share = 1.0 if params.n_gpu_layers < 0 else min(1.0, (params.n_gpu_layers - 1) / layers)
    limits, weights = [], llama_cpp.llama_model_size(llm.model)
    if gpu_share > 0:
        usable = [gpu.usable_bytes(taken=weights * gpu_share / len(devices)) for gpu in devices]
        limits.append(sum(max(0, each - _MARGIN_BYTES // 2) for each in usable) / gpu_share)
    if gpu_share < 1:
        # The system counts mapped weights as available, but every token reads them all. Half of the rest is left for
        # the cache's own copies, llama.cpp's buffers and other programs.
        limits.append(max(0, available_memory() - weights * (1 - gpu_share)) / 2 / (1 - gpu_share))
    return int(min(limits))


@contextmanager
def experts_on_cpu(layers: int) -> Iterator[None]:
    """Make a model that this thread loads inside keep the experts of its first `layers` on the CPU.

    `Llama` has no argument for that, so it goes into the default parameters that it starts from.
    """
    if not layers:
        yield
        return
    binding: Any = llama_cpp.llama_cpp
    thread = threading.get_ident()
    pattern = ctypes.create_string_buffer(rf"^blk\.({'|'.join(map(str, range(layers)))}){_EXPERTS}".encode())
    cpu_buffers = ggml_function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
    # These are pairs of a pattern and a type of buffer, and an empty pair ends them.
    overrides = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), cpu_buffers)

    def default_params() -> Any:
        params = stock()
        if threading.get_ident() == thread:
            params.tensor_buft_overrides = ctypes.addressof(overrides)
        return params

    with _patching:
        stock, binding.llama_model_default_params = binding.llama_model_default_params, default_params
        try:
            yield
        finally:
            binding.llama_model_default_params = stock


def _refuse_chance_placement(placement: Placement, layers: Sequence[LayerBytes], settings: ModelSettings) -> None:
    """Raise if free memory has put a part of the model on the CPU, since that would decide the bits of the logits."""
    if placement.gpu_layers < len(layers) or placement.cpu_expert_layers != (settings.cpu_expert_layers or 0):
        experts = f" -ncmoe {placement.cpu_expert_layers}" if placement.cpu_expert_layers else ""
        raise LlamaKVError(
            "the model does not fit the GPU whole, and exact logits depend on where each layer runs; "
            f"give -ngl {placement.gpu_layers}{experts}, and the same every time"
        )


def _fits_by_shares(costs: Sequence[int], room: Sequence[int], shares: Sequence[float]) -> bool:
    """Return whether these layers fit when llama.cpp deals them out, which it does by their count, not their bytes."""
    ends = [each / sum(shares) for each in accumulate(shares)]
    taken = [0] * len(shares)
    for index, cost in enumerate(costs):
        taken[bisect_right(ends, index / len(costs))] += cost
    return all(each <= max(0, budget) for each, budget in zip(taken, room, strict=False))


def _layers_on_each(costs: Sequence[int], room: Sequence[int], settings: ModelSettings) -> list[int]:
    """Return how many of the last layers each GPU takes. The list has one item if llama.cpp shares them out itself."""
    given = (settings.tensor_split or ())[: len(room)]
    if settings.split_mode == "layer" and any(given):
        counts_down = range(len(costs), 0, -1)
        return [next((count for count in counts_down if _fits_by_shares(costs[-count:], room, given)), 0)]
    if settings.tensor_split or settings.split_mode != "layer":
        # The GPU that is fullest for its share limits them all.
        shares = (settings.tensor_split or [max(1, each) for each in room])[: len(room)]
        totals = [each * sum(shares) / share for each, share in zip(room, shares, strict=False) if share]
        room = [int(min(totals, default=0))]
    left = list(costs)
    counts: list[int] = []
    for budget in reversed(room):
        before = len(left)
        while left and left[-1] <= budget:
            budget -= left.pop()
        counts.insert(0, before - len(left))
    return counts


def _context_for_ram(
    weights: Path, settings: ModelSettings, context: llama_cpp.llama_context_params, sizes: Sequence[int]
) -> int:
    """Return the largest of these sizes whose context fits in RAM beside the weights, or else the smallest."""
    if len(sizes) == 1:
        return sizes[0]
    available = available_memory()
    room = available - sum(path.stat().st_size for path in shard_paths(weights))
    if room > _AMPLE_RAM_BYTES:
        return sizes[0]
    needs, _ = _dry_run(weights, settings, Placement(sizes[0]), context)
    size = next((each for each in sizes if needs.at(each) <= room // 2), sizes[-1])
    if size < sizes[0]:
        _log.warning(
            "only %s of RAM is free, so the context has %s tokens; -c sets another", format_size(available), f"{size:,}"
        )
    return size


def _layers_of(weights: Path) -> list[LayerBytes]:
    """Return the weights of each layer that can go on a GPU. The last is the output."""
    tensors = {name: size for path in shard_paths(weights) for name, size in read_header(path).tensor_bytes.items()}
    experts: Counter[int] = Counter()
    rest: Counter[int] = Counter()
    # The embeddings stay on the CPU, but a model with no output matrix has a copy of them for that.
    output = 0 if "output.weight" in tensors else tensors.get("token_embd.weight", 0)
    for name, size in tensors.items():
        if block := re.match(r"blk\.(\d+)\.", name):
            part = experts if re.search(_EXPERTS, name) else rest
            part[int(block[1])] += size
        elif "token_embd" not in name:
            output += size
    return [*(LayerBytes(experts[index], rest[index]) for index in sorted(rest)), LayerBytes(0, output)]


def _dry_run(
    weights: Path, settings: ModelSettings, placement: Placement, context: llama_cpp.llama_context_params
) -> tuple[ContextBytes, str]:
    """Go through loading a model and making its context, with nothing allocated. Return its needs, and the log."""
    llama_cpp.llama_backend_init()
    with experts_on_cpu(placement.cpu_expert_layers), logged_errors(is_quiet=True) as log:
        params = llama_cpp.llama_cpp.llama_model_default_params()
        params.no_alloc = True
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        params.n_gpu_layers = placement.gpu_layers
        params.split_mode = SPLIT_MODES[settings.split_mode]
        params.main_gpu = settings.main_gpu
        params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*placement.tensor_split or ())
        # If llama.cpp refuses the model or the context, the real load fails in the same way, and says why.
        with suppress(ValueError), closing(_internals.LlamaModel(path_model=str(weights), params=params)) as model:
            _internals.LlamaContext(model=model, params=context).close()
    return _needs_in(log, int(context.n_ctx)), log.whole_log


def _needs_in(log: LoggedErrors, tokens: int) -> ContextBytes:
    parts = log.memory_parts()
    growing = [part for part in parts if not part.is_recurrent and part.cells >= tokens]
    buffers = _COMPUTE_LINE.findall(log.whole_log)
    compute = [float(size) * 2**20 for name, size in buffers if name != "CPU" and not name.endswith("_Host")]
    windows = [part for part in parts if not part.is_recurrent and part.cells < tokens]
    return ContextBytes(
        sum(part.size for part in parts if part.is_recurrent),
        sum(part.size / part.cells for part in growing),
        int(max(compute, default=0)),
        sum(part.size / part.cells for part in windows),
        max((part.cells for part in windows), default=0),
    )


def _described(placement: Placement, layers: Sequence[LayerBytes], devices: Sequence[Gpu]) -> str:
    """Return one line that says what runs where."""
    count = placement.gpu_layers if 0 <= placement.gpu_layers < len(layers) else len(layers)
    shares = placement.tensor_split or [1] * len(devices)
    names = " and ".join(
        f"{gpu.name} ({gpu.description})" for gpu, share in zip(devices, shares, strict=False) if share
    )
    line = f"{count} of {len(layers)} layers run on {names or 'the GPU'}"
    if with_experts := sum(1 for layer in layers[: placement.cpu_expert_layers] if layer.experts):
        line += f", but the experts of {with_experts} on the CPU"
    return f"{line}; the context has {placement.context_tokens:,} tokens"


def _warn_if_gpu_is_missing(settings: ModelSettings) -> None:
    """Say so if the user has a GPU build, or asked for a GPU, and gets none."""
    if settings.gpu_layers == 0:
        return
    folder = Path(llama_cpp.llama_cpp._lib._name).parent
    if backend := _GPU_LIBRARY.search(" ".join(path.name for path in folder.iterdir())):
        message = (
            "llama-cpp-python was built for %s but finds no GPU, so the CPU is used; check the driver, or give -ngl 0"
        )
        _log.warning(message, backend[1])
    elif settings.gpu_layers is not None:
        _log.warning(
            "llama-cpp-python was built without GPU support, so the CPU is used; see docs/reference/installing.md"
        )
