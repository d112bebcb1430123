"""Questions about images on a real vision model, each in a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from benchmarks.harness import Bench, parser, require, stopwatch
from tests.tiny import image_uri

COLOURS = {"red": (255, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}
COLOUR_QUESTION = "What color is this image? Answer in one word."


def ask_here(bench, opening, colour, question):
    """Loading the language model is not timed. Loading the projector is, as the handler does that on first use."""
    handler = MTMDChatHandler(str(bench.options.projector), verbose=False)
    llm = llamakv.wrap(bench.plain(chat_handler=handler), bench.folder)
    image = {"type": "image_url", "image_url": {"url": image_uri(COLOURS[colour], size=(512, 512))}}
    content = [{"type": "text", "text": opening}, image, {"type": "text", "text": question}]
    with stopwatch() as watch:
        result = llm.create_chat_completion([{"role": "user", "content": content}], max_tokens=4, temperature=0)
    llm.close()
    return watch.seconds, result["choices"][0]["message"]["content"].strip(), llm.kv.last


def ask(bench, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seconds, answer, last = process.submit(ask_here, bench, *arguments).result()
    print(f"  {seconds:7.2f} s, {last.cached_tokens:,} of {last.prompt_tokens:,} reused: {arguments} -> {answer!r}")
    return seconds, answer


def images(bench):
    """for each of four colours: a first question, a new question, and the image after other text"""
    seconds, answers = {"first question": [], "new question": [], "after other text": []}, []
    for colour in COLOURS:
        seconds["first question"].append(ask(bench, "", colour, "Is there a cat in this image?")[0])
    for colour in COLOURS:
        for name, opening in (("new question", ""), ("after other text", "Here is a photo from my trip.")):
            taken, answer = ask(bench, opening, colour, COLOUR_QUESTION)
            seconds[name].append(taken)
            answers.append(colour in answer.lower())
    require(all(answers), "an answer named the wrong colour")
    bench.ratio(seconds, "first question", "new question")
    bench.ratio(seconds, "first question", "after other text")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("projector", type=Path)
    Bench(arguments.parse_args()).run(images)
