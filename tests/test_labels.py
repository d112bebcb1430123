"""Labels are scored as a plain, uncached model would score them."""

from contextlib import closing

import numpy as np
import pytest

import llamakv
from llamakv.api.labels import labels_after
from llamakv.llama.prompts import prompt_of
from llamakv.wrapper.llama import model_of
from tests.agents import FAMILIES as AGENTS
from tests.agents import PLAN
from tests.support import cached, fresh_logits, plain, random_text
from tests.templates import VOCABULARIES, vocabulary_file
from tests.tiny import FAMILIES, IM_END, WINDOW

LABELS = ["a", "ab", "abc", "ax", "b", "ca"]


def plain_probabilities(reference, prompt, labels, endings):
    def logprobs(tokens):
        logits = fresh_logits(reference, tokens).astype(np.float64)
        return logits - np.logaddexp.reduce(logits)

    start, scores = reference.tokenize(prompt.encode(), special=True), []
    for label in labels:
        tokens = reference.tokenize(label.encode(), add_bos=False)
        steps = [logprobs(start + tokens[:index])[token] for index, token in enumerate(tokens)]
        scores.append(sum(steps) + np.logaddexp.reduce(logprobs(start + tokens)[endings]))
    return np.array(scores) - np.logaddexp.reduce(scores)


def assert_scored(choice, reference, prompt, labels, endings):
    expected = plain_probabilities(reference, prompt, labels, endings)
    assert list(choice["probabilities"]) == labels
    # Logarithms, since most labels are too unlikely for a difference in probability to show.
    assert np.log(list(choice["probabilities"].values())) == pytest.approx(expected, abs=0.02)
    assert choice["confidence"] == max(choice["probabilities"].values())
    assert choice["probabilities"][choice.get("text") or choice["message"]["content"]] == choice["confidence"]


@pytest.mark.parametrize("family", FAMILIES)
def test_probabilities_are_those_of_an_uncached_model(models, family, decoded):
    shared = random_text(0, 2 * WINDOW)
    prompts = [f"{shared}{random_text(row + 1, 9 + row)}\n" for row in range(4)]
    with closing(cached(models[family])) as llm, closing(plain(models[family])) as reference:
        endings = model_of(llm).vocabulary.ending_tokens
        assert IM_END in endings
        decoded.take()
        cold = list(llamakv.batch(llm, [{"prompt": prompt} for prompt in prompts], 3, labels=LABELS, store="all"))
        # Each prompt once at most, and the labels' tree. A model that cannot rewind walks each label from its start.
        assert decoded.take() <= sum(len(prompt) + 2 + len("".join(LABELS)) for prompt in prompts)
        warm = list(llamakv.batch(llm, [{"prompt": prompt} for prompt in prompts], labels=LABELS))
        for prompt, *results in zip(prompts, cold, warm, strict=True):
            for result in results:
                assert_scored(result["choices"][0], reference, prompt, LABELS, endings)


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_long_labels_in_a_crowded_context(models, family):
    labels = [random_text(1, 5) + random_text(seed, WINDOW + 10) for seed in range(3)]
    prompts = [random_text(row + 5, 100) + "\n" for row in range(4)]
    with closing(cached(models[family], {"n_ctx": 256})) as llm, closing(plain(models[family])) as reference:
        results = list(llamakv.batch(llm, [{"prompt": prompt} for prompt in prompts], labels=labels))
        scores = plain_probabilities(reference, prompts[3], labels, model_of(llm).vocabulary.ending_tokens)
    assert np.log(list(results[3]["choices"][0]["probabilities"].values())) == pytest.approx(scores, abs=0.1)


def test_a_chat_is_scored_after_its_template_also_in_a_stream(models):
    body = {"messages": [{"role": "user", "content": "Which?"}], "labels": LABELS}
    prompt = "<|im_start|>user\nWhich?<|im_end|>\n<|im_start|>assistant\n"
    with closing(cached(models["dense"])) as llm, llamakv.Engine(llm) as engine:
        (whole,) = engine.create(**body)["choices"]
        chunks = [chunk["choices"][0] for chunk in engine.create(**body, stream=True)]
        with closing(plain(models["dense"])) as reference:
            assert_scored(whole, reference, prompt, LABELS, model_of(llm).vocabulary.ending_tokens)
        assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == whole["message"]["content"]
        assert chunks[-1]["probabilities"] == pytest.approx(whole["probabilities"], abs=0.01)
        # No label's tokens were left for a later prompt to find under other tokens.
        longer = engine.create(prompt=prompt + "ax", max_tokens=4, temperature=0)["choices"][0]["text"]
        with closing(plain(models["dense"])) as reference:
            assert longer == reference(prompt + "ax", max_tokens=4, temperature=0)["choices"][0]["text"]


def test_a_real_model_labels_reviews(smol):
    shots = [("I love it", "positive"), ("It broke at once", "negative"), ("Awful", "negative"), ("Great", "positive")]
    messages = [{"role": role, "content": text} for shot in shots for role, text in zip(("user", "assistant"), shot)]  # noqa: B905
    rows = [{"messages": [*messages, {"role": "user", "content": text}]} for text in ("Wonderful!", "Terrible, awful")]
    with closing(cached(smol)) as llm:
        results = llamakv.batch(llm, rows, labels=["positive", "negative", "negative review"])
        assert [result["choices"][0]["message"]["content"] for result in results] == ["positive", "negative"]


@pytest.mark.parametrize("name", ["Qwen 3", "Qwen 3.5", "gpt-oss", "Gemma 4", "GLM"])
def test_a_model_thinks_first_only_if_asked(name, tmp_path):
    body = {"messages": [{"role": "user", "content": "Which?"}], "labels": ["yes", "no"], "temperature": 0}
    with closing(cached(AGENTS[name].write(tmp_path / "agent.gguf"), {"n_ctx": 2048})) as llm:
        usual, asked = (
            result["choices"][0] for result in llamakv.batch(llm, [body, body | {"reasoning_effort": "low"}])
        )
    assert "reasoning_content" not in usual["message"]
    assert asked["message"]["reasoning_content"] == PLAN
    for choice in (usual, asked):
        assert (choice["message"]["content"] in ("yes", "no"), choice["finish_reason"]) == (True, "stop")
        assert sum(choice["probabilities"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": ["a"]}, "2 to 1,000"),
        ({"labels": "a,b"}, "2 to 1,000"),
        ({"labels": ["a", " "]}, "2 to 1,000"),
        ({"labels": ["a", "b", "a"]}, "'a' twice"),
        ({"labels": ["a", "b" * 900], "prompt": "x" * 200}, "context"),
        ({"labels": LABELS, "grammar": 'root ::= "a"'}, "`grammar`"),
        ({"labels": LABELS, "logprobs": 0}, "`logprobs`"),
        ({"labels": LABELS, "response_format": {"type": "json_object"}}, "`response_format`"),
    ],
)
def test_bad_labels_are_refused_by_name(models, fields, message):
    with closing(cached(models["dense"])) as llm:
        (result,) = llamakv.batch(llm, [{"prompt": "x"} | fields])
    assert message in result["error"]["message"]


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_labels_are_tokenized_as_they_would_follow_the_prompt(vocabulary):
    labels = ["billing", "billing dispute", "Посылка", "日本語"]
    spaced, unspaced = ["Label:", "Great ->", "Great =>", '"Great"', "정답은"], ["Label:\n", "Label: (", "答案是"]
    with closing(cached(vocabulary_file(vocabulary), {"vocab_only": True})) as llm:
        model = model_of(llm)
        model.context_tokens = 512
        for text in spaced + unspaced:
            found = labels_after(model, prompt_of(llm, text, 512), labels)
            for label, tokens in found.tokens.items():
                assert llm.detokenize(list(tokens)).decode() == " " * (text in spaced) + label, text
        first, second = (labels_after(model, prompt_of(llm, f"{row} is:", 512), labels) for row in ("One", "Another"))
        assert first is second
