"""How the time that a call spends saving grows with its prompt, on a tiny model of each family that has KV."""

from benchmarks.harness import Bench, parser, require
from tests import tiny
from tests.helpers.support import random_tokens

SHORT, LONG = 3_000, 30_000


def saving_side(bench, model, length):
    def save(number):
        llm = bench.on_disk(model, f"{length}-{number}", n_ctx=length + 256, swa_full=False)
        prompt = random_tokens(number, length)
        llm.create_completion(prompt, max_tokens=1)
        seconds = llm.kv.last.save_seconds
        llm.kv.flush()
        llm.reset()
        require(llm.kv.explain(prompt).disk_tokens == length - 1, "not everything was saved")
        llm.close()
        return seconds

    return save


def growth(bench, family):
    model = tiny.write_model(bench.folder / "model.gguf", family)
    sides = {f"{length:,}": saving_side(bench, model, length) for length in (SHORT, LONG)}
    bench.ratio(bench.interleave(sides, warm_up=0), f"{LONG:,}", f"{SHORT:,}")


def dense(bench):
    """Llama"""
    growth(bench, "dense")


def window(bench):
    """Gemma 3 with a window of 64, and no more than that kept"""
    growth(bench, "swa")


def hybrid(bench):
    """LFM2"""
    growth(bench, "lfm2")


if __name__ == "__main__":
    Bench(parser(__doc__, rounds=3).parse_args()).run(dense, window, hybrid)
