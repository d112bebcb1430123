"""`/v1/embeddings`, against a plain `Llama`."""

import base64

import llama_cpp
import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

from tests.helpers.serving import serving
from tests.helpers.support import plain, random_text

TEXTS = ["Hi", random_text(1, 300), "<|im_end|>", random_text(2, 900), *(f"Row {n}" for n in range(40))]


def vectors(server, texts, **body):
    return np.array([each.embedding for each in server.client.embeddings.create(model="m", input=texts, **body).data])


@pytest.mark.parametrize(
    ("family", "pooling"), [("dense", None), ("dense", "cls"), ("swa", "last"), ("qwen35", "mean")]
)
@pytest.mark.one_in(2)
def test_vectors_are_those_of_a_plain_llama_normalised(models, tmp_path, family, pooling):
    kind = getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{(pooling or 'mean').upper()}")
    reference = plain(models[family], embedding=True, pooling_type=kind, n_batch=1024, n_ubatch=1024)
    flags = ["--pooling", pooling] if pooling else ["--embeddings"]
    with serving(tmp_path, "-m", models[family], "-t", 1, *flags) as server:
        found = vectors(server, TEXTS)
        assert server.client.completions.create(model="m", prompt="Hi", max_tokens=2).usage.completion_tokens == 2
    assert np.abs(found - [reference.embed(text, normalize=True) for text in TEXTS]).max() < 0.002
    assert np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-5)


def test_forms_of_input_and_output_and_their_limits(models, tmp_path):
    with serving(tmp_path, "-m", models["dense"], "-t", 1, "-c", 512, "--embeddings", "--cache-results") as server:
        (expected,) = vectors(server, "Hi", encoding_format="float")
        for given in ("Hi", ["Hi"], [72, 105], [[72, 105]]):
            assert vectors(server, given) == pytest.approx(expected[None], abs=1e-6)
        url = f"{server.url}/embeddings"
        result = CreateEmbeddingResponse.model_validate_json(
            server.http.post(url, json={"input": "Hi"}).text, strict=True
        )
        assert (result.model, result.usage.prompt_tokens) == ("dense", 2)
        packed = server.http.post(url, json={"input": "Hi", "encoding_format": "base64"}).json()["data"][0]["embedding"]
        assert np.frombuffer(base64.b64decode(packed), "<f4") == pytest.approx(expected)
        assert vectors(server, "Hi", dimensions=8)[0] == pytest.approx(
            expected[:8] / np.linalg.norm(expected[:8]), abs=1e-6
        )
        for given, reason in [
            ("", "empty"),
            ([], "empty"),
            (["a", ""], "empty"),
            ("x" * 513, "512"),
            ([99999], "token id"),
        ]:
            with pytest.raises(openai.BadRequestError, match=reason):
                vectors(server, given)
