"""What `llamakv serve` refuses, and what it leaves alone."""

import json
import socket
import subprocess
import sys

import pytest
import uvicorn
from click.testing import CliRunner
from llama_cpp.server.model import LlamaProxy
from llama_cpp.server.settings import ModelSettings

import llamakv
from llamakv.cli.main import main
from llamakv.server.config import read_config
from tests import tiny
from tests.helpers.support import plain, random_text


@pytest.fixture
def refusal(monkeypatch, capfd):
    """The one line that these flags end with."""
    monkeypatch.delenv("LLAMAKV_API_KEY", raising=False)
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: pytest.fail("the server started"))

    def run(*flags):
        result = CliRunner().invoke(main, ["serve", "--port", "0", *map(str, flags)], catch_exceptions=False)
        assert result.exit_code == 1
        (line,) = (result.output + capfd.readouterr().err).splitlines()
        return line

    return run


def run_python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_busy_port(refusal, models):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("-m", models["dense"], "--port", port)
    assert f"cannot listen on 127.0.0.1 port {port}" in line
    assert "choose another --port" in line


@pytest.mark.parametrize("flag", ["-m", "--lora", "--mmproj"])
def test_a_missing_file(refusal, models, tmp_path, flag):
    assert "absent.gguf does not exist" in refusal("-m", models["dense"], flag, tmp_path / "absent.gguf")


def test_files_that_llama_cpp_refuses(refusal, models, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(models["dense"].read_bytes()[:100_000])
    assert "cut.gguf" in refusal("-m", cut, "-t", 1)
    assert "mmproj" in refusal("-m", models["mamba"], "-t", 1, "--mmproj", tiny.write_vision(tmp_path)[1])


def test_an_adapter_of_another_model(refusal, models, adapters):
    assert "a.gguf is not a LoRA adapter" in refusal("-m", models["mamba"], "-t", 1, "--lora", adapters["a"])


def test_an_empty_api_key(refusal, models):
    assert "API key is empty" in refusal("-m", models["dense"], "--api-key", "")


def test_a_context_size_that_would_wrap_around(models):
    result = CliRunner().invoke(main, ["explain", "-m", str(models["dense"]), "-c", str(2**32 + 512), "Hi"])
    assert result.exit_code == 2
    assert "'--ctx-size': 4294967808 is not in the range" in result.output


def test_a_missing_config_file(refusal, tmp_path):
    assert "cannot read" in refusal("--config", tmp_path / "absent.json")


def test_a_config_file_with_model_flags(refusal, tmp_path):
    assert "move those settings into the file" in refusal("--config", tmp_path / "config.json", "-c", 512)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.json", '{"models":\n[', "correct line 2"),
        ("a.yaml", 'api_key: "SECRET\nmodels: [', "not valid YAML"),
        pytest.param("a.yaml", "models: " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep YAML"),
        pytest.param("a.json", "[" * 200_000 + "]" * 200_000, "nested too deeply", id="deep JSON"),
        ("a.yaml", "", "lists no models"),
        ("a.json", "[]", "lists no models"),
        ("a.json", '{"models": []}', "lists no models"),
        ("a.json", '{"models": ["MODEL"]}', "lists no models"),
        ("a.yaml", "models: [{}]", "models.0.model: Field required"),
        ("a.yaml", "models: [{model: MODEL, nctx: 5}]", "models.0.nctx: no such setting"),
        ("a.yaml", "models: [{model: MODEL, n_ctx: many}]", "models.0.n_ctx"),
        ("a.yaml", "models: [{model: MODEL, n_ctx: 4294967808}]", "n_ctx: Input should be less than"),
        ("a.yaml", "models: [{model: MODEL, lora_path: MODEL}]", "is not a LoRA adapter for this model"),
        ("a.yaml", "models: [{model: MODEL, 1: 2}]", "names no setting"),
        ("a.yaml", "{apikey: SECRET, models: [{model: MODEL}]}", "apikey: no such setting"),
        ("a.yaml", "{port: 70000, models: [{model: MODEL}]}", "port"),
        ("a.yaml", "{ssl_certfile: absent.pem, models: [{model: MODEL}]}", "cannot load ssl_certfile"),
        ("a.yaml", "models: [{model: MODEL}, {model: MODEL}]", "own model_alias"),
        ("a.yaml", "models: [{model: MODEL}, {model: absent.gguf}]", "absent.gguf does not exist"),
        ("a.yaml", "models: [{model: MODEL, chat_format: chatlm}]", "Invalid chat handler: chatlm"),
        ("a.yaml", "models: [{model: MODEL, chat_format: llava-1-5}]", "clip model not found"),
        ("a.yaml", "models: [{model: MODEL, clip_model_path: MODEL, chat_format: chatml}]", "ignore the projector"),
    ],
)
def test_a_bad_config_file(refusal, models, tmp_path, name, text, reason):
    (tmp_path / name).write_text(text.replace("MODEL", str(models["dense"])))
    line = refusal("--config", tmp_path / name)
    assert reason in line
    assert "SECRET" not in line


def test_a_config_file_overrides_our_defaults_and_the_environment_does_not(models, tmp_path, monkeypatch):
    for name, value in {"HOST": "localhost", "INTERRUPT_REQUESTS": "1", "LOGITS_ALL": "1", "N_CTX": "9"}.items():
        monkeypatch.setenv(name, value)
    path, model = tmp_path / "config.json", {"model": str(models["dense"])}

    def read(document):
        path.write_text(json.dumps(document))
        config = read_config(path)
        return config.host, config.interrupt_requests, config.models[0].logits_all, config.models[0].n_ctx

    assert read({"models": [model]}) == ("127.0.0.1", False, False, 2048)
    chosen = {"host": "::1", "interrupt_requests": True, "models": [model | {"logits_all": True, "n_ctx": 64}]}
    assert read(chosen) == ("::1", True, True, 64)


def test_a_missing_extra_gives_the_install_command():
    result = run_python("import sys; sys.modules['uvicorn'] = None; from llamakv.cli.main import main; main()", "serve")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.endswith("pip install '.[serve]'")


def test_the_library_imports_no_extra_and_changes_no_stock_class(models):
    program = """if True:
        import sys
        import llamakv
        after_import = set(sys.modules)
        from llama_cpp import Llama
        methods = lambda owner: {name: member for name, member in vars(owner).items() if callable(member)}
        members = methods(Llama)
        llm = llamakv.wrap(Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=False))
        llm.create_chat_completion([{"role": "user", "content": "Hi"}], max_tokens=2)
        llm.close()
        import llamakv.cli.serve
        extras = ("ray", "fastapi", "starlette", "uvicorn", "langchain", "langsmith", "openai")
        print([name for name in after_import | set(sys.modules) if name.split(".")[0].split("_")[0] in extras])

        from llama_cpp.server import app, model
        before = [members, methods(app), methods(model.LlamaProxy)]
        import llamakv.server.launch
        print(before == [methods(owner) for owner in (Llama, app, model.LlamaProxy)])
    """
    result = run_python(program, models["dense"])
    assert result.stdout.splitlines() == ["[]", "True"], result.stderr


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_state_caches_on_a_model_of_the_stock_server(models, decoded, tmp_path, tier, bound):
    def load():
        settings = ModelSettings(model=str(models["dense"]), n_threads=1, n_threads_batch=1, verbose=False)
        llm = LlamaProxy([settings])()
        model = {"model": llm} if bound else {}
        llm.set_cache(llamakv.LlamaRAMCache(**model) if tier == "ram" else llamakv.LlamaDiskCache(tmp_path, **model))
        return llm

    def answer(llm, prompt):
        return llm(prompt, max_tokens=8, temperature=0, logprobs=1)["choices"][0]

    document = random_text(0, 700)
    expected = answer(plain(models["dense"], logits_all=True), document + "Next?")
    llm = load()
    answer(llm, document + "First?")
    answer(llm, "Something else takes the context.")
    if tier == "disk":
        llm.close()
        llm = load()
    decoded.take()

    found = answer(llm, document + "Next?")

    assert decoded.take() <= len("Next?") + 8
    assert found["text"] == expected["text"]
    assert found["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=0.01)
