"""`llamakv serve` as its clients see it: real processes on 127.0.0.1, and the official client."""

import base64
import json
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from typing import Literal
from urllib.parse import urlsplit

import anthropic
import openai
import pydantic
import pytest
from llama_cpp.llama_chat_format import MTMDChatHandler
from llama_cpp.server.model import LlamaProxy
from llama_cpp.server.settings import ModelSettings

import llamakv
from tests import tiny
from tests.helpers.serving import KEY, serving, write_config
from tests.helpers.support import cached, chat_messages, plain, random_text

GREEDY = {"temperature": 0, "max_tokens": 8}
WAYS = list(product(["chat", "completion"], [False, True]))
each_way = pytest.mark.parametrize(("route", "stream"), WAYS)


def prompt_for(route, system, question):
    return chat_messages(system, question) if route == "chat" else system + question


def send(client, prompt, **arguments):
    arguments = {"model": "any"} | GREEDY | arguments
    if isinstance(prompt, str):
        return client.completions.create(prompt=prompt, **arguments)
    return client.chat.completions.create(messages=prompt, **arguments)


def ask(client, prompt, stream=False, **arguments):
    """The text and the usage."""
    if not stream:
        answer = send(client, prompt, **arguments)
        return answer.choices[0].text if isinstance(prompt, str) else answer.choices[0].message.content, answer.usage
    *chunks, last = send(client, prompt, stream=True, stream_options={"include_usage": True}, **arguments)
    assert last.choices == []
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[-1].finish_reason == "length"
    return "".join(c.text if isinstance(prompt, str) else c.delta.content or "" for c in choices), last.usage


def expected(reference, prompt):
    reference.reset()
    if isinstance(prompt, str):
        return reference.create_completion(prompt, **GREEDY)["choices"][0]["text"]
    return reference.create_chat_completion(prompt, **GREEDY)["choices"][0]["message"]["content"]


def cached_share(usage):
    return usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens


def about_image(url, question="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def reference(models):
    return plain(models["dense"], n_ctx=4096, flash_attn=True)


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    """Started among variables that the stock server would obey."""
    stock_variables = {"HOST": "", "PORT": "x", "MODEL": "x", "CACHE": "x", "CONFIG_FILE": "x", "SEED": "x"}
    flags = ("-m", models["dense"], "-t", 1, "-c", 4096)
    with serving(tmp_path_factory.mktemp("server"), *flags, LLAMAKV_API_KEY=KEY, **stock_variables) as running:
        yield running
        running.stop()


def test_a_system_prompt_survives_a_restart(models, reference, tmp_path):
    # Each way has its own system prompt, so that none can profit from another's request.
    systems = {way: random_text(seed, 1500) for seed, way in enumerate(WAYS)}
    for question, stop, (least, most) in (("First?", signal.SIGTERM, (0, 0.01)), ("Next?", signal.SIGINT, (0.95, 1))):
        with serving(tmp_path, "-m", models["dense"], "-t", 1) as server:
            for (route, stream), system in systems.items():
                prompt = prompt_for(route, system, question)
                text, usage = ask(server.client, prompt, stream)
                print(route, f"{stream=}", usage.prompt_tokens_details.cached_tokens, "of", usage.prompt_tokens)
                assert text == expected(reference, prompt)
                assert least <= cached_share(usage) <= most
                assert usage.total_tokens == usage.prompt_tokens + GREEDY["max_tokens"]
            server.stop(stop)


def test_eight_clients_at_once_get_their_own_answers(server, reference):
    systems = [random_text(10, 600), random_text(11, 600)]
    requests = [
        (prompt_for(route, system, letter * 24), stream)
        for letter, (system, (route, stream)) in zip("AK5#zq7W", product(systems, WAYS), strict=True)
    ]
    together = threading.Barrier(8)

    def answer(request):
        together.wait(60)
        return ask(server.client, *request)

    with ThreadPoolExecutor(8) as pool:
        texts, usages = zip(*pool.map(answer, requests), strict=True)

    assert list(texts) == [expected(reference, prompt) for prompt, _ in requests]
    assert len(set(texts)) == 8
    assert sum(cached_share(usage) > 0.9 for usage in usages) == 4


def test_a_new_request_does_not_cut_a_stream_off(server):
    chunks = send(server.client, "Go on", stream=True, max_tokens=300)
    first = next(chunks)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ask, server.client, "Me too")
        assert sum(len(chunk.choices[0].text) for chunk in [first, *chunks]) == 300
        assert other.result()[1].completion_tokens == GREEDY["max_tokens"]


@pytest.mark.parametrize("route", ["chat", "completion"])
def test_a_client_that_leaves_midway(server, reference, route):
    system = random_text(20, 600)
    with send(server.client, prompt_for(route, system, "Go on"), stream=True, max_tokens=3000) as chunks:
        assert len(list(islice(chunks, 3))) == 3
    prompt = prompt_for(route, system, "Next?")
    text, usage = ask(server.client, prompt, stream=True)
    assert text == expected(reference, prompt)
    assert usage.prompt_tokens_details.cached_tokens >= len(system)
    assert "Traceback" not in server.log.read_text()


def test_sigterm_saves_an_unfinished_answer_and_tells_its_client(models, tmp_path):
    prompt, received = random_text(30, 40), []
    with serving(tmp_path, "-m", models["dense"], "-t", 1, "-c", 32768) as server:
        chunks = send(server.client, prompt, stream=True, max_tokens=32000)
        received.append(next(chunks))
        server.process.terminate()
        with pytest.raises(openai.APIError, match="stopped before the answer was complete"):
            received.extend(chunks)
        assert server.process.wait(60) == 0

    # The end of an open stream is in the context alone until something flushes it.
    everything = prompt + "".join(chunk.choices[0].text for chunk in received)
    llm = cached(models["dense"], {"flash_attn": True, "n_ctx": 32768}, cache_dir=tmp_path / "cache")
    llm(everything, max_tokens=1)
    assert llm.kv.last.disk_tokens == len(everything) - 1


@each_way
def test_the_api_key_is_required(server, route, stream):
    with pytest.raises(openai.AuthenticationError):
        send(server.client.with_options(api_key="another"), prompt_for(route, "Be brief.", "Hi"), stream=stream)


@pytest.mark.parametrize("path", ["completions", "chat/completions", "engines/copilot-codex/completions"])
def test_a_request_without_a_key_is_refused(server, path):
    assert server.http.post(f"{server.url}/{path}", json={"max_tokens": 1}).status_code == 401


@each_way
def test_a_prompt_over_the_context_is_a_bad_request(server, reference, route, stream):
    with pytest.raises(openai.BadRequestError, match="4096 tokens") as refusal:
        send(server.client, prompt_for(route, random_text(40, 5000), "Hi"), stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    prompt = prompt_for(route, "Be brief.", "Hi")
    assert ask(server.client, prompt, stream)[0] == expected(reference, prompt)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "arguments", "reason"),
    [
        ("Hi", {"extra_body": {"adapters": {"a.gguf": 1}}}, "--lora"),
        ("Hi", {"top_p": "high"}, "top_p"),
        ("Hi", {"stream_options": "yes"}, "stream_options"),
        ("Hi", {"extra_body": {"prompt": ["one", [2]]}}, "`prompt`"),
        (about_image(tiny.image_uri((9, 9, 9))), {}, "--mmproj"),
    ],
)
def test_bad_requests_say_what_is_wrong(server, stream, prompt, arguments, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        send(server.client, prompt, stream=stream, **arguments)


@each_way
def test_a_bad_grammar_is_a_bad_request(server, route, stream):
    with pytest.raises(openai.BadRequestError, match="grammar"):
        send(server.client, prompt_for(route, "Be brief.", "Hi"), stream=stream, extra_body={"grammar": "a ("})


def test_a_requests_own_schema_replaces_the_grammar_of_the_flags(models, tmp_path):
    (tmp_path / "a.gbnf").write_text('root ::= "a"')
    with serving(tmp_path, "-m", models["dense"], "-t", 1, "--grammar-file", tmp_path / "a.gbnf") as server:
        for fields, text in (({}, "a"), ({"json_schema": {"const": 7}}, "7")):
            answer = server.http.post(f"{server.url}/completions", json={"prompt": "Hi"} | fields)
            assert answer.json()["choices"][0]["text"] == text


def test_a_body_that_is_not_json(server):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    response = server.http.post(f"{server.url}/completions", content=b"{", headers=headers)
    assert response.status_code == 400
    assert "not valid JSON" in response.json()["error"]["message"]


def test_a_stream_has_no_usage_chunk_unless_asked(server):
    chunks = list(send(server.client, chat_messages("Be brief.", "Hi"), stream=True))
    assert chunks[-1].choices[0].finish_reason == "length"
    assert not any(chunk.usage for chunk in chunks)


def test_max_completion_tokens(server):
    _, usage = ask(server.client, chat_messages("Be brief.", "Hi"), max_tokens=openai.omit, max_completion_tokens=3)
    assert usage.completion_tokens == 3


class Verdict(pydantic.BaseModel):
    label: Literal["good", "bad"]
    is_sure: bool


def test_the_clients_stream_and_parse_helpers(server, reference):
    body = {"model": "any", "messages": chat_messages("Be brief.", "Hi")}
    with server.client.chat.completions.stream(**body, **GREEDY, logprobs=True, n=2) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        choices = stream.current_completion_snapshot.choices
    assert [choice.message.content for choice in choices] == [expected(reference, body["messages"])] * 2
    assert (len("".join(deltas)), len(choices[1].logprobs.content)) == (16, 8)
    parsed = server.client.chat.completions.parse(**body, response_format=Verdict, temperature=0)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    with server.client.chat.completions.stream(**body, response_format=Verdict, temperature=0) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed.choices[0].message.parsed
    chosen = {"type": "function", "function": {"name": "Verdict"}}
    tools = {"tools": [openai.pydantic_function_tool(Verdict)], "tool_choice": chosen, "temperature": 0}
    with server.client.chat.completions.stream(**body, **tools) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Verdict)


def test_the_tokenizer_routes(server):
    def post(route, **body):
        url = server.url.replace("v1", f"extras/{route}")
        return server.http.post(url, json=body, headers={"Authorization": f"Bearer {KEY}", "X-Request-ID": "mine"})

    assert post("tokenize", input="Hi<|im_end|>").json() == {"tokens": [72, 105, tiny.IM_END]}
    assert post("tokenize/count", input="Hi").json() == {"count": 2}
    for tokens in ([99999999], [-1], [2**40], "Hi"):
        assert post("detokenize", tokens=tokens).status_code == 400
    answer = post("detokenize", tokens=[72, 105, 0xE7])
    assert (answer.json(), answer.headers["x-request-id"]) == ({"text": "Hi\ufffd"}, "mine")


def raw_request(server, **body):
    """A client that sends a request and reads nothing."""
    connection, content = socket.socket(), json.dumps(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


def test_clients_that_leave_or_never_read_block_nobody(models, tmp_path, long_mode):
    config = write_config(tmp_path, [{"model": models["dense"], "model_alias": name, "n_ctx": 32768} for name in "ab"])
    setup = "" if long_mode else "from llamakv.server import launch; launch._GRACE_SECONDS = 0.2"
    with serving(tmp_path, "--config", config, "-np", 1, setup=setup) as server:
        with raw_request(server, prompt="Leaving", max_tokens=None):
            time.sleep(0.5)
        ask(server.client, "Next")
        # Far more than the connection's buffers hold.
        with raw_request(server, prompt="Deaf", max_tokens=1500, logprobs=250, stream=True) as deaf:
            assert deaf.recv(12) == b"HTTP/1.1 200"
            assert ask(server.client, "Hi", model="b")[1].completion_tokens == GREEDY["max_tokens"]
            server.stop()
    (leaving,) = [each for each in llamakv.CacheDirectory(tmp_path / "cache").ls() if "Leaving" in each.preview]
    assert leaving.end < 16000


def test_a_second_ctrl_c_quits_at_once(models, tmp_path):
    with (
        serving(tmp_path, "-m", models["dense"], "-t", 1, "-c", 32768) as server,
        raw_request(server, prompt="Unstreamed", max_tokens=None),
    ):
        chunks = send(server.client, "Streamed", stream=True, max_tokens=16000)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stopped before"):
            list(chunks)
        assert server.process.poll() is None
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130


def test_a_short_request_does_not_wait_for_a_long_reply(models, tmp_path):
    with (
        serving(tmp_path, "-m", models["dense"], "-t", 1, "-c", 32768) as server,
        raw_request(server, prompt="Long", max_tokens=None) as long,
    ):
        send(server.client, "Begun?", max_tokens=50)
        assert ask(server.client, "Short", max_tokens=1)[1].completion_tokens == 1
        long.setblocking(False)
        with pytest.raises(BlockingIOError):
            long.recv(1)


def test_interrupt_requests_ends_the_stream_in_progress(models, tmp_path):
    config = write_config(tmp_path, [{"model": models["dense"], "n_ctx": 32768}], interrupt_requests=True)
    with serving(tmp_path, "--config", config) as server:
        chunks = send(server.client, "Go on", stream=True, max_tokens=32000)
        ask(server.client, "Me now")
        assert list(chunks)[-1].choices[0].finish_reason is None

        endless = {"model": "m", "stream": True, "extra_body": {"ignore_eos": True}}
        message = server.anthropic.messages.create(
            messages=[{"role": "user", "content": "Hi"}], max_tokens=32000, **endless
        )
        response = server.client.responses.create(input="Hi", **endless)
        with pytest.raises(anthropic.APIStatusError, match="interrupt_requests"):
            list(message)
        ask(server.client, "Me again")
        assert "interrupt_requests" in list(response)[-1].response.error.message


def names_in(server, route, body):
    """Every model's name in a response, whole or streamed."""
    response = server.http.post(f"{server.url}/{route}", json=body, headers={"x-api-key": KEY})
    assert response.status_code == 200, response.text
    return set(re.findall(r'"model": ?"([^"]*)"', response.text))


HI = chat_messages("Be brief.", "Hi")
SHORT_BODIES = {
    "chat/completions": {"messages": HI, "max_tokens": 12, "stream_options": {"include_usage": True}},
    "completions": {"prompt": "Hi", "max_tokens": 12},
    "messages": {"messages": HI, "max_tokens": 12},
    "responses": {"input": HI, "max_output_tokens": 12},
}


@pytest.mark.parametrize("route", SHORT_BODIES)
def test_a_response_names_the_model_that_answered(server, route):
    for name, stream in product(["qwen3:32b", None], [False, True]):
        assert names_in(server, route, SHORT_BODIES[route] | {"model": name, "stream": stream}) == {"dense"}


@pytest.mark.parametrize("flags", [[], ["--exact"]], ids=str)
def test_every_route_samples_as_llama_cpp_does_by_default(models, reference, tmp_path, flags):
    def text_of(prompt, **sampling):
        reference.reset()
        create = reference.create_completion if prompt == "Hi" else reference.create_chat_completion
        choice = create(prompt, max_tokens=12, seed=5, **{"temperature": 0.8} | sampling)["choices"][0]
        return choice["text"] if prompt == "Hi" else choice["message"]["content"]

    assert text_of(HI, temperature=0.2) != text_of(HI) != text_of(HI, repeat_penalty=1.1)
    with serving(tmp_path, "-m", models["dense"], "-t", 1, *flags) as server:
        for route, body in SHORT_BODIES.items():
            response = server.http.post(f"{server.url}/{route}", json=body | {"seed": 5})
            assert json.dumps(text_of(body.get("prompt", HI))) in response.text


def test_the_stock_routes_remain(server):
    assert [model.id for model in server.client.models.list()] == ["dense"]
    assert "/v1/chat/completions" in server.http.get(server.url.replace("v1", "openapi.json")).json()["paths"]


def test_adapters_logprobs_and_replayed_results(models, adapters, reference, tmp_path):
    adapted = cached(models["dense"], {"flash_attn": True}, ram_bytes=0, disk_bytes=0)
    adapted.kv.set_adapters({adapters["a"]: 1.0, adapters["b"]: 0.5})
    prompt = random_text(50, 100)
    flags = ("--lora", adapters["a"], "--lora-scaled", adapters["b"], 0.5, "--cache-results")
    with serving(tmp_path, "-m", models["dense"], "-t", 1, "--api-key", KEY, *flags) as server:
        for stream in (False, True):
            text, _ = ask(server.client, prompt, stream)
            assert text == expected(adapted, prompt) != expected(reference, prompt)
            again, usage = ask(server.client, prompt, stream)
            assert (again, cached_share(usage)) == (text, 1)  # Anything but a replay decodes the last token.

        whole = send(server.client, prompt, logprobs=2).choices[0].logprobs
        assert len(whole.token_logprobs) == GREEDY["max_tokens"]
        assert all(logprob < 0 for logprob in whole.token_logprobs)
        assert next(send(server.client, prompt, logprobs=2, stream=True)).choices[0].logprobs.token_logprobs[0] < 0
        with pytest.raises(openai.AuthenticationError):
            send(server.client.with_options(api_key="another"), prompt)


def test_images(tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    seeing = plain(model, flash_attn=True, chat_handler=MTMDChatHandler(str(projector), verbose=False))
    red, blue = tiny.image_uri((255, 0, 0)), tiny.image_uri((0, 0, 255))
    assert expected(seeing, about_image(red)) != expected(seeing, about_image(blue))
    with serving(tmp_path, "-m", model, "--mmproj", projector, "-t", 1, "-c", 1024) as server:
        for image, stream in ((red, False), (blue, True)):
            assert ask(server.client, about_image(image), stream)[0] == expected(seeing, about_image(image))
        for image, stream in ((red, True), (blue, False)):
            text, usage = ask(server.client, about_image(image, "Why?"), stream)
            print(f"image {stream=}", usage.prompt_tokens_details.cached_tokens, "of", usage.prompt_tokens)
            assert text == expected(seeing, about_image(image, "Why?"))
            assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 20 < usage.prompt_tokens / 4

        refusals = {
            "1024 tokens": about_image(red, random_text(60, 2000)),
            "--fetch-images": about_image((tmp_path / "red.png").as_uri()),
            "cannot be decoded": about_image("data:image/png;base64,AAAA"),
            "no content": about_image("data:"),
        }
        for (reason, prompt), stream in product(refusals.items(), (False, True)):
            with pytest.raises(openai.BadRequestError, match=reason):
                send(server.client, prompt, stream=stream)


@pytest.fixture(scope="module")
def configured(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("configured")
    model, projector = tiny.write_vision(folder)
    template = "\n{{ greeting }}{% if not think and more.list[0] is none %}!{% endif %}" + tiny.CHATML_TEMPLATE
    variables = {"greeting": "It's \"%} \u00e9\n", "think": False, "more": {"list": [None]}}
    markers = ("\u010a\u010a", "<fake_token_around_image>", "<global-img>")
    greeter = tiny.write_model(folder / "greeting.gguf", chat_template=template, markers=markers)
    entries = {
        "dense": {"model": models["dense"], "cache": True},
        "hybrid": {"model": models["qwen35"]},
        "drafting": {"model": models["dense"], "draft_model": "prompt-lookup-decoding"},
        "functions": {"model": models["dense"], "chat_format": "chatml-function-calling"},
        "embedding": {"model": models["dense"], "embedding": True},
        "greeting": {"model": greeter, "chat_template_kwargs": variables},
        "vision": {"model": model, "clip_model_path": projector},
        "greeting-vision": {"model": greeter, "clip_model_path": projector, "chat_template_kwargs": variables},
        "vanishing": {"model": tiny.write_model(folder / "vanishing.gguf")},
    }
    config = write_config(folder, [entry | {"model_alias": alias} for alias, entry in entries.items()], api_key=KEY)
    with serving(folder, "--config", config, "--fetch-images") as running:
        running.entries = entries
        yield running
        running.stop()


def test_switching_models_keeps_each_ones_cache(configured):
    system = random_text(70, 1500)
    references = {alias: plain(configured.entries[alias]["model"], n_ctx=2048) for alias in ("dense", "hybrid")}
    for question, (least, most) in (("First?", (0, 0.01)), ("Next?", (0.95, 1))):
        for (alias, reference), stream in zip(references.items(), (False, True), strict=True):
            text, usage = ask(configured.client, chat_messages(system, question), stream, model=alias)
            print(alias, usage.prompt_tokens_details.cached_tokens, "of", usage.prompt_tokens)
            assert text == expected(reference, chat_messages(system, question))
            assert least <= cached_share(usage) <= most
    assert configured.log.read_text().count("ignoring `cache`") == 1


def test_the_config_files_key_is_required(configured):
    with pytest.raises(openai.AuthenticationError):
        send(configured.client.with_options(api_key="another"), "Hi")


def test_a_draft_model_takes_a_prompt_longer_than_a_batch(configured, models):
    prompt = random_text(80, 700)
    assert ask(configured.client, prompt, model="drafting")[0] == expected(plain(models["dense"]), prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_format_with_a_handler_of_its_own(configured, models, stream):
    prompt = chat_messages(random_text(85, 700), "Hi")
    stock = plain(models["dense"], chat_format="chatml-function-calling")
    assert ask(configured.client, prompt, stream, model="functions")[0] == expected(stock, prompt)


def test_a_handlers_chats_and_embeddings_name_their_model(models, tmp_path):
    entry = {"model": models["dense"], "chat_format": "chatml-function-calling", "embedding": True}
    with serving(tmp_path, "--config", write_config(tmp_path, [entry])) as server:
        for (route, body), stream in product(SHORT_BODIES.items(), [False, True]):
            assert names_in(server, route, body | {"model": "qwen3:32b", "stream": stream}) == {"dense"}
        assert names_in(server, "embeddings", {"model": "qwen3:32b", "input": "Hi"}) == {"dense"}


def test_embeddings(configured):
    with pytest.raises(openai.BadRequestError, match="embedding: true"):
        configured.client.embeddings.create(model="dense", input="Hi")
    (embedded,) = configured.client.embeddings.create(model="embedding", input="Hi", encoding_format="float").data
    assert len(embedded.embedding) == len("Hi")  # This model has no pooling, so each token has a vector.


def test_template_arguments_reach_a_text_model_that_is_still_cached(configured):
    prompt = chat_messages(random_text(90, 300), "Hi")
    without = ask(configured.client, prompt, model="dense")[1]
    ask(configured.client, prompt, model="greeting")
    usage = ask(configured.client, prompt, stream=True, model="greeting")[1]
    assert usage.prompt_tokens == without.prompt_tokens + len("\nIt's \"%} \u00e9\n!".encode())
    assert cached_share(usage) > 0.95


@pytest.mark.parametrize("alias", ["vision", "greeting-vision"])
def test_fetched_images_are_answered_as_by_the_stock_loaders_model(configured, tmp_path, alias):
    entry = json.loads(json.dumps(configured.entries[alias], default=str))
    stock = LlamaProxy([ModelSettings(**entry, chat_format="mtmd", n_threads=1, n_threads_batch=1, verbose=False)])()
    file = tmp_path / "image.png"
    for colour, stream in product([(255, 0, 0), (0, 0, 255)], [False, True]):
        image = tiny.image_uri(colour)
        file.write_bytes(base64.b64decode(image.partition(",")[2]))
        text, usage = ask(configured.client, about_image(file.as_uri()), stream, model=alias)
        assert text == expected(stock, about_image(image))
        assert usage.prompt_tokens == stock.n_tokens - (GREEDY["max_tokens"] - 1)
        is_repeat = stream
        assert (cached_share(usage) > 0.9) == is_repeat


@pytest.mark.parametrize("url", ["no-scheme.png", "data:image/png;base64,A", "data:image/png;base64,\u00e9"])
def test_an_image_url_that_cannot_be_read_is_a_bad_request(configured, url):
    with pytest.raises(openai.BadRequestError, match="cannot read an image"):
        send(configured.client, about_image(url), model="vision")


def test_a_model_that_fails_to_load_leaves_the_others_working(configured, models):
    configured.entries["vanishing"]["model"].unlink()
    for stream in (False, True):
        with pytest.raises(openai.InternalServerError, match=r"cannot load vanishing \("):
            send(configured.client, "Hi", model="vanishing", stream=stream)
        assert ask(configured.client, "Hi", stream, model="dense")[0] == expected(plain(models["dense"]), "Hi")
