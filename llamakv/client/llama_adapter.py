"""The one place where the engine's clients meet a `Llama`: a user's own, or one whose chat handler needs it.

`ModelLease` gets the `Model` out of what a program gives to `Engine`, `batch` or `map_table`. `HandlerChat` runs a chat
whose handler is more than a template. Such a handler may complete several times or decode by itself, and expects a real
`Llama`, so these chats take turns on the wrapped one, through the same cache.
"""

import inspect
import json
import os
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import jinja2
from llama_cpp import Llama, LogitsProcessorList
from llama_cpp.llama_grammar import LlamaGrammar

from llamakv.cache.namespaces import salted
from llamakv.engine.loop import STOPPED, Channel
from llamakv.errors import LlamaKVError, UnavailableError
from llamakv.files import StrPath
from llamakv.llamacpp.handle import current_seed
from llamakv.loader import load_model, settings_for
from llamakv.model import Model
from llamakv.output.tools import tool_choice_of
from llamakv.prompt.history import usable_messages
from llamakv.prompt.template import has_template
from llamakv.protocols.bodies import Body, ChatBody
from llamakv.protocols.completions import Json
from llamakv.protocols.prepare import adapters_of, grammar_of, logit_bias_of
from llamakv.settings import CacheSettings, TemplateSettings
from llamakv.wrapper.llama import CachedLlama, attach, model_of, runner_of, wrap

_PARAMETERS = inspect.signature(Llama.create_chat_completion).parameters.keys() - {"model"}
_PASSED_ON = _PARAMETERS & ChatBody.model_fields.keys()
_REFUSED = (
    *("n", "min_tokens", "ignore_eos", "repeat_last_n", "stopping_criteria"),
    *("chat_template_kwargs", "continue_final_message", "labels"),
)


_attach_lock = threading.Lock()

ModelSource = Model | Llama | StrPath
"""A loaded model, or a name: what the commands take after `-m`, or `hf:` and what they take after `-hf`."""


class ModelLease:
    """A `Model` for as long as one client needs it.

    A path or a name is loaded with the commands' defaults, and `close` frees it. A `Llama` is wrapped if it is not
    wrapped yet, is kept alive, and stays open afterwards.
    """

    def __init__(
        self,
        source: ModelSource,
        parallel: int,
        *,
        n_ctx: int | None = None,
        exact: bool = False,
        remote: StrPath | None = None,
    ) -> None:
        self._llm: CachedLlama | None = None
        self._earlier: CacheSettings | None = None
        """The settings of a `Llama` whose remote is changed for as long as this is open."""
        self._is_owner = isinstance(source, str | os.PathLike)
        if isinstance(source, str | os.PathLike):
            self.model = load_model(
                settings_for(source, n_ctx, exact),
                CacheSettings(remote=None if remote is None else str(remote)),
                parallel=parallel,
                owns_log=False,
            )
        elif n_ctx is not None:
            raise LlamaKVError("n_ctx goes with a model's path or name; a Llama has the n_ctx that it was made with")
        elif isinstance(source, Model):
            self.model = source
        else:
            self._llm = source if isinstance(source, CachedLlama) and not exact else wrap(source, exact=exact)
            if remote is not None:
                self._earlier = model_of(self._llm).settings
                wrap(self._llm, remote=remote)
            runner_of(self._llm).probe_once()
            self.model = model_of(self._llm)

    def share_template(self, template: TemplateSettings) -> None:
        """Make `llm.kv.warm`, `explain` and `order` render with these settings, until this is closed."""
        if self._llm:
            runner_of(self._llm).engine_templates[self] = template

    def close(self) -> None:
        if self._llm:
            runner_of(self._llm).engine_templates.pop(self, None)
            earlier, self._earlier = self._earlier, None
            if earlier and not self.model.is_closing:
                self.model.reconfigure(
                    replace(self.model.settings, remote=earlier.remote, remote_write=earlier.remote_write)
                )
        if self._is_owner:
            self.model.close()


def needs_own_handler(model: Model, body: Body, template: TemplateSettings) -> bool:
    """Return whether a body is a chat that only `HandlerChat` can answer."""
    with model.in_use():
        return isinstance(body, ChatBody) and not has_template(model, template)


class HandlerChat:
    """One chat that runs through the model's own handler, on the wrapped `Llama`.

    The `Llama` takes the request's adapters, namespace and seed for its turn, and gets its own back afterwards.
    """

    def __init__(self, model: Model, body: Body, *, stores: bool = True, namespace: str | None = None) -> None:
        for name in _REFUSED:
            if getattr(body, name) != ChatBody.model_fields[name].default:
                raise LlamaKVError(f"this model's chat handler cannot honour `{name}`; leave it out")
        if body.token_limit == 0:
            raise LlamaKVError("this model's chat handler cannot honour `max_tokens: 0`; leave it out")
        with _attach_lock:
            self._llm = attach(model)
        self._stores = stores
        namespace = salted(namespace or model.settings.namespace, body.cache_salt)
        self._namespace = None if namespace == model.settings.namespace else namespace
        self._is_closed = False
        self._is_private = model.watch_privacy()
        body = body.with_defaults(model.usual_sampling)
        with model.in_use():
            self._adapters = adapters_of(model, body)
            self._arguments = _arguments(model, body)
        self._seed = model.next_seed() if body.seed is None else body.seed

    def run(self, deliver: Callable[[Json], None]) -> None:
        """Wait for the turn, and give `deliver` the completion, or each of its chunks."""
        llm, runner = self._llm, runner_of(self._llm)
        create: Callable[..., Any] = llm.create_chat_completion

        def answer() -> None:
            self._check_open()
            with ExitStack() as stack:
                stack.callback(runner.use_adapters, runner.model.adapters)
                stack.callback(runner.use_namespace, None)
                stack.callback(Llama.set_seed, llm, current_seed(llm))
                stack.callback(setattr, runner, "before_eval", None)
                stack.callback(setattr, runner, "is_turn_private", False)
                runner.is_turn_private = self._is_private() or not self._stores
                runner.use_adapters(self._adapters)
                runner.use_namespace(self._namespace)
                runner.before_eval = self._check_open
                # Some handlers pass no seed on, and their completions then take one from the Llama's.
                Llama.set_seed(llm, self._seed)
                result = create(**self._arguments)
                results = [result] if isinstance(result, dict) else result
                for each in results:
                    deliver(each | {"model": runner.model.name})

        try:
            runner.locked(answer)
        except (AssertionError, TypeError, ValueError, LookupError, jinja2.TemplateError) as error:
            if _was_raised_by_llamakv(error):
                raise
            raise LlamaKVError(f"the model's chat handler cannot take this request: {error!r}") from error

    def start(self) -> Channel[Json | Exception]:
        """Run the chat on another thread, and return its results. The turn thus never waits for a slow reader."""
        results: Channel[Json | Exception] = Channel()

        def run() -> None:
            try:
                self.run(results.put)
            except Exception as error:
                results.put(error)
            finally:
                results.end()

        model_of(self._llm).add_engine(self)
        threading.Thread(target=run, name="llamakv-handler", daemon=True).start()
        return results

    def close(self) -> None:
        """Stop the chat before its next decode."""
        self._is_closed = True

    def _check_open(self) -> None:
        if self._is_closed:
            raise UnavailableError(STOPPED)


def _was_raised_by_llamakv(error: Exception) -> bool:
    """Tell our own faults from a handler's refusals, for which it uses the same built-in exceptions."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = str(frame.f_globals.get("__name__"))
    # Arguments that a subclass's override does not take fail here, in the call itself.
    return isinstance(error, LlamaKVError) or (module.startswith("llamakv.") and module != __name__)


def _arguments(model: Model, body: Body) -> dict[str, Any]:
    """Return the arguments of `create_chat_completion`: only the given ones, as an override may take no more."""
    given = {name: getattr(body, name) for name in _PASSED_ON & body.model_fields_set}
    grammar = grammar_of(body)
    if isinstance(body, ChatBody):
        messages = usable_messages(body.messages, lambda url: True)
        given |= {"messages": list(map(_plainly_spelled, messages))} | _tool_arguments(body)
    converted = {
        "max_tokens": body.token_limit,
        "grammar": LlamaGrammar.from_string(grammar.text) if grammar else None,
        "logit_bias": logit_bias_of(model, body) or None,
        "logits_processor": LogitsProcessorList(body.logits_processor) or None,
        "stream_options": {"include_usage": True} if body.includes_usage else None,
    }
    return {name: value for name, value in (given | converted).items() if value is not None}


def _plainly_spelled(message: Mapping[str, Any]) -> Json:
    """Return a message in the one spelling that the stock handlers render well.

    They write a list or a dict into the prompt as its `repr`, and end a turn for each `tool_calls`, even an empty one.
    """
    plain = {name: value for name, value in message.items() if value or name != "tool_calls"}
    if plain["role"] == "developer":
        plain["role"] = "system"
    if isinstance(parts := plain.get("content"), list) and all(part["type"] == "text" for part in parts):
        plain["content"] = "".join(part["text"] for part in parts)
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = list(map(_with_arguments_as_text, calls))
    return plain


def _with_arguments_as_text(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or isinstance(function.get("arguments"), str):
        return call
    return call | {
        "function": function | {"arguments": json.dumps(function.get("arguments") or {}, ensure_ascii=False)}
    }


def _tool_arguments(body: ChatBody) -> Json:
    """Translate `tool_choice` for the stock handlers, which know only none, auto and one named function."""
    if body.tool_choice in (None, "auto", "none"):
        return {}
    tools = body.toolset
    choice = tool_choice_of(body.tool_choice, tools)
    if not choice.is_required:
        allowed = [tool for tool in tools.as_list() if tool["function"]["name"] in choice.names]
        return {"tools": allowed or None, "functions": None, "tool_choice": "auto" if allowed else "none"}
    if len(choice.names) > 1:
        raise LlamaKVError(
            "this model's chat handler cannot honour a `tool_choice` that requires any of several tools; name one"
        )
    return {"tool_choice": {"type": "function", "function": {"name": choice.names[0]}}}
