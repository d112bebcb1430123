"""`warm`, `explain`, pins and `conversations delete` with documents, which they must read as `chat` does."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from llamakv import CacheDirectory
from llamakv.cache.manage.recipes import PinRecipe
from llamakv.cli.main import main
from llamakv.conversations.folder import ConversationFolder
from llamakv.warming.files import read_again
from tests.chat.test_chat import answer, reused
from tests.chat.test_documents import SECRET, stored_texts
from tests.chat.test_files import AFTER_QUESTION, in_an_empty_folder, write  # noqa: F401
from tests.helpers.office import notebook, paragraph, word


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("flags", [[], ["--raw", "--exclude", "*.docx"]])
def test_warm_reads_documents_as_chat_does_and_its_pin_remembers_how(models, flags):
    write({"d/a.docx": word(paragraph("Word")), "d/b.html": "<p>Page</p>", "d/c.ipynb": notebook("Note")})
    arguments = ("-m", models["dense"], "-t", 1, "-f", "d", *flags)
    run("warm", *arguments, "--pin", "d")
    explained = json.loads(run("explain", *arguments, "--json", "Why?"))
    completion = answer(*arguments, "Why?")
    assert explained["cached_tokens"] == reused(completion)
    assert completion["usage"]["prompt_tokens"] - reused(completion) == len("Why?") + AFTER_QUESTION
    (prompt,) = CacheDirectory().pinned_prompts("d")
    assert read_again(prompt.recipe) == prompt.recipe


def test_a_pin_of_the_release_keeps_its_markup(models):
    write({"b.html": "<p>Page</p>"})
    run("warm", "-m", models["dense"], "-t", 1, "-f", "b.html", "--raw", "--pin", "d")
    recipe = CacheDirectory().pinned_prompts("d")[0].recipe
    record = json.loads(recipe.encode())
    del record["origin"]["is_raw"], record["origin"]["exclude"], record["documents"][0]["is_without_markup"]
    assert read_again(PinRecipe.decode(json.dumps(record).encode())) == recipe
    assert read_again(replace(recipe, origin=replace(recipe.origin, is_raw=False))).documents != recipe.documents


def test_deleting_a_conversation_removes_its_documents_text_whoever_had_that_extracted(models, cache_dir):
    write({"a.docx": word(paragraph(SECRET)), "b.html": "<p>Warmed", "c.ipynb": notebook("Saved on\r\nWindows")})
    run("warm", "-m", models["dense"], "-t", 1, "-f", "b.html", "-f", "c.ipynb")
    answer("-m", models["dense"], "-f", "a.docx", "-f", "b.html", "-f", "c.ipynb", "Hi")
    assert len(stored_texts(cache_dir)) == 3
    run("conversations", "delete", ConversationFolder().latest())
    assert stored_texts(cache_dir) == []
