"""Answering a repeated deterministic request from the result cache."""

import copy
import random
import time
import uuid
from collections.abc import Callable
from typing import Any

import llama_cpp
from llama_cpp import Llama
from llama_cpp.llama_tokenizer import LlamaTokenizer

from llamakv.caches import values
from llamakv.caches.value_store import MISSING, ValueStore
from llamakv.errors import LlamaKVError
from llamakv.llama.adapters import Adapter
from llamakv.llama.handle import current_seed, keeps_all_logits
from llamakv.llama.prompts import Arguments, MediaPrompt, grammar_source, template_stop_tokens
from llamakv.prefix import kinds
from llamakv.prefix.identity import Identity
from llamakv.store.record import Record, make_key
from llamakv.store.store import Store
from llamakv.wrapper.call import Call
from llamakv.wrapper.session import Session

Choice = dict[str, Any]


class ResultSlot:
    """Where one request's result is kept."""

    def __init__(self, store: Store, identity: Identity, request: Arguments) -> None:
        self._identity = identity
        self._values = ValueStore(store, kinds.RESULT)
        key = make_key(kinds.RESULT, values.encode([identity.key, request], canonical=True))
        self._record = Record(key, owner=identity.key)

    @classmethod
    def of(cls, session: Session, request: Arguments, adapters: list[Adapter]) -> "ResultSlot | None":
        # A tokenizer of the user's is a callback like any other.
        if not session.settings.results or type(session.handle.llm.tokenizer_) is not LlamaTokenizer:
            return None
        identity = session.model.under(adapters)
        try:
            return cls(session.store, identity, request) if identity else None
        except LlamaKVError:  # An argument that is not plain data.
            return None

    def get(self, *, private: bool) -> Any:
        return self._values.get(self._record.key, touch=not private)

    def put(self, result: object, *, private: bool) -> None:
        if not private:
            self._identity.register(self._values.store)
            self._values.put(self._record, result)


def replayable_request(llm: Llama, arguments: Arguments) -> Arguments | None:
    """All that decides a completion, as plain data. None if chance or a callback has a say."""
    seed, stop_tokens = arguments["seed"], template_stop_tokens(arguments["stopping_criteria"])
    has_seed = isinstance(seed, int) and seed % 2**32 != llama_cpp.LLAMA_DEFAULT_SEED
    callbacks = (arguments["logits_processor"], llm.draft_model, llm.cache)
    if not (arguments["temperature"] == 0 or has_seed) or stop_tokens is None or callbacks != (None, None, None):
        return None
    prompt = arguments["prompt"]
    return arguments | {
        "prompt": prompt.prompt.tokens if isinstance(prompt, MediaPrompt) else prompt,
        "stopping_criteria": stop_tokens,
        "grammar": arguments["grammar"] and grammar_source(arguments["grammar"]),
        "stream": bool(arguments["stream"]) and _form_matters(arguments),
        "llama": [llm.n_ctx(), llm.last_n_tokens_size, llm.spm_infill, keeps_all_logits(llm)],
    }


class Replay:
    def __init__(self, session: Session, call: Call, arguments: Arguments, slot: ResultSlot) -> None:
        self._llm = session.handle.llm
        self._session = session
        self._call = call
        self._arguments = arguments
        self._slot = slot
        self._choices: list[Choice] = []

    @classmethod
    def of(cls, session: Session, call: Call, arguments: Arguments) -> "Replay | None":
        # The arguments do not tell what a loaded state holds, nor the images that a custom handler has decoded.
        is_known = session.live is not None and session.live.origin == "ours"
        request = replayable_request(session.handle.llm, arguments) if session.settings.results and is_known else None
        slot = ResultSlot.of(session, request, session.adapters) if request else None
        return cls(session, call, arguments, slot) if slot else None

    def completion(self) -> dict[str, Any] | None:
        choices = self._stored_choices()
        return self._head() | {"choices": choices} if choices else None

    def chunks(self) -> list[dict[str, Any]]:
        choices, head = self._stored_choices(), self._head()
        if choices and not _form_matters(self._arguments):
            text = [choices[0] | {"finish_reason": None}] if choices[0]["text"] else []
            choices = [*text, choices[0] | {"text": ""}]
        return [head | {"choices": [choice]} for choice in choices]

    def record(self, completion_or_chunk: dict[str, Any]) -> None:
        self._choices.append(copy.deepcopy(completion_or_chunk["choices"][0]))
        if self._choices[-1]["finish_reason"] is None:
            return
        choices, stats = self._choices, self._call.stats
        if self._arguments["stream"] and not _form_matters(self._arguments):
            choices = [choices[-1] | {"text": "".join(choice["text"] for choice in choices)}]
            # `Llama` can cut a stream differently around stop strings and broken characters.
            if choices[0]["text"] != self._unstreamed_text():
                return
        result = {"choices": choices, "counts": [stats.prompt_tokens, stats.completion_tokens]}
        self._slot.put(result, private=self._call.private)

    def _unstreamed_text(self) -> str:
        text, stop = self._llm.detokenize(self._call.reply), self._arguments["stop"] or []
        for ending in (each.encode() for each in ([stop] if isinstance(stop, str) else stop)):
            if ending in text:
                return text[: text.index(ending)].decode(errors="ignore")
        return text.decode(errors="ignore")

    def _stored_choices(self) -> list[Choice]:
        stored = self._slot.get(private=self._call.private)
        if stored is MISSING:
            return []
        stats, seed = self._call.stats, self._arguments["seed"]
        stats.prompt_tokens, stats.completion_tokens = stored["counts"]
        stats.cached_tokens, stats.replayed, stats.first_token_seconds = stats.prompt_tokens, True, self._call.elapsed()
        self._session.forget_context()  # It holds some other prompt, which nothing should go on from.
        # Later unseeded calls take their seeds from this one, as they would after a real completion.
        self._llm.set_seed(random.Random(current_seed(self._llm)).randint(0, 2**32) if seed is None else seed)
        choices: list[Choice] = stored["choices"]
        return choices

    def _head(self) -> dict[str, Any]:
        model = self._arguments["model"]
        name = self._llm.model_path if model is None else model
        return {"id": f"cmpl-{uuid.uuid4()}", "object": "text_completion", "created": int(time.time()), "model": name}


def _form_matters(arguments: Arguments) -> bool:
    """Whether a stream of this request holds something other than the whole result in pieces."""
    return bool(arguments["echo"]) or arguments["logprobs"] is not None


def embed(session: Session, arguments: Arguments, stock: Callable[..., Any]) -> Any:
    llm, private = session.handle.llm, session.is_private
    settings = [llm.n_batch, llm.context_params.embeddings, llm.context_params.pooling_type]
    slot = ResultSlot.of(session, arguments | {"embedding": settings}, session.adapters)
    if slot and (stored := slot.get(private=private)) is not MISSING:
        return stored
    if session.live and llm.context_params.embeddings:
        session.forget_context()
    result = stock(**arguments)
    if slot:
        slot.put(result, private=private)
    return result
