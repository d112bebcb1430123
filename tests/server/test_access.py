"""Who may use the server, what each client can learn of another, and what its operator can see."""

import json
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from llamakv.cache.prefix.tokens import common_length
from llamakv.protocols.bodies import parse_body
from llamakv.protocols.prepare import prepare
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.agents import FAMILIES, QUESTION, TOOLS
from tests.helpers.serving import KEY, serving, write_config
from tests.helpers.support import cached, chat_messages, random_text

SHORT = {"prompt": "Hi", "max_tokens": 1}
SITE = "https://site.example"


@pytest.fixture(scope="module")
def open_server(models, tmp_path_factory):
    flags = ["--allow-origin", "https://Friend.example/", "--allow-host", "box.example", "-np", 1, "--max-queue", 2]
    with serving(tmp_path_factory.mktemp("open"), "-m", models["dense"], "-t", 1, "-c", 32768, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    vision, projector = tiny.write_vision(folder)
    listed = [
        {"model": models["dense"]},
        {"model": models["dense"], "model_alias": "handler", "chat_format": "chatml-function-calling"},
        {"model": vision, "model_alias": "vision", "clip_model_path": projector},
        {"model": FAMILIES["Qwen 3.5"].write(folder / "agent.gguf"), "n_ctx": 4096},
    ]
    keys = ["--api-key", KEY, "--api-key", "second-key", "--api-key", "third-key"]
    with serving(folder, "--config", write_config(folder, listed), "--cache-results", "-n", 40, *keys) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"origin": SITE}, "--allow-origin"),
        ({"origin": "null"}, "--allow-origin"),
        ({"origin": "http://localhost.site.example"}, "--allow-origin"),
        ({"origin": "http://friend.example"}, "--allow-origin"),
        ({"origin": SITE, "authorization": "Bearer any"}, "--allow-origin"),
        ({"host": "site.example:8000"}, "--allow-host"),
        ({"origin": "https://friend.example"}, None),
        ({"origin": "http://localhost:3000"}, None),
        ({"origin": "http://[::1]:3000", "host": "LOCALHOST:1"}, None),
        ({"host": "box.example:8000"}, None),
    ],
    ids=str,
)
def test_foreign_origins_and_hosts_are_refused_without_a_key(open_server, headers, flag):
    url, asking = (
        f"{open_server.url}/completions",
        {"access-control-request-method": "POST", "origin": "http://localhost"},
    )
    response = open_server.http.post(url, json=SHORT, headers=headers)
    assert (
        response.status_code
        == open_server.http.options(url, headers=asking | headers).status_code
        == (403 if flag else 200)
    )
    assert not flag or flag in response.json()["error"]["message"]
    assert ("access-control-allow-origin" in response.headers) == ("origin" in headers and not flag)


def from_page(site, mode="no-cors", destination="image", **headers):
    return {"sec-fetch-site": site, "sec-fetch-mode": mode, "sec-fetch-dest": destination} | headers


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (from_page("cross-site"), 403),
        (from_page("cross-site", referer=f"{SITE}/https://friend.example/"), 403),
        (from_page("cross-site", "navigate", "iframe"), 403),
        (from_page("cross-site", "navigate", "object"), 403),
        (from_page("same-site", host="box.example", referer="http://other.box.example/"), 403),
        (from_page("cross-site", "navigate", "document", referer=f"{SITE}/"), 200),
        (from_page("none", "navigate", "document"), 200),
        (from_page("same-origin", "cors", "empty"), 200),
        (from_page("same-site"), 200),
        (from_page("cross-site", referer="http://localhost:3000/page"), 200),
        (from_page("cross-site", referer="https://friend.example/"), 200),
        (from_page("cross-site", "cors", "empty", origin="https://friend.example"), 200),
        ({"sec-fetch-mode": "cors"}, 200),  # As Node's `fetch` sends it.
    ],
    ids=str,
)
def test_a_page_that_sends_no_origin_is_judged_by_its_fetch_metadata(open_server, headers, status):
    for path in ("docs", "health", "metrics", "v1/models"):
        assert open_server.http.get(f"{open_server.root}/{path}", headers=headers).status_code == status


def test_only_a_get_passes_for_a_link(open_server):
    headers = from_page("cross-site", "navigate", "document")
    assert open_server.http.post(f"{open_server.url}/completions", json=SHORT, headers=headers).status_code == 403


def test_with_several_keys_nobody_sees_the_totals_by_default(keyed):
    assert not any(name[0].startswith(("cache_bytes", "process_")) for name in metrics(keyed))


def test_a_valid_key_lets_any_page_in(keyed):
    url, foreign = f"{keyed.url}/completions", {"origin": SITE, "host": "site.example"}
    assert keyed.http.options(url, headers=foreign | {"access-control-request-method": "POST"}).status_code == 200
    statuses = [
        keyed.http.post(url, json=SHORT, headers=foreign | {"x-api-key": key}).status_code for key in (KEY, "no")
    ]
    assert statuses == [200, 403]
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        keyed.anthropic.with_options(api_key="no").messages.count_tokens(model="m", messages=QUESTION[1:])
    assert [keyed.http.get(f"{keyed.root}/{path}").status_code for path in ("health", "metrics")] == [200, 401]


@pytest.mark.parametrize(("key", "status"), [("no", b"401"), (KEY, b"413")])
def test_the_key_and_the_size_are_checked_before_the_body_is_sent(keyed, key, status):
    address = urlsplit(keyed.url)
    head = f"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\nx-api-key: {key}\r\ncontent-length: 100000000\r\n\r\n"
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(head.encode())
        assert connection.recv(12).split()[1] == status


def test_a_body_of_unstated_size_is_bounded_too(open_server):
    response = open_server.http.post(f"{open_server.url}/messages", content=(b" " * 2**20 for _ in range(40)))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize("model", ["dense", "handler", "vision"])
def test_each_key_and_salt_has_a_cache_of_its_own(keyed, model):
    image = [{"type": "image_url", "image_url": {"url": tiny.image_uri((0, 255, 0))}}] if model == "vision" else []
    messages = chat_messages(random_text(5, 300), [*image, {"type": "text", "text": "Hi"}] if image else model)

    def is_cached(key, salt=None):
        body = {
            "model": model,
            "messages": messages,
            "temperature": 0,
            "max_tokens": 2,
            "extra_body": {"cache_salt": salt},
        }
        usage = keyed.client.with_options(api_key=key).chat.completions.create(**body).usage
        return usage.prompt_tokens_details.cached_tokens > 0

    clients = [("second-key", model), ("third-key", model), ("third-key", f"other {model}"), (KEY, model)]
    assert [is_cached(*client) for client in clients] == [False] * 4
    assert [is_cached(*client) for client in clients] == [True] * 4
    keyed.client.completions.create(model="agent", **SHORT)
    files = list((keyed.log.parent / "cache").glob("*/entries/*/*"))
    assert not any(b"second-key" in path.read_bytes() for path in files)
    assert not image or sum(path.parent.name == "encoding" for path in files) == 4 * 5


def test_no_path_is_shown_as_the_model_and_a_reply_is_capped(keyed, models):
    assert [model.id for model in keyed.client.models.list()] == ["dense", "handler", "vision", "agent"]
    for name in (None, str(models["dense"])):
        body = {"model": name, "messages": QUESTION[1:], "max_tokens": name and 999}
        result = keyed.http.post(f"{keyed.url}/chat/completions", json=body, headers={"x-api-key": KEY}).json()
        assert (result["model"], result["usage"]["completion_tokens"]) == ("dense", 40)


def metrics(server, key=KEY):
    response = server.http.get(f"{server.root}/metrics", headers={"x-api-key": key}).raise_for_status()
    families = text_string_to_metric_families(response.text)
    return {
        (each.name.removeprefix("llamakv_"), *each.labels.values()): each.value for f in families for each in f.samples
    }


def test_a_full_queue_gives_429_while_health_and_metrics_answer(open_server):
    server, address = open_server, urlsplit(open_server.url)
    body = json.dumps({"prompt": "Hi", "max_tokens": 30000})
    head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(socket.create_connection((address.hostname, address.port))).sendall(
                (head + body).encode()
            )
        while [metrics(server)["open_requests", state] for state in ("running", "waiting")] != [1, 2]:
            assert "ended early" not in server.log.read_text()
            assert "generated 30,000" not in server.log.read_text()
        with pytest.raises(openai.RateLimitError, match="--max-queue"):
            server.client.completions.create(model="m", **SHORT)
        assert server.http.get(f"{server.root}/health").json() == {"status": "ok"}
    assert " 499 " in server.line_for("ended early")
    while metrics(server)["open_requests", "waiting"]:
        pass
    assert server.client.completions.create(model="m", **SHORT).usage.completion_tokens == 1


def test_the_log_says_where_a_prompt_diverged_and_the_metrics_add_up(models, tmp_path):
    system, document, answer = (random_text(seed, 700) for seed in range(3))

    def line(system, document, answer, tool="first"):
        turns = [
            {"role": role, "content": text}
            for role, text in (("user", document), ("assistant", answer), ("user", "x" * 400))
        ]
        tools = [{"name": "f", "description": f"{tool} {'y' * 300}", "input_schema": {}}]
        usage = server.anthropic.messages.create(
            model="m", max_tokens=2, system=system, messages=turns, tools=tools
        ).usage
        usages.append(usage)
        return server.line_for(f"reused {usage.cache_read_input_tokens:,} of")

    with serving(tmp_path, "-m", models["dense"], "-t", 1) as server:
        usages = []
        assert "left" not in line(system, document, answer)
        changed = line(system, document, answer[:100] + "SECRET" + answer[100:])
        assert f"left a stored prompt at token {usages[-1].cache_read_input_tokens:,}, in messages[1];" in changed
        assert ", in messages[0];" in line(system, "SECRET" + document, answer)
        assert ", in the tools;" in line(system, document, answer, "second")
        assert ", in system;" in line(system[:50] + "SECRET", document, answer)
        log, counts = server.log.read_text(), metrics(server)
    assert ("SECRET" in log, log.count("/v1/messages")) == (False, 5)
    assert counts["requests_total", "/v1/messages", "200"] == counts["time_to_first_token_seconds_count",] == 5
    assert counts["prompt_tokens_total", "decoded"] == sum(usage.input_tokens for usage in usages)
    reused = sum(counts["prompt_tokens_total", source] for source in ("context", "ram", "disk"))
    assert (reused, counts["completion_tokens_total",]) == (sum(each.cache_read_input_tokens for each in usages), 10)
    assert min(counts["cache_bytes", tier] for tier in ("ram", "disk")) > 10**6


def test_a_failed_switch_names_its_files_once_and_only_in_the_log(models, tmp_path):
    projector, vanishing = tiny.write_vision(tmp_path)[0], tiny.write_model(tmp_path / "vanishing.gguf")
    listed = [
        {"model": models["dense"]},
        {"model": models["dense"], "model_alias": "blind", "clip_model_path": projector},
        {"model": vanishing},
    ]
    with serving(tmp_path, "--config", write_config(tmp_path, listed)) as server:
        vanishing.unlink()
        for name, path in (("blind", projector), ("vanishing", vanishing)):
            with pytest.raises(openai.InternalServerError, match=f"cannot load {name}") as raised:
                server.client.completions.create(model=name, **SHORT)
            assert "/" not in raised.value.message
            lines = server.log.read_text().splitlines()
            assert sum(line.startswith("llamakv: ") and str(path) in line for line in lines) == 1


def test_clients_that_leave_or_stall_before_an_answer(models, tmp_path):
    def sent(route, body, missing=0):
        connection = stack.enter_context(socket.create_connection((address.hostname, address.port), timeout=30))
        text = json.dumps(body)
        head = f"POST /v1/{route} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(text) + missing}\r\n\r\n"
        connection.sendall((head + text).encode())
        return connection

    def wait_until(state, count):
        while metrics(server)["open_requests", state] != count:
            assert "generated" not in server.log.read_text()

    setup = (
        "from llamakv.server import reading, streaming; streaming._PING_SECONDS = reading._UPLOAD_IDLE_SECONDS = 0.5"
    )
    flags = ("-m", models["dense"], "-t", 1, "-c", 65536, "-np", 1, "--max-queue", 1)
    with serving(tmp_path, *flags, setup=setup) as server, ExitStack() as stack:
        address, queued = urlsplit(server.url), {"messages": QUESTION[1:], "stream": True}
        sent("completions", {"prompt": "Hi", "max_tokens": 65000, "ignore_eos": True})
        wait_until("running", 1)

        assert sent("embeddings", {}, missing=9).recv(12) == b"HTTP/1.1 408"
        wait_until("waiting", 0)
        sent("responses", {}, missing=9).close()
        assert " 499 " in server.line_for("/v1/responses")
        sent("messages", queued).close()
        assert " 499 " in server.line_for("/v1/messages")
        with sent("chat/completions", queued) as pinged:
            assert pinged.recv(12) == b"HTTP/1.1 200"
        assert " 499 " in server.line_for("/v1/chat/completions")
        assert metrics(server)["requests_total", "/v1/messages", "499"] == 1


@pytest.mark.parametrize("family", ["Qwen 3", "Qwen 3.5", "Gemma 4", "gpt-oss"])
def test_a_change_in_a_call_is_placed_in_the_calls_message(tmp_path, family):
    def prepared(city="Oslo", note="end", days=2, result="Dry"):
        arguments = {"note": 'A "line"\n' * 80 + note, "city": city, "days": days}
        call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
        messages = [*QUESTION, {"role": "assistant", "content": "I will look.", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": "a", "content": f"Oslo is {result} today"})
        return prepare(model_of(llm), parse_body({"messages": messages, "tools": TOOLS[:1]}), TemplateSettings())

    def place(**change):
        first, second = prepared(), prepared(**change)
        return second.locate(common_length(first.requests[0].prompt.tokens, second.requests[0].prompt.tokens))

    llm = cached(FAMILIES[family].write(tmp_path / "agent.gguf"), {"n_ctx": 8192})
    assert [place(city="Osaka"), place(note="other"), place(days=3), place(result="wet")] == [2, 2, 2, 3]
