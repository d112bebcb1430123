"""Replies as Markdown."""

import random
import re

import click
import pytest

from llamakv.chat.markdown import MarkdownStream

AS_IT_IS = [
    "Use <div>, <think> and <!-- this --> &amp; that",
    "Call __init__(*args, **kwargs) on snake_case_name",
    "2*3*4 is a * b * c, and (a+b)*(c+d)*e",
    "Match **/*.py, src/*/a/* or .*x.*",
    r"C:\Users\*name\* and \[x\]",
    "[a link](https://example.com 'title')\n\n[1]: https://example.com",
    "1. one\n1. two\n7) three\n\n\n+ added\n---\n> quoted\n#hashtag\n* * *",
    "An **unclosed and `another",
    "| not | a table |\n| at | all | really |\n",
    "```python\n# **note** `x`\n\tif a * b * c:\n- x\n\n```\n",
    "````\n```\n**x**\n````\n",
]
RENDERED = {
    "# Title\nA **bold**, *slanted* and `co*d*e` word.": "Title\nA bold, slanted and co*d*e word.",
    "- one\n  * **two `x`**: 日本**語**": "• one\n  • two x: 日本語",
    "```\ncode\n```\n**After**": "```\ncode\n```\nAfter",
}


def rendered(pieces):
    stream = MarkdownStream()
    return "".join(map(stream.feed, pieces)) + stream.finish()


@pytest.mark.parametrize(("text", "shown"), [*zip(AS_IT_IS, AS_IT_IS, strict=True), *RENDERED.items()])
def test_only_markup_goes_however_the_text_arrives(text, shown):
    assert click.unstyle(rendered([text])) == click.unstyle(rendered(text)) == shown


def test_markup_becomes_styles():
    assert rendered("a **b** `c`") == f"a {click.style('b', bold=True)} {click.style('c', fg='cyan')}"
    assert re.search(r"\x1b\[\d+mreturn", rendered("```python\nreturn 1\n"))


def test_a_table_is_aligned_and_keeps_every_cell():
    shown = click.unstyle(rendered(f"| Tag | N |\n|---|--:|\n| <b> [red] | **1** |\n| {'x' * 300} | 22 |\nAfter"))
    assert re.search(r"<b> \[red\] +1\n", shown)
    assert (shown.count("x"), "|" in shown, shown.endswith("\nAfter")) == (300, False, True)


def test_text_is_shown_as_it_comes():
    assert MarkdownStream().feed("Half a sent") == "Half a sent"
    for opening in ("A **", "A `", "```\n", "|"):
        assert "x" * 600 in MarkdownStream().feed(opening + "x" * 600)


def test_no_letter_is_lost_from_any_mixture_of_marks():
    rng, marks = (
        random.Random(0),
        ["*", "**", "`", "```", "# ", "- ", "\n", "\n", " ", "|", "|-|\n", "<", "a", "b", "c"],
    )
    for _ in range(500):
        pieces = rng.choices(marks, k=30)
        assert re.findall("[abc<]", click.unstyle(rendered(pieces))) == re.findall("[abc<]", "".join(pieces)), pieces
