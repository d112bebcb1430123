"""`generate` and `create_completion` on a wrapped `Llama`.

The cache prepares the prompt, the stock `generate` samples the tokens, and `Detokenizer` makes text of them.
"""

import random
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llama_cpp import Llama, LogitsProcessorList

from llamakv.cache.prefix.tokens import Tokens, as_tokens
from llamakv.engine.replay import StoredResult
from llamakv.errors import ContextLengthError, LlamaKVError
from llamakv.llamacpp.handle import current_seed, keeps_all_logits, logits_at, timings_if_verbose
from llamakv.llamacpp.prompts import MediaPrompt, check_length
from llamakv.llamacpp.sampling import Grammar, fixed_seed
from llamakv.llamacpp.stock import Arguments, generate_arguments, is_users_criteria
from llamakv.llamacpp.vocabulary import WholeTokenizer
from llamakv.output.detokenizer import Detokenizer, log_softmax, token_logprob
from llamakv.protocols.completions import Choice, CompletionResponse, Json, usage_chunk, usage_of
from llamakv.request import Done, Event, PromptLogprobs, TokenLogprob
from llamakv.wrapper.call import LlamaCall
from llamakv.wrapper.runner import CallRunner
from llamakv.wrapper.state_caches import used_by

_UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}".encode()
_LONGEST_CHARACTER = 4

TokenStream = Generator[int, Sequence[int] | None, None]


def generate(runner: CallRunner, arguments: Arguments, stock: Callable[..., TokenStream]) -> TokenStream:
    """Run the stock `generate` on a prompt that the cache has prepared.

    Inside a completion this is part of that call. If the program calls it, it is a streamed call of its own.
    """
    if call := runner.stepping:
        return _generate(runner, call, arguments, stock)
    call = LlamaCall(private=runner.model.is_private, is_repeatable=runner.model.must_repeat(None))
    return runner.stream(call, _generate(runner, call, arguments, stock))


def _generate(
    runner: CallRunner, call: LlamaCall, arguments: Arguments, stock: Callable[..., TokenStream]
) -> TokenStream:
    if runner.begin(call, list(arguments["tokens"]), reset=arguments["reset"]):
        arguments = arguments | {"tokens": [], "reset": False}
    tokens = stock(**arguments)
    sent = None
    call.accepted_length = runner.model.llm.n_tokens - 1
    while True:
        try:
            token = tokens.send(sent)
        except StopIteration:
            return
        if not call.stats.first_token_seconds:
            call.stats.first_token_seconds = call.elapsed()
        if not runner.model.vocabulary.ends_generation(token):
            call.stats.completion_tokens += 1
        call.accepted_length += 1
        sent = yield token


def complete(runner: CallRunner, arguments: Arguments) -> Iterator[Json]:
    """Return an iterator over a stream's chunks, or over the one whole completion, as `_create_completion` does."""
    prompt = arguments["prompt"]
    call = LlamaCall(
        private=runner.model.is_private,
        is_repeatable=runner.model.must_repeat(arguments["seed"]),
        media_prompt=prompt.prompt if isinstance(prompt, MediaPrompt) else None,
        needs_prompt_logits=arguments["logprobs"] is not None and bool(arguments["echo"]) and not arguments["stream"],
    )
    has_callbacks = arguments["logits_processor"] or is_users_criteria(arguments["stopping_criteria"])
    # The clock decides how far a stream runs ahead, and where it switches can change the rounding.
    call.may_run_ahead = not (has_callbacks or call.is_repeatable)
    if call.media_prompt:
        call.media_prompt.check_fits(runner.locked(runner.model.llm.n_ctx, queue=False))
    elif isinstance(prompt, list) and (live := runner.live):
        call.handler_tokens = runner.locked(lambda: live.decoded_by_handler(prompt), queue=False)
    results = _results(runner, call, arguments)
    return runner.stream(call, results) if arguments["stream"] else iter(runner.run(call, lambda: list(results)))


def _results(runner: CallRunner, call: LlamaCall, arguments: Arguments) -> Generator[Json, None, None]:
    completion = _Completion(runner, call, arguments)
    response = completion.new_response()
    if arguments["stream"]:
        for event in completion.events():
            yield from response.chunks(0, event)
    else:
        for event in completion.events():
            response.take(0, event)
        yield response.whole()


def with_usage_chunk(runner: CallRunner, stream_options: Any, start: Callable[[], Any]) -> Any:
    """Return `start()`. If that is a stream, and `stream_options` asks for it, add a last chunk with the usage."""
    if stream_options is not None and not isinstance(stream_options, dict):
        raise LlamaKVError(f'stream_options is {stream_options!r}; give {{"include_usage": True}} or None')
    result = start()
    if isinstance(result, dict) or not (stream_options or {}).get("include_usage"):
        return result
    return _ending_with_usage(runner, result)


def _ending_with_usage(runner: CallRunner, chunks: Iterator[Any]) -> Iterator[Any]:
    call = chunk = None
    while True:
        # A chat handler hides the completion that it streams, and other calls may run between two chunks.
        runner.this_thread.call = None
        following = next(chunks, None)
        call = runner.this_thread.call or call
        if following is None:
            break
        chunk = following
        yield chunk
    if call and chunk:
        yield usage_chunk(chunk, usage_of(call.stats))


def replayed_or_recorded(
    runner: CallRunner, call: LlamaCall, stored: StoredResult | None, prompt: Tokens, generated: Iterator[Event]
) -> Iterator[Event]:
    """Yield a stored result's events, or else those of `generated`, which become the stored result."""
    if stored and (replayed := stored.replay(call.stats, is_private=call.private)):
        runner.note_replay(call)
        yield from replayed
        return
    events = []
    for event in generated:
        events.append(event)
        if stored and isinstance(event, Done) and runner.may_record(call):
            stored.record(events, event, prompt, call.write_origin)
        yield event


class _Completion:
    """One completion, as the events that the engine gives too.

    It takes every argument as a plain `Llama` does, so a `max_tokens` of 0 means no limit, and a stream has no echo.
    """

    def __init__(self, runner: CallRunner, call: LlamaCall, arguments: Arguments) -> None:
        self._runner = runner
        self._call = call
        self._arguments = arguments
        self._llm = llm = runner.model.llm
        runner.model.vocabulary.check(map(int, arguments["logit_bias"] or ()))
        for text in (arguments["prompt"], arguments["suffix"]):
            if isinstance(text, str):
                check_prompt_length(llm, text.encode())
        # Given both processors and a bias, the stock code would drop both.
        self._sampling = generate_arguments(llm, arguments | {"logits_processor": None})
        processors = [*(arguments["logits_processor"] or ()), *(self._sampling["logits_processor"] or ())]
        self._sampling["logits_processor"] = LogitsProcessorList(processors) if processors else None
        self._prompt: list[int] = self._sampling.pop("tokens")
        room = llm.n_ctx() - (call.media_prompt.cells if call.media_prompt else len(self._prompt))
        if room <= 0:
            raise too_long(len(self._prompt), llm)
        if call.needs_prompt_logits and not keeps_all_logits(llm):
            raise ValueError("logprobs with echo is not supported for models created with logits_all=False")
        limit = arguments["max_tokens"]
        call.max_tokens = room if limit is None or limit <= 0 else min(limit, room)
        self._stop = [arguments["stop"]] if isinstance(arguments["stop"], str) else list(arguments["stop"] or ())

    def new_response(self) -> CompletionResponse:
        """Return the builder that turns this completion's events into a response or its chunks."""
        llm, arguments, prompt = self._llm, self._arguments, self._arguments["prompt"]
        choice = Choice(len(prompt), hides_first_token=self._prompt[:1] == [llm.token_bos()])
        if arguments["echo"] and not arguments["stream"]:
            choice.echo = prompt if isinstance(prompt, str) else llm.detokenize(prompt).decode(errors="ignore")
        name = llm.model_path if arguments["model"] is None else arguments["model"]
        return CompletionResponse(name, [choice], has_logprobs=arguments["logprobs"] is not None)

    def events(self) -> Iterator[Event]:
        """Return the completion's events: from the result cache if that has them, and otherwise by generating."""
        llm, seed = self._llm, self._arguments["seed"]
        self._load_users_state()  # A state brings a seed of its own, so this comes first.
        llm.set_seed(random.Random(current_seed(llm)).randint(0, 2**32) if seed is None else seed)
        prompt = as_tokens(self._prompt)
        return replayed_or_recorded(self._runner, self._call, self._stored_result(), prompt, self._generated())

    def _generated(self) -> Iterator[Event]:
        llm = self._llm
        reply = Detokenizer(self._stop, self._call.max_tokens)
        tokens = list(self._prompt)
        pieces = _PieceReader(llm, self._prompt, opens_text=not len(self._arguments["prompt"]))
        with timings_if_verbose(llm):
            for token in llm.generate(self._prompt, **self._sampling):
                if self._call.needs_prompt_logits and not reply.token_count:
                    yield self._prompt_logprobs()
                if self._runner.model.vocabulary.ends_generation(token):
                    break
                logprob = None if self._arguments["logprobs"] is None else self._logprob(token, len(tokens))
                tokens.append(token)
                yield from reply.add(pieces.add(token, is_last=reply.token_count + 1 >= self._call.max_tokens), logprob)
                if reply.finish_reason:
                    break
        if not reply.finish_reason:
            yield from reply.end("stop", pieces.rest())
        if llm.cache:
            with used_by(llm):
                llm.cache[tokens] = llm.save_state()
        stats = replace(self._call.stats, prompt_tokens=len(self._prompt), completion_tokens=reply.token_count)
        yield Done(reply.finish_reason or "stop", stats)

    def _load_users_state(self) -> None:
        """Load a state from `llm.cache`, which the program may set after `wrap`, if it beats what the context holds."""
        llm = self._llm
        if not llm.cache:
            return
        try:
            with used_by(llm):
                state = llm.cache[self._prompt]
        except KeyError:
            return
        held = Llama.longest_token_prefix(llm.input_ids[: llm.n_tokens].tolist(), self._prompt)
        if state and Llama.longest_token_prefix(state.input_ids.tolist(), self._prompt) > held:
            # llama.cpp refuses a state from another setting of flash attention, and that only costs a miss.
            with suppress(RuntimeError):
                llm.load_state(state)

    def _logprob(self, token: int, position: int) -> TokenLogprob:
        llm, vocabulary = self._llm, self._runner.model.vocabulary
        logits = llm.scores[position - 1] if keeps_all_logits(llm) else logits_at(llm.ctx, -1, vocabulary.size)
        return token_logprob(log_softmax(logits), token, self._arguments["logprobs"], vocabulary.piece)

    def _prompt_logprobs(self) -> PromptLogprobs:
        first = TokenLogprob(self._runner.model.vocabulary.piece(self._prompt[0]), None)
        return PromptLogprobs((first, *(self._logprob(t, position) for position, t in enumerate(self._prompt[1:], 1))))

    def _stored_result(self) -> StoredResult | None:
        """Return this completion's place in the result cache, or None if chance or a callback has a say in it."""
        llm, arguments = self._llm, self._arguments
        if not self._runner.may_replay:
            return None
        is_deterministic = fixed_seed(arguments["seed"]) is not None or arguments["temperature"] == 0
        has_callbacks = any(each is not None for each in (arguments["logits_processor"], llm.cache))
        if not is_deterministic or has_callbacks or is_users_criteria(arguments["stopping_criteria"]):
            return None
        request: dict[str, Any] = arguments | {
            "prompt": self._call.media_prompt.tokens if self._call.media_prompt else as_tokens(self._prompt),
            "max_tokens": self._call.max_tokens,
            "grammar": list(Grammar.of(arguments["grammar"])) if arguments["grammar"] else None,
            "echo": self._call.needs_prompt_logits,
            "penalty_tokens": llm.last_n_tokens_size,
            **dict.fromkeys(("stopping_criteria", "stream", "model")),  # These do not change the events.
        }
        return StoredResult.of(self._runner.model, request, self._runner.scope.identity)


class _PieceReader:
    """A reader of a reply's bytes. It goes through `Llama.detokenize`, which a subclass or a tokenizer may change."""

    def __init__(self, llm: Llama, prompt: list[int], *, opens_text: bool) -> None:
        self._llm = llm
        self._settled = list(prompt)
        # After this token, the space that some tokenizers put before a text's first word is left out.
        self._pending = [llm.token_bos()] if opens_text and llm.token_bos() >= 0 else []

    def add(self, token: int, *, is_last: bool) -> bytes:
        """Return the bytes that `token` adds. They are empty while a character is unfinished."""
        self._pending.append(token)
        piece = self.rest()
        # Tokenizers that give text, not bytes, cannot show part of a character.
        is_unfinished = piece.endswith(_UNFINISHED_CHARACTER) and not isinstance(self._llm.tokenizer_, WholeTokenizer)
        if is_unfinished and not is_last and len(self._pending) < _LONGEST_CHARACTER:
            return b""
        self._settled += self._pending
        self._pending = []
        return piece

    def rest(self) -> bytes:
        """Return the bytes of the tokens that are still held back."""
        return self._llm.detokenize(self._pending, prev_tokens=self._settled) if self._pending else b""


def check_prompt_length(llm: Llama, text: bytes) -> None:
    """Raise a plain `Llama`'s error for a text that is far too long, without tokenizing all of it."""
    try:
        check_length(llm, text, llm.n_ctx())
    except ContextLengthError as error:
        raise too_long(error.prompt_tokens, llm) from None


def too_long(prompt_tokens: int, llm: Llama) -> ValueError:
    """Return the error for a prompt that is too long. It has a plain `Llama`'s words, which programs look for."""
    return ValueError(f"Requested tokens ({prompt_tokens}) exceed context window of {llm.n_ctx()}")
