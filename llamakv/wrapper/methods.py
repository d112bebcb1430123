"""What a wrapped `Llama` does around the stock `generate`, `create_chat_completion` and `embed`."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from llamakv.api.completions import usage_chunk, usage_of
from llamakv.caches.replay import StoredResult
from llamakv.caches.value_store import MISSING
from llamakv.conversation.choosing import handler_of
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llama.log import checked_step
from llamakv.llama.prompts import Arguments, chat_formatter_of, check_length, stand_in_for
from llamakv.wrapper.call import LlamaCall
from llamakv.wrapper.completion import check_prompt_length
from llamakv.wrapper.formats import call_arguments, format_arguments, schemas_in, validated
from llamakv.wrapper.runner import CallRunner

TokenStream = Generator[int, Sequence[int] | None, None]


def generate(runner: CallRunner, arguments: Arguments, stock: Callable[..., TokenStream]) -> TokenStream:
    if call := runner.stepping:
        return _generate(runner, call, arguments, stock)
    call = LlamaCall(private=runner.model.is_private, is_repeatable=runner.model.must_repeat(None))
    return runner.stream(call, _generate(runner, call, arguments, stock))


def _generate(
    runner: CallRunner, call: LlamaCall, arguments: Arguments, stock: Callable[..., TokenStream]
) -> TokenStream:
    if runner.begin(call, list(arguments["tokens"]), reset=arguments["reset"]):
        arguments = arguments | {"tokens": [], "reset": False}
    tokens, sent = stock(**arguments), None
    call.accepted_length = runner.model.llm.n_tokens - 1
    while True:
        try:
            token = tokens.send(sent)
        except StopIteration:
            return
        call.stats.first_token_seconds = call.stats.first_token_seconds or call.elapsed()
        call.stats.completion_tokens += not runner.model.vocabulary.ends_generation(token)
        call.accepted_length += 1
        sent = yield token


def chat(runner: CallRunner, arguments: Arguments, stock: Callable[..., Any], *, is_subclassed: bool) -> Any:
    def run() -> Any:
        llm, projector = runner.model.llm, runner.model.projector()
        if projector:
            return projector.run_handler(llm, arguments, llm.n_ctx(), complete)
        if chat_formatter_of(llm) is None:
            return stock(**arguments)
        handler = handler_of(runner.model, has_tools=bool(arguments["tools"] or arguments["functions"]))
        return handler(llama=stand_in_for(llm, tokenize=tokenize, create_completion=complete), **arguments)

    def complete(*positional: Any, **given: Any) -> Any:
        # The stock handlers put their own grammar for a chosen tool in place of any that they are given.
        return runner.model.llm.create_completion(*positional, **given | call_arguments(arguments))

    def tokenize(text: bytes, **options: bool) -> list[int]:
        if not is_subclassed:  # A subclass may shorten a prompt that is too long.
            check_prompt_length(runner.model.llm, text)
        return runner.model.vocabulary.with_bos(runner.model.llm.tokenize(text, add_bos=False, special=True))

    with runner.own_memos():
        schemas = schemas_in(arguments)
        arguments = arguments | format_arguments(arguments["response_format"])
        result = runner.locked(run)
        return validated(result, schemas) if schemas else result


def embed(runner: CallRunner, arguments: Arguments, stock: Callable[..., Any]) -> Any:
    llm, is_private = runner.model.llm, runner.model.is_private
    texts = arguments["input"] if isinstance(arguments["input"], list | tuple) else [arguments["input"]]
    for text in (each for each in texts if isinstance(each, str) and not arguments["truncate"]):
        try:
            check_length(llm, text.encode(), llm.n_batch + 1)
        except ContextLengthError as error:  # In a plain `Llama`'s words.
            raise ValueError(f"Requested tokens ({error.prompt_tokens}) exceed batch size of {llm.n_batch}") from None
    settings = [llm.n_batch, llm.context_params.embeddings, llm.context_params.pooling_type]
    runner.model.identities.probe_once(llm)
    writer = runner.new_writer()
    stored = StoredResult.of(runner.model, arguments | {"embedding": settings})
    if stored and (result := stored.get(is_private=is_private)) is not MISSING:
        return result
    if runner.live and llm.context_params.embeddings:
        runner.forget_context()
    with checked_step():
        result = stock(**arguments)
    if stored and not is_private:
        stored.put(result, map(str, texts), writer)
    return result


def with_usage_chunk(runner: CallRunner, stream_options: Any, start: Callable[[], Any]) -> Any:
    """`start()`, with a last chunk of usage if it is a stream and the options ask for one."""
    if stream_options is not None and not isinstance(stream_options, dict):
        raise LlamaKVError(f'stream_options is {stream_options!r}; give {{"include_usage": True}} or None')
    result = start()
    if isinstance(result, dict) or not (stream_options or {}).get("include_usage"):
        return result
    return _ending_with_usage(runner, result)


def _ending_with_usage(runner: CallRunner, chunks: Iterator[Any]) -> Iterator[Any]:
    call, chunk = None, None
    while True:
        # A chat handler hides the completion that it streams, and other calls may run between two chunks.
        runner.this_thread.call = None
        following = next(chunks, None)
        call = runner.this_thread.call or call
        if following is None:
            break
        yield (chunk := following)
    if call and chunk:
        yield usage_chunk(chunk, usage_of(call.stats))
