"""`chat --in-parts`: where the parts end, what is reused, and what the answer is made from."""

import json
import random
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from llamakv import CacheDirectory
from llamakv.chat.inquiry import Inquiry
from llamakv.chat.parts import split_into_parts
from llamakv.chat.passages import closest_passages
from llamakv.chat.runner import TurnRunner
from llamakv.cli.main import main
from llamakv.conversations.conversation import Document
from llamakv.conversations.folder import ConversationFolder
from llamakv.errors import LlamaKVError
from tests import tiny
from tests.chat.test_chat import answer, invoke, latest, reused, text_of
from tests.chat.test_files import in_an_empty_folder, write  # noqa: F401
from tests.helpers.documents import block, write_folder
from tests.helpers.support import random_text

ROOM = 1000


def file(name, text):
    return Document(name, block(name, text).strip())


def parts_of(*documents, room=ROOM):
    parts = split_into_parts(documents, lambda part: sum(len(each.text) for each in part) <= room)
    return ["".join(each.text for each in part) for part in parts]


def without_tags(parts):
    return "".join(re.sub(r"</?file[^>]*>", "", "".join(parts)).split())


@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(f"# {number}\n\n{random_text(number, 300)}" for number in range(30)),
        "\n".join(random_text(number, 60) for number in range(200)),
        "the same line\n" * 800,
        random_text(0, 10_000),
        "字" * 10_000,
    ],
    ids=["sections", "lines", "repeats", "words", "characters"],
)
def test_a_large_file_is_cut_into_named_pieces_that_fit_and_lose_nothing(text):
    parts = parts_of(file("a", text))
    assert all(len(part) <= ROOM and part.startswith('<file name="a">\n') for part in parts)
    assert without_tags(parts) == "".join(text.split())
    assert len(parts) < 3.5 * len(text) / ROOM
    assert not text.startswith("#") or all(part.split("\n")[1].startswith("#") for part in parts)


@pytest.mark.parametrize(("name", "row"), [("a.CSV", "{},{}"), ("a.xlsx", "| {} | {} |")])
def test_each_piece_of_a_table_has_its_header(name, row):
    header, *rows = [row.format("id", "price"), *(row.format(number, number * 7) for number in range(400))]
    pieces = [part.split("\n")[1:-1] for part in parts_of(file(name, "\n".join([header, *rows])))]
    assert (len(pieces) > 2, {piece[0] for piece in pieces}) == (True, {header})
    assert [line for piece in pieces for line in piece[1:]] == rows


def test_a_piece_has_its_headings_and_its_column_names_whatever_is_above_them():
    rows = "".join(f"| shop{number} | {number} |\n" for number in range(150))
    sheets = "\n".join(f"## {year}\n\n| Sales | |\n| --- | --- |\n| Shop | Revenue |\n{rows}" for year in (2023, 2024))
    pieces = parts_of(file("a.xlsx", f"# Book\n\n{sheets}"))
    assert all("| Shop | Revenue |" in piece and "# Book" in piece and "| shop" in piece for piece in pieces)
    for year in ("2023", "2024"):
        assert sum(piece.count("| shop") for piece in pieces if f"## {year}" in piece) == 150
    lines = "".join(f"shop{number},{number}\n" for number in range(150))
    pieces = parts_of(file("a.csv", f"Sales\n\nShop,Revenue\n{lines}\n{lines}"))
    assert all("Sales\n\nShop,Revenue\n" in piece for piece in pieces)
    assert sum(piece.count("shop") for piece in pieces) == 300
    assert "".join(parts_of(file("a.py", "# A comment\n\n" + "x = 1\n" * 400))).count("# A comment") == 1


def test_no_edit_of_a_file_changes_more_than_itself_and_one_parts_worth():
    for seed in range(100):
        chance = random.Random(seed)
        files = [file(f"{seed}/{number}", "x" * chance.randrange(1, 500)) for number in range(20)]
        before = set(parts_of(*files))
        assert set(parts_of(*files[::-1])) == before
        index = chance.randrange(20)
        edited = files[index] = file(files[index].name, "y" * chance.randrange(1, 900))
        assert sum(map(len, set(parts_of(*files)) - before)) <= len(edited.text) + ROOM


def test_a_line_put_into_a_long_file_leaves_the_later_pieces_as_they_were():
    lines = [random_text(number, 60) for number in range(400)]
    before = set(parts_of(file("a", "\n".join(lines))))
    for place in range(0, 400, 10):
        after = parts_of(file("a", "\n".join([*lines[:place], f"New line {place}", *lines[place:]])))
        assert 1 <= len(set(after) - before) <= 3


def test_piped_text_is_cut_without_tags_and_a_part_too_small_for_anything_is_refused():
    assert parts_of(Document(None, "One.\n\nTwo."), room=5) == ["One.", "Two."]
    with pytest.raises(LlamaKVError, match="no room for any of a; raise -c"):
        parts_of(file("a", "x" * 50), room=5)


@pytest.fixture(scope="module")
def saying(tmp_path_factory):
    """Gives a model whose every reply is one word."""
    folder = tmp_path_factory.mktemp("scripted")
    return lambda word: tiny.write_scripted(folder / f"{word}.gguf", [word.encode()])


@pytest.fixture
def prompts(monkeypatch):
    """The messages of each request."""
    seen, plan = [], TurnRunner._plan_for

    def record(runner, writer, turn, fit, sampling):
        seen.append(writer.messages(turn, fit.cut))
        return plan(runner, writer, turn, fit, sampling)

    monkeypatch.setattr(TurnRunner, "_plan_for", record)
    return seen


@pytest.fixture
def relevant(monkeypatch):
    """Lets a test say how relevant the part with each file is. Each part is still asked."""
    by_name, ask = {}, Inquiry._relevance_of

    def relevance_of(inquiry, part):
        ask(inquiry, part)
        return max(by_name.get(each.name, 0.01) for each in part)

    monkeypatch.setattr(Inquiry, "_relevance_of", relevance_of)
    return by_name


def test_a_second_question_on_five_contexts_reuses_nine_tenths_and_three_quarters_after_an_edit(
    saying, relevant, decoded
):
    # A token is a character here, so the questions are about four times as long as under a real tokenizer.
    paths = write_folder(Path("notes"), 40, 5 * 4096 // 40)
    relevant["notes/07.txt"] = 0.9
    arguments = ("-m", saying("Found"), "-c", 4096, "-f", "notes", "--in-parts")
    usage = answer(*arguments, "Who?")["usage"]
    whole = decoded.take()
    assert usage["prompt_tokens"] > whole > 5 * 4096
    second = answer(*arguments, "Where is it?")
    computed = second["usage"]["prompt_tokens"] - reused(second)
    assert computed <= decoded.take() <= 0.1 * whole
    paths[20].write_text(f"{random_text(99, 200)} {paths[20].read_text()}")
    answer(*arguments, "When was it?")
    assert 700 < decoded.take() <= 0.25 * whole


def test_a_model_that_cannot_rewind_reuses_its_parts_too(models, relevant, decoded):
    write_folder(Path("notes"), 3, 500)
    relevant["notes/01.txt"] = 0.9
    arguments = ("-m", models["qwen35"], "-c", 1024, "-f", "notes", "--in-parts")
    answer(*arguments, "Who?")
    whole = decoded.take()
    assert reused(answer(*arguments, "How?")) >= 4 * 500
    assert decoded.take() <= whole - 3 * 500


def test_the_answer_is_made_from_the_relevant_parts_findings_with_their_files(saying, relevant, prompts):
    write_folder(Path("notes"), 4, 500)
    relevant.update({"notes/00.txt": 0.16, "notes/01.txt": 0.14, "notes/03.txt": 0.3})
    result = invoke("-m", saying("Found"), "-c", 1024, "-f", "notes", "--in-parts", "--json", "--system", "S.", "Who?")
    completion = json.loads(result.stdout)
    assert completion["findings"] == [{"files": [f"notes/0{each}.txt"], "text": "Found"} for each in (3, 0)]
    assert "Asked 4 parts; the answer draws on 2, from notes/03.txt, notes/00.txt." in result.stderr
    assert "said of every part that it does not have the answer" in result.stderr
    notes = "".join(f"From notes/0{each}.txt:\nFound\n\n" for each in (3, 0))
    notes += "The most relevant note says: Found\n\n"
    assert [message["content"].rpartition("Answer from")[0] for message in prompts[-1]] == ["", notes]
    assert (len(prompts), {messages[0]["content"] for messages in prompts}) == (4 + 2 + 1, {"S."})
    assert completion["usage"]["completion_tokens"] == len(prompts)
    assert f"of {completion['usage']['prompt_tokens']:,} prompt tokens" in result.stderr


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Who supplies our COFFEE?", ["Our coffee is supplied by Tanaka.", None, None]),
        ("Price of lamps?", [None, "| lamps | price 12 |", None]),
        ("仓库的钥匙在哪里", [None, None, "仓库的钥匙在门口。"]),
        ("Summarise these files.", [None, None, None]),
        ("What is the weather like?", [None, None, None]),
        ("?", [None, None, None]),
    ],
)
def test_a_passage_is_found_only_if_it_shares_the_questions_rarer_words(question, expected):
    texts = [
        "The office is on the hill. Our coffee is supplied by Tanaka. Our tea is not.",
        "What is the plan?\n| desks | price 90 |\n| lamps | price 12 |",
        "今天下雨。仓库的钥匙在门口。",
    ]
    assert closest_passages(texts, question) == expected


def test_a_part_is_asked_with_its_closest_passage_repeated_where_that_fits(saying, prompts):
    fact, filler = "The shed code is 4817.", "Nothing here. " * 30
    write({"notes/a.txt": f"{fact} {filler}", "notes/b.txt": filler})
    write({"notes/c.txt": f"The shed code is {'9' * 380}. Nothing."})
    answer("-m", saying("Yes"), "-c", 1024, "-f", "notes", "--in-parts", "What is the shed code?")
    asked = [messages[-1]["content"] for messages in prompts[:-1]]
    assert [text.count("The shed code is") for text in asked] == [2, 2, 0, 0, 1, 1]
    assert f'</file>\n\nThe text above says: "{fact}"\n\nDoes the text' in asked[0]
    assert asked[1].endswith(f"</file>\n\nContext: {fact}\n\nQuestion: What is the shed code?")


def test_the_tag_with_a_files_name_is_no_passage(saying, prompts):
    write_folder(Path("notes"), 2, 500)
    answer("-m", saying("Yes"), "-c", 1024, "-f", "notes", "--in-parts", "Sum up notes/01.txt")
    assert [messages[-1]["content"].count("<file ") for messages in prompts[:-1]] == [1] * 4


@pytest.mark.parametrize(("second", "notes"), [(0.29, 2), (0.1, 1)])
def test_no_finding_is_repeated_if_it_has_an_equal_or_is_the_only_one(saying, relevant, prompts, second, notes):
    write_folder(Path("notes"), 2, 500)
    relevant.update({"notes/00.txt": 0.3, "notes/01.txt": second})
    answer("-m", saying("Found"), "-c", 1024, "-f", "notes", "--in-parts", "Who?")
    assert prompts[-1][-1]["content"].count("Found") == notes


@pytest.mark.parametrize(("word", "relevance"), [("Yes", 1), ("No", 0), ("Oui", None)])
def test_relevance_is_the_probability_of_a_yes(saying, monkeypatch, word, relevance):
    found, ask = [], Inquiry._relevance_of
    monkeypatch.setattr(Inquiry, "_relevance_of", lambda *given: found.append(ask(*given)) or found[-1])
    write_folder(Path("notes"), 2, 500)
    completion = answer("-m", saying(word), "-c", 1024, "-f", "notes", "--in-parts", "Who?")
    assert (found, len(completion["findings"])) == ([pytest.approx(relevance, abs=0.01)] * 2, 2)


def test_findings_that_outgrow_the_context_are_combined_in_rounds(saying, prompts):
    write_folder(Path("notes"), 16, 200)
    completion = answer("-m", saying("Found"), "-c", 512, "-f", "notes", "--in-parts", "Who?")
    assert (len(completion["findings"]), text_of(completion)) == (16, "Found")
    assert 1 <= prompts[-1][-1]["content"].count("From notes/") <= 3


def test_a_conversation_goes_on_in_parts_with_its_saved_files(saying, prompts):
    paths = write_folder(Path("notes"), 2, 500)
    answer("-m", saying("Found"), "-c", 1024, "-f", "notes", "--in-parts", "Who?")
    paths[0].unlink()
    paths[1].write_text("Edited " * 70)
    prompts.clear()
    assert len(answer("--continue", "And where?")["findings"]) == 2
    assert "Edited" in prompts[2][0]["content"]
    assert [message["content"] for message in prompts[-1][:2]] == ["Who?", "Found"]
    assert [(turn.user, turn.parts, len(turn.documents)) for turn in latest().turns] == [
        ("Who?", 2, 2),
        ("And where?", 2, 1),
    ]
    assert "too many for a context of 1,024" in invoke("--continue", "--no-in-parts", "So?").stderr
    assert "findings" not in answer("--continue", "-c", 4096, "So?")
    assert latest().turns[-1].parts is None


def test_deleting_the_conversation_removes_its_parts_and_no_save_stores_none(saying, cache_dir):
    write_folder(Path("notes"), 2, 500)
    arguments = ("-m", saying("Found"), "-c", 1024, "-f", "notes", "--in-parts", "Who?")
    answer(*arguments, "--no-save")
    assert CacheDirectory().ls() == []
    answer(*arguments)
    assert CacheDirectory().ls()
    assert CliRunner().invoke(main, ["conversations", "delete", ConversationFolder().latest()]).exit_code == 0
    assert CacheDirectory().ls() == []


def test_deleting_a_conversation_removes_text_that_a_refused_chat_had_extracted(saying):
    write({"page.html": f"<p>The vault opens at nine. {random_text(0, 900)}</p>"})
    arguments = ("-m", saying("Found"), "-f", "page.html", "Who?")
    assert invoke(*arguments, "-c", 512).exit_code == 1
    answer(*arguments, "-c", 2048)
    assert CliRunner().invoke(main, ["conversations", "delete", ConversationFolder().latest()]).exit_code == 0
    assert not CacheDirectory().forget("The vault opens", dry_run=True).entries


@pytest.mark.parametrize(("event", "status", "words"), [("ctrl-c", 130, "Stopped before"), ("forget", 1, "has run")])
def test_ctrl_c_and_forget_end_the_asking(saying, monkeypatch, event, status, words):
    write({"notes/a.txt": "x" * 500, "notes/b.txt": "the vault opens at nine " * 20})

    def relevance_of(inquiry, part):
        if event == "ctrl-c":
            raise KeyboardInterrupt
        CacheDirectory().forget("the vault opens")
        return 0.0

    monkeypatch.setattr(Inquiry, "_relevance_of", relevance_of)
    result = invoke("-m", saying("Found"), "-c", 1024, "-f", "notes", "--in-parts", "Who?")
    assert (result.exit_code, words in result.stderr, latest().turns[0].user) == (status, True, "Who?")
    assert ("vault" in latest().turns[0].text) == (event == "ctrl-c")


def test_a_long_question_gets_smaller_parts_and_one_that_leaves_no_room_is_refused(saying):
    write_folder(Path("notes"), 2, 600)
    arguments = ("-m", saying("Found"), "-c", 1024, "-f", "notes", "--in-parts")
    assert len(answer(*arguments, "x" * 200)["findings"]) > 2
    assert "leave too little of a context of 1,024 tokens" in invoke(*arguments, "x" * 600).stderr
    assert "give a PROMPT" in invoke(*arguments).stderr
