"""What the server's idle work gains for a conversation's next turn, and what it costs a request that interrupts it."""

import itertools
import random
import time

from benchmarks.harness import Bench, document, parser, question, require, timed
from benchmarks.serve import GREEDY, ours, theirs

REASONING_TOKENS, ANSWER_TOKENS = 100, 400
PAUSE_SECONDS = 4
# The 135M does not think. So this template writes the reasoning for it, and drops that later, as thinking models' do.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nREASONING\n{% endif %}"
)


def template_flags(bench):
    path = bench.folder / "template.jinja"
    path.write_text(TEMPLATE.replace("REASONING", document(bench.plain(), 0, REASONING_TOKENS)))
    return "--chat-template-file", path


def first_turn(server, opening):
    """Have the long reply generated, and return the messages of the next turn."""
    messages = [{"role": "system", "content": opening}, {"role": "user", "content": "Write a long story about it."}]
    body = {"messages": messages, "max_tokens": ANSWER_TOKENS, "logit_bias": {"0": -100, "1": -100, "2": -100}}
    answer = server.post("/v1/chat/completions", body | GREEDY)
    require(answer["usage"]["completion_tokens"] == ANSWER_TOKENS, "a reply ended early")
    return [*messages, {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}]


def next_turn(bench):
    """the first token of the turn that follows a 500-token reply with reasoning, after a pause"""
    llm = bench.plain()

    def run(server, number):
        messages = first_turn(server, document(llm, number, 500))
        time.sleep(PAUSE_SECONDS)
        # The template's reasoning stands for generated tokens, so it is no part of this prompt.
        prompt = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
        prompt += f"<|im_start|>user\n{question(number)}<|im_end|>\n<|im_start|>assistant\n"
        return timed(server.post, "/v1/completions", {"prompt": prompt, "max_tokens": 1} | GREEDY)

    flags = template_flags(bench)
    with ours(bench, "4", *flags) as our_server, theirs(bench, "1", *flags) as peer:
        sides = {"llamakv": lambda n: run(our_server, n), "llama-server": lambda n: run(peer, n)}
        bench.ratio(bench.interleave(sides, warm_up=0), "llama-server", "llamakv")


def interruption(bench):
    """a short request of another client, which comes during that idle work or after it"""
    llm, numbers, rng = bench.plain(), itertools.count(), random.Random(0)

    def ask(server, pause):
        time.sleep(pause)
        return timed(server.post, "/v1/completions", {"prompt": question(next(numbers)), "max_tokens": 1} | GREEDY)

    during, after = [], []
    with ours(bench, "4", *template_flags(bench)) as server:
        for number in range(bench.options.rounds):
            first_turn(server, document(llm, number, 2000))
            # The work takes seconds, and goes on after each of these.
            during += [ask(server, rng.uniform(0.1, 0.3)) for _ in range(5)]
            time.sleep(2 * PAUSE_SECONDS)
            after += [ask(server, rng.uniform(0.1, 0.3)) for _ in range(5)]
    usual = sorted(after)[len(after) // 2]
    bench.figure("ms of the request alone", 1000 * usual)
    bench.figure("ms of delay, median", 1000 * (sorted(during)[len(during) // 2] - usual))
    bench.figure("ms of delay, worst", 1000 * (max(during) - usual))


if __name__ == "__main__":
    arguments = parser(__doc__, peer=True, rounds=3)
    options = arguments.parse_args()
    if not options.peer:
        arguments.error("give --peer")
    Bench(options).run(next_turn, interruption)
