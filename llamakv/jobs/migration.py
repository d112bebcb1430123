"""Finding the finished rows of a 0.1.0 job that today's llamakv would not have answered in that way."""

import io
import json
from collections.abc import Mapping
from contextlib import closing, redirect_stderr
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp import Llama

from llamakv.errors import LlamaKVError
from llamakv.hub.local import ModelFiles
from llamakv.jobs.spec import RequestFields
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.metadata import overridden_yarn, read_header
from llamakv.llamacpp.prompts import chat_formatter_of, tolerating_bad_templates
from llamakv.llamacpp.sampling import penalty_tokens_in
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.loader import load_failure
from llamakv.model import Model
from llamakv.output.schemas import schema_of
from llamakv.output.tools import Toolset
from llamakv.output.validation import validator_for
from llamakv.prompt.template import follows_gguf, is_jinja_source
from llamakv.protocols.chat_plan import tool_choice_of
from llamakv.settings import Modelfile

# Stands for a chat format that is written in Python. Those have always had their BOS token.
_WRITES_BOS = "{{ bos_token }}"


class ModelChanges(NamedTuple):
    """Why a model answers chats, and text prompts, otherwise than it did. None means that it does not."""

    chats: str | None = None
    prompts: str | None = None


def changes_of_files(files: ModelFiles, template: str | None) -> ModelChanges:
    """Return the changes for a model that the commands load. Only its vocabulary is read."""
    modelfile = files.modelfile
    if read_header(files.weights).yarn_arguments:
        return _everywhere("ignored the model's YaRN settings")
    # A job keeps the token limit that it began with.
    if modelfile.sampling.keys() - {"max_tokens"} or modelfile.penalty_tokens is not None:
        return _everywhere("ignored the Modelfile's parameters")
    try:
        # llama.cpp warns that a model without weights was trained on no context.
        with logged_errors() as reason, tolerating_bad_templates(), redirect_stderr(io.StringIO()):
            llm = Llama(str(files.weights), vocab_only=True, n_ctx=1, verbose=False)
    except ValueError as error:
        raise LlamaKVError(load_failure(files.name or str(files.weights), error, reason)) from error
    with closing(llm):
        if penalty_tokens_in(llm.metadata) not in (None, llm.last_n_tokens_size):
            return _everywhere("ignored the model's penalty window")
        return _changes(llm, template, modelfile)


def changes_of_model(model: Model) -> ModelChanges:
    """Return the changes for a `Llama` that the user made."""
    llm = model.llm
    if overridden_yarn(llm):
        return _everywhere("ignored the model's YaRN settings")
    template = None
    if not follows_gguf(model):
        template = getattr(chat_formatter_of(llm), "template", _WRITES_BOS)
    return _changes(llm, template, model.modelfile)


def _changes(llm: Llama, template: str | None, modelfile: Modelfile) -> ModelChanges:
    """Return the changes that do not depend on who loaded the model. `template` replaces the model's own."""
    vocabulary = Vocabulary(llm)
    if len(vocabulary.suppressed_tokens):
        return _everywhere("ignored the model's suppressed tokens")
    source = vocabulary.chat_template if template is None else template
    writes_bos = "bos_token" in source or vocabulary.text_of(llm.token_bos()) in source
    chats = prompts = None
    if modelfile.system or modelfile.messages:
        chats = "ignored the Modelfile's messages"
    elif not is_jinja_source(source):
        chats = "did not prompt a model without a template as ChatML"
    elif vocabulary.with_bos([]) and not writes_bos:
        chats = "left out the BOS token"
    if llama_cpp.llama_vocab_sep(vocabulary.pointer) >= 0:
        prompts = "ended prompts with a separator token"
    return ModelChanges(chats, prompts)


def _everywhere(reason: str) -> ModelChanges:
    return ModelChanges(reason, reason)


def reason_to_run_again(request: RequestFields, answer: Any, model: ModelChanges) -> str | None:
    """Return what the earlier release did wrong in giving `answer`, or None if the answer can stay."""
    if "labels" in request:
        return "scored labels less accurately"
    if reason := (model.chats if "messages" in request else model.prompts):
        return reason
    return None if _fits_schemas(request, answer) else "did not check answers against their schemas"


def _fits_schemas(request: RequestFields, answer: Any) -> bool:
    """Say whether an answer, as the output has it, is known to be valid. Several choices come as a list."""
    try:
        tools = Toolset.of(request.get("functions") or request.get("tools"))
        choice = tool_choice_of(request.get("function_call") or request.get("tool_choice"), tools)
        schema = None if choice.is_required else schema_of(request.get("response_format"))
        checked = [name for name in choice.names if choice.is_required or tools.is_strict(name)]
        if schema is None and not checked:
            return True
        if request.get("n", 1) != 1 and isinstance(answer, str):
            answer = json.loads(answer)
        for text in answer if isinstance(answer, list) else [answer]:
            calls = _calls_in(text) if choice.names else []
            if text is None or (not calls and schema is not None and not _fits(text, schema)):
                return False
            for call in calls:
                if call["name"] in checked and not _fits(call["arguments"], tools.parameters_of(call["name"])):
                    return False
    except (LlamaKVError, ValueError, TypeError, KeyError):  # The run will say what is wrong with the row.
        return False
    return True


def _calls_in(text: str | None) -> list[dict[str, str]]:
    try:
        return [call["function"] for call in json.loads(text or "")]
    except (ValueError, TypeError, KeyError):
        return []


def _fits(text: str, schema: Mapping[str, Any]) -> bool:
    validator = validator_for(schema)
    try:
        if validator.problem_with(json.loads(text)) is None:
            return True
    except ValueError:
        pass
    # In a table, an answer that is one string has no quotes.
    return validator.problem_with(text) is None
