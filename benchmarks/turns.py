"""What the server's idle work gains for a conversation's next turn, and what it costs a request that interrupts it."""

import itertools
import random
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, duration, ratio, require, timed
from benchmarks.page import table
from benchmarks.peer import GREEDY, Peer, Server, our_server
from benchmarks.texts import document, question

PAUSE_SECONDS = 4
# The 135M does not think. So this template writes the reasoning for it, and drops that later, as thinking models' do.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nREASONING\n{% endif %}"
)


def first_turn(bench: Bench, server: Server, opening: str) -> list[dict[str, str]]:
    """Have the long reply generated, and return the messages so far."""
    messages = [{"role": "system", "content": opening}, {"role": "user", "content": "Write a long story about it."}]
    body = {"messages": messages, "max_tokens": bench.size(400, 4), "logit_bias": {"0": -100, "1": -100, "2": -100}}
    answer = server.post("/v1/chat/completions", body | GREEDY)
    require(answer["usage"]["completion_tokens"] == body["max_tokens"], "a reply ended early")
    return [*messages, {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}]


def one_token(server: Server, prompt: str) -> float:
    return timed(server.post, "/v1/completions", {"prompt": prompt, "max_tokens": 1} | GREEDY)


def measure(bench: Bench) -> Iterator[str]:
    llm, numbers, rng = bench.plain(), itertools.count(), random.Random(0)
    pause, template = bench.size(PAUSE_SECONDS, 0.1), bench.folder / "template.jinja"
    template.write_text(TEMPLATE.replace("REASONING", document(llm, 0, bench.size(100, 10))))

    def next_turn(server: Server, number: int) -> float:
        messages = first_turn(bench, server, document(llm, number, bench.size(500, 10)))
        time.sleep(pause)
        # The template's reasoning stands for generated tokens, so it is no part of this prompt.
        prompt = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
        return one_token(server, f"{prompt}<|im_start|>user\n{question(number)}<|im_end|>\n<|im_start|>assistant\n")

    def other_clients(server: Server) -> list[float]:
        seconds = []
        for _ in range(bench.size(5, 1)):
            time.sleep(rng.uniform(0.1, 0.3))
            seconds.append(one_token(server, question(next(numbers))))
        return seconds

    flags = "--chat-template-file", template
    with our_server(bench, *flags) as server, Peer(bench, "1", *flags) as peer:
        sides = {"llamakv": partial(next_turn, server), "llama-server": partial(next_turn, peer)}
        ours, theirs = bench.interleave(sides, 1).values()
        yield table(
            ["First token", "llamakv", "llama-server", "llama-server over llamakv"],
            ["The next turn", duration(ours), duration(theirs), ratio(theirs, ours)],
        )
        # This deep, the idle work takes seconds, and goes on after each request that interrupts it.
        first_turn(bench, server, document(llm, 9, bench.size(2000, 10)))
        during = other_clients(server)
        time.sleep(2 * pause)
        after = other_clients(server)
    cases = {"During idle work": during, "After it": after}
    rows = [[name, duration(times), duration([max(times)])] for name, times in cases.items()]
    yield table(["Another client's short request", "Median", "Worst"], *rows)
