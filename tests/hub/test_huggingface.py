"""`-hf REPO[:QUANT]`, against a hub on a loopback port."""

from pathlib import Path

import pytest
from huggingface_hub import constants

from llamakv.errors import LlamaKVError
from llamakv.hub import locate, resolve_model
from llamakv.settings import ModelSettings
from tests import tiny
from tests.cache.test_commands import cli
from tests.chat.test_chat import answer, text_of, write_image
from tests.helpers.mock_hub import mock_hub
from tests.tiny.test_models import distance, logits_of

REPO = "owner/model-GGUF"
SPLIT = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
FILES = ["README.md", "a-mmproj-F16.gguf", "a-imatrix.gguf", "m-BF16.gguf", "m.f16.gguf", "m-Q8_0.gguf", *SPLIT]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as hub:
        publish(hub, [*FILES, "m-Q4_K_M.gguf"])
        yield hub


def publish(hub, names, version=b""):
    hub.repos[REPO] = {name: b"GGUF" + name.encode() + version for name in names}


def failure(hf_repo):
    with pytest.raises(LlamaKVError) as raised:
        resolve_model(None, hf_repo)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("", ["m-Q4_K_M.gguf"]), (":q8_0", ["m-Q8_0.gguf"]), (":F16", ["m.f16.gguf"]), (":Q6_K", SPLIT)],
)
def test_only_the_chosen_quant_is_downloaded(hub, suffix, expected):
    assert resolve_model(None, REPO + suffix).read_bytes() == hub.repos[REPO][expected[0]]
    assert hub.downloads == expected


@pytest.mark.parametrize(("files", "expected"), [(FILES, "m-Q8_0.gguf"), (FILES[:5], "m-BF16.gguf")])
def test_the_default_falls_back_to_q8_0_and_then_to_the_first_model(hub, files, expected):
    publish(hub, files)
    assert resolve_model(None, REPO).name == expected


def test_a_downloaded_split_model_runs(hub, tmp_path):
    first = tiny.write_model(tmp_path / "source" / "m-F16.gguf", shards=3)
    hub.repos[REPO] = {shard.name: shard.read_bytes() for shard in first.parent.iterdir()}
    assert distance(logits_of(resolve_model(None, REPO)), logits_of(first)) == 0


@pytest.mark.parametrize("quant", ["Q2_K", "Q4_K", ".*", "("])
def test_an_unknown_quant_lists_those_available(hub, quant):
    assert failure(f"{REPO}:{quant}").endswith("choose one of BF16, F16, Q4_K_M, Q6_K, Q8_0")


def test_a_model_is_downloaded_again_only_when_it_changes(hub):
    assert resolve_model(None, REPO) == resolve_model(None, REPO)
    assert len(hub.downloads) == 1
    publish(hub, ["m-Q4_K_M.gguf"], b"fixed")
    assert resolve_model(None, REPO).read_bytes().endswith(b"fixed")


@pytest.mark.parametrize("suffix", ["", ":q6_k"])
def test_a_downloaded_model_works_without_the_hub(hub, caplog, suffix):
    downloaded = resolve_model(None, REPO + suffix)
    hub.stop()
    assert resolve_model(None, REPO + suffix) == downloaded
    assert f"using {downloaded.name}" in caplog.text
    assert "check the network" in failure(f"{REPO}:Q8_0")


def test_half_of_a_split_model_does_not_count_as_downloaded(hub):
    first = resolve_model(None, f"{REPO}:Q6_K")
    (first.parent.parent / SPLIT[1]).unlink()
    hub.stop()
    assert "check the network" in failure(f"{REPO}:Q6_K")


def test_offline_mode_makes_no_request(hub, monkeypatch):
    downloaded = resolve_model(None, REPO)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model(None, REPO) == downloaded
    assert "HF_HUB_OFFLINE" in failure(f"{REPO}:Q8_0")
    assert hub.requests == []


def test_a_first_run_without_a_network_says_so(hub):
    hub.stop()
    message = failure(None)
    assert "SmolLM2-360M-Instruct" in message
    assert "check the network, or give a local GGUF file with -m" in message


def test_an_unknown_repository_is_asked_for_once(hub):
    assert "no such repository" in failure("owner/other")
    assert len(hub.requests) == 1


def test_a_gated_repository_names_the_page_and_the_token(hub):
    hub.gated.add(REPO)
    assert f"{hub.url}/{REPO} and set HF_TOKEN" in failure(REPO)


@pytest.mark.parametrize(("status", "fix"), [(503, "try again later"), (429, "try again later"), (403, "HF_TOKEN")])
def test_a_failing_hub_is_asked_once(hub, status, fix):
    hub.failing_status = status
    message = failure(REPO)
    assert f"HTTP {status}" in message
    assert fix in message
    assert len(hub.requests) == 1


def test_an_unusable_download_folder_is_not_blamed_on_the_network(hub, tmp_path):
    (tmp_path / "hub-cache").touch()
    assert "set HF_HUB_CACHE" in failure(REPO)


def test_a_repository_without_a_model_says_so(hub):
    publish(hub, ["model.safetensors", "mmproj-F16.gguf"])
    assert "holds no GGUF model" in failure(REPO)


@pytest.mark.parametrize("name", ["", "model", "a/b/c", "../b", "a/b..c", "a b/c", "https://huggingface.co/a/b"])
def test_a_malformed_name_makes_no_request(hub, name):
    assert "give OWNER/NAME" in failure(name)
    assert hub.requests == []


@pytest.mark.parametrize("file", ["m-BF16.gguf", SPLIT[0]])
def test_a_named_file_overrides_the_quant_with_or_without_the_hub(hub, file):
    downloaded = resolve_model(None, f"{REPO}:Q8_0", file)
    assert hub.downloads == (SPLIT if file in SPLIT else [file])
    resolve_model(None, REPO)
    hub.stop()
    assert resolve_model(None, REPO, file) == downloaded


def test_a_wrong_file_lists_the_right_ones(hub):
    for file in ("absent.gguf", "README.md"):
        assert f"choose one of {SPLIT[0]}, m-BF16.gguf" in cli("chat", "-hf", REPO, "-hff", file, "Hi", code=1)
    assert "give -hf REPO" in cli("chat", "--hf-file", "m-BF16.gguf", "Hi", code=1)
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("quant", "expected"),
    [("Q8_0", "mmproj-Q8_0.gguf"), ("BF16", "a-mmproj-F16.gguf"), ("Q6_K", "Q6_K/mmproj-F32.gguf")],
)
def test_the_projector_is_the_nearest_and_then_the_closest_in_bits(hub, quant, expected):
    publish(hub, [*FILES, "mmproj-Q8_0.gguf", "Q6_K/mmproj-F32.gguf", "other/mmproj-BF16.gguf"])
    files = locate(ModelSettings(hf_repo=f"{REPO}:{quant}"))
    assert files.projector.read_bytes() == hub.repos[REPO][expected]
    hub.stop()
    assert locate(ModelSettings(hf_repo=f"{REPO}:{quant}")) == files


@pytest.mark.parametrize("settings", [{"finds_projector": False}, {"projector": Path("own.gguf")}])
def test_an_unwanted_projector_is_not_downloaded(hub, settings):
    assert locate(ModelSettings(hf_repo=REPO, **settings)).projector is None
    assert hub.downloads == ["m-Q4_K_M.gguf"]


@pytest.fixture
def vision(hub, tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    hub.repos[REPO] = {"m-Q4_K_M.gguf": b"GGUF", "m.gguf": model.read_bytes(), "mmproj.gguf": projector.read_bytes()}
    return model, projector


def test_a_conversation_sees_images_and_remembers_its_file(vision, tmp_path):
    question = ["--image", write_image(tmp_path / "red.png", (255, 0, 0)), "What?"]
    expected = text_of(answer("-m", vision[0], "--mmproj", vision[1], *question))
    assert text_of(answer("--conversation", "hub", "-hf", REPO, "--hf-file", "m.gguf", *question)) == expected
    assert answer("--conversation", "hub", "And?")["model"].endswith("m.gguf")
    assert f"{REPO}/m.gguf" in cli("conversations")


def test_a_projector_that_does_not_load_leaves_text_working(hub, models, caplog, monkeypatch):
    hub.repos[REPO] = {"m.gguf": models["dense"].read_bytes(), "mmproj.gguf": b"GGUF, damaged"}
    monkeypatch.setenv("LLAMAKV_MODEL", f"hf:{REPO}")
    assert text_of(answer("Hi")) == text_of(answer("-m", models["dense"], "Hi"))
    assert "going on without images" in caplog.text


def test_a_job_begun_without_the_projector_resumes_but_not_with_another(hub, vision, tmp_path):
    job = ["batch", "-hf", REPO, "-hff", "m.gguf", "-t", 1, "-n", 2, "-o", tmp_path / "out.jsonl"]
    cli(*job, "--no-mmproj", stdin="One\n")
    cli(*job, stdin="One\nTwo\n")
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2
    hub.repos[REPO]["mmproj.gguf"] = tiny.write_vision(tmp_path, seed=1)[1].read_bytes()
    assert "projector changed" in cli(*job, stdin="One\nTwo\nThree\n", code=1)
