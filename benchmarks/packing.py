"""How small packed KV is, what it loses, and how fast it unpacks."""

import functools
import inspect
import random
import statistics
import textwrap
from contextlib import closing, contextmanager
from pydoc_data.topics import topics

import numpy as np

import llamakv
from benchmarks.harness import THREADS, Bench, parser, require, timed
from llamakv.cache.prefix.packer import remember
from llamakv.cache.prefix.packing import pack, unpack
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.cache.store.entry import is_packed
from llamakv.calibration import calibrate
from llamakv.llamacpp.context import SlotRequest
from llamakv.llamacpp.packing_loss import LossProbe
from llamakv.loader import load_model
from llamakv.settings import CacheSettings, ModelSettings

# Calibration sees neither of these, and every Python has them.
TEXTS = {"prose": topics["execmodel"], "code": inspect.getsource(textwrap)}
FOLLOWING_TOKENS = 64
PEOPLE = "Anna Boris Chen Dara Emil Farah Goran Hana Ivan Julia Kofi Lena Marco Nadia Omar Petra Rosa Sven Tara Yuki"


@contextmanager
def loaded(bench):
    options = bench.options
    settings = ModelSettings(
        options.model,
        context_tokens=max(512, options.tokens) + 4 * FOLLOWING_TOKENS,
        threads=options.threads,
        gpu_layers=options.gpu_layers,
        flash_attention=bench.flash_attn,
    )
    with closing(load_model(settings, CacheSettings(disk_bytes=0))) as model:
        yield model


@functools.cache
def calibration_of(bench):
    with loaded(bench) as model:
        calibration = calibrate(model)
    print(f"  {calibration}", flush=True)
    return calibration


def speed(bench):
    """GB of KV a second, for one block of 256 tokens at step 0.1, checksum and allocation included"""
    with loaded(bench) as model:
        tokens = as_tokens(model.llm.tokenize(TEXTS["prose"].encode()))
        payload = LossProbe(model.new_context(SlotRequest(1)), tokens[:256], tokens[256:257]).ranges[0].payload
        family = model.family.name
    packed = pack(payload, family, 0, 0.1, 0.1)
    require(is_packed(packed) and len(unpack(packed)) == len(payload), "the block was not packed")
    bench.figure("ratio", len(payload) / len(packed))
    for name, action, rounds in (
        ("unpacking", lambda: unpack(packed), 4 * bench.options.rounds),
        ("packing", lambda: pack(payload, family, 0, 0.1, 0.1), 5),
    ):
        low, median, high = statistics.quantiles([len(payload) / timed(action) / 1e9 for _ in range(rounds)])
        bench.figure(name, median, low, high)


def loss(bench):
    """the ratio and the mean KL at the calibrated steps, on other texts; of 128 tokens, half repeat the prompt"""
    calibration, count = calibration_of(bench), bench.options.tokens
    with loaded(bench) as model:
        context = model.new_context(SlotRequest(1))
        for name in bench.options.texts:
            tokens = as_tokens(model.llm.tokenize(TEXTS[name].encode()))
            require(len(tokens) >= count + FOLLOWING_TOKENS, f"the {name} is too short")
            following = [tokens[start:][:FOLLOWING_TOKENS] for start in (count, count // 2)]
            probe = LossProbe(context, tokens[:count], np.concatenate(following))
            trial = probe.try_steps(calibration.key_step, calibration.value_step)
            batching = probe.batching_loss()
            print(f"  {name}: {trial.ratio:.2f}x, KL {trial.loss:.4f}; batching {batching:.4f}", flush=True)


def questions(bench):
    """greedy answers about lists of 20 people's locker numbers, each list exported with and without packing"""
    calibration = calibration_of(bench)
    settings = {"n_ctx": 512, "n_threads": bench.options.threads, "n_threads_batch": bench.options.threads}
    answers, expected = {False: [], True: []}, []
    for seed in range(bench.options.documents):
        rng = random.Random(seed)
        lockers = dict(zip(rng.sample(PEOPLE.split(), 20), rng.sample(range(100, 1000), 20), strict=True))
        text = "".join(f"{name} keeps a coat in locker number {number}.\n" for name, number in lockers.items())
        expected += [str(lockers[name]) for name in sorted(lockers)]
        with closing(bench.on_disk(**settings)) as llm:
            llm.kv.warm(text, pin="lockers")
            store, identity = llm.kv._model.store, llm.kv.pinned_prompts("lockers")[0].identity
            store.transact(functools.partial(remember, identity=identity, calibration=calibration))
            for packs in answers:
                llm.kv.export_pin("lockers", bench.folder / f"{packs}.pin", overwrite=True, pack=packs)
        sizes = [(bench.folder / f"{packs}.pin").stat().st_size for packs in answers]
        require(sizes[0] > 2 * sizes[1], "the export was not packed")
        for packs, given in answers.items():
            llamakv.CacheDirectory(bench.folder / f"{packs}").import_pin(bench.folder / f"{packs}.pin")
            with closing(bench.on_disk(cache=f"{packs}", **settings)) as llm:
                for name in sorted(lockers):
                    question = f"Which locker has {name}'s coat?\n{name} keeps a coat in locker number"
                    reply = llm(text + question, max_tokens=4, temperature=0)
                    require(llm.kv.last.cached_tokens >= len(llm.tokenize(text.encode())), "the list was computed")
                    given.append(reply["choices"][0]["text"].strip()[:3])
    for packs, given in answers.items():
        right = sum(map(str.__eq__, given, expected))
        print(f"  {'packed' if packs else 'unpacked'}: {right} of {len(expected)} right")
    print(f"  the same answer: {sum(map(str.__eq__, *answers.values()))} of {len(expected)}")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--tokens", type=int, default=512, help="how many tokens of each text are packed")
    arguments.add_argument("--texts", nargs="+", choices=TEXTS, default=list(TEXTS))
    arguments.add_argument("--threads", type=int, default=THREADS, help="of llama.cpp")
    arguments.add_argument("--documents", type=int, default=5)
    Bench(arguments.parse_args()).run(speed, loss, questions)
