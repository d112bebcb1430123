"""What exact mode costs an engine, over the commands' usual settings."""

from contextlib import ExitStack, closing

import llamakv
from benchmarks.harness import Bench, document, parser, question, require, stopwatch


def cost(bench):
    """a 1,000-token prompt with a 128-token reply, and then a new question on it from disk with one token"""
    with ExitStack() as stack:
        sides = {}
        for name, exact in (("usual", False), ("exact", True)):
            llm = stack.enter_context(closing(bench.on_disk(flash_attn=bench.flash_attn and not exact)))
            sides[name] = stack.enter_context(llamakv.Engine(llm, 1, exact=exact)), llm
        texts = [document(llm, seed, 983) for seed in range(bench.options.rounds)]

        def call(name, prompt, max_tokens):
            engine, llm = sides[name]
            engine.create(prompt="Something else is in the context.", max_tokens=1)
            with stopwatch() as watch:
                usage = engine.create(prompt=prompt, max_tokens=max_tokens, seed=1, ignore_eos=True)["usage"]
            llm.kv.flush()
            require((usage["prompt_tokens_details"]["cached_tokens"] > 900) == (max_tokens == 1), "a hit missed")
            return watch.seconds

        misses = {name: lambda n, name=name: call(name, texts[n] + question(n), 128) for name in sides}
        bench.ratio(bench.interleave(misses, warm_up=0), "exact", "usual")
        hits = {name: lambda n, name=name: call(name, texts[0] + question(n + 20), 1) for name in sides}
        bench.ratio(bench.interleave(hits, 3 * len(texts) + 2), "exact", "usual")


if __name__ == "__main__":
    Bench(parser(__doc__, rounds=3).parse_args()).run(cost)
