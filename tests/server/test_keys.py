"""Each API key has a cache, metrics and streams of its own, however the keys change."""

import pytest

from tests.cache.test_commands import cli
from tests.helpers.serving import serving, write_config
from tests.helpers.support import chat_messages, random_text
from tests.server.test_access import metrics

SECRET = random_text(1, 300)


def reused(server, key, prompt=SECRET):
    client = server.client.with_options(api_key=key)
    return client.completions.create(model="m", prompt=prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens


def test_a_cache_follows_its_key_through_every_change_of_keys(models, tmp_path):
    (tmp_path / "keys").write_text("# The team\r\n\r\n bob \r\nalice\r\n", encoding="utf-8-sig")
    config = write_config(tmp_path, [{"model": models["dense"]}], api_key="carol")
    model = ["-m", models["dense"], "-t", 1, "-fa", "off"]
    for flags, environment, expected in (
        ([*model, "--api-key", "alice", "--api-key", "carol"], {}, {"alice": 0, "carol": 0}),
        (model, {}, {"anyone": 0}),
        (model, {"LLAMAKV_API_KEY": "dave\n"}, {"dave": 0}),
        ([*model, "--api-key-file", tmp_path / "keys"], {"LLAMAKV_API_KEY": "dave"}, {"bob": 0, "alice": 299}),
        (["--config", config], {}, {"carol": 299}),
    ):
        with serving(tmp_path, *flags, **environment) as server:
            assert {key: reused(server, key) for key in expected} == expected
            server.stop()


def test_warm_and_explain_use_a_keys_cache(models, tmp_path, monkeypatch):
    def explained(*flags):
        return cli("explain", *common, *flags, "--json", "Hi")["cached_tokens"]

    def served(key):
        messages = chat_messages(SECRET, "Hi")
        answer = server.client.with_options(api_key=key).chat.completions.create
        return answer(model="m", messages=messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    monkeypatch.delenv("LLAMAKV_API_KEY", raising=False)
    model = ["-m", models["dense"], "-t", 1]
    common = [*model, "--cache-dir", tmp_path / "cache", "--system", SECRET]
    (tmp_path / "key").write_text("bob\n")
    cli("warm", *common)
    with serving(tmp_path, *model, "--api-key", "alice") as server:
        assert "give `llamakv warm` that key" in server.log.read_text()
    assert explained() > len(SECRET)
    assert explained("--api-key", "bob") == 0
    assert "Each API key has a cache of its own" in cli("explain", *common, "--api-key", "bob", "Hi")

    cli("warm", *common, "--api-key-file", tmp_path / "key")
    with monkeypatch.context() as patched:
        patched.setenv("LLAMAKV_API_KEY", "alice")
        cli("warm", *common, "--pin", "rules")
        assert explained() == explained("--api-key", "bob") > len(SECRET)
        assert explained("--api-key", "carol") == 0
    with serving(tmp_path, *model, *(f"--api-key={key}" for key in ("carol", "bob", "alice"))) as server:
        assert served("alice") == served("bob") > len(SECRET)
        assert served("carol") == 0
        assert "llamakv warm" not in server.log.read_text()


def test_keys_that_cannot_be_used_are_refused_before_the_model_loads(tmp_path):
    (tmp_path / "empty").write_text("# Nobody yet\n")
    warm = ["warm", "-m", "missing.gguf", "--system", "Hi"]
    assert "holds no API key" in cli(*warm, "--api-key-file", tmp_path / "empty", code=1)
    assert "API key is empty" in cli(*warm, "--api-key", " ", code=1)
    assert "once for each" in cli(*warm, "--api-key", "a", "--api-key", "b", code=1)


@pytest.fixture(scope="module")
def shared(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    config = write_config(folder, [{"model": models["dense"], "n_ctx": 32768}], interrupt_requests=True)
    flags = ["--config", config, "--api-key", "alice", "--api-key", "bob"]
    with serving(folder, *flags, LLAMAKV_METRICS_KEY="operator") as server:
        yield server


def test_a_key_sees_only_its_own_metrics(shared):
    def prompt_tokens(key):
        return sum(value for name, value in metrics(shared, key).items() if name[0] == "prompt_tokens_total")

    before = {key: prompt_tokens(key) for key in ("alice", "bob", "operator")}
    reused(shared, "alice", "x" * 123)
    shared.line_for("of 123 prompt tokens")
    assert [prompt_tokens(key) - count for key, count in before.items()] == [123, 0, 123]
    assert ("cache_bytes", "ram") in metrics(shared, "operator").keys() - metrics(shared, "bob").keys()
    for path, key in (("metrics", "other"), ("v1/models", "operator")):
        assert shared.http.get(f"{shared.root}/{path}", headers={"x-api-key": key}).status_code == 401


def test_a_request_interrupts_only_the_streams_of_its_key(shared):
    endless = {"model": "m", "prompt": "Go on", "max_tokens": 32000, "extra_body": {"ignore_eos": True}}
    chunks = shared.client.with_options(api_key="alice").completions.create(**endless, stream=True)
    reused(shared, "bob")
    assert [metrics(shared, key)["open_requests", "running"] for key in ("alice", "bob")] == [1, 0]
    reused(shared, "alice")
    assert list(chunks)[-1].choices[0].finish_reason is None


@pytest.mark.parametrize("route", ["chat/completions", "messages/count_tokens"])
def test_a_body_is_checked_with_the_memos_of_its_key_and_salt(shared, route):
    field = f"unheard_of_{len(route)}"
    for key, salt in (("alice", None), ("alice", None), ("bob", None), ("bob", "salt"), ("bob", "salt")):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "cache_salt": salt, field: 1}
        assert shared.http.post(f"{shared.url}/{route}", json=body, headers={"x-api-key": key}).status_code == 200
    # The warning comes whenever the field's name is looked up anew.
    assert shared.log.read_text().count(field) == 3
