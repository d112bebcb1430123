"""Generating with drafts, against none and against llama-server. Only replies are timed."""

import gzip
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

import llamakv
from benchmarks.harness import Bench, duration, ratio, require
from benchmarks.page import table
from benchmarks.peer import Peer
from llamakv.cache.prefix.stats import CallStats
from llamakv.cache.prefix.tokens import as_tokens
from llamakv.wrapper.llama import model_of

FUNCTION = '''def summarize_orders(orders, tax_rate):
    """Return the count, the totals and the best customer."""
    totals = {}
    skipped = 0
    for order in orders:
        if order.get("status") == "cancelled" or not order["lines"]:
            skipped += 1
            continue
        amount = sum(line["price"] * line["quantity"] for line in order["lines"])
        if order.get("coupon"):
            amount -= min(amount, order["coupon"]["value"])
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + round(amount * (1 + tax_rate), 2)
    best = max(totals, key=totals.get) if totals else None
    return {"count": len(orders) - skipped, "revenue": sum(totals.values()), "best": best}
'''
PROSE = [
    "Write a story about a lighthouse keeper who finds a letter.",
    "Explain to a child why the seasons change.",
    "Describe a walk through a market town on a rainy morning.",
]
NGRAM_FLAGS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
HISTORY_CONVERSATIONS = 25
DECODED_CONVERSATIONS = 3
DEEPEST_TOKENS = 2400


def chatml(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def asking(text: str, opening: str = "") -> str:
    return f"{chatml('user', text)}<|im_start|>assistant\n{opening}"


class Ours:
    """An engine that counts its tokens, and how many of them were drafted."""

    def __init__(self, bench: Bench, stack: ExitStack, *, drafts: bool) -> None:
        self.llm = stack.enter_context(closing(bench.on_disk()))
        self.engine = stack.enter_context(llamakv.Engine(llamakv.wrap(self.llm, drafts=drafts), 1))
        self.accepted = self.tokens = 0
        self.text = ""

    def generate(self, prompt: str | list[int], **body: Any) -> tuple[float, int]:
        """Return the seconds and the tokens that came after the first token. The reply is left in `text`."""
        chunks = self.engine.create(
            prompt=prompt, temperature=0, stream=True, stream_options={"include_usage": True}, **body
        )
        first, started = next(chunks), time.perf_counter()
        *middle, last = chunks
        seconds, usage = time.perf_counter() - started, last["usage"]
        self.tokens += usage["completion_tokens"]
        self.accepted += usage.get("completion_tokens_details", {}).get("accepted_prediction_tokens", 0)
        self.text = "".join(chunk["choices"][0]["text"] for chunk in [first, *middle])
        return seconds, usage["completion_tokens"] - 1

    def seconds_a_token(self, prompt: str, number: int, **body: Any) -> float:
        """Each round has a salt of its own, so that no reply is drafted from an earlier round's."""
        seconds, tokens = self.generate(prompt, cache_salt=str(number), **body)
        return seconds / tokens

    def take_drafted_share(self) -> str:
        share = self.accepted / self.tokens
        self.accepted = self.tokens = 0
        return f"{share:.0%}"


def rewriting(bench: Bench) -> Iterator[str]:
    """Write a function again, with one name changed."""
    task = "Rename the variable `totals` to `by_customer`, and write the whole function again."
    prompt = asking(f"```python\n{bench.size(FUNCTION, FUNCTION[:120])}```\n{task}", "```python\n")
    limits, texts = {"max_tokens": bench.size(300, 8), "stop": ["```"]}, {}
    settings = {"llama-server": "1", "llama-server with n-gram drafts": f"1 {NGRAM_FLAGS}"}

    def theirs(name: str, number: int) -> float:
        with Peer(bench, settings[name], context_tokens=1024) as peer:
            answer = peer.post("/completion", {"prompt": prompt, "temperature": 0, **limits})
        texts[name] = answer["content"]
        return answer["timings"]["predicted_ms"] / 1000 / (answer["timings"]["predicted_n"] - 1)

    with ExitStack() as stack:
        ours = Ours(bench, stack, drafts=True)
        sides = {name: partial(theirs, name) for name in settings}
        seconds = bench.interleave(sides | {"llamakv": partial(ours.seconds_a_token, prompt, **limits)}, 1)
    require(bench.options.quick or "by_customer" in ours.text, "the model did not rename the variable")
    own = seconds["llamakv"]
    yield table(
        ["Side", "For each token", "Over llamakv", "The same text as llamakv"],
        [f"llamakv, with {ours.take_drafted_share()} of its tokens drafted", duration(own), "", ""],
        *(
            [name, duration(seconds[name]), ratio(seconds[name], own), "Yes" if texts[name] == ours.text else "No"]
            for name in settings
        ),
    )


def prose_and_agent(bench: Bench) -> Iterator[str]:
    """Generate new prose, and then an agent's recorded replies, with drafts and without."""
    with ExitStack() as stack:
        engines = {"drafts": Ours(bench, stack, drafts=True), "no drafts": Ours(bench, stack, drafts=False)}

        def prose(ours: Ours, number: int) -> float:
            return ours.seconds_a_token(asking(PROSE[number]), number, max_tokens=bench.size(96, 4))

        def row(name: str, seconds: dict[str, list[float]]) -> list[str]:
            drafts, none = seconds.values()
            return [name, engines["drafts"].take_drafted_share(), duration(drafts), duration(none), ratio(none, drafts)]

        sides = {name: partial(prose, ours) for name, ours in engines.items()}
        rows = [row("New prose", bench.interleave(sides, len(PROSE)))]
        rows.append(row("An agent's recorded replies", recorded_replies(bench, engines)))
    yield table(["For each token", "Drafted", "With drafts", "Without", "Without over with"], *rows)


def recorded_replies(bench: Bench, engines: dict[str, Ours]) -> dict[str, list[float]]:
    """Return each engine's seconds for a token, with each reply forced and really decoded."""
    with gzip.open(bench.options.conversations) as file:
        recorded = list(map(json.loads, file))
    llm, totals = engines["drafts"].llm, {name: np.zeros(2) for name in engines}

    def tokenize(text: str) -> list[int]:
        return llm.tokenize(text.encode(), add_bos=False, special=True)

    # As if they had been served before, which would take hours. Only drafts read this text.
    drafter = model_of(llm).new_drafter(CallStats(), model_of(llm).identity(), is_private=False, is_repeatable=False)
    for messages in recorded[:HISTORY_CONVERSATIONS]:
        drafter.remember(as_tokens(tokenize("".join(chatml(*each.values()) for each in messages[1:]))), ())
    for messages in recorded[HISTORY_CONVERSATIONS:][: bench.size(DECODED_CONVERSATIONS, 1)]:
        prompt: list[int] = []
        for number, message in enumerate(bench.size(messages, messages[1:3])):
            prompt += tokenize(f"<|im_start|>{message['role']}\n")
            target = tokenize(message["content"] + "<|im_end|>")
            if len(prompt) + len(target) > DEEPEST_TOKENS:
                break
            for name in sorted(engines, reverse=number % 4 == 0) if message["role"] == "assistant" else ():
                ours = engines[name]
                totals[name] += ours.generate(prompt, logits_processor=[forcing(prompt + target)], max_tokens=None)
                require(ours.text == message["content"], "a reply was not the recorded one")
                ours.llm.kv.flush()
            prompt += target + tokenize("\n")
    return {name: [seconds / tokens] for name, (seconds, tokens) in totals.items()}


def forcing(tokens: list[int]) -> Callable[[Any, Any], Any]:
    def force(input_ids: Any, logits: Any) -> Any:
        logits[tokens[len(input_ids)]] = np.inf
        return logits

    return force
