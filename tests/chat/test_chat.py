"""`llamakv chat` with a prompt, and the chat's logic, on real models."""

import base64
import json
import shutil
import signal
import threading
from contextlib import closing, nullcontext
from pathlib import Path

import llama_cpp
import pytest
from click.testing import CliRunner
from llama_cpp.llama_chat_format import MTMDChatHandler

from llamakv.chat.chat import Chat
from llamakv.chat.display import Display
from llamakv.chat.prompts import user_message
from llamakv.cli.main import main
from llamakv.conversations.conversation import Document, Turn
from llamakv.conversations.folder import ConversationFolder, Transcript
from llamakv.documents.text import printable
from llamakv.prompt import render
from llamakv.request import Text
from llamakv.settings import ModelSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.support import cached, chat_messages, plain, random_text, run_cli

# ChatML around a message and the opening of the reply, at a token for each byte.
TURN_OVERHEAD = len("<user\n>\n<assistant\n")
THINKING_TEMPLATE = tiny.CHATML_TEMPLATE.replace(
    "{{ message['content'] }}", "{{ message['content'].split('</think>')[-1] }}"
).replace("assistant\\n", "assistant\\n<think>")


def refusing(condition):
    check = f"{{% for m in messages %}}{{% if {condition} %}}{{{{ raise_exception('No') }}}}{{% endif %}}{{% endfor %}}"
    return check + tiny.CHATML_TEMPLATE


def invoke(*arguments, stdin=""):
    defaults = ["-t", "1", "-n", "8", "--temp", "0"]
    return CliRunner().invoke(main, ["chat", *defaults, *map(str, arguments)], input=stdin, catch_exceptions=False)


def answer(*arguments, stdin=""):
    result = invoke("--json", *arguments, stdin=stdin)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def text_of(completion):
    return completion["choices"][0]["message"]["content"]


def reused(completion):
    return completion["usage"]["prompt_tokens_details"]["cached_tokens"]


def latest():
    folder = ConversationFolder()
    return folder.read(folder.latest())


def open_chat(llm, name="talk", context_tokens=None, **sampling):
    transcript = Transcript(ConversationFolder(), name)
    transcript.conversation.model = ModelSettings(context_tokens=context_tokens)
    return Chat(model_of(llm), transcript, {"max_tokens": 8, "temperature": 0} | sampling, Display())


def recording(function, calls):
    def record(*arguments):
        calls.append(arguments)
        return function(*arguments)

    return record


def pause(chat):
    with chat.preparing() as thread:
        thread.join()


def write_image(path, rgb):
    path.write_bytes(base64.b64decode(tiny.image_uri(rgb).partition(",")[2]))
    return path


def test_only_the_answer_goes_to_stdout_and_it_is_the_plain_models(models):
    result = invoke("-m", models["dense"], "--system", "Be brief.", "Why?", stdin="\n  A report.\r\n\r\n")
    messages = chat_messages("Be brief.", "  A report.\n\nWhy?")
    with closing(plain(models["dense"], flash_attn=True)) as llm:
        expected = llm.create_chat_completion(messages, max_tokens=8, temperature=0)
    assert result.stdout == printable(text_of(expected)) + "\n"
    assert result.stderr.startswith(f"Reused 0 of {expected['usage']['prompt_tokens']} prompt tokens; first token in")
    assert result.stderr.count("\n") == 1

    completion = answer("-m", models["dense"], "--system", "Be brief.", "Why?", stdin="  A report.")
    assert completion.keys() == expected.keys()
    assert completion["choices"] == expected["choices"]
    assert completion["usage"].items() >= expected["usage"].items()


def test_a_piped_report_is_reused_for_another_question(models):
    report = random_text(1, 600)
    invoke("-m", models["dense"], "What?", stdin=report)
    assert "(608 from disk)" in invoke("-m", models["dense"], "How?", stdin=report + "\n").stderr


def test_a_second_process_reuses_a_long_system_prompt(request, models, long_mode, tmp_path):
    model = request.getfixturevalue("smol") if long_mode else models["dense"]
    rules = tmp_path / "rules.txt"
    rules.write_text(" ".join(f"Rule {n}: the shop on street {n} closes early on Sundays." for n in range(25)))
    arguments = ("chat", "-m", model, "-t", 1, "-c", 2048, "-n", 4, "--json", "--system-file", rules)
    first, second = (json.loads(run_cli(*arguments, question).stdout) for question in ("Hello?", "When is it shut?"))
    assert reused(first) == 0
    assert second["usage"]["prompt_tokens"] > 380
    assert reused(second) >= 0.95 * second["usage"]["prompt_tokens"]


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_continue_remembers_the_model_and_system_prompt_and_decodes_only_the_new_turn(models, family, decoded):
    first = answer("-m", models[family], "-c", 512, "-ctk", "q8_0", "--system", random_text(1, 200), "One?")
    decoded.take()
    second = answer("--continue", "Two?")
    assert second["model"] == first["model"]
    # The first reply's last token was sampled but never decoded, and the same goes for the second's.
    assert decoded.take() == len("x>\n") + TURN_OVERHEAD + len("Two?") + second["usage"]["completion_tokens"] - 1
    assert [turn.assistant for turn in latest().turns] == [text_of(first), text_of(second)]


def test_flags_override_what_is_remembered(models, adapters, monkeypatch, tmp_path):
    monkeypatch.chdir(Path(adapters["a"]).parent)
    answer("-m", models["dense"], "-c", 512, "-ctk", "q8_0", "--lora", "a.gguf", "--system", "Old.", "One?")
    monkeypatch.chdir(tmp_path)
    answer("--continue", "-ctk", "f16", "--system", "New.", "Two?")
    model = latest().model
    assert (latest().system, model.key_type, model.context_tokens) == ("New.", "f16", 512)
    assert model.adapters == {adapters["a"]: 1.0}
    assert answer("--continue", "-m", models["swa"], "--system", "", "Three?")["model"] == str(models["swa"])
    assert (latest().system, latest().model.adapters, len(latest().turns)) == (None, {}, 3)


def test_no_save_reads_a_conversation_and_writes_nothing(models, own_directories):
    answer("-m", models["dense"], "--no-save", "One?")
    assert not (own_directories / "data").exists()
    first = answer("-m", models["dense"], "One?")
    assert reused(answer("--continue", "--no-save", "Two?")) > first["usage"]["prompt_tokens"]
    assert len(latest().turns) == 1


def test_a_prompt_over_the_context_decodes_and_changes_nothing(models, decoded):
    answer("-m", models["dense"], "-c", 256, "--conversation", "talk", "One?")
    file = ConversationFolder().file_of("talk")
    before = file.read_bytes()
    decoded.take()
    result = invoke("--continue", "--system", "New.", "Two?", stdin=random_text(1, 300))
    assert (result.exit_code, result.stdout, decoded.take(), file.read_bytes()) == (1, "", 0, before)
    assert result.stderr == (
        "Error: with what is attached, the prompt has 339 tokens, 84 too many for a context of 256; "
        "-c 768 would hold it. `chat --in-parts` asks about one part at a time\n"
    )


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["-m", "gone.gguf", "Hi"], "", "does not exist"),
        (["-m", "empty", "Hi"], "", "not a GGUF"),
        (["--ram", "lots", "Hi"], "", "not a size"),
        ([], " \n", "nothing to ask"),
        (["Hi"], b"\x89PNG\0", "standard input, line 1: not text, since it holds NUL"),
        (["\udcff"], "", "not valid UTF-8"),
        (["--system-file", "empty", "Hi"], "", "is empty"),
        (["--continue", "Hi"], "", "no conversation"),
        (["--continue", "--conversation", "a", "Hi"], "", "give one of them"),
        (["--conversation", "../a", "Hi"], "", "cannot name"),
        (["--conversation", "", "Hi"], "", "cannot name"),
        (["--image", "empty", "Hi"], "", "--mmproj"),
        (["--grammar-file", "rule", "Hi"], "", "grammar"),
        (["-n", "0", "Hi"], "", "-n 0"),
        (["--temp", "nan", "Hi"], "", "no finite number"),
    ],
)
def test_bad_input_is_one_line(models, tmp_path, monkeypatch, arguments, stdin, words):
    monkeypatch.chdir(tmp_path)
    Path("empty").touch()
    Path("rule").write_text("root ::= (")
    result = invoke("-m", models["dense"], *arguments, stdin=stdin)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert words in result.stderr
    assert ConversationFolder().names() == []


def test_a_data_directory_that_cannot_be_written_is_named_before_decoding(models, own_directories, decoded):
    (own_directories / "data").touch()
    result = invoke("-m", models["dense"], "Hi")
    assert (result.exit_code, decoded.take()) == (1, 0)
    assert "--no-save" in result.stderr


def test_cache_results_replays_without_decoding(models, decoded):
    first = invoke("-m", models["dense"], "--cache-results", "Hi")
    decoded.take()
    second = invoke("-m", models["dense"], "--cache-results", "Hi")
    assert (second.stdout, decoded.take()) == (first.stdout, 0)
    assert "a replayed result" in second.stderr


def test_unseeded_chats_differ_and_seeded_ones_repeat(models):
    def sample(*arguments):
        return text_of(answer("-m", models["dense"], "--temp", 2, "-n", 30, *arguments, "Hi"))

    assert sample() != sample()
    assert sample("--seed", 3) == sample("--seed", 3)


def test_control_characters_are_spelled_out(capsys):
    Display().piece(Text("a\x1b]0;title\x07\r\x9bb\n"))
    assert capsys.readouterr().out == "a\\x1b]0;title\\x07\\x0d\\x9bb\n"


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_many_turns_in_a_small_context_mostly_hit(models, family, long_mode, capsys):
    # Either way, the history is cut at least three times.
    count, context_tokens = (60, 1024) if long_mode else (22, 512)
    with closing(cached(models[family], {"n_ctx": context_tokens})) as llm:
        chat = open_chat(llm, max_tokens=24 if long_mode else 8)
        chat.set_system(random_text(0, 100))
        for number in range(count):
            chat.ask(random_text(number, 15 + number % 20))
    assert chat.counters.cached_tokens >= 0.75 * chat.counters.prompt_tokens
    turns = latest().turns
    assert [turn.user for turn in turns] == [random_text(number, 15 + number % 20) for number in range(count)]
    assert all(turn.assistant for turn in turns)
    assert capsys.readouterr().err.count("no longer sees") == len({turn.dropped_turns for turn in turns} - {0}) > 2


def test_a_turn_renders_its_prompt_once_unless_it_attaches_files_or_makes_a_cut(models, monkeypatch):
    rendered = []
    monkeypatch.setattr(render, "_render_chat", recording(render._render_chat, rendered))

    def renders_of(text, **attached):
        rendered.clear()
        chat.ask(text, **attached)
        return len(rendered)

    with closing(cached(models["dense"])) as llm:
        chat = open_chat(llm, context_tokens=1024)
        assert [renders_of("One?"), renders_of("Two?")] == [1, 1]
        assert [renders_of("Three?", documents=[Document("a.txt", "Text")]), renders_of("Four?")] == [2, 1]
        while not latest().turns[-1].dropped_turns:
            count = renders_of(random_text(len(latest().turns), 150))
            assert (count > 1) == bool(latest().turns[-1].dropped_turns)
        assert renders_of("After the cut?") == 1


@pytest.mark.parametrize(("spare_tokens", "cut"), [(8, 0), (7, 1)])
def test_the_history_is_cut_as_soon_as_the_reply_might_not_fit(models, spare_tokens, cut):
    with closing(cached(models["dense"])) as llm:
        chat = open_chat(llm, max_tokens=8)
        chat.transcript.put(Turn("x" * 500, "y", "stop", context_tokens=1024))
        history = 500 + len("y>\n") + TURN_OVERHEAD
        stats = chat.ask("z" * (1024 - spare_tokens - history - TURN_OVERHEAD)).stats
    assert (latest().turns[-1].dropped_turns, stats.prompt_tokens) == (cut, 1024 - spare_tokens - cut * history)


def test_a_reply_that_is_stopped_prints_as_json_with_the_text_so_far(models, monkeypatch, capsys):
    with closing(cached(models["dense"])) as llm:
        chat = open_chat(llm)
        chat.display = Display(as_json=True)
        monkeypatch.setattr(chat.display, "piece", lambda piece: signal.raise_signal(signal.SIGINT))
        reply = chat.ask("Hi")
    completion = json.loads(capsys.readouterr().out)
    assert (completion["choices"][0]["finish_reason"], latest().turns[0].ending) == (None, "interrupted")
    assert text_of(completion) == latest().turns[0].assistant == reply.text != ""
    assert completion["usage"]["prompt_tokens"] == len("Hi") + TURN_OVERHEAD


def test_the_cut_is_the_same_after_continue_and_goes_with_a_larger_context(models, decoded):
    answer("-m", models["dense"], "-c", 512, "--system", "Be brief.", "Hi")
    while not latest().turns[-1].dropped_turns:
        answer("--continue", random_text(len(latest().turns), 60))
    cut = latest().turns[-1].dropped_turns
    result = invoke("--continue", "--json", "Next?")
    completion = json.loads(result.stdout)
    assert f"no longer sees the oldest {cut} of" in result.stderr
    assert latest().turns[-1].dropped_turns == cut
    assert completion["usage"]["prompt_tokens"] - reused(completion) == len("x>\nNext?") + TURN_OVERHEAD
    assert answer("--continue", "-c", 1024, "More?")["usage"]["prompt_tokens"] > 512


def test_a_long_message_takes_the_room_of_all_history_but_not_the_system_prompts(models):
    with closing(cached(models["dense"])) as llm:
        chat = open_chat(llm)
        chat.set_system("Be brief.")
        chat.ask(random_text(1, 700))
        assert chat.ask("A follow-up?").stats.cached_tokens > 700
        stats = chat.ask(random_text(2, 980)).stats
    assert stats.prompt_tokens == len("<system\nBe brief.>\n") + 980 + TURN_OVERHEAD


@pytest.mark.parametrize("family", ["dense", "qwen35"])
def test_after_a_pause_only_the_new_message_is_decoded_although_thinking_is_stripped(tmp_path, family, decoded):
    with closing(cached(tiny.write_model(tmp_path / "thinks.gguf", family, chat_template=THINKING_TEMPLATE))) as llm:
        chat = open_chat(llm, max_tokens=100)
        chat.transcript.put(Turn("Zero?", "Long thoughts</think>Nothing.", "stop"))
        chat.ask("One?")
        hurried = chat.ask("Two?").stats
        assert hurried.prompt_tokens - hurried.cached_tokens > len("Two?>\n<assistant\n<think>")
        pause(chat)
        decoded.take()
        stats = chat.ask("Three?").stats
    assert decoded.take() - (stats.completion_tokens - 1) == len("Three?>\n<assistant\n<think>")


def test_preparing_gives_way_and_keeps_what_it_did(models, monkeypatch):
    with closing(cached(models["dense"])) as llm:
        chat = open_chat(llm)
        chat.set_system(random_text(1, 800))
        decode, has_begun, may_go_on = llama_cpp.llama_cpp.llama_decode, threading.Event(), threading.Event()

        def decode_when_allowed(*arguments):
            has_begun.set()
            assert may_go_on.wait(30)
            return decode(*arguments)

        monkeypatch.setattr(llama_cpp.llama_cpp, "llama_decode", decode_when_allowed)
        with chat.preparing() as following:
            assert has_begun.wait(30)
        may_go_on.set()
        following.join()
        assert 0 < chat.ask("Hi").stats.cached_tokens == chat.prepared_tokens < 800


def test_a_retry_with_a_seed_samples_anew_and_a_stopped_one_keeps_the_reply(models, monkeypatch):
    with closing(cached(models["dense"])) as llm:
        chat = open_chat(llm, max_tokens=30, temperature=2, seed=1)
        first, second = chat.ask("Hi").text, chat.retry().text
        assert first != second
        interrupting = nullcontext(lambda *progress: signal.raise_signal(signal.SIGINT))
        monkeypatch.setattr(chat.display, "progress", lambda: interrupting)
        assert chat.retry().ending == "interrupted"
        assert [turn.assistant for turn in latest().turns] == [second]


@pytest.mark.parametrize(
    "template",
    [
        refusing("m.role == 'system'"),
        tiny.CHATML_TEMPLATE.replace("in messages", "in messages if message.role != 'system'"),
    ],
    ids=["refused", "dropped"],
)
def test_a_template_without_a_system_role_gets_the_system_prompt_in_the_first_message(tmp_path, template):
    model = tiny.write_model(tmp_path / "model.gguf", chat_template=template)
    folded = answer("-m", model, "--system", "Be brief.", "Why?")
    same = answer("-m", model, "Be brief.\n\nWhy?")
    assert reused(same) == same["usage"]["prompt_tokens"] - 1 == folded["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize("template", [None, refusing("not m.content")])
def test_a_turn_with_an_empty_reply_is_kept_under_any_template(tmp_path, template):
    with closing(cached(tiny.write_model(tmp_path / "model.gguf", chat_template=template))) as llm:
        chat = open_chat(llm)
        chat.transcript.put(Turn(random_text(1, 100), "", "stop"))
        chat.transcript.put(Turn(random_text(2, 300), "", "interrupted"))
        pause(chat)
        assert chat.ask("Hi").stats.prompt_tokens // 100 == 1


def test_a_template_that_refuses_everything_is_one_line(tmp_path):
    result = invoke("-m", tiny.write_model(tmp_path / "model.gguf", chat_template=refusing("true")), "Hi")
    assert (result.exit_code, result.stderr) == (
        1,
        "Error: the model's chat template cannot render these messages: No\n",
    )


@pytest.mark.parametrize("kind", ["plain", "mrope"])
def test_an_image_is_reused_and_outlives_its_file(tmp_path, kind):
    model, projector = tiny.write_vision(tmp_path, kind)
    red, blue = write_image(tmp_path / "red.png", (255, 0, 0)), write_image(tmp_path / "blue.png", (0, 0, 255))
    flags = ("-m", model, "--mmproj", projector, "--image")
    first, other = answer(*flags, red, "What?"), answer(*flags, blue, "What?")
    again = answer(*flags, red, "How?")
    assert reused(other) < reused(again) == first["usage"]["prompt_tokens"] - len("What?>\n<assistant\n")
    red.unlink()
    assert reused(answer("--continue", "Why?")) > again["usage"]["prompt_tokens"]


def test_a_projector_adds_nothing_to_stderr(tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    image = write_image(tmp_path / "red.png", (255, 0, 0))
    result = run_cli("chat", "-m", model, "--mmproj", projector, "--image", image, "-t", 1, "-n", 4, "What?")
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["Reused"]


def test_bad_images_and_long_prompts_with_a_projector_are_one_line(tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    (tmp_path / "text.png").write_text("This is no picture at all.")
    cases = {
        "cannot read the image": ["--image", tmp_path / "gone.png", "Hi"],
        "cannot be decoded": ["--image", tmp_path / "text.png", "Hi"],
        "raise -c": ["-c", 256, "--image", write_image(tmp_path / "red.png", (255, 0, 0)), random_text(1, 300)],
    }
    for words, arguments in cases.items():
        result = invoke("-m", model, "--mmproj", projector, *arguments)
        assert (result.exit_code, result.stderr.count("\n"), words in result.stderr) == (1, 1, True), result.stderr
    assert ConversationFolder().names() == []


def test_a_version_1_conversation_goes_on(tmp_path):
    folder = ConversationFolder()
    folder.path.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "conversation-v1.json", folder.file_of("old"))
    before = folder.read("old")
    model, projector = tiny.write_vision(tmp_path)
    assert "vision.gguf, which is gone; give -m" in invoke("--continue", "Hi").stderr
    completion = answer("--continue", "-m", model, "--mmproj", projector, "Hi")
    messages = [
        {"role": "system", "content": "Answer briefly."},
        user_message("What colour is this?", [tiny.image_uri((255, 0, 0))]),
        {"role": "assistant", "content": "Red."},
        user_message("Say it in French\nand in 日本語."),
        {"role": "assistant", "content": "Rouge, 赤"},
        user_message("Hi"),
    ]
    with closing(plain(model, chat_handler=MTMDChatHandler(str(projector), verbose=False), flash_attn=True)) as llm:
        expected = llm.create_chat_completion(messages, max_tokens=8, temperature=0)
    assert completion["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    assert folder.read("old").turns[:3] == before.turns
