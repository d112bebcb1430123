"""Chats whose handler is more than a template. It may complete several times or decode by itself.

Such a handler expects a real `Llama`, so these chats take turns on the wrapped one, through the same cache.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llama_cpp import Llama, LogitsProcessorList
from llama_cpp.llama_grammar import LlamaGrammar

from llamakv.api.bodies import Body, ChatBody
from llamakv.api.requests import adapters_of, grammar_of, logit_bias_of
from llamakv.conversation.rendering import answers_with_one_completion
from llamakv.errors import LlamaKVError
from llamakv.wrapper.llama import CachedLlama, model_of, runner_of

_PASSED_ON = inspect.signature(Llama.create_chat_completion).parameters.keys() & ChatBody.model_fields.keys()
_REFUSED = ("n", "min_tokens", "ignore_eos", "stopping_criteria", "reasoning_effort", "chat_template_kwargs")


def needs_own_handler(llm: CachedLlama, body: Body) -> bool:
    with model_of(llm).in_use():
        return isinstance(body, ChatBody) and not answers_with_one_completion(model_of(llm))


def run_own_handler(llm: CachedLlama, body: Body) -> Any:
    """The completion, or an iterator over its chunks."""
    runner, model = runner_of(llm), model_of(llm)
    refused = [name for name in _REFUSED if getattr(body, name) != ChatBody.model_fields[name].default]
    refused += ["max_tokens: 0"] * (body.token_limit == 0) + ["adapters"] * (body.stream and body.adapters is not None)
    if refused:
        raise LlamaKVError(f"this model's chat handler cannot honour `{refused[0]}`; leave it out")
    grammar = grammar_of(body)
    arguments = {name: getattr(body, name) for name in _PASSED_ON} | {
        "max_tokens": body.token_limit,
        "seed": model.next_seed() if body.seed is None else body.seed,
        "grammar": LlamaGrammar(_grammar=grammar.text) if grammar else None,
        "logit_bias": logit_bias_of(model, body) or None,
        "logits_processor": LogitsProcessorList(body.logits_processor) or None,
        "stream_options": {"include_usage": body.includes_usage},
    }
    create: Callable[..., Any] = llm.create_chat_completion

    def run() -> Any:
        usual = model.adapters
        try:
            runner.use_adapters(adapters_of(model, body))
            return create(**arguments)
        finally:
            runner.use_adapters(usual)

    return create(**arguments) if body.adapters is None else runner.locked(run)
