"""`llm.kv.order`."""

import random
from contextlib import closing
from operator import itemgetter

import pytest

from llamakv import LlamaKVError
from llamakv.cache.prefix.match import Matcher
from tests.helpers.support import cached, first_logits, random_text

A, B, C, D, E = (f"{letter} {random_text(letter, 148)}" for letter in "ABCDE")
SYSTEM = {"role": "system", "content": "Answer from the documents."}


def asking(documents, question):
    return [SYSTEM, {"role": "user", "content": "\n\n".join([*documents, question])}]


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35", "mamba"])
def test_the_longest_cached_run_comes_first_and_is_reused(models, family, decoded):
    with closing(cached(models[family])) as llm:
        assert llm.kv.order([C, A, B], [SYSTEM]) == [C, A, B]
        first_logits(llm, asking([E, D], "One?"))
        llm.kv.warm(asking([A, B, C], ""), continued=True)
        decoded.take()
        assert llm.kv.order([E, C, D, B, A], [SYSTEM]) == [A, B, C, E, D]
        assert llm.kv.order([C, D, A, E], [SYSTEM]) == [E, D, C, A]
        assert llm.kv.order([B, A, A, B], [SYSTEM]) == [A, B, A, B]
        assert llm.kv.order([C, B, A]) == [C, B, A]
        assert decoded.take() == 0
        first_logits(llm, asking(llm.kv.order([C, A, B], [SYSTEM]), "Two?"))
        assert decoded.take() == len("Two?>\n<assistant\n")


def test_any_text_is_found_under_a_real_tokenizer(smol):
    texts = ["  indented code\n", "日本語の文章です。", "word", "Ends with a space ", "\nOne, two.", "x = 1"]
    records = [{"text": text} for text in texts]
    with closing(cached(smol)) as llm:
        for separator in ("\n\n", " ", "\n---\n"):
            llm.kv.warm("Sources:" + separator.join([*texts, "Why?"]))
            assert llm.kv.order(records[::-1], "Sources:", separator=separator, key=itemgetter("text")) == records
        llm.kv.warm([{"role": "system", "content": "Sources:\n" + "\n\n".join(texts)}])
        assert llm.kv.order(texts[::-1], [{"role": "system", "content": "Sources:\n"}], continued=True) == texts


def test_bad_arguments_are_named(models):
    with closing(cached(models["dense"])) as llm:
        assert llm.kv.order(iter(())) == []
        for arguments, words in {("text",): "give a list", ((1, 2),): "`key`", ((A, B), (1, 2)): "`after`"}.items():
            with pytest.raises(LlamaKVError, match=words):
                llm.kv.order(*arguments)


def test_many_cached_documents_in_another_order_take_a_few_tries_each(models, monkeypatch):
    texts = [f'<file name="{number}.txt"> {random_text(number, 6)} </file>' for number in range(120)]
    tries = []
    monkeypatch.setattr("llamakv.reuse.order.Matcher", lambda *given: tries.append(given) or Matcher(*given))
    with closing(cached(models["dense"], {"n_ctx": 8192})) as llm:
        llm.kv.warm(asking(texts, ""), continued=True)
        assert llm.kv.order(random.Random(0).sample(texts, len(texts)), [SYSTEM]) == texts
    assert len(tries) < 6 * len(texts)  # In turn, it would be about 30 for each.
