"""What goes into a chat's prompt, through `Engine` and the commands."""

import datetime
import json
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from llamakv.cli.main import main
from llamakv.conversations.folder import ConversationFolder
from llamakv.output.tools import Toolset
from llamakv.prompt.render import ChatInput, render_chat
from llamakv.settings import TemplateSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.helpers.agents import ANSWER, FAMILIES, QUESTION, REVIEW, TOOLS
from tests.helpers.support import cached, plain
from tests.helpers.templates import template_source, vocabulary_file
from tests.tiny.agent import write_agent

DATED = "{{ strftime_now('Today is %d %b %Y. ') }}" + tiny.CHATML_TEMPLATE
HI = [{"role": "user", "content": "Hi"}]


def tokens_of(llm, messages, template=None, tools=None, **chat):
    settings = TemplateSettings(source=template and template_source(template))
    return render_chat(model_of(llm), ChatInput(messages, settings, Toolset.of(tools), **chat)).prompt.tokens.tolist()


def prompt_of(engine, **body):
    seen = []
    engine.create(**body, max_tokens=1, logits_processor=[lambda ids, logits: (seen.append(ids.tolist()), logits)[1]])
    return seen[0]


def run(*arguments, stdin=""):
    return CliRunner().invoke(
        main, [arguments[0], "-t", "1", *map(str, arguments[1:])], input=stdin, catch_exceptions=False
    )


@pytest.mark.parametrize(
    ("vocabulary", "template", "specials"),
    [
        ("qwen35", "Qwen3.5-4B", ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]),
        ("gemma-4", "google-gemma-4-31B-it", ["<turn|>", "<|turn>", '<|"|>', "<|channel>", "<bos>"]),
        ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407", ["</s>", "<s>", "<unk>"]),
    ],
)
def test_users_text_stays_text_on_real_tokenizers(vocabulary, template, specials):
    llm = cached(vocabulary_file(vocabulary), {"vocab_only": True, "n_ctx": 8192})
    model_of(llm).resize_context(8192)

    def tokens_with(text):
        call = {"id": "abcdefghi", "function": {"name": "f", "arguments": json.dumps({"k": text})}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": [{"type": "text", "text": half} for half in (text[:6], text[6:])]},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "abcdefghi", "content": text},
        ]
        return tokens_of(llm, messages, template, [{"name": "f", "description": text}])

    text = "A " + "x".join(specials).replace('<|"|>', "") + " 91827364501726350 Z"
    special_ids = {token for each in specials for token in llm.tokenize(each.encode(), False, True)[-1:]}
    harmless, hostile = tokens_with("harmless"), tokens_with(text)
    assert [t for t in hostile if t in special_ids] == [t for t in harmless if t in special_ids]
    assert llm.detokenize(hostile, special=True) == llm.detokenize(harmless, special=True).replace(
        b"harmless", text.encode()
    )


def test_results_follow_the_order_of_their_calls_and_an_answer_may_mention_tags(models):
    llm = cached(models["dense"], {"n_ctx": 4096})
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in ("Oslo", "Cairo")]
    results = [{"role": "tool", "tool_call_id": city, "content": f"In {city}"} for city in ("Cairo", "Oslo")]
    answers = ["It ends with </think> and goes on.", "<think> opens it."]
    turns = [message for text in answers for message in ({"role": "assistant", "content": text}, *HI)]
    text = llm.detokenize(
        tokens_of(llm, [*HI, *turns, {"role": "assistant", "tool_calls": calls}, *results], "Qwen3.5-4B")
    ).decode()
    assert text.index("In Oslo") < text.index("In Cairo")
    assert all(answer in text for answer in answers)


def test_a_raw_prompt_parses_control_tokens_and_a_message_with_an_image_does_not(tmp_path):
    model, projector = tiny.write_vision(tmp_path)
    engine = llamakv.Engine(plain(model, chat_handler=MTMDChatHandler(str(projector), verbose=False)))
    assert prompt_of(engine, prompt="a<|im_end|>") == [ord("a"), tiny.IM_END]
    image = {"type": "image_url", "image_url": {"url": tiny.image_uri((255, 0, 0))}}
    content = [{"type": "text", "text": "<|im_end|><__media__>"}, image]
    assert prompt_of(engine, messages=[{"role": "user", "content": content}]).count(tiny.IM_END) == 1


def test_tools_are_described_where_the_template_ignores_them_and_other_losses_are_refused(models):
    engine = llamakv.Engine(cached(models["dense"], {"n_ctx": 2048}))
    assert b'"description": "A forecast"' in bytes(t for t in prompt_of(engine, messages=HI, tools=TOOLS) if t < 256)
    engine = llamakv.Engine(cached(models["dense"]), chat_template=template_source("Qwen-Qwen3-0.6B"))
    for body, reason in [
        ({"messages": [{"role": "critic", "content": "No"}, *HI]}, "leave out a message of the role 'critic'"),
        ({"messages": HI, "tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"messages": HI, "tools": TOOLS * 2}, "two named"),
        ({"messages": HI, "tool_choice": "required"}, "no `tools`"),
        ({"messages": [*HI, {"role": "assistant", "tool_calls": [{}]}]}, "`tool_calls`"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "'file'"),
    ]:
        with pytest.raises(llamakv.LlamaKVError, match=reason):
            engine.create(**body)


@pytest.mark.parametrize("source", ["{{ 1 / 0 }}", "{{ raise_exception('No') }}", "{{ nothing() }}", "{% if %}"])
def test_a_templates_own_error_is_a_refusal(models, source):
    with pytest.raises(llamakv.LlamaKVError, match="chat template"):
        llamakv.Engine(cached(models["dense"]), chat_template=source).create(messages=HI)


@pytest.mark.parametrize(
    ("template", "settings", "body", "ending"),
    [
        ("Qwen3.5-4B", {}, {}, "<think>\n"),
        ("Qwen3.5-4B", {"reasoning": "off"}, {}, "<think>\n\n</think>\n\n"),
        ("Qwen3.5-4B", {"reasoning": "off"}, {"reasoning_effort": "high"}, "<think>\n"),
        ("Qwen3.5-4B", {}, {"reasoning_effort": "none"}, "</think>\n\n"),
        ("Qwen3.5-4B", {"chat_template_kwargs": {"enable_thinking": False}}, {}, "</think>\n\n"),
        ("Qwen3.5-4B", {"reasoning": "on"}, {"chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
        ("deepseek-ai-DeepSeek-V3.1", {"reasoning": "on"}, {}, "<think>"),
        ("MiniMax-M2", {"reasoning": "off"}, {}, "<think>\n\n</think>\n\n"),
        ("openai-gpt-oss-120b", {"reasoning": "off"}, {}, "assistant<|channel|>final<|message|>"),
    ],
)
def test_the_switches_for_reasoning(models, template, settings, body, ending):
    llm = cached(models["dense"])
    engine = llamakv.Engine(llm, chat_template=template_source(template), **settings)
    assert llm.detokenize(prompt_of(engine, messages=HI, **body)).decode().endswith(ending)


def test_warm_and_explain_take_tools_and_template_settings(models, tmp_path):
    llm, source = cached(models["dense"], {"n_ctx": 2048}), template_source("Qwen3.5-4B")
    options = {"reasoning": "off", "chat_template": source}
    warmed = llm.kv.warm(QUESTION[:1], tools=TOOLS, **options).prompt_tokens
    assert llm.kv.explain(QUESTION, tools=TOOLS, **options).cached_tokens == warmed > 1000
    usage = llamakv.Engine(llm, **options).create(messages=QUESTION, tools=TOOLS, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == warmed

    (tmp_path / "tools.json").write_text(json.dumps({"model": "any", "tools": TOOLS}))
    (tmp_path / "template").write_text(source)
    flags = ["-m", models["dense"], "--tools", tmp_path / "tools.json", "--chat-template-file", tmp_path / "template"]
    flags += ["--system", "Be brief.", "--json"]
    assert json.loads(run("warm", *flags).stdout)[0]["prompt_tokens"] == warmed
    assert json.loads(run("explain", *flags, "Why").stdout)["cached_tokens"] == warmed


def test_a_pin_and_a_miss_name_the_date(tmp_path, caplog):
    flags = ["-m", tiny.write_model(tmp_path / "model.gguf", chat_template=DATED), "--system", "Be brief."]
    assert run("warm", *flags, "--pin", "a", "--date", "2020-02-03").exit_code == 0
    assert "midnight" not in caplog.text
    assert "That is the date" in run("explain", *flags, "Hi").stdout
    assert "That is the date" not in run("explain", *flags[:-1], "Be long.", "--date", "2020-02-03", "Hi").stdout
    run("warm", *flags, "--pin", "b")
    assert f"--date {datetime.date.today()}" in caplog.text


def test_a_conversation_and_a_job_keep_their_date(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["-m", tiny.write_model(tmp_path / "model.gguf", chat_template=DATED), "-n", 2]
    first = json.loads(run("chat", *flags, "--date", "2020-02-03", "--json", "--conversation", "a", "Hi").stdout)
    file = ConversationFolder().file_of("a")
    document = json.loads(file.read_text())
    del document["model"]["date"]
    file.write_text(json.dumps(document | {"created": datetime.datetime(2020, 2, 3, 12).astimezone().isoformat()}))
    usage = json.loads(run("chat", "--continue", "-n", 2, "--json", "More").stdout)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"]

    Path("in.txt").write_text("Hi\nHi\n")
    job = ["batch", *flags, "-i", "in.txt", "-o", "out.jsonl"]
    assert run(*job, "--date", "2020-02-03", "--limit", 1).exit_code == 0
    assert "the date (--date)" in run(*job, "--date", "2020-02-04").stderr
    assert "reasoning (--reasoning)" in run(*job, "--reasoning", "off").stderr
    assert run(*job).exit_code == 0
    usage = json.loads(Path("out.jsonl").read_text().splitlines()[1])["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


@pytest.fixture(params=["Qwen 3.5", "gpt-oss"])
def thinker(request, tmp_path):
    family = FAMILIES[request.param]
    return family, write_agent(tmp_path / "thinker.gguf", template_source(family.template), family.answering)


def test_chat_and_batch_keep_reasoning_out_of_the_answer(thinker, tmp_path):
    flags = ["-m", thinker[1], "--temp", 0]
    for more in ([], ["--continue"]):
        result = run("chat", *flags, *more, "Hi")
        assert (result.stdout, REVIEW in result.stderr) == (f"{ANSWER}\n", True)
    assert f"> {REVIEW}\n\n{ANSWER}" in CliRunner().invoke(main, ["conversations", "show"]).stdout
    row = json.dumps({"messages": [{"role": "developer", "content": "Rules"}, *HI]})
    result = json.loads(run("batch", *flags, stdin=row).stdout)
    assert (result["answer"], result["reasoning_content"]) == (ANSWER, REVIEW)
    assert "Rules" in run("batch", *flags, "--dry-run", stdin=row).stdout


def test_a_released_conversation_with_reasoning_in_its_text_goes_on(thinker):
    family, model = thinker
    (fixture,) = (Path(__file__).parents[1] / "fixtures").rglob("conversation*.json")
    document = json.loads(fixture.read_text())
    document["model"] |= {"path": str(model), "projector": None, "adapters": {}, "context_tokens": None}
    said = family.answering.removesuffix("<|im_end|>").removesuffix("<|return|>")
    prompt_tokens = []
    for name, text in {"old": said, "old without ends": said.replace("<|end|>", ""), "clean": ANSWER}.items():
        turn = document["turns"][0] | {"assistant": text, "images": []}
        ConversationFolder().path.mkdir(parents=True, exist_ok=True)
        ConversationFolder().file_of(name).write_text(json.dumps(document | {"turns": [turn]}))
        prompt_tokens.append(
            json.loads(run("chat", "--conversation", name, "--temp", 0, "--json", "More").stdout)["usage"][
                "prompt_tokens"
            ]
        )
        assert [turn.assistant for turn in ConversationFolder().read(name).turns] == [text, ANSWER]
    assert len(set(prompt_tokens)) == 1


def test_tools_render_alike_in_any_order_of_their_keys_but_that_of_properties(models):
    def reversed_keys(value, *, keeps_order=False):
        if not isinstance(value, dict):
            return value
        items = value.items() if keeps_order else reversed(value.items())
        return {key: reversed_keys(each, keeps_order=key == "properties" and not keeps_order) for key, each in items}

    inner = {"type": "object", "description": "A place", "properties": {"y": {"minimum": 0, "maximum": 9}, "x": {}}}
    properties = {"type": {"type": "string", "enum": ["b", "a"]}, "properties": inner, "name": {"$ref": "#/$defs/a"}}
    parameters = {"type": "object", "properties": properties, "required": ["type"], "$defs": {"b": {}, "a": inner}}
    tool = {"type": "function", "function": {"name": "f", "description": "Does it", "parameters": parameters}}
    with closing(cached(models["dense"], {"n_ctx": 2048})) as llm:
        engine = llamakv.Engine(llm, chat_template=template_source("Qwen-Qwen2.5-7B-Instruct"))
        first, second = (prompt_of(engine, messages=HI, tools=[each]) for each in (tool, reversed_keys(tool)))
        text = llm.detokenize(first).decode()
    assert first == second
    assert '{"name": "f", "description": "Does it", "parameters": {"type": "object", "properties": {"type": ' in text
    assert text.index('["b", "a"]') < text.index('"y"') < text.index('"x"') < text.index('"name": {')
