"""How small packed KV is, what it loses, and how fast it unpacks."""

import functools
import inspect
import random
import statistics
import textwrap
from collections.abc import Iterator
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np

import llamakv
from benchmarks.harness import Bench, require, timed
from benchmarks.page import table
from llamakv.cache.prefix.packer import Calibration, remember
from llamakv.cache.prefix.packing import pack, unpack
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.cache.store.entry import is_packed
from llamakv.calibration import calibrate
from llamakv.llamacpp.context import SlotRequest
from llamakv.llamacpp.packing_loss import LossProbe
from llamakv.loader import load_model
from llamakv.model import Model
from llamakv.settings import CacheSettings, ModelSettings
from llamakv.wrapper.llama import model_of

# Calibration sees neither of these, and every Python has them.
TEXTS = {"Prose": topics["execmodel"], "Code": inspect.getsource(textwrap)}
PEOPLE = "Anna Boris Chen Dara Emil Farah Goran Hana Ivan Julia Kofi Lena Marco Nadia Omar Petra Rosa Sven Tara Yuki"


def on_text(bench: Bench, model: Model, calibration: Calibration, text: str) -> list[str]:
    """Return the ratio, the loss, the loss of batching alone, and the speeds of packing and unpacking one block."""
    count, following = bench.size((512, 64), (64, 4))
    tokens = as_tokens(model.llm.tokenize(text.encode()))
    require(len(tokens) >= count + following, "a text is too short")
    steps = calibration.key_step, calibration.value_step
    with closing(model.new_context(SlotRequest(1))) as context:
        # Half of the predicted tokens go on with the text, and half repeat it.
        predicted = np.concatenate([tokens[start:][:following] for start in (count, count // 2)])
        probe = LossProbe(context, tokens[:count], predicted)
        trial, batching = probe.try_steps(*steps), probe.batching_loss()
    payload = probe.ranges[0].payload
    packing = functools.partial(pack, payload, model.family.name, 0, *steps)
    packed = packing()
    require(is_packed(packed) and len(unpack(packed)) == len(payload), "the block was not packed")
    actions = packing, functools.partial(unpack, packed)
    speeds = (len(payload) / statistics.median(timed(action) for _ in range(21)) / 1e9 for action in actions)
    return [f"{trial.ratio:.2f}x", f"{trial.loss:.4f}", f"{batching:.4f}", *(f"{each:.2f} GB/s" for each in speeds)]


def questions(bench: Bench, calibration: Calibration) -> list[int]:
    """Ask for the locker numbers in lists of people, each of which was exported with and without packing."""
    answers: dict[bool, list[str]] = {False: [], True: []}
    expected = []
    for seed in range(bench.size(3, 1)):
        rng = random.Random(seed)
        lockers = dict(zip(rng.sample(PEOPLE.split(), 20), rng.sample(range(100, 1000), 20), strict=True))
        text = "".join(f"{name} keeps a coat in locker number {number}.\n" for name, number in lockers.items())
        names = sorted(lockers)[: bench.size(20, 1)]
        expected += [str(lockers[name]) for name in names]
        with closing(bench.on_disk()) as llm:
            llm.kv.warm(text, pin="lockers")
            identity = llm.kv.pinned_prompts("lockers")[0].identity
            model_of(llm).store.transact(functools.partial(remember, identity=identity, calibration=calibration))
            for packs in answers:
                llm.kv.export_pin("lockers", bench.folder / f"{packs}.pin", overwrite=True, pack=packs)
        sizes = [(bench.folder / f"{packs}.pin").stat().st_size for packs in answers]
        require(sizes[0] > 2 * sizes[1], "the export was not packed")
        for packs, given in answers.items():
            llamakv.CacheDirectory(bench.folder / f"{packs}").import_pin(bench.folder / f"{packs}.pin")
            with closing(bench.on_disk(cache=f"{packs}")) as llm:
                for name in names:
                    question = f"Which locker has {name}'s coat?\n{name} keeps a coat in locker number"
                    reply = llm(text + question, max_tokens=4, temperature=0)
                    require(llm.kv.last.cached_tokens >= len(llm.tokenize(text.encode())), "the list was prefilled")
                    given.append(reply["choices"][0]["text"].strip()[:3])
    pairs = (answers[False], expected), (answers[True], expected), answers.values()
    return [len(expected), *(sum(map(str.__eq__, *pair)) for pair in pairs)]


def measure(bench: Bench) -> Iterator[str]:
    options = bench.options
    settings = ModelSettings(
        bench.model, context_tokens=768, threads=options.threads, gpu_layers=options.gpu_layers, flash_attention=True
    )
    with closing(load_model(settings, CacheSettings(disk_bytes=0))) as model:
        calibration = calibrate(model)
        rows = [[name, *on_text(bench, model, calibration, text)] for name, text in TEXTS.items()]
    yield table(["Text", "Ratio", "Loss", "Loss of batching", "Packing", "Unpacking"], *rows)
    header = ["Questions", "Right when whole", "Right when packed", "The same answer"]
    yield table(header, questions(bench, calibration))
