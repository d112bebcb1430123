"""llguidance against llama-cpp-python's GBNF converter: which schemas each serves, and what it adds to a token."""

import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import jsonschema
import numpy as np
from llama_cpp import Llama
from llama_cpp.llama_grammar import json_schema_to_gbnf

from benchmarks.harness import Bench, parser
from llamakv.llamacpp.sampling import Grammar, Sampler, Sampling
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.output.schemas import guide_for
from tests.helpers.schemas import ORDINARY, holding

SCHEMAS = ORDINARY | {
    "a number range": holding({"type": "number", "minimum": 0, "maximum": 1}),
    "a map": holding({"type": "object", "additionalProperties": {"type": "boolean"}}),
}
SIDES = {"GBNF": lambda schema: Grammar(json_schema_to_gbnf(json.dumps(schema))), "llguidance": guide_for}


def replies(model, side, schema, count):
    """Text sampled from random logits, and the seconds that choosing each token took."""
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    llm = Llama(str(model), vocab_only=True, verbose=False)
    vocabulary = Vocabulary(llm)
    pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]
    closes = np.array([piece in (b'"', b"]", b"}", b",") for piece in pieces])
    rng, texts, seconds = np.random.default_rng(0), [], []
    for _ in range(count):
        sampler, text = Sampler(Sampling(grammar=SIDES[side](schema)), vocabulary), b""
        for _ in range(500):
            logits = rng.standard_normal(vocabulary.size, np.float32) + 3 * closes.astype(np.float32)
            started = time.perf_counter()
            token = sampler.sample(None, 0, logits, None)
            seconds.append(time.perf_counter() - started)
            if vocabulary.ends_generation(token):
                texts.append(text.decode(errors="replace"))
                break
            text += pieces[token]
    return texts, seconds


def is_valid(text, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def schemas(bench):
    """a schema is served if every reply that ends is valid"""
    served, milliseconds = dict.fromkeys(SIDES, 0), {side: {} for side in SIDES}
    for name, schema in SCHEMAS.items():
        for side in SIDES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                job = pool.submit(replies, bench.options.model, side, schema, bench.options.rounds)
                try:
                    texts, seconds = job.result()
                except Exception as error:
                    print(f"  {name:<26} {side:<11} fails: {type(error).__name__}")
                    continue
            valid = sum(is_valid(text, schema) for text in texts)
            served[side] += 0 < valid == len(texts)
            milliseconds[side][name] = 1000 * np.mean(seconds)
            print(f"  {name:<26} {side:<11} {valid} of {len(texts)} valid, {milliseconds[side][name]:.2f} ms a token")
    for side in SIDES:
        bench.figure(f"{side}: served, of {len(SCHEMAS)}", served[side])
        bench.figure(
            f"{side}: median ms a token", np.median([milliseconds[side][name] for name in milliseconds["GBNF"]])
        )


if __name__ == "__main__":
    Bench(parser(__doc__, rounds=10).parse_args()).run(schemas)
