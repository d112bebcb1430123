"""Made-up documents and questions, which are the same in every run."""

import random

from llama_cpp import Llama

_SUBJECTS = "harbour orchard library foundry observatory bakery museum railway vineyard workshop"
_VERBS = "ordered repaired counted shipped inspected painted stored sold borrowed measured"
_THINGS = "crates lanterns ledgers barrels engines maps ropes clocks tiles baskets"
_ASKING = "Why When Where How Who Which Whose Did Does Was Were Is Are Can Could Should Would Will Has Had"
_OPENERS = f"{_ASKING} {_SUBJECTS} {_VERBS} {_THINGS}".split() + list("0123456789")


def sentence(rng: random.Random) -> str:
    subject, verb = rng.choice(_SUBJECTS.split()), rng.choice(_VERBS.split())
    return f"The {subject} {verb} {rng.randint(2, 99)} {rng.choice(_THINGS.split())}."


def document(llm: Llama, seed: int, tokens: int) -> str:
    """Return a text of about this many tokens. With one seed, a longer text begins as a shorter one does."""
    rng = random.Random(seed)
    text = f"{seed} is the number of this report. " + " ".join(sentence(rng) for _ in range(tokens // 5))
    return llm.detokenize(llm.tokenize(text.encode())[: tokens - 1]).decode().rstrip(" .") + "\n"


def question(number: int) -> str:
    """Return a question of about 17 tokens. Sixty in a row differ from their first word on."""
    rng = random.Random(f"question {number}")
    subject, things = rng.choice(_SUBJECTS.split()), rng.choice(_THINGS.split())
    return f"{_OPENERS[number % len(_OPENERS)]} the {subject} need more {things}, going by the report above?\nAnswer:"


def shuffled_questions(documents: list[str], count: int) -> list[str]:
    """Return prompts that each have one of the documents and a question, in no order."""
    prompts = [documents[number % len(documents)] + question(number) for number in range(count)]
    return random.Random(0).sample(prompts, count)


def unshared_prompts(llm: Llama, count: int, tokens: int) -> list[str]:
    """Return prompts that share no prefix, each with a document of this many tokens and a question."""
    return [f"{_OPENERS[number]} {document(llm, number, tokens)}{question(number)}" for number in range(count)]
