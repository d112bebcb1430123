"""Batch jobs against llama-server and a plain loop."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import pairwise
from unittest import mock

import numpy as np

import llamakv
from benchmarks.harness import THREADS, Bench, document, parser, question, require, sentence, stopwatch
from benchmarks.peer import Peer
from llamakv.cache.prefix.tokens import common_length
from llamakv.llamacpp.batch import Batch
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.prompt.render import ChatInput, render_chat
from llamakv.settings import BATCH_PARALLEL, TemplateSettings
from llamakv.wrapper.llama import model_of
from tests import tiny

CONTEXT_TOKENS = 8192
REPLY_TOKENS = 32


class Job:
    """Each side starts with an empty cache and a loaded model. Loading is not timed, but making a context is."""

    def __init__(self, bench, prompts, reply_tokens=REPLY_TOKENS):
        self.bench, self.prompts, self.reply_tokens = bench, prompts, reply_tokens
        # Every side must generate all its tokens, and this model likes to stop at once.
        llm = bench.plain()
        endings = filter(Vocabulary(llm).ends_generation, range(llm.n_vocab()))
        arguments = {"max_tokens": reply_tokens, "temperature": 0, "logit_bias": dict.fromkeys(endings, -1000.0)}
        self.requests = [{"prompt": prompt, **arguments} for prompt in prompts]
        self.generated = {}

    def ours(self, cache, parallel=BATCH_PARALLEL):
        llm = llamakv.wrap(self.bench.plain(n_ctx=CONTEXT_TOKENS), self.bench.folder / cache)
        with closing(llm), stopwatch() as watch:
            results = list(llamakv.batch(llm, self.requests, parallel))
            llm.kv.flush()
        self.generated["llamakv"] = sum(result["usage"]["completion_tokens"] for result in results)
        return watch.seconds

    def loop(self, number):
        with closing(self.bench.plain(n_ctx=CONTEXT_TOKENS)) as llm, stopwatch() as watch:
            results = [llm(**request) for request in self.requests]
        self.generated["plain loop"] = sum(result["usage"]["completion_tokens"] for result in results)
        return watch.seconds

    def server(self, setting):
        slots, flags = int(setting.split()[0]), setting.split()[1:]
        peer = Peer(self.bench, "-np", slots, "-c", max(CONTEXT_TOKENS, 768 * slots), *flags)
        with peer, ThreadPoolExecutor(slots) as clients, stopwatch() as watch:
            answers = list(clients.map(lambda prompt: peer.complete(prompt, self.reply_tokens), self.prompts))
        self.generated["llama-server"] = sum(answer["tokens_predicted"] for answer in answers)
        return watch.seconds

    def check_equal_work(self):
        print(f"  tokens generated: {self.generated}")
        wanted = len(self.prompts) * self.reply_tokens
        require(all(wanted <= count < 1.01 * wanted for count in self.generated.values()), "the sides did unequal work")


def questions_job(bench):
    llm = bench.plain()
    documents = [document(llm, seed, 500) for seed in range(4)]
    prompts = [documents[number % 4] + question(number) for number in range(48)]
    return Job(bench, random.Random(0).sample(prompts, len(prompts)))


def settings(bench):
    """one run of the questions job at each setting, to find llama-server's best"""
    job, sides = questions_job(bench), {}
    for setting in bench.options.try_settings if bench.options.peer else ():
        sides[f"llama-server -np {setting}"] = lambda number, setting=setting: job.server(setting)
    if sides:
        bench.interleave(sides, 1, warm_up=0)
        job.check_equal_work()


def compare(bench, job, name, *, with_loop, warm=False):
    sides = {name: lambda number: job.ours(f"cold {number}")}
    if warm:
        job.ours("warm")
        sides[f"{name}, warm cache"] = lambda number: job.ours("warm")
    if with_loop:
        sides["plain loop"] = job.loop
    for setting in bench.options.peer_setting if bench.options.peer else ():
        sides[f"llama-server -np {setting}"] = lambda number, setting=setting: job.server(setting)
    seconds = bench.interleave(sides, warm_up=0)
    job.check_equal_work()
    for other in sorted(seconds.keys() - {name}):
        bench.ratio(seconds, other, name)


def questions(bench):
    """48 questions over four 500-token documents, shuffled, 32 tokens each"""
    compare(bench, questions_job(bench), "batch", with_loop=True, warm=True)


def unshared(bench):
    """48 prompts of about 75 tokens with no shared prefix, 32 tokens each"""
    llm = bench.plain()
    prompts = [question(number).split()[0] + " " + document(llm, number, 60) + question(number) for number in range(48)]
    compare(bench, Job(bench, prompts), "batch, unshared", with_loop=True)


def classification(bench):
    """500 rows under one few-shot prompt of about 300 tokens, one token each"""
    rng = random.Random(0)
    shots = "".join(f"Text: {sentence(rng)}\nLabel: {rng.choice(['trade', 'repair'])}\n\n" for _ in range(18))
    prompts = [f"{shots}Text: {sentence(rng)} {sentence(rng)}\nLabel:" for _ in range(500)]
    compare(bench, Job(bench, prompts, 1), "batch, classification", with_loop=True)


@contextmanager
def timed_steps():
    """Add up the tokens and the seconds of the steps that prefill, and of those with one token for each row."""
    steps, decode = {"prefill": np.zeros(2), "label steps": np.zeros(2)}, Batch.decode

    def timed_decode(batch, spans):
        with stopwatch() as watch:
            has_room = decode(batch, spans)
        tokens = sum(len(span.tokens) for span in spans)
        steps["prefill" if tokens > len(spans) else "label steps"] += (tokens, watch.seconds)
        return has_room

    with mock.patch.object(Batch, "decode", timed_decode):
        yield steps


def labels(bench):
    """500 short rows under one few-shot chat prompt, sorted into 4 labels"""
    rng, names = random.Random(0), ["billing", "billing dispute", "shipping", "other"]
    shots = [{"role": "system", "content": f"Sort each note into one of: {', '.join(names)}."}]
    for number in range(12):
        shots += [{"role": "user", "content": sentence(rng)}, {"role": "assistant", "content": names[number % 4]}]
    rows = [[*shots, {"role": "user", "content": f"{sentence(rng)} {sentence(rng)}"}] for _ in range(500)]
    grammar = "root ::= " + " | ".join(map(json.dumps, names))
    with closing(llamakv.wrap(bench.plain(), bench.folder / "unused")) as llm:
        chats = (ChatInput(messages, TemplateSettings()) for messages in rows)
        prompts = [render_chat(model_of(llm), chat).prompt.tokens for chat in chats]

    def ours(number):
        llm = llamakv.wrap(bench.plain(n_ctx=CONTEXT_TOKENS), bench.folder / f"cold {number}")
        with closing(llm), timed_steps() as steps, stopwatch() as watch:
            results = list(llamakv.batch(llm, ({"messages": messages} for messages in rows), labels=names))
            llm.kv.flush()
        require(all(result["choices"][0]["confidence"] for result in results), "a row has no confidence")
        for kind, (tokens, seconds) in steps.items():
            print(f"  {kind}: {tokens / len(rows):.1f} tokens a row, {seconds / watch.seconds:.0%} of our time")
        return watch.seconds

    def server(setting):
        slots, flags = int(setting.split()[0]), setting.split()[1:]
        peer = Peer(bench, "-np", slots, "-c", max(CONTEXT_TOKENS, 768 * slots), *flags)
        bodies = ({"prompt": tokens.tolist(), "grammar": grammar, "temperature": 0} for tokens in prompts)
        with peer, ThreadPoolExecutor(slots) as clients, stopwatch() as watch:
            answers = list(clients.map(lambda body: peer.post("/completion", body), bodies))
        require(all(answer["content"] in names for answer in answers), "llama-server gave no label")
        return watch.seconds

    ordered = sorted(prompts, key=lambda tokens: tokens.tobytes())
    distinct = sum(map(len, prompts)) - sum(common_length(*pair) for pair in pairwise(ordered))
    shared = common_length(ordered[0], ordered[-1])
    print(f"  {sum(map(len, prompts)):,} prompt tokens, {distinct:,} distinct, {shared} in all rows")

    def floor(number):
        """Full batches after the shared prefix, as one run of tokens, with no logits."""
        with closing(bench.plain(n_ctx=CONTEXT_TOKENS)) as llm, stopwatch() as watch:
            llm.eval(ordered[0][:shared].tolist())
            rest = np.concatenate([tokens[shared:] for tokens in ordered])[: distinct - shared].tolist()
            for start in range(0, len(rest), llm.n_batch):
                llm.n_tokens = shared
                llm.eval(rest[start : start + llm.n_batch])
        return watch.seconds

    sides = {"labels": ours, "prefill of the distinct tokens": floor}
    for setting in bench.options.peer_setting if bench.options.peer else ():
        sides[f"llama-server -np {setting}"] = lambda number, setting=setting: server(setting)
    seconds = bench.interleave(sides, warm_up=0)
    for other in sorted(seconds.keys() - {"labels"}):
        bench.ratio(seconds, *((other, "labels") if "server" in other else ("labels", other)))


def length(bench):
    """`llamakv batch` on 10,000 and 100,000 rows, with a tiny model so that our own work shows"""
    model, peak_bytes = tiny.write_model(bench.folder / "tiny.gguf"), {}
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    script += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"

    def run(rows):
        source, target = bench.folder / "in.jsonl", bench.folder / f"{rows}.jsonl"
        lines = (
            json.dumps({"prompt": f"{'Label this row of the table. ' * 3}{row * 7919 % rows}"}) for row in range(rows)
        )
        source.write_text("\n".join(lines))
        command = [sys.executable, "-m", "llamakv", "batch", "-m", model, "-i", source, "-o", target, "--overwrite"]
        command += ["-n", 2, "-t", THREADS, "-c", 1024, "--cache-dir", bench.folder / f"cache {rows}"]
        with stopwatch() as watch:
            done = subprocess.run([sys.executable, "-c", script, *map(str, command)], capture_output=True, check=True)
        require(target.read_bytes().count(b"\n") == rows, "rows are missing")
        peak_bytes[rows] = 1024 * int(done.stdout)
        return watch.seconds

    seconds = bench.interleave(
        {f"{rows:,} rows": lambda n, rows=rows: run(rows) for rows in (10_000, 100_000)}, 1, warm_up=0
    )
    bench.ratio(seconds, "100,000 rows", "10,000 rows")
    for rows, size in sorted(peak_bytes.items()):
        bench.figure(f"peak MB, {rows:,} rows", size / 1e6)


if __name__ == "__main__":
    arguments = parser(__doc__, peer=True, rounds=3)
    arguments.add_argument("--peer-setting", nargs="+", default=["4"], help="llama-server's -np, and any other flags")
    arguments.add_argument("--try-settings", nargs="+", default=["4", "8", "16", "8 -kvu"], help="for `settings`")
    Bench(arguments.parse_args()).run(settings, questions, unshared, classification, labels, length)
