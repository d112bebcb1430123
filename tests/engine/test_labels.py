"""Labels are scored as a plain, uncached model would score them."""

import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest

import llamakv
from llamakv.engine.labels import TOLERANCE, LabelScoring, _LabelTree
from llamakv.engine.scheduler import Scheduler
from llamakv.llamacpp.memory import ContextMemory
from llamakv.llamacpp.prompts import prompt_of
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.labels import OPENER, labels_after
from llamakv.protocols.prepare import prepare
from llamakv.request import Done, Failed, Labels, Scores
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests.client.test_engine import Stepper
from tests.helpers.agents import FAMILIES as AGENTS
from tests.helpers.agents import PLAN, TOOLS
from tests.helpers.support import cached, fresh_logits, plain, random_text
from tests.helpers.templates import VOCABULARIES, vocabulary_file
from tests.tiny import FAMILIES, IM_END, WINDOW

LABELS = ["a", "ab", "abc", "ax", "b", "ca"]


# The tiny models have a token for each byte.
AFTER_A_WORD = [IM_END, *b"\r\n.,;:!)]}\"'`*"]
AFTER_A_QUOTE = [IM_END, *b'"']


@pytest.fixture(autouse=True)
def every_label_in_full(monkeypatch):
    """Most tests here compare logarithms, in which the estimate for a negligible label would show."""
    monkeypatch.setattr("llamakv.engine.labels.TOLERANCE", 0)


def plain_scores(reference, prompt, labels, closers, *, in_either_case=True):
    """Return the log probability that the model writes each label and then one of `closers`."""

    def logprobs(tokens):
        logits = fresh_logits(reference, tokens).astype(np.float64)
        return logits - np.logaddexp.reduce(logits)

    def score(text):
        tokens = list(text.encode())
        steps = [logprobs(start + tokens[:index])[token] for index, token in enumerate(tokens)]
        following = {other.encode()[len(tokens)] for other in labels if other.startswith(text) and other != text}
        return sum(steps) + np.logaddexp.reduce(logprobs(start + tokens)[sorted({*closers, *endings} - following)])

    start = reference.tokenize(prompt.encode(), special=True)
    endings = Vocabulary(reference).ending_tokens.tolist()
    scores = np.array([score(label) for label in labels])
    return np.logaddexp(scores, [score(label.capitalize()) for label in labels]) if in_either_case else scores


def normalised(scores):
    return scores - np.logaddexp.reduce(scores)


def assert_scored(choice, labels, scores, bias=1, within=0.02):
    expected = normalised(scores - np.log(bias))
    assert list(choice["probabilities"]) == labels
    # Logarithms, since most labels are too unlikely for a difference in probability to show.
    assert np.log(list(choice["probabilities"].values())) == pytest.approx(expected, abs=within)
    assert np.log(choice["confidence"]) == pytest.approx(expected.max() + np.logaddexp.reduce(scores), abs=2 * within)
    answer = choice.get("text") or choice["message"]["content"]
    assert choice["probabilities"][answer] == max(choice["probabilities"].values())


def chat_prompt(*turns, opener='The answer is "'):
    closed = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return f"{closed}<|im_start|>assistant\n{opener}"


def plain_bias(reference, labels, question, *earlier):
    prompts = [chat_prompt(*earlier, ("user", question.format(text))) for text in [*labels, "N/A"]]
    answers = [np.exp(normalised(plain_scores(reference, prompt, labels, AFTER_A_QUOTE))) for prompt in prompts]
    return np.mean(answers, axis=0) + 0.1 / len(labels)


def asking(*turns, **fields):
    return {"messages": [{"role": role, "content": text} for role, text in turns]} | fields


@pytest.mark.parametrize("family", FAMILIES)
def test_probabilities_are_those_of_an_uncached_model(models, family, decoded):
    shared = random_text(0, 2 * WINDOW)
    prompts = [f"{shared}{random_text(row + 1, 9 + row)}\n" for row in range(4)]
    with closing(cached(models[family])) as llm, closing(plain(models[family])) as reference:
        decoded.take()
        cold = list(llamakv.batch(llm, [{"prompt": prompt} for prompt in prompts], 3, labels=LABELS, store="all"))
        # Each prompt once at most, and the labels' tree. A model that cannot rewind walks each label from its start.
        assert decoded.take() <= sum(len(prompt) + 2 + 2 * len("".join(LABELS)) for prompt in prompts)
        warm = list(llamakv.batch(llm, [{"prompt": prompt} for prompt in prompts], labels=LABELS))
        for prompt, *results in zip(prompts, cold, warm, strict=True):
            scores = plain_scores(reference, prompt, LABELS, AFTER_A_WORD)
            for result in results:
                assert_scored(result["choices"][0], LABELS, scores)


@pytest.mark.parametrize("family", FAMILIES)
def test_negligible_labels_are_skipped_and_probabilities_stay(models, family, decoded, monkeypatch):
    labels, prompt = ["a", "b", *(random_text(seed, 12).strip() for seed in range(4))], "One row\n"
    with closing(cached(models[family])) as llm, closing(plain(models[family])) as reference:
        decoded.take()
        list(llamakv.batch(llm, [{"prompt": prompt}], labels=labels, store="none"))
        in_full = decoded.take()
        monkeypatch.setattr("llamakv.engine.labels.TOLERANCE", TOLERANCE)
        (result,) = llamakv.batch(llm, [{"prompt": prompt}], labels=labels, store="none")
        assert decoded.take() < in_full / 2
        expected = np.exp(normalised(plain_scores(reference, prompt, labels, AFTER_A_WORD)))
    assert list(result["choices"][0]["probabilities"].values()) == pytest.approx(expected, abs=0.005)


def test_skipping_moves_no_probability_or_confidence_by_more_than_the_tolerance():
    def searched(labels, bias, seed, tolerance):
        tree, path, steps = _LabelTree(labels, bias, tolerance), (), 0
        while path is not None:
            path = tree.next_path(normalised(np.random.default_rng([seed, len(path), *path]).normal(0, 3, 6)))
            steps += 1
        probabilities, confidence = tree.scores()
        return np.array([*probabilities.values(), confidence]), steps

    errors, saved_steps = [], 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        spellings = {tuple(rng.integers(0, 5, rng.integers(1, 5)).tolist()) for _ in range(30)}
        names = tuple(map(str, range(8)))
        labels = Labels(names, {each: names[number % 8] for number, each in enumerate(spellings)}, np.array([0, 5]))
        bias = rng.dirichlet(np.full(8, 0.2)) + 0.01 if seed % 2 else None
        (exact, steps), (found, fewer) = (searched(labels, bias, seed, each) for each in (0, TOLERANCE))
        errors.append(np.abs(found - exact).max())
        saved_steps += steps - fewer
    assert TOLERANCE / 2 < max(errors) <= TOLERANCE == 0.001
    assert saved_steps > 1000


def test_long_labels_take_little_memory_and_too_many_are_refused_at_once(models, decoded):
    labels = [f"{number:03}{random_text(number, 897)}" for number in range(1000)]
    with closing(cached(models["dense"], {"n_ctx": 1024})) as llm:
        decoded.take()
        (result,) = llamakv.batch(llm, [{"prompt": "x"}], labels=labels)
        assert ("over 128,000 tokens in all" in result["error"]["message"], decoded.take()) == (True, 0)
        with closing(Scheduler(model_of(llm), 1)) as scheduler:
            body = parse_body({"prompt": "x", "labels": labels[:40], "n": 100})
            tracemalloc.start()
            for request in prepare(model_of(llm), body, TemplateSettings()).requests:
                scheduler.add(request)
            for _ in range(20):
                scheduler.step()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert peak < 8 * 2**20


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_long_labels_in_a_crowded_context(models, family):
    labels = ["1" + random_text(1, 5) + random_text(seed, WINDOW + 10) for seed in range(3)]
    prompts = [random_text(row + 5, 100) + "\n" for row in range(4)]
    with closing(cached(models[family], {"n_ctx": 256})) as llm, closing(plain(models[family])) as reference:
        results = list(llamakv.batch(llm, [{"prompt": prompt} for prompt in prompts], labels=labels))
        scores = normalised(plain_scores(reference, prompts[3], labels, AFTER_A_WORD, in_either_case=False))
    assert np.log(list(results[3]["choices"][0]["probabilities"].values())) == pytest.approx(scores, abs=0.1)


@pytest.mark.parametrize("family", ["qwen35", "mamba"])
@pytest.mark.parametrize("free_bytes", [2**40, 2**20])
def test_the_recurrent_state_stays_on_a_device_that_has_room(models, monkeypatch, family, free_bytes):
    load, flags = ContextMemory.return_to, []
    monkeypatch.setattr(ContextMemory, "return_to", lambda memory, mark: flags.append(mark.flags) or load(memory, mark))
    monkeypatch.setattr("llamakv.llamacpp.memory.gpus", lambda: [SimpleNamespace(free_bytes=lambda: free_bytes)])
    prompts = ["One row\n", "Another\n", "The third\n"]
    with closing(cached(models[family])) as llm, closing(plain(models[family])) as reference:
        results = llamakv.batch(llm, [{"prompt": prompt} for prompt in prompts], 2, labels=LABELS, store="none")
        for prompt, result in zip(prompts, results, strict=True):
            assert_scored(result["choices"][0], LABELS, plain_scores(reference, prompt, LABELS, AFTER_A_WORD))
    assert {bool(each & llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE) for each in flags} == {free_bytes > 2**30}


@pytest.mark.parametrize("family", ["qwen35", "mamba"])
def test_rows_that_are_preempted_among_their_labels_keep_their_own_state(models, decoded, family):
    prompts = ["One row\n", "And another\n"]
    with closing(cached(models[family], ram_bytes=0, disk_bytes=0)) as llm, closing(plain(models[family])) as reference:
        engine = Stepper(llm, parallel=2)
        requests = [engine.add(prompt=prompt, labels=LABELS) for prompt in prompts]
        decoded.take()
        engine.step(4)
        for generation in engine.scheduler._running.copy():  # They come back in the opposite order, so in other slots.
            engine.scheduler._requeue(generation)
        engine.finish()
        # Each prompt is decoded once more, and not once more for each label.
        assert decoded.take() <= sum(2 * len(prompt) + 4 + 2 * len("".join(LABELS)) for prompt in prompts)
        for prompt, request in zip(prompts, requests, strict=True):
            (scores,) = (event for event in engine.events[request] if isinstance(event, Scores))
            expected = normalised(plain_scores(reference, prompt, LABELS, AFTER_A_WORD))
            assert np.log(list(scores.probabilities.values())) == pytest.approx(expected, abs=0.02)


def test_a_space_at_the_end_of_a_raw_prompt_goes_with_the_label(smol):
    rows = [{"prompt": f"The capital of France is:{space}"} for space in ("", " ")]
    with closing(cached(smol)) as llm:
        plainly, spaced = (each["choices"][0] for each in llamakv.batch(llm, rows, labels=["Paris", "Rome"]))
    assert (spaced["text"], spaced["confidence"]) == ("Paris", pytest.approx(plainly["confidence"], rel=0.2))


@pytest.mark.parametrize("labels", [["3", "3.5", "35"], ["a", "A"]])
def test_a_label_gets_no_share_of_another_that_starts_like_it_or_differs_in_case(models, labels):
    with closing(cached(models["dense"])) as llm, closing(plain(models["dense"])) as reference:
        (result,) = llamakv.batch(llm, [{"prompt": "Stars:\n"}], labels=labels)
        scores = plain_scores(reference, "Stars:\n", labels, AFTER_A_WORD, in_either_case=False)
    assert_scored(result["choices"][0], labels, scores, within=0.005)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chats_reply_is_opened_and_the_models_bias_is_taken_out(models, family):
    labels, system = ["a", "ab", "c"], ("system", "Sort.")
    cases = [
        (None, "Which is it: a, ab, c?\n{}", []),
        ("A, ab or c? {}", "A, ab or c? {}", [system]),
        # A label is no sensible text for a question that does not name the labels.
        ("Is this true? {}", "Which is it: a, ab, c?\n{}", []),
    ]
    turns = [system, ("user", "A, ab or c? Some text")]
    with closing(cached(models[family])) as llm, closing(plain(models[family])) as reference:
        results = llamakv.batch(llm, [asking(*turns, label_template=given) for given, *_ in cases], labels=labels)
        scores = plain_scores(reference, chat_prompt(*turns), labels, AFTER_A_QUOTE)
        for result, (_, question, earlier) in zip(results, cases, strict=True):
            assert_scored(result["choices"][0], labels, scores, plain_bias(reference, labels, question, *earlier))


def test_after_examples_the_model_answers_as_they_do(models):
    turns = [("user", "One"), ("assistant", "ab"), ("user", "Two")]
    with closing(cached(models["dense"])) as llm, closing(plain(models["dense"])) as reference:
        (result,) = llamakv.batch(llm, [asking(*turns)], labels=LABELS)
        scores = plain_scores(reference, chat_prompt(*turns, opener=""), LABELS, AFTER_A_WORD, in_either_case=False)
    assert_scored(result["choices"][0], LABELS, scores)


def test_a_rows_answer_depends_on_neither_other_rows_nor_the_cache(models):
    rows = [asking(("user", f"a or b? {random_text(row, 20)}")) for row in range(4)]
    fields = {"labels": ["a", "b"], "label_template": "a or b? {}", "store": "all"}
    with closing(cached(models["dense"], {"flash_attn": False}, exact=True)) as llm:
        (alone,) = llamakv.batch(llm, rows[2:3], **fields)
        together = list(llamakv.batch(llm, rows, **fields))[2]
    assert together["usage"]["prompt_tokens_details"]["cached_tokens"] > 30
    assert together["choices"] == alone["choices"]


def test_a_seeded_request_gives_the_same_probabilities_when_its_prefix_hits(smol, decoded):
    template, system = "Is this about weather or food?\n{}", ("system", "You sort notes for a small office. " * 12)
    body = asking(system, ("user", template.format("It rains.")), label_template=template, seed=1)
    runs, probes = [], []
    for _ in range(2):
        with closing(cached(smol, {"flash_attn": True})) as llm, llamakv.Engine(llm) as engine:
            decoded.take()
            runs.append(engine.create(**body, labels=["weather", "food"])["choices"])
            probes.append(decoded.batches[:3])
    assert runs[0] == runs[1]
    # The probes come first, and take the same steps although the system prompt is stored by now.
    assert probes[0] == probes[1]


def test_the_probes_run_once_and_leave_nothing_in_the_cache(models, decoded, cache_dir):
    body = asking(("user", "Hi"), labels=["a", "b"])
    with closing(cached(models["dense"])) as llm, llamakv.Engine(llm) as engine:
        decoded.take()
        first = engine.create(**body)["usage"]
        assert decoded.take() > 2 * first["prompt_tokens"]
        engine.create(**body)
        assert decoded.take() == 1 + len("aAbB")
    with closing(cached(models["dense"])) as llm, llamakv.Engine(llm) as engine:
        usage = engine.create(prompt=chat_prompt(("user", "Which is it: a, b?\na")), max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] <= len("Xuser\n")


def test_a_request_that_waits_for_the_probes_can_be_cancelled_or_fail_alone(models, monkeypatch):
    def run(scheduler):
        ends = {}
        while scheduler.has_work:
            ends |= {request: event for request, event in scheduler.step() if isinstance(event, Done | Failed)}
        return ends

    with closing(cached(models["dense"])) as llm, closing(Scheduler(model_of(llm), 2)) as scheduler:
        body = parse_body(asking(("user", "Hi"), labels=["a", "b"], n=3))
        cancelled, failed, later = prepare(model_of(llm), body, TemplateSettings()).requests
        with monkeypatch.context() as patch:
            patch.setattr(LabelScoring, "_answer", lambda self, scores: 1 / 0)
            scheduler.add(cancelled)
            scheduler.add(failed)
            scheduler.cancel(cancelled)
            ends = run(scheduler)
        assert list(ends) == [cancelled, failed]
        assert (ends[cancelled].finish_reason, type(ends[failed].error)) == ("cancelled", ZeroDivisionError)
        scheduler.add(later)
        assert run(scheduler)[later].finish_reason == "stop"


def test_a_stream_has_the_same_scores_and_no_label_is_left_in_the_cache(models):
    body, prompt = asking(("user", "Which?"), labels=LABELS), chat_prompt(("user", "Which?"))
    with closing(cached(models["dense"])) as llm, llamakv.Engine(llm) as engine:
        (whole,) = engine.create(**body)["choices"]
        chunks = [chunk["choices"][0] for chunk in engine.create(**body, stream=True)]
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


def test_a_real_model_is_confident_only_where_it_would_write_a_label(smol):
    template = "Which language is this in, French or Spanish?\n{}"
    texts = ["Je ne trouve plus mes clés.", "No encuentro mis llaves."]
    rows = [asking(("user", template.format(text)), label_template=template) for text in texts]
    rows.append(asking(("user", "What is 2 + 2?")))
    with closing(cached(smol)) as llm:
        french, spanish, other = (each["choices"][0] for each in llamakv.batch(llm, rows, labels=["French", "Spanish"]))
    assert (french["message"]["content"], spanish["message"]["content"]) == ("French", "Spanish")
    assert min(french["confidence"], spanish["confidence"]) > 0.01
    assert other["confidence"] < 0.001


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
    ("name", "fields", "ending"),
    [
        ("Qwen 3", {"reasoning_effort": "low"}, f"{PLAN}\n</think>\n\n"),
        ("Qwen 3", {}, "<think>\n\n</think>\n\n"),
        ("gpt-oss", {"reasoning_effort": "low"}, "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gpt-oss", {}, "<|start|>assistant<|channel|>final<|message|>"),
        ("gpt-oss", {"tools": TOOLS}, "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_the_opener_comes_where_the_answer_begins(name, fields, ending, tmp_path, monkeypatch):
    leads, answer = [], LabelScoring._answer
    monkeypatch.setattr(
        LabelScoring, "_answer", lambda self, scores: (leads.append(self.tokens[: self._root]), answer(self, scores))
    )
    with closing(cached(AGENTS[name].write(tmp_path / "agent.gguf"), {"n_ctx": 2048})) as llm:
        list(llamakv.batch(llm, [asking(("user", "Which?"), labels=["yes", "no"], temperature=0, **fields)]))
        assert model_of(llm).vocabulary.describe(leads[-1]).endswith(ending + 'The answer is "')


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": ["a"]}, "2 to 1,000"),
        ({"labels": "a,b"}, "2 to 1,000"),
        ({"labels": ["a", " "]}, "2 to 1,000"),
        ({"labels": ["a", "b", "a"]}, "'a' twice"),
        ({"labels": ["a", "b" * 900], "prompt": "x" * 200}, "context"),
        ({"labels": LABELS, "grammar": 'root ::= "a"'}, "`grammar`"),
        ({"labels": LABELS, "prompt": None, **asking(("user", "x")), "label_template": "{text}"}, "with {} for"),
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
        model.resize_context(512)
        for text in spaced + unspaced:
            found = labels_after(model, prompt_of(llm, text, 512), labels)
            assert set(found.spellings.values()) == set(labels)
            for tokens, label in found.spellings.items():
                assert llm.detokenize(list(tokens)).decode().lower() == " " * (text in spaced) + label.lower(), text
        for text in ("assistant\n", "[/INST]"):
            found = labels_after(model, prompt_of(llm, text, 512), labels, opener=OPENER)
            for tokens, label in found.spellings.items():
                assert llm.detokenize([*found.opener, *tokens]).decode().strip().lower() == (OPENER + label).lower()
        first, second = (labels_after(model, prompt_of(llm, f"{row} is:", 512), labels) for row in ("One", "Another"))
        assert first is second
