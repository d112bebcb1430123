"""Generating with drafts, against none and against llama-server. Every prompt is cached, and only replies are timed."""

import gzip
import json
import time
from contextlib import ExitStack, closing

import numpy as np

import llamakv
from benchmarks.harness import Bench, parser, require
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
TRAINING_CONVERSATIONS = 25


def chatml(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def asking(text, opening=""):
    return f"{chatml('user', text)}<|im_start|>assistant\n{opening}"


class Ours:
    """Each reply has a salt of its own, so that none is drafted from an earlier round's."""

    def __init__(self, bench, stack, *, drafts):
        self.llm = stack.enter_context(closing(bench.on_disk()))
        self.engine = stack.enter_context(llamakv.Engine(llamakv.wrap(self.llm, drafts=drafts), 1))
        self.accepted = self.tokens = 0

    def generate(self, prompt, **body):
        """The text, and the seconds and tokens after the first token."""
        chunks = self.engine.create(
            prompt=prompt, temperature=0, stream=True, stream_options={"include_usage": True}, **body
        )
        text, started = next(chunks)["choices"][0]["text"], time.perf_counter()
        *middle, last = chunks
        seconds, usage = time.perf_counter() - started, last["usage"]
        self.tokens += usage["completion_tokens"]
        self.accepted += usage.get("completion_tokens_details", {}).get("accepted_prediction_tokens", 0)
        return text + "".join(chunk["choices"][0]["text"] for chunk in middle), seconds, usage["completion_tokens"] - 1

    def seconds_a_token(self, prompt, salt, max_tokens):
        self.text, seconds, tokens = self.generate(prompt, cache_salt=salt, max_tokens=max_tokens, stop=["```"])
        return seconds / tokens


def rewrite(bench):
    """a 200-token function again, with one name changed; times are for each token"""
    request = (
        f"```python\n{FUNCTION}```\nRename the variable `totals` to `by_customer`, and write the whole function again."
    )
    prompt, texts = asking(request, "```python\n"), {}

    def peer_side(setting):
        def run(number):
            # Its n-gram tables would remember the last round's reply.
            with Peer(bench, "-np", 1, "-c", 4096, *setting.split()) as peer:
                answer = peer.post(
                    "/completion", {"prompt": prompt, "temperature": 0, "n_predict": 300, "stop": ["```"]}
                )
            texts[setting] = answer["content"]
            return answer["timings"]["predicted_ms"] / 1000 / (answer["timings"]["predicted_n"] - 1)

        return run

    with ExitStack() as stack:
        ours, sides = Ours(bench, stack, drafts=True), {}
        if bench.options.peer:
            settings = bench.options.ngram_settings
            tried = (
                bench.interleave({each: peer_side(each) for each in settings}, 1, warm_up=0) if settings[1:] else None
            )
            best = min(tried, key=tried.get) if tried else settings[0]
            sides = {"llama-server": peer_side(""), f"llama-server {best}": peer_side(best)}
        seconds = bench.interleave(sides | {"drafts": lambda n: ours.seconds_a_token(prompt, str(n), 300)}, warm_up=0)
    require("by_customer" in ours.text, "the model did not rename the variable")
    print(f"  {ours.accepted} of {ours.tokens} tokens were drafted; equal texts: {set(texts.values()) == {ours.text}}")
    for name in sides:
        bench.ratio(seconds, name, "drafts")


def prose(bench):
    """96 tokens of new prose; times are for each token"""
    with ExitStack() as stack:
        engines = {"drafts": Ours(bench, stack, drafts=True), "no drafts": Ours(bench, stack, drafts=False)}
        sides = {
            name: lambda n, ours=ours: ours.seconds_a_token(asking(PROSE[n % len(PROSE)]), str(n), 96)
            for name, ours in engines.items()
        }
        seconds = bench.interleave(sides, warm_up=0)
    print(f"  {engines['drafts'].accepted} of {engines['drafts'].tokens} tokens were drafted")
    bench.ratio(seconds, "no drafts", "drafts")


def conversations(bench):
    """recorded agent conversations, with each reply forced and really decoded"""
    if not bench.options.conversations:
        print("  skipped: no --conversations")
        return
    with gzip.open(bench.options.conversations) as file:
        recorded = list(map(json.loads, file))
    with ExitStack() as stack:
        engines = {"drafts": Ours(bench, stack, drafts=True), "no drafts": Ours(bench, stack, drafts=False)}
        llm, seconds = engines["drafts"].llm, dict.fromkeys(engines, 0.0)

        def tokenize(text):
            return llm.tokenize(text.encode(), add_bos=False, special=True)

        # As if they had been served before, which would take hours. Only drafts read this text.
        drafter = model_of(llm).new_drafter(
            CallStats(), model_of(llm).identity(), is_private=False, is_repeatable=False
        )
        for messages in recorded[:TRAINING_CONVERSATIONS]:
            drafter.remember(as_tokens(tokenize("".join(chatml(*each.values()) for each in messages[1:]))), ())
        for messages in recorded[TRAINING_CONVERSATIONS:][: bench.options.sample]:
            prompt = []
            for number, message in enumerate(messages):
                prompt += tokenize(f"<|im_start|>{message['role']}\n")
                target = tokenize(message["content"] + "<|im_end|>")
                if len(prompt) + len(target) > bench.options.depth:
                    break
                for name in sorted(engines, reverse=number % 4 == 0) if message["role"] == "assistant" else ():
                    forced = {"logits_processor": [forcing(prompt + target)], "max_tokens": None}
                    text, taken, _ = engines[name].generate(prompt, **forced)
                    require(text == message["content"], "a reply was not the recorded one")
                    engines[name].llm.kv.flush()
                    seconds[name] += taken
                prompt += target + tokenize("\n")
    print(f"  {engines['drafts'].accepted} of {engines['drafts'].tokens} tokens were drafted; seconds: {seconds}")
    bench.figure("no drafts / drafts", seconds["no drafts"] / seconds["drafts"])


def forcing(tokens):
    def force(input_ids, logits):
        logits[tokens[len(input_ids)]] = np.inf
        return logits

    return force


if __name__ == "__main__":
    arguments = parser(__doc__, peer=True, rounds=3)
    arguments.add_argument("--conversations", help="gzipped JSONL, with a list of messages on each line")
    arguments.add_argument("--sample", type=int, default=3, help="how many conversations to decode")
    arguments.add_argument("--depth", type=int, default=2400, help="a conversation ends at this many tokens")
    simple = "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
    settings = ["--spec-type ngram-mod", "--spec-type ngram-cache", "--spec-type ngram-simple"]
    arguments.add_argument(
        "--ngram-settings", nargs="+", default=[*settings, simple.format(3, 7), simple.format(3, 15)]
    )
    Bench(arguments.parse_args()).run(rewrite, prose, conversations)
