"""The logit checks and the restore benchmark with every layer on the GPU. It skips where there is no GPU."""

import contextlib

import llama_cpp

import llamakv
from benchmarks import restore
from benchmarks.harness import Bench, parser
from tests import tiny
from tests.helpers.support import DecodeCounter, LogitSpy, cached, first_logits, fresh_logits, gap, plain, random_tokens
from tests.helpers.traffic import run_traffic
from tests.helpers.workload import run_workload

# GPU kernels round differently for each batch size. One wrong token moves these models' logits by 0.058 or more.
TOLERANCE = 0.03


def check(name, difference, within):
    print(f"  {name:<60} {difference:.6f}  {'ok' if difference <= within else 'WRONG'}", flush=True)
    return difference <= within


@contextlib.contextmanager
def counting_decodes():
    decode = llama_cpp.llama_cpp.llama_decode
    llama_cpp.llama_cpp.llama_decode = counter = DecodeCounter(decode)
    try:
        yield counter
    finally:
        llama_cpp.llama_cpp.llama_decode = decode


def handed_over(path, cache_dir, saver, restorer):
    """The gap to an uncached run after one model saves a prefix and another restores it."""
    prompt = random_tokens(0, 640)
    with contextlib.closing(cached(path, saver, cache_dir=cache_dir)) as llm:
        llm.kv.warm(prompt[:600])
    llm = cached(path, restorer, cache_dir=cache_dir)
    difference = gap(first_logits(llm, prompt), fresh_logits(plain(path, **restorer), prompt))
    return difference if llm.kv.last.disk_tokens == 600 else float("inf")


def batched(path, cache_dir, llama):
    prompts = [random_tokens(0, 300) + random_tokens(row + 1, 20) for row in range(6)]
    spies, reference = [LogitSpy() for _ in prompts], plain(path, **llama)
    rows = [
        {"prompt": p, "max_tokens": 2, "logits_processor": s.processors} for p, s in zip(prompts, spies, strict=True)
    ]
    with contextlib.closing(cached(path, llama, cache_dir=cache_dir)) as llm:
        list(llamakv.batch(llm, rows))
    return max(gap(spy.seen[0], fresh_logits(reference, prompt)) for spy, prompt in zip(spies, prompts, strict=True))


def tiny_models(bench):
    paths = {family: tiny.write_model(bench.folder / f"{family}.gguf", family) for family in tiny.FAMILIES}
    # CUDA has no flash attention for the usual tiny heads, and would leave it to the CPU.
    shape = {"layers": 2, "heads": 4, "kv_heads": 2, "head_size": 64, "width": 256, "feed_forward": 128}
    return paths | {"dense, wide heads": tiny.write_dense(bench.folder / "wide.gguf", **shape)}


def logits(bench):
    """the largest difference from an uncached run, on a tiny model of each family"""
    on_cpu = {"n_gpu_layers": 0, "offload_kqv": False, "op_offload": False, "flash_attn": bench.flash_attn}
    on_gpu = {"n_gpu_layers": bench.options.gpu_layers, "flash_attn": bench.flash_attn, "swa_full": False}
    results = []
    for family, path in tiny_models(bench).items():
        folder = bench.folder / family
        with counting_decodes() as counter:
            outcome = run_workload(path, counter, seed=1, steps=60, llama=on_gpu, cache_dir=folder / "workload")
        gaps = {
            f"random workload, {outcome.reuse:.0%} reused": outcome.worst_gap,
            "saved on the CPU, restored on the GPU": handed_over(path, folder / "up", on_cpu, on_gpu),
            "saved on the GPU, restored on the CPU": handed_over(path, folder / "down", on_gpu, on_cpu),
            "batch rows": batched(path, folder / "batch", on_gpu),
            "random traffic through the engine": max(
                run_traffic(path, seed=seed, requests=20, llama=on_gpu, cache_dir=folder / f"{seed}").worst_gap
                for seed in range(2)
            ),
        }
        results += [check(f"{family}: {name}", difference, TOLERANCE) for name, difference in gaps.items()]
    if not all(results):
        raise SystemExit("some logits are wrong")


def exact(bench):
    """random traffic in exact mode, which must be identical to the bit or else refused"""
    on_gpu = {"n_gpu_layers": bench.options.gpu_layers, "flash_attn": False}
    results = []
    for family, path in tiny_models(bench).items():
        try:
            traffic = run_traffic(path, seed=0, requests=12, llama=on_gpu, exact=True, cache_dir=bench.folder / family)
        except llamakv.LlamaKVError as error:
            print(f"  {family}: {error}", flush=True)
        else:
            results.append(check(family, traffic.worst_gap, 0))
    if not all(results):
        raise SystemExit("exact mode was promised and did not hold")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.set_defaults(gpu_layers=-1)
    options = arguments.parse_args()
    if options.gpu_layers and not llama_cpp.llama_supports_gpu_offload():
        print("skipped: this build of llama-cpp-python sees no GPU; `--gpu-layers 0` runs the same steps on the CPU")
    else:
        Bench(options).run(logits, exact, restore.warm, restore.conversation, restore.large_model)
