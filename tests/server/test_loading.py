"""Which models a server offers, and when it loads and unloads them."""

import json
import os
import shutil
import socket
import time
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import urlsplit

import ollama
import openai
import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from openai.types.responses import ResponseCreatedEvent

from llamakv.cli.main import main
from tests import tiny
from tests.helpers.mock_ollama import OllamaStore, write_ollamas_own
from tests.helpers.serving import serving, write_config
from tests.helpers.support import random_text

GREEDY = {"temperature": 0, "num_predict": 4}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, in which `--all` finds only what a test puts there."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LLAMAKV_MODELS_DIR", str(tmp_path / "models"))
    for name in ("LLAMA_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "models").mkdir()
    return tmp_path


def loaded(server):
    return [each.model for each in server.ollama.ps().models]


def wait_for_unload(server):
    deadline = time.monotonic() + 30
    while loaded(server):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def endless_request(server):
    """A connection whose request runs until it is closed."""
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port), timeout=30)
    body = json.dumps({"prompt": "Hi", "max_tokens": 65000, "ignore_eos": True, "stream": True})
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection


def test_all_offers_what_can_load_and_loads_on_demand(home, models, adapters):
    shutil.copy(adapters["a"], home / "models" / "adapter.gguf")
    (home / "models" / "damaged.gguf").write_bytes(Path(models["dense"]).read_bytes()[:100])
    shutil.copy(models["mamba"], home / "models" / "Tiny.gguf")
    embedder = tiny.write_model(
        home / "models" / "embedder.gguf", edit=lambda file: file.add_uint32("llama.pooling_type", 3)
    )
    store = OllamaStore(os.environ["OLLAMA_MODELS"])
    store.pull("tiny:latest", model=models["dense"], system=b"Be brief.", params=b'{"num_predict": 3, "num_ctx": 512}')
    store.pull("gpt-oss:20b", model=write_ollamas_own(home / "own.gguf"))
    with serving(home, "--all", "-t", 1) as server:
        assert "-hf REPO" in server.line_for("leaving out gpt-oss:20b")
        assert "leaving out" in server.line_for("damaged.gguf")
        listed = {each.id: each.context_length for each in server.client.models.list()}
        assert (list(listed), listed["tiny:latest"], loaded(server)) == (["Tiny-2", "embedder", "tiny:latest"], 512, [])
        shown = server.ollama.show("tiny")
        assert (shown.parameters.split(), loaded(server)) == (["num_ctx", "512", "num_predict", "3"], [])
        for raw in (False, True):
            answer = server.ollama.generate("tiny", "Hi", raw=raw)
            assert (answer.model, answer.eval_count, loaded(server)) == ("tiny:latest", 3, ["tiny:latest"])
        assert server.client.completions.create(model="tiny-2", prompt="Hi").model == "Tiny-2"
        assert server.client.models.retrieve("Tiny-2").context_length == listed["Tiny-2"]
        assert server.ollama.show(embedder.stem).capabilities == ["embedding"]
        assert (len(server.ollama.embed("embedder", "Hi").embeddings), loaded(server)) == (1, ["embedder:latest"])
        with pytest.raises(ollama.ResponseError, match="embedder gives embeddings"):
            server.ollama.chat("embedder", HI)
        with pytest.raises(ollama.ResponseError, match=r"'other' not found.*404"):
            server.ollama.chat("other", HI)
        with pytest.raises(openai.NotFoundError):
            server.client.completions.create(model="other", prompt="Hi")
        server.stop()


def test_beside_all_the_chosen_model_comes_first_and_alone_has_its_adapter(home, models, adapters):
    for family in ("dense", "mamba"):
        shutil.copy(models[family], home / "models" / f"{family}.gguf")
    with serving(home, "--all", "-m", "dense.gguf", "--lora", adapters["a"], "-t", 1, "-c", 200_000) as server:
        trained = server.client.models.retrieve("mamba").context_length
        assert [each.id for each in server.client.models.list()] == ["dense", "mamba"]
        assert (loaded(server), trained < 200_000) == (["dense:latest"], True)
        assert server.ollama.chat("mamba", HI, options=GREEDY).eval_count == 4


@pytest.mark.parametrize(
    ("flags", "reason"),
    [([], "found no model"), (["--lora", "a.gguf"], "are for one model"), (["--config", "a.json"], "give one of them")],
)
def test_all_is_refused_where_it_cannot_work(home, monkeypatch, flags, reason):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    result = CliRunner().invoke(main, ["serve", "--all", "--port", "0", *flags])
    assert (result.exit_code, reason in result.stderr) == (1, True), result.stderr


def test_an_idle_model_is_unloaded_but_never_a_busy_one_and_resumes_from_disk(models, tmp_path):
    prompt = random_text(0, 1000)
    with serving(tmp_path, "-m", models["dense"], "-t", 1, "-c", 65536, "--idle-unload", 1) as server:
        first = server.ollama.generate("dense", prompt, options=GREEDY)
        with endless_request(server):
            time.sleep(1.2)
            assert server.ollama.generate("dense", keep_alive=0).done_reason == "unload"
            assert (loaded(server), "unloaded" in server.log.read_text().partition("/api/generate")[2]) == (
                ["dense:latest"],
                False,
            )
        wait_for_unload(server)
        assert server.http.get(f"{server.root}/health").status_code == 200
        assert server.ollama.generate("dense", prompt, options=GREEDY).response == first.response
        reused = first.prompt_eval_count - 1
        assert f"({reused:,} from disk)" in server.line_for(f"reused {reused:,} of")
        wait_for_unload(server)

        assert server.ollama.chat("dense", keep_alive="2h").done_reason == "load"
        server.ollama.chat("dense", HI, options=GREEDY)
        (entry,) = server.ollama.ps().models
        assert (entry.expires_at - datetime.now(timezone.utc)).total_seconds() == pytest.approx(7200, abs=60)
        server.ollama.chat("dense", keep_alive=0)
        assert loaded(server) == []
        server.ollama.chat("dense", keep_alive=-1)
        server.ollama.chat("dense", HI, options=GREEDY, keep_alive=0)
        wait_for_unload(server)
        server.stop()


LOGGING_WITHIN_A_LOAD = """
import logging, llama_cpp
load = llama_cpp.llama_cpp.llama_model_load_from_file
def logged(*arguments):
    logging.getLogger("llamakv").warning("a line of another request")
    return load(*arguments)
llama_cpp.llama_cpp.llama_model_load_from_file = logged
"""


def test_the_log_goes_on_while_a_model_loads(home, models):
    shutil.copy(models["dense"], home / "models" / "dense.gguf")
    with serving(home, "--all", "-t", 1, setup=LOGGING_WITHIN_A_LOAD) as server:
        assert server.ollama.chat("dense").done_reason == "load"
        assert "llamakv: a line of another request" in server.log.read_text()


def test_clients_learn_the_context_and_a_queued_stream_speaks_its_protocol(models, tmp_path):
    setup = "from llamakv.server import streaming; streaming._PING_SECONDS = 0.2"
    first, second = (shutil.copy(models["dense"], tmp_path / name) for name in ("first.gguf", "second.gguf"))
    config = write_config(tmp_path, [{"model": first, "n_ctx": 65536}, {"model": second, "n_ctx": 512}])
    with serving(tmp_path, "--config", config, setup=setup) as server:
        assert [each.max_input_tokens for each in server.anthropic.models.list()] == [65536, 512]
        entry = server.client.models.retrieve("second")
        assert (entry.context_length, entry.max_model_len, entry.meta["n_ctx"]) == (512, 512, 512)

        # These wait for the switch of models, and so are not even checked against the context until it has come.
        with endless_request(server):
            fits, too_long = (
                server.client.responses.create(model="second", input=text, max_output_tokens=16, stream=True)
                for text in ("Hi", "x" * 600)
            )
            waiting = [[next(stream) for _ in range(3)] for stream in (fits, too_long)]
            chats = [server.ollama.generate("second", text, options=GREEDY, stream=True) for text in ("Hi", "x" * 600)]
            assert [(chunk.response, chunk.done) for chunk in map(next, chats)] == [("", False)] * 2
        answered, failed = (start + list(stream) for start, stream in zip(waiting, (fits, too_long), strict=True))
        for events in (answered, failed):
            assert ResponseCreatedEvent.model_validate(events[0].to_dict()).response.model == "second"
            assert [each.type for each in events].count("response.created") == 1
            assert [each.type for each in events[1:3]] == ["response.in_progress"] * 2
            assert [each.sequence_number for each in events] == list(range(len(events)))
        assert answered[-1].response.usage.output_tokens == len(answered[-1].response.output_text) == 16
        assert (failed[-1].type, failed[-1].response.error.code) == ("response.failed", "context_length_exceeded")
        assert list(chats[0])[-1].eval_count == 4
        with pytest.raises(ollama.ResponseError, match="maximum context length is 512"):
            list(chats[1])
