"""A model that does not load is reported in llama.cpp's own words, by every command."""

import pytest

from tests import tiny
from tests.cache.test_commands import cli


@pytest.fixture
def rewritten(models, tmp_path):
    def rewrite(change):
        (tmp_path / "m.gguf").write_bytes(change(models["dense"].read_bytes()))
        return tmp_path / "m.gguf"

    return rewrite


@pytest.mark.parametrize(
    "command",
    [("chat", "Hi"), ("explain", "Hi"), ("warm", "--system", "s"), ("batch",), ("serve", "--port", 0)],
    ids=str,
)
def test_an_unknown_architecture_is_not_blamed_on_the_download(rewritten, command):
    path = rewritten(lambda content: content.replace(b"llama", b"vicun"))
    message = cli(*command, "-m", path, stdin="Hi\n", code=1)
    assert f"cannot load {path} (llama.cpp: unknown model architecture: 'vicun'); upgrade llama-cpp-python" in message


@pytest.mark.parametrize(
    ("change", "reason", "fix"),
    [
        (lambda content: content[:-5000], "not within the file bounds", "download it again"),
        (lambda content: content[:2000], "failed to read key-value pairs", "download it again"),
        (lambda content: content[:4] + b"\x63" + content[5:], "version 99", "upgrade"),
        (lambda content: content.replace(b"output_norm", b"output_nrom"), "'output_norm.weight'", "another GGUF"),
        (lambda content: content.replace(b"llama", b"\x1b[2J\n"), "\\x1b[2J", "upgrade"),
    ],
)
def test_the_fix_follows_the_reason(rewritten, change, reason, fix):
    cause, _, advice = cli("chat", "-m", rewritten(change), "Hi", code=1).rpartition(";")
    assert reason in cause.partition("(llama.cpp: ")[2]
    assert fix in advice


def test_a_context_an_adapter_and_a_projector_give_their_reasons(models, tmp_path):
    narrow = tiny.write_dense(
        tmp_path / "m.gguf", layers=1, heads=4, kv_heads=4, head_size=16, width=64, feed_forward=64
    )
    for flags, reason in [
        (["-m", narrow, "-ctk", "q8_0"], "does not divide"),
        (["-m", models["dense"], "--lora", narrow], "general.type"),
        (["-m", narrow, "--mmproj", tiny.write_vision(tmp_path)[1]], "n_embd"),
    ]:
        assert reason in cli("chat", *flags, "Hi", code=1).partition("(llama.cpp: ")[2]
