"""Completions and generation on a wrapped `Llama`."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from llamakv.errors import LlamaKVError
from llamakv.llama.prompts import Arguments, MediaPrompt, Prompt
from llamakv.llama.sampling import check_grammar
from llamakv.wrapper.call import Call, CallStats
from llamakv.wrapper.replay import Replay
from llamakv.wrapper.session import Session

Tokens = Generator[int, Sequence[int] | None, None]


def usage_of(stats: CallStats) -> dict[str, Any]:
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }


def generate(session: Session, arguments: Arguments, stock: Callable[..., Tokens]) -> Tokens:
    if call := session.stepping:
        return _generate(session, call, arguments, stock)
    call = Call(private=session.is_private)
    return session.stream(call, _generate(session, call, arguments, stock))


def _generate(session: Session, call: Call, arguments: Arguments, stock: Callable[..., Tokens]) -> Tokens:
    check_grammar(session.handle.llm, arguments["grammar"])
    if session.begin(call, list(arguments["tokens"]), reset=arguments["reset"]):
        arguments = arguments | {"tokens": [], "reset": False}
    tokens, sent = stock(**arguments), None
    while True:
        try:
            token = tokens.send(sent)
        except StopIteration:
            return
        call.stats.first_token_seconds = call.stats.first_token_seconds or call.elapsed()
        if not session.handle.vocabulary.ends_generation(token):
            call.reply.append(token)
            call.stats.completion_tokens = len(call.reply)
        sent = yield token


def complete(session: Session, arguments: Arguments, stock: Callable[..., Any]) -> Any:
    prompt, wants_logprobs = arguments["prompt"], arguments["logprobs"] is not None
    call = Call(
        private=session.is_private,
        media_prompt=prompt.prompt if isinstance(prompt, MediaPrompt) else None,
        needs_prompt_logits=wants_logprobs and bool(arguments["echo"]),
        needs_reply_logits=wants_logprobs,
    )
    if call.media_prompt:
        context_tokens = session.locked(session.handle.llm.n_ctx, queue=False)
        arguments = _within_context(arguments, call.media_prompt, context_tokens)
    elif isinstance(prompt, list) and (live := session.live):
        call.handler_tokens = session.locked(lambda: live.decoded_by_handler(prompt), queue=False)
    if arguments["stream"]:
        return session.stream(call, _chunks(session, call, arguments, stock))
    return session.run(call, lambda: _completion(session, call, arguments, stock))


def _within_context(arguments: Arguments, prompt: Prompt, context_tokens: int) -> Arguments:
    """`Llama` counts positions, and would let a reply run out of cells."""
    prompt.check_fits(context_tokens)
    limit, room = arguments["max_tokens"], context_tokens - prompt.cells
    return arguments if limit is not None and 0 < limit <= room else arguments | {"max_tokens": room}


def _completion(session: Session, call: Call, arguments: Arguments, stock: Callable[..., Any]) -> Any:
    replay = Replay.of(session, call, arguments)
    if replay and (stored := replay.completion()):
        return stored | {"usage": usage_of(call.stats)}
    completion = stock(**arguments)
    completion["usage"]["prompt_tokens_details"] = {"cached_tokens": call.stats.cached_tokens}
    if replay:
        replay.record(completion)
    return completion


def _chunks(
    session: Session, call: Call, arguments: Arguments, stock: Callable[..., Any]
) -> Generator[Any, None, None]:
    replay = Replay.of(session, call, arguments)
    if replay and (stored := replay.chunks()):
        yield from stored
        return
    for chunk in stock(**arguments):
        if replay:
            replay.record(chunk)
        yield chunk


def chat(session: Session, arguments: Arguments, stock: Callable[..., Any]) -> Any:
    def run() -> Any:
        llm, projector = session.handle.llm, session.projector()
        return projector.run_chat(llm, arguments, llm.create_completion) if projector else stock(**arguments)

    return session.locked(run)


def with_usage_chunk(session: Session, stream_options: Any, start: Callable[[], Any]) -> Any:
    """`start()`, with a last chunk of usage if it is a stream and the options ask for one."""
    if stream_options is not None and not isinstance(stream_options, dict):
        raise LlamaKVError(f'stream_options is {stream_options!r}; give {{"include_usage": True}} or None')
    result = start()
    if isinstance(result, dict) or not (stream_options or {}).get("include_usage"):
        return result
    return _ending_with_usage(session, result)


def _ending_with_usage(session: Session, chunks: Iterator[Any]) -> Iterator[Any]:
    call, chunk = None, None
    while True:
        # A chat handler hides the completion that it streams, and other calls may run between two chunks.
        session.this_thread.call = None
        following = next(chunks, None)
        call = session.this_thread.call or call
        if following is None:
            break
        yield (chunk := following)
    if call and chunk:
        head = {name: chunk[name] for name in ("id", "object", "created", "model")}
        yield head | {"choices": [], "usage": usage_of(call.stats)}
