"""A body means the same on every route, and no way of ending a reply loses text."""

import json
import re
from contextlib import ExitStack
from itertools import product

import jsonschema
import pytest
from click.testing import CliRunner
from llama_cpp.llama_grammar import LlamaGrammar
from llama_cpp.llama_tokenizer import BaseLlamaTokenizer

import llamakv
from llamakv.cli.main import main
from tests import tiny
from tests.helpers.schemas import ORDINARY, UNSERVABLE
from tests.helpers.serving import serving
from tests.helpers.support import cached, plain

# Tokens of over 32 bytes, and characters that span tokens, one of them at the very end.
PIECES = [b"Glad", b"-" * 64, b"\n" + b" " * 36, b"A ", b"\xe7\x8c", b"\xab", b" sat", b"\xf0\x9f", b"\x99", b"\x82"]
SCRIPT = b"".join(PIECES).decode()
CONTEXT_TOKENS = 256
QUESTIONS = [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}]
SCHEMA = {"type": "object", "properties": {"label": {"enum": ["yes", "no"]}}, "required": ["label"]}
on_the_engine = pytest.mark.parametrize("route", ["engine", "batch", "serve"])
everywhere = pytest.mark.parametrize("route", ["wrap", "engine", "batch", "serve"])


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return tiny.write_scripted(tmp_path_factory.mktemp("scripted") / "scripted.gguf", PIECES)


@pytest.fixture(scope="module")
def server(models, scripted, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("server"), {"n_ctx": CONTEXT_TOKENS, "n_threads": 1, "n_threads_batch": 1}
    listed = [{"model": str(path), "model_alias": path.stem} | size for path in (scripted, models["dense"])]
    (folder / "config.json").write_text(json.dumps({"models": listed}))
    with serving(folder, "--config", folder / "config.json") as running:
        yield running
        running.stop()


@pytest.fixture
def asker(route, request):
    """Gives a function from a body to a whole result or a list of chunks. A refusal raises `LlamaKVError`."""

    def over_http(model, body):
        server = request.getfixturevalue("server")
        url = f"{server.url}/{'chat/' * ('messages' in body)}completions"
        response = server.http.post(url, json=body | {"model": model.stem})
        if response.status_code == 400:
            raise llamakv.LlamaKVError(response.json()["error"]["message"])
        if not body.get("stream"):
            return response.raise_for_status().json()
        *events, last = response.text.removesuffix("\n\n").split("\n\n")
        assert last == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def in_a_batch(llm, body):
        (result,) = llamakv.batch(llm, [body | {"stream": None}])
        if "error" in result:
            raise llamakv.LlamaKVError(result["error"]["message"])
        return result

    def on(model):
        if route == "serve":
            return lambda **body: over_http(model, body)
        llm = cached(model, {"n_ctx": CONTEXT_TOKENS})
        if route == "batch":
            return lambda **body: in_a_batch(llm, body)
        if route == "engine":
            return stack.enter_context(llamakv.Engine(llm)).create
        return lambda **body: (llm.create_chat_completion if "messages" in body else llm.create_completion)(**body)

    with ExitStack() as stack:
        yield on


def replies(result):
    """Each choice's text, finish reason and logprobs."""
    gathered = {}
    for choice in (choice for part in ([result] if isinstance(result, dict) else result) for choice in part["choices"]):
        text, _, logprobs = gathered.get(choice["index"], ("", None, []))
        text += choice["text"] if "text" in choice else (choice.get("message") or choice["delta"]).get("content") or ""
        listed = choice["logprobs"] or {}
        gathered[choice["index"]] = (
            text,
            choice["finish_reason"],
            logprobs + listed.get("content", listed.get("tokens", [])),
        )
    return [gathered[index] for index in range(len(gathered))]


def ways():
    for question, stream, logprobs in product(QUESTIONS, [False, True], [False, True]):
        wanted = {"logprobs": 1} if "prompt" in question else {"logprobs": True, "top_logprobs": 1}
        yield question | {"stream": stream, "temperature": 0} | (wanted if logprobs else {})


@everywhere
def test_any_token_limit_keeps_every_whole_character(asker, scripted):
    ask = asker(scripted)
    for way, limit in product(ways(), range(1, len(PIECES) + 2)):
        ((text, reason, logprobs),) = replies(ask(**way, max_tokens=limit))
        assert text == b"".join(PIECES[:limit]).decode(errors="ignore"), way
        assert reason == ("length" if limit <= len(PIECES) else "stop")
        assert len(logprobs) == min(limit, len(PIECES)) * ("logprobs" in way)


@everywhere
@pytest.mark.parametrize(
    "stop", [["猫"], ["🙂"], ["--\n "], ["d-"], [" sat", "A 猫 sat"], ["sat🙂 on"], ["G"], ["", "t"]]
)
def test_a_stop_string_takes_only_itself_and_what_follows(asker, scripted, stop):
    ask, end = asker(scripted), min([len(SCRIPT), *(SCRIPT.index(each) for each in stop if each and each in SCRIPT)])
    for way in ways():
        assert replies(ask(**way, max_tokens=50, stop=stop))[0][:2] == (SCRIPT[:end], "stop"), way


@everywhere
def test_the_end_of_the_context_ends_a_reply_cleanly(asker, scripted):
    ask = asker(scripted)
    for room, stream in product(range(1, len(PIECES) + 1), [False, True]):
        result = ask(prompt="x" * (CONTEXT_TOKENS - room), max_tokens=None, stream=stream, stop=["sat🙂 on"])
        assert replies(result)[0][:2] == (b"".join(PIECES[:room]).decode(errors="ignore"), "length")


def test_chat_and_a_job_print_the_whole_text(scripted):
    assert CliRunner().invoke(main, ["chat", "-m", str(scripted), "-t", "1", "Hi"]).stdout == SCRIPT + "\n"
    job = CliRunner().invoke(main, ["batch", "-m", str(scripted), "-t", "1"], input='{"prompt": "Hi", "n": 2}')
    assert json.loads(job.stdout)["answer"] == [SCRIPT, SCRIPT]


def test_a_tokenizer_that_gives_text_loses_nothing_either(scripted):
    other = cached(scripted)
    whole = other.tokenizer()

    class TextTokenizer(BaseLlamaTokenizer):
        tokenize = staticmethod(whole.tokenize)

        def detokenize(self, tokens, prev_tokens=None, special=False):
            return whole.detokenize(tokens).decode(errors="replace").encode()

    llm = cached(scripted, {"tokenizer": TextTokenizer()})
    assert replies(llm("Hi", max_tokens=50, stream=True))[0][0] == SCRIPT


def test_detokenize_keeps_long_tokens_and_refuses_unknown_ones(scripted):
    llm = cached(scripted)
    assert llm.detokenize([260, 261]) == llm.tokenizer().detokenize([260, 261]) == b"".join(PIECES[1:3])
    for token in (99999999, -1):
        with pytest.raises(llamakv.LlamaKVError, match="not a token id"):
            llm.detokenize([token])


@on_the_engine
@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_have_their_bytes(asker, scripted, stream):
    ((_, _, logprobs),) = replies(asker(scripted)(**QUESTIONS[1], logprobs=True, top_logprobs=2, stream=stream))
    assert [bytes(each["bytes"]) for each in logprobs] == PIECES
    assert all(
        each["top_logprobs"][0]["bytes"] == each["bytes"] and len(each["top_logprobs"]) == 2 for each in logprobs
    )


@on_the_engine
def test_n_gives_that_many_choices_from_one_prefill(asker, models, decoded, route):
    ask, body = asker(models["dense"]), {"prompt": "Three of these. " * 8, "max_tokens": 12, "temperature": 2, "n": 3}
    result = ask(**body, seed=1)
    assert decoded.take() == (0 if route == "serve" else 128 + 2 + 3 * 11)
    assert len({text for text, _, _ in replies(result)}) == 3
    assert (result["usage"]["prompt_tokens"], result["usage"]["completion_tokens"]) == (128, 36)
    assert replies(ask(**body, seed=1, stream=True)) == replies(result)


@on_the_engine
def test_a_limit_of_zero_generates_nothing(asker, models):
    ask = asker(models["dense"])
    for question in QUESTIONS:
        result = ask(**question, max_tokens=0)
        assert (replies(result), result["usage"]["completion_tokens"]) == ([("", "length", [])], 0)


def test_unseeded_requests_differ_from_one_start_to_the_next(models, tmp_path):
    flags, texts = ["-m", str(models["dense"]), "-t", "1"], set()
    for _ in range(2):
        job = CliRunner().invoke(main, ["batch", *flags, "-n", "30", "--temp", "2"], input='{"prompt": "Hi"}')
        texts.add(json.loads(job.stdout)["answer"])
        with serving(tmp_path, *flags) as server:
            answer = server.client.chat.completions.create(model="any", **QUESTIONS[1], temperature=2, max_tokens=30)
            texts.add(answer.choices[0].message.content)
    assert len(texts) == 4


def test_a_llama_with_a_seed_repeats_its_unseeded_requests(models):
    rows = [{"prompt": "Hi", "temperature": 2}] * 2
    first, second = ([*map(replies, llamakv.batch(plain(models["dense"], seed=4), rows))] for _ in range(2))
    assert first == second != first[::-1]


@everywhere
def test_a_json_schema_shapes_the_answer_and_an_invalid_one_is_refused(asker, models):
    ask, body = asker(models["dense"]), QUESTIONS[1] | {"temperature": 0, "max_tokens": 100}
    result = ask(**body, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}})
    assert json.loads(replies(result)[0][0])["label"] in ("yes", "no")
    for schema in ({"type": "nope"}, {"properties": 3}, {"type": "object", "required": "label"}):
        for shape in (
            {"type": "json_object", "schema": schema},
            {"type": "json_schema", "json_schema": {"schema": schema}},
        ):
            with pytest.raises(llamakv.LlamaKVError, match="schema"):
                ask(**body, response_format=shape)


@everywhere
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_grammar_with_no_legal_token_is_an_error(asker, models, route, temperature):
    ask, grammar = asker(models["dense"]), 'root ::= "\\x00"'
    grammar = LlamaGrammar.from_string(grammar) if route == "wrap" else grammar
    for question in QUESTIONS:
        with pytest.raises(llamakv.LlamaKVError, match="allows no token"):
            ask(**question, grammar=grammar, temperature=temperature)
    assert ask(prompt="Hi", max_tokens=2)["usage"]["completion_tokens"] == 2


@on_the_engine
def test_a_field_is_honoured_ignored_or_refused_by_name(asker, models):
    ask, greedy = asker(models["dense"]), {"max_tokens": 4, "temperature": 0}
    expected = replies(ask(prompt="Hi", **greedy))
    nulls = dict.fromkeys(("top_p", "stop", "n", "seed", "logprobs", "logit_bias", "stream", "suffix", "tools"))
    harmless = {"store": True, "service_tier": "auto", "prompt_cache_key": "k", "user": "u", "metadata": {"a": "b"}}
    assert replies(ask(prompt=[72, 105], **greedy, **nulls, **harmless, a_field_of_the_future=1)) == expected
    assert (
        replies(ask(prompt=["Other", "Hi"], **greedy))[1:]
        == replies(ask(prompt=[[9], [72, 105]], **greedy))[1:]
        == expected
    )
    assert ask(**QUESTIONS[1], temperature=None, max_tokens=2)["usage"]["completion_tokens"] == 2
    refused = {"temprature": 1, "best_of": 3, "suffix": "x", "tfs_z": 0.5, "audio": {}, "top_logprobs": 2, "n": 0}
    for name, value in refused.items():
        with pytest.raises(llamakv.LlamaKVError, match=f"`{name}`"):
            ask(prompt="Hi", **{name: value})


@on_the_engine
def test_min_tokens_and_ignore_eos_hold_the_end_back(asker, scripted):
    ask = asker(scripted)
    assert ask(prompt="Hi", temperature=0, max_tokens=99, min_tokens=12)["usage"]["completion_tokens"] >= 12
    assert ask(prompt="Hi", temperature=0, max_tokens=99, ignore_eos=True)["usage"]["completion_tokens"] == 99


@everywhere
@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
@pytest.mark.one_in(3)
def test_an_ordinary_schema_is_followed(asker, models, route, name, kind):
    # The bias makes a random model close its strings, arrays and objects.
    bias = {ord('"'): 12, ord("]"): 12, ord("}"): 12, ord(","): 8}
    body = QUESTIONS[1] | {"temperature": 1, "seed": 1, "max_tokens": 200, "logit_bias": bias}
    result = asker(models["dense"])(**body, response_format={"type": kind, "schema": ORDINARY[name]})
    answer = json.loads(replies(result)[0][0])
    jsonschema.Draft202012Validator(ORDINARY[name]).validate(answer)


@on_the_engine
@pytest.mark.parametrize("keyword", UNSERVABLE)
def test_a_schema_that_cannot_be_served_is_refused_by_its_keyword(asker, models, keyword):
    with pytest.raises(llamakv.LlamaKVError, match=re.escape(f"`{keyword}`")):
        asker(models["dense"])(prompt="Hi", response_format={"type": "json_object", "schema": UNSERVABLE[keyword]})


def test_a_wrapped_llama_validates_the_stock_fallback_for_a_valid_schema(models):
    body = QUESTIONS[1] | {"response_format": {"type": "json_object", "schema": UNSERVABLE["pattern"]}}
    with pytest.raises(llamakv.LlamaKVError, match="breaks `required`"):
        cached(models["dense"]).create_chat_completion(**body, logit_bias={ord("}"): 50, tiny.IM_END: 50})


def test_a_bias_and_a_processor_both_apply_on_a_wrapped_llama(models):
    def forbid_a(input_ids, logits):
        logits[ord("A")] = -1000
        return logits

    body = {"max_tokens": 3, "temperature": 0, "logit_bias": {ord("A"): 200, ord("B"): 100}}
    assert replies(cached(models["dense"])("Hi", **body, logits_processor=[forbid_a]))[0][0] == "BBB"
