"""A model runs as its GGUF says and as llama.cpp's tools run it: BOS, the chat template, YaRN and suppressed tokens."""

import json
from contextlib import closing

import gguf
import llama_cpp
import pytest
from llama_cpp.llama_chat_format import MTMDChatHandler

import llamakv
from llamakv.llamacpp.metadata import yarn_arguments
from llamakv.loader import load_model
from llamakv.settings import CacheSettings, ModelSettings, TemplateSettings
from llamakv.wrapper.llama import model_of
from tests import tiny
from tests.cache.test_commands import cli
from tests.helpers.serving import serving
from tests.helpers.support import LogitSpy, cached, chat_messages, first_logits, gap, plain, random_text, random_tokens
from tests.helpers.templates import template_source, vocabulary_file
from tests.prompt.test_messages import HI, prompt_of, tokens_of

BOS = 259  # The first of a tiny model's `markers`.
CHATML_HI = [tiny.IM_START, *b"user\nHi", tiny.IM_END, *b"\n", tiny.IM_START, *b"assistant\n"]
NOT_JINJA = "{{ messages[0].content | from_json }}"
VISION_MARKERS = ("\u010a\u010a", "<fake_token_around_image>", "<global-img>")


def from_flags(path, **settings):
    """The model as the commands load it."""
    return load_model(ModelSettings(path=path, threads=1, **settings), CacheSettings())


def engine_prompt(model, chat_template=None, **body):
    with closing(model), llamakv.Engine(model, chat_template=chat_template) as engine:
        return prompt_of(engine, **{"messages": HI} | body)


def wrapped_prompt(llm, messages=HI):
    llm.create_chat_completion(messages, max_tokens=1)
    return llm.input_ids[: llm.kv.last.prompt_tokens].tolist()


def write_config(folder, **entries):
    models = [entry | {"model_alias": name, "n_threads": 1, "n_threads_batch": 1} for name, entry in entries.items()]
    (folder / "config.json").write_text(json.dumps({"models": models}, default=str))
    return folder / "config.json"


def with_bos(path, template, *, adds_bos=True, adds_eos=False):
    def edit(writer):
        writer.add_bos_token_id(BOS)
        writer.add_add_bos_token(adds_bos)
        writer.add_add_eos_token(adds_eos)

    return tiny.write_model(path, chat_template=template, markers=("<bos>", *VISION_MARKERS), edit=edit)


@pytest.mark.parametrize(
    ("opening", "tokenizer", "expected"),
    [
        ("", {}, [BOS]),
        ("{{ bos_token }}", {}, [BOS]),
        ("<bos>", {}, [BOS]),
        ("", {"adds_eos": True}, [BOS]),
        ("", {"adds_bos": False}, []),
        ("{{ bos_token }}", {"adds_bos": False}, [BOS]),
    ],
)
def test_a_chat_has_bos_once_whether_the_template_or_the_tokenizer_gives_it(tmp_path, opening, tokenizer, expected):
    source = opening + tiny.CHATML_TEMPLATE
    path = with_bos(tmp_path / "m.gguf", source, **tokenizer)
    assert engine_prompt(from_flags(path)) == expected + CHATML_HI
    assert engine_prompt(from_flags(path, template=TemplateSettings(source=source)), source) == expected + CHATML_HI
    assert engine_prompt(from_flags(path, projector=tiny.write_vision(tmp_path)[1])) == expected + CHATML_HI
    assert wrapped_prompt(cached(path)) == expected + CHATML_HI


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("opening", ["<bos>", "{{ bos_token }}"])
def test_a_wrapped_llama_with_a_projector_has_bos_once(tmp_path, opening, adds_bos):
    handler = MTMDChatHandler(str(tiny.write_vision(tmp_path)[1]), verbose=False)
    path = with_bos(tmp_path / "m.gguf", opening + tiny.CHATML_TEMPLATE, adds_bos=adds_bos)
    assert wrapped_prompt(cached(path, {"chat_handler": handler})) == [BOS, *CHATML_HI]


@pytest.mark.parametrize("template", ["Qwen-Qwen2.5-7B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"])
def test_bos_on_a_real_tokenizer_is_as_llama_cpp_puts_it(template):
    """llama.cpp takes a template's own BOS off the text, and tokenizes the rest with special tokens added."""
    llm = cached(vocabulary_file("llama-spm"), {"vocab_only": True, "n_ctx": 8192})
    model_of(llm).resize_context(8192)
    formatter = llama_cpp.llama_chat_format.Jinja2ChatFormatter(template_source(template), "</s>", "<s>")
    text = formatter(messages=HI).prompt.removeprefix("<s>")
    assert tokens_of(llm, HI, template) == llm.tokenize(text.encode(), add_bos=True, special=True)


def test_a_raw_prompt_does_not_end_with_the_separator_token(tmp_path):
    llm = cached(tiny.write_model(tmp_path / "m.gguf", edit=lambda writer: writer.add_sep_token_id(tiny.IM_END)))
    as_llama_cpp = llm.tokenize(b"Hi", add_bos=True, special=True)
    assert llm("Hi", max_tokens=1)["usage"]["prompt_tokens"] == len(as_llama_cpp)
    with llamakv.Engine(llm) as engine:
        assert prompt_of(engine, prompt="Hi") == as_llama_cpp


def test_what_warm_stores_with_bos_serves_a_wrapped_llama(tmp_path):
    path, system = with_bos(tmp_path / "m.gguf", tiny.CHATML_TEMPLATE), random_text(0, 300)
    cli("warm", "-m", path, "-t", 1, "--system", system)
    llm = cached(path, {"flash_attn": True})
    assert llm.kv.explain(chat_messages(system, "Hi")).cached_tokens > 300
    first_logits(llm, chat_messages(system, "Hi"))
    assert llm.kv.last.disk_tokens > 300


def test_a_gguf_without_a_template_gets_chatml_and_one_notice(tmp_path, caplog):
    path = tiny.write_model(tmp_path / "m.gguf", chat_template="", markers=VISION_MARKERS)
    assert engine_prompt(from_flags(path)) == CHATML_HI
    assert engine_prompt(from_flags(path, projector=tiny.write_vision(tmp_path)[1])) == CHATML_HI
    assert engine_prompt(cached(path)) == CHATML_HI
    assert wrapped_prompt(cached(path)) == CHATML_HI
    assert bytes(wrapped_prompt(cached(path, {"chat_format": "alpaca"}))).count(b"### Instruction") == 1
    assert caplog.text.count("--chat-template-file") == 1


def test_chatml_on_a_wrapped_llama_takes_parts_and_no_content(tmp_path):
    llm = cached(tiny.write_model(tmp_path / "m.gguf", chat_template=""))
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    messages = [{"role": "assistant", "content": None}, {"role": "user", "content": parts}]
    llm.create_chat_completion(messages, max_tokens=1)
    prompt = llm.detokenize(llm.input_ids[: llm.n_tokens].tolist(), special=True)
    assert prompt.startswith(b"<|im_start|>assistant\n<|im_end|>\n<|im_start|>user\nHi<|im_end|>")


def test_chatml_ends_at_its_marker_where_that_is_no_token(tmp_path):
    path = tiny.write_scripted(tmp_path / "m.gguf", [b"Yes", b"<|im_", b"end|>", b"more"], chat_template="")
    assert cli("chat", "-m", path, "-t", 1, "--temp", 0, "Hi") == "Yes\n"
    assert cached(path).create_chat_completion(HI, temperature=0)["choices"][0]["message"]["content"] == "Yes"


def test_the_template_for_tools_stands_in_for_a_missing_one(tmp_path):
    def edit(writer):
        writer.add_string("tokenizer.chat_template.tool_use", "!" + tiny.CHATML_TEMPLATE)

    path = tiny.write_model(tmp_path / "m.gguf", chat_template="", edit=edit)
    assert engine_prompt(from_flags(path)) == [*b"!", *CHATML_HI]


def test_only_a_users_own_llama_keeps_llama_2s_format_on_llama_2s_tokens(tmp_path, caplog):
    path = tiny.write_model(
        tmp_path / "m.gguf", chat_template="", markers=["</s>"], edit=lambda writer: writer.add_eos_token_id(259)
    )
    assert b"[INST]" in bytes(wrapped_prompt(cached(path)))
    assert "chats use Llama 2's format" in caplog.text
    assert b"[INST]" in bytes(engine_prompt(cached(path, {"chat_format": "llama-2"})))
    assert engine_prompt(from_flags(path)) == CHATML_HI


@pytest.mark.parametrize("source", [NOT_JINJA, "{% if %}", "{% for a in b %}" * 30 + "{% endfor %}" * 30])
def test_a_template_that_jinja_refuses_can_be_replaced(tmp_path, source):
    path = tiny.write_model(tmp_path / "m.gguf", chat_template=source)
    for command in (["chat", "Hi"], ["batch"], ["warm", "--system", "s"], ["explain", "Hi"], ["serve", "--port", 0]):
        message = cli(*command, "-m", path, stdin="Hi\n", code=1)
        assert "not valid Jinja" in message
        assert "--chat-template-file" in message
    assert (
        engine_prompt(from_flags(path, template=TemplateSettings(source=tiny.CHATML_TEMPLATE)), tiny.CHATML_TEMPLATE)
        == CHATML_HI
    )


def test_a_bad_template_for_tools_stops_only_chats_with_tools(tmp_path):
    path = tiny.write_model(
        tmp_path / "m.gguf", edit=lambda writer: writer.add_string("tokenizer.chat_template.tool_use", NOT_JINJA)
    )
    assert engine_prompt(from_flags(path)) == CHATML_HI
    with pytest.raises(llamakv.LlamaKVError, match="not valid Jinja"):
        engine_prompt(from_flags(path), tools=[{"name": "f"}])


def test_the_commands_use_the_ggufs_yarn_and_share_no_entry_with_a_llama_that_does_not(models, caplog):
    prompt, path, spy = random_tokens(0, 300), models["yarn"], LogitSpy()
    expected = first_logits(plain(path, flash_attn=True, yarn_beta_fast=-1), prompt)
    with closing(cached(path, {"flash_attn": True})) as overriding:
        assert gap(first_logits(overriding, prompt), expected) > 0.1
    assert "yarn_beta_fast=-1" in caplog.text
    caplog.clear()
    with closing(from_flags(path)) as llm, llamakv.Engine(llm) as engine:
        engine.create(prompt=prompt, max_tokens=1, logits_processor=spy.processors)
    assert gap(spy.seen[0], expected) <= 0.01
    advised = cached(path, {"flash_attn": True, "yarn_beta_fast": -1})
    assert gap(first_logits(advised, prompt), expected) <= 0.01
    assert advised.kv.last.disk_tokens == len(prompt) - 1
    assert [record.getMessage()[:64] for record in caplog.records] == [
        "300 more tokens are stored under other settings (RoPE settings);"
    ]


def test_an_engine_on_a_users_llama_follows_the_ggufs_yarn_and_shares_only_the_commands_entries(models):
    prompt, path = random_tokens(0, 300), models["yarn"]
    expected = first_logits(plain(path, flash_attn=True, yarn_beta_fast=-1), prompt)

    def reused_by_an_engine(llm):
        spy = LogitSpy()
        with llamakv.Engine(llm) as engine:
            usage = engine.create(prompt=prompt, max_tokens=1, logits_processor=spy.processors)["usage"]
        assert gap(spy.seen[0], expected) <= 0.01
        return usage["prompt_tokens_details"]["cached_tokens"]

    with closing(cached(path, {"flash_attn": True})) as llm:
        assert reused_by_an_engine(llm) == 0
        assert gap(first_logits(llm, prompt), first_logits(plain(path, flash_attn=True), prompt)) <= 0.01
        assert reused_by_an_engine(llm) == len(prompt) - 1
    with closing(from_flags(path)) as llm:
        assert reused_by_an_engine(llm) == len(prompt) - 1


def test_yarn_that_equals_llamas_defaults_changes_no_identity(tmp_path):
    usual = {"llama.rope.scaling.yarn_beta_fast": 32.0, "llama.rope.scaling.yarn_beta_slow": 1.0}
    path = tiny.write_model(tmp_path / "m.gguf", floats=usual)
    assert from_flags(path).identity() == model_of(cached(path, {"flash_attn": True})).identity()
    assert yarn_arguments("grok", lambda key: None) == {"yarn_beta_fast": -1}


def test_a_suppressed_token_is_never_sampled(models, tmp_path):
    usual = plain(models["dense"])("Hi", max_tokens=1, temperature=0)["choices"][0]["text"]
    banned = sorted({ord(usual), *range(ord("a"), ord("z") + 1)})

    def edit(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", banned)

    llm = cached(tiny.write_model(tmp_path / "m.gguf", edit=edit))
    grammar = llama_cpp.LlamaGrammar.from_string("root ::= [a-z0-9]{40}", verbose=False)
    bodies = [{"temperature": 0}, {"seed": 1}, {"logit_bias": {ord("a"): 100}}, {"grammar": grammar}]
    with llamakv.Engine(llm) as engine:
        for body in bodies:
            for create in (engine.create, llm.create_completion):
                text = create(prompt="Hi", max_tokens=30, **body)["choices"][0]["text"]
                assert text
                assert not set(map(ord, text)) & set(banned)


def test_the_ggufs_window_for_penalties_is_used(tmp_path):
    def edit(writer):
        writer.add_key_value("general.sampling.penalty_last_n", 2, gguf.GGUFValueType.INT32)

    path, body = tiny.write_model(tmp_path / "m.gguf", edit=edit), {"temperature": 0, "repeat_penalty": 3}
    with closing(from_flags(path)) as llm, llamakv.Engine(llm) as engine:
        text = engine.create(prompt="Hi", max_tokens=40, **body)["choices"][0]["text"]
    short, usual = (plain(path, flash_attn=True, last_n_tokens_size=size) for size in (2, 64))
    assert text == short("Hi", max_tokens=40, **body)["choices"][0]["text"]
    assert text != usual("Hi", max_tokens=40, **body)["choices"][0]["text"]


def test_a_config_files_models_run_as_their_ggufs_say_unless_it_chooses_otherwise(models, tmp_path):
    bare = tiny.write_model(tmp_path / "bare.gguf", chat_template="")
    broken = tiny.write_model(tmp_path / "broken.gguf", chat_template=NOT_JINJA)
    config = write_config(
        tmp_path,
        yarn={"model": models["yarn"]},
        overridden={"model": models["yarn"], "yarn_beta_fast": 32},
        bare={"model": bare},
        llama2={"model": bare, "chat_format": "llama-2"},
        replaced={"model": broken, "chat_format": "llama-2"},
    )
    prompt, greedy = random_text(0, 300), {"max_tokens": 20, "temperature": 0}
    texts = {
        beta: plain(models["yarn"], yarn_beta_fast=beta)(prompt, **greedy)["choices"][0]["text"] for beta in (4, 32)
    }
    llama2_tokens = plain(bare).create_chat_completion(HI, max_tokens=1)["usage"]["prompt_tokens"]
    assert texts[4] != texts[32]
    with serving(tmp_path, "--config", config) as server:
        for name, beta in (("yarn", 4), ("overridden", 32)):
            assert server.client.completions.create(model=name, prompt=prompt, **greedy).choices[0].text == texts[beta]
        for name, count in (("bare", len(CHATML_HI)), ("llama2", llama2_tokens), ("replaced", llama2_tokens)):
            usage = server.client.chat.completions.create(model=name, messages=HI, max_tokens=1).usage
            assert usage.prompt_tokens == count
        server.stop()
