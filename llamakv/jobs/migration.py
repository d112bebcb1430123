"""Upgrades the resume files of earlier releases. No other module of jobs/ knows what those releases did.

`read_description` turns a stored description into today's form. The `outdated_` functions find the saved rows that
today's llamakv would have answered in another way. Nothing is written here: the job stores the new description and
forgets those rows in one transaction as it starts, so a refusal or a dry run leaves the file as it was.
"""

import dataclasses
import io
import json
from contextlib import closing, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp import Llama

from llamakv.errors import LlamaKVError
from llamakv.hub.local import ModelFiles
from llamakv.jobs.columns import json_digest
from llamakv.jobs.journal import ANSWER_RULES, JobDescription, Journal, Outcome
from llamakv.jobs.output import OutputFormat
from llamakv.jobs.rows import JobInput, Row
from llamakv.jobs.spec import OTHER_SERVERS_ARGUMENTS, RequestFields
from llamakv.llamacpp.log import logged_errors
from llamakv.llamacpp.metadata import overridden_yarn, read_header
from llamakv.llamacpp.sampling import penalty_tokens_in
from llamakv.llamacpp.stock import chat_formatter_of, tolerating_bad_templates
from llamakv.llamacpp.vocabulary import Vocabulary
from llamakv.loader import DEFAULT_CONTEXT_TOKENS, load_failure
from llamakv.model import Model
from llamakv.output.schemas import schema_of
from llamakv.output.tools import Toolset, tool_choice_of
from llamakv.output.validation import InvalidAnswerError, ReplySchemas, reply_schemas
from llamakv.prompt.template import follows_gguf, is_jinja_source
from llamakv.request import Text, ToolCall
from llamakv.settings import Modelfile, ModelSettings

# These are the values that each release's descriptions leave unsaid.
# `llamakv batch` of the first release took no `labels` or `cache_salt` from a row, and wrote JSON only as text.
_BATCH_OF_FIRST_RELEASE = {
    "rules": 0,
    "data_keys": ["labels", "cache_salt"],
    "parses_json": False,
    "detects_by_first_line": True,
}
_BATCH_OF_SECOND_RELEASE = {"rules": 1}
_EARLIER_MAP_TABLE = {"rules": 1, "context": 0, "unrecorded": ["KV cache types", "exact mode"]}
# HTML files and notebooks used to be plain text like any other.
_BEFORE_DOCUMENTS = {"keeps_markup": True, "reads_markup_as_lines": True}
# This stands for a chat format that is written in Python. Those have always had their BOS token.
_TEMPLATE_WITH_BOS = "{{ bos_token }}"


def read_description(journal: Journal) -> JobDescription | None:
    """Return the journal's description in today's form, or None if no job began in it."""
    stored = journal.stored_description()
    if stored is None:
        return None
    unsaid: dict[str, Any] = {"context": DEFAULT_CONTEXT_TOKENS, **_BEFORE_DOCUMENTS}
    unsaid["format"] = stored["fixed"].get("flag --output-format") or "jsonl"
    if "parses_json" not in stored:
        if "model" in stored:  # `map_table` once kept the model's settings apart.
            unsaid |= {"context": 0, "date": stored["model"].pop("date")}
            stored["fixed"] |= stored["model"]
        elif "columns" in stored["fixed"]:
            unsaid |= _EARLIER_MAP_TABLE
        else:
            unsaid |= _BATCH_OF_SECOND_RELEASE if "edition" in stored else _BATCH_OF_FIRST_RELEASE
    names = {field.name for field in dataclasses.fields(JobDescription)}
    return JobDescription(**{name: value for name, value in (unsaid | stored).items() if name in names})


def outdated_file_rows(
    journal: Journal, source: JobInput, output: OutputFormat, files: ModelFiles | None, model: ModelSettings
) -> dict[int, str]:
    """Return the index of each outdated row of a job on files, with what the earlier release did wrong.

    A row that the user has changed since is not among them.
    """
    earlier = read_description(journal)
    if earlier is None or earlier.rules >= ANSWER_RULES:
        return {}
    changes = changes_of_files(files, model.template.source) if files else ModelChanges()
    stripped_all_cells = source.format == "csv" and earlier.rules == _BATCH_OF_FIRST_RELEASE["rules"]
    outdated = {}
    for row in source:
        saved = journal.get(row.index)
        if saved is None or saved.outcome == Outcome.FAILED:
            continue
        if row.problem or not row.has_digest(saved.digest):
            if stripped_all_cells and _was_stripped(source, row, saved.digest):
                outdated[row.index] = "dropped the spaces at the ends of quoted cells"
        elif _has_newly_applied_fields(source, row):
            outdated[row.index] = "did not apply all of their request fields"
        elif reason := reason_to_run_again(row.request, saved_answer(output, row, saved.text), changes):
            outdated[row.index] = reason
    return outdated


def outdated_table_rows(journal: Journal, request: RequestFields, model: Model, is_users_llama: bool) -> dict[int, str]:
    """Return the index of each outdated row of `map_table`, with the reason. `request` is that of any of its rows."""
    earlier = read_description(journal)
    if earlier is None or earlier.rules >= ANSWER_RULES:
        return {}
    if is_users_llama:
        changes = _changes_of_users_llama(model)
    else:
        changes = changes_of_files(ModelFiles(Path(model.llm.model_path), modelfile=model.modelfile), None)
    outdated = {}
    for index, outcome in journal.outcomes():
        if outcome != Outcome.FAILED and (saved := journal.get(index)):
            answer = json.loads(saved.text)[earlier.fixed["columns"]["answer"]]
            if reason := reason_to_run_again(request, answer, changes):
                outdated[index] = reason
    return outdated


# Rows that are now read in another way


def _was_stripped(source: JobInput, row: Row, saved_digest: bytes) -> bool:
    """Return whether the saved row is this one as the first release read it, with no spaces around its cells.

    That release also skipped a row of one empty quoted cell. Such a row displaces the saved ones, so it raises.
    """
    stripped = {name: cell.strip() for name, cell in row.columns.items()}
    if len(stripped) == 1 and not any(stripped.values()):
        raise LlamaKVError(
            f"{source.name}, line {row.line}: the llamakv that began this job skipped rows of one empty cell; "
            "delete those rows to resume it, or start again with --overwrite"
        )
    return json_digest(stripped) == saved_digest


def _has_newly_applied_fields(source: JobInput, row: Row) -> bool:
    """Return whether the row has request fields that earlier releases only copied to the output."""
    if source.spec.template:
        return False
    if row.is_openai:
        return not OTHER_SERVERS_ARGUMENTS.isdisjoint(row.columns["body"])
    given = [name for name, value in row.columns.items() if value not in (None, "")]
    return any(source.is_field_column(name) or name in OTHER_SERVERS_ARGUMENTS for name in given)


# Models that are now run in another way


class ModelChanges(NamedTuple):
    """Why a model now answers chats, and text prompts, differently. None means that it answers them as before."""

    chats: str | None = None
    prompts: str | None = None


def changes_of_files(files: ModelFiles, template: str | None) -> ModelChanges:
    """Return the changes for a model that llamakv loads itself. Only its vocabulary is read."""
    modelfile = files.modelfile
    if read_header(files.weights).yarn_arguments:
        return _for_all_rows("ignored the model's YaRN settings")
    # A job keeps the token limit that it began with.
    if modelfile.sampling.keys() - {"max_tokens"} or modelfile.penalty_tokens is not None:
        return _for_all_rows("ignored the Modelfile's parameters")
    try:
        # llama.cpp warns that a model without weights was trained on no context.
        with logged_errors() as reason, tolerating_bad_templates(), redirect_stderr(io.StringIO()):
            llm = Llama(str(files.weights), vocab_only=True, n_ctx=1, verbose=False)
    except ValueError as error:
        raise LlamaKVError(load_failure(files, error, reason)) from error
    with closing(llm):
        if penalty_tokens_in(llm.metadata) not in (None, llm.last_n_tokens_size):
            return _for_all_rows("ignored the model's penalty window")
        return _common_changes(llm, template, modelfile)


def _changes_of_users_llama(model: Model) -> ModelChanges:
    if overridden_yarn(model.llm):
        return _for_all_rows("ignored the model's YaRN settings")
    template = None
    if not follows_gguf(model):
        template = getattr(chat_formatter_of(model.llm), "template", _TEMPLATE_WITH_BOS)
    return _common_changes(model.llm, template, model.modelfile)


def _common_changes(llm: Llama, template: str | None, modelfile: Modelfile) -> ModelChanges:
    """Return the changes that do not depend on who loaded the model. `template` replaces the model's own."""
    vocabulary = Vocabulary(llm)
    if len(vocabulary.suppressed_tokens):
        return _for_all_rows("ignored the model's suppressed tokens")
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


def _for_all_rows(reason: str) -> ModelChanges:
    return ModelChanges(chats=reason, prompts=reason)


# Saved answers


def saved_answer(output: OutputFormat, row: Row, text: bytes) -> Any:
    """Return the answer column from the `text` that `output.render` made of a row."""
    if not (row.is_openai and output.is_json):
        return output.read_back(row, text)["answer"]
    body = json.loads(text)["response"]["body"]
    if "choices" in body:
        return output.read_back(row, text)["answer"]
    calls = [{"function": item} for item in body["output"] if item["type"] == "function_call"]
    messages = [item for item in body["output"] if item["type"] == "message"]
    return json.dumps(calls) if calls else "".join(part["text"] for item in messages for part in item["content"])


def reason_to_run_again(request: RequestFields, answer: Any, changes: ModelChanges) -> str | None:
    """Return what the earlier release did wrong in giving `answer`, or None if the answer can stay."""
    if "labels" in request:
        return "scored labels less accurately"
    if reason := (changes.chats if "messages" in request else changes.prompts):
        return reason
    return None if _fits_schemas(request, answer) else "did not check answers against their schemas"


def _fits_schemas(request: RequestFields, answer: Any) -> bool:
    """Return whether a saved answer passes the checks that a new one gets. Several choices come as a list."""
    try:
        tools = Toolset.of(request.get("functions") or request.get("tools"))
        choice = tool_choice_of(request.get("function_call") or request.get("tool_choice"), tools)
        if choice.is_required:
            schemas = reply_schemas(None, tools, choice.names)
        else:
            schemas = reply_schemas(schema_of(request.get("response_format")), tools if choice.names else None)
        if schemas is None:
            return True
        if request.get("n", 1) != 1 and isinstance(answer, str):
            answer = json.loads(answer)
        texts = answer if isinstance(answer, list) else [answer]
        # In a table, an answer that is one JSON string was saved without its quotes.
        return all(_passes(schemas, text) or (schemas.answer and _passes(schemas, json.dumps(text))) for text in texts)
    except (LlamaKVError, ValueError, TypeError, KeyError):  # The run will say what is wrong with the row.
        return False


def _passes(schemas: ReplySchemas, text: str) -> bool:
    """Replay one choice's text, or the tool calls that it holds as JSON, through the engine's check."""
    check = schemas.new_check()
    calls = _calls_in(text) if schemas.tools else []
    try:
        check.take(Text(text))
        for call in calls:
            check.take(call)
        check.finish(is_cut_off=False)
    except InvalidAnswerError:
        return False
    return True


def _calls_in(text: str) -> list[ToolCall]:
    try:
        functions = [call["function"] for call in json.loads(text)]
        return [ToolCall(number, each["arguments"], each["name"]) for number, each in enumerate(functions)]
    except (ValueError, TypeError, KeyError):
        return []
