"""`create_chat_completion` on a wrapped `Llama`: runs the chat handler, and makes the reply follow its JSON schemas.

Constrained decoding uses the stock converter's GBNF wherever that follows the schema, so that the reply is the one that
a plain `Llama` gives. Other schemas go to llguidance. Every reply is then validated.
"""

import contextvars
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llama_cpp.llama_grammar import PRIMITIVE_RULES, LlamaGrammar, json_schema_to_gbnf

from llamakv.cache.namespaces import memoized
from llamakv.errors import LlamaKVError
from llamakv.llamacpp.sampling import Grammar, GuidedGrammar
from llamakv.llamacpp.stock import Arguments, chat_formatter_of, stand_in_for
from llamakv.output.schemas import UnservableSchemaError, guide_for, schema_of, subschemas
from llamakv.output.tools import INPUT_GRAMMAR, Toolset
from llamakv.output.validation import ReplyCheck, ReplySchemas, reply_schemas, validator_for
from llamakv.prompt.template import handler_of
from llamakv.protocols.completions import Json
from llamakv.protocols.translation import events_in
from llamakv.wrapper.completion import check_prompt_length
from llamakv.wrapper.runner import CallRunner

# The stock converter writes a rule for each repetition and each optional property, and llama.cpp refuses many more.
_MOST_REPETITIONS = 256
_MOST_PROPERTIES = 40
_REPETITION_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems")
# The stock converter ignores these.
_IGNORED_KEYWORDS = {
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minProperties",
    "maxProperties",
    "propertyNames",
}
_STOCK_CHARACTER = f"char ::= {PRIMITIVE_RULES['char'].content}"
_JSON_CHARACTER = _STOCK_CHARACTER.replace(r'[^"\\]', r'[^"\\\x00-\x1F]')


def chat(runner: CallRunner, arguments: Arguments, stock: Callable[..., Any], *, is_subclassed: bool) -> Any:
    """Answer a chat with the `Llama`'s own handler. The result is a completion, or an iterator of chunks.

    A handler that is only a template, or a stock multimodal one, runs on a stand-in for the `Llama`, which lets llamakv
    tokenize the prompt and choose the grammar. Any other handler runs through `stock`.
    """

    def run() -> Any:
        llm = runner.model.llm
        if projector := runner.model.projector():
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


def format_arguments(response_format: Any) -> Arguments:
    """Return the arguments that make the stock handlers follow `response_format`.

    They know only `json_object`, and give any JSON, or crash, for a schema that their converter fails on.
    """
    schema = _schema_in(response_format)
    if schema is None:
        return {}
    if not schema:
        return {"response_format": {"type": "json_object"}}
    stock = {"response_format": {"type": "json_object", "schema": schema}}
    try:
        guide = guide_for(schema)
    except UnservableSchemaError:
        if _suits_stock_converter(json.dumps(schema)):
            return stock
        if response_format["type"] == "json_schema":
            raise
        # As on a plain `Llama`, the model may write any object. It is then validated like every answer.
        return {"response_format": {"type": "json_object"}}
    # A plain `Llama` ignores `json_schema`, so there is nothing to stay alike to.
    is_stock = response_format["type"] == "json_object" and _suits_stock_converter(json.dumps(schema))
    return stock if is_stock else {"response_format": None, "grammar": GuidedGrammar(guide)}


def call_arguments(arguments: Arguments) -> Arguments:
    """Return the grammar for the completion behind a chosen tool's call, if the stock one would not hold it."""
    schema = _functions_in(arguments).get(_chosen_in(arguments), {}).get("parameters")
    if not isinstance(schema, dict) or not schema:
        return {}
    try:
        guide = guide_for(schema)
    except LlamaKVError:  # The stock grammar does what it can, as on a plain `Llama`.
        return {}
    return {} if _suits_stock_converter(json.dumps(schema)) else {"grammar": GuidedGrammar(guide)}


def with_valid_strings(grammar: LlamaGrammar) -> LlamaGrammar:
    """Return `grammar` without the stock converter's fault of allowing raw control characters in JSON strings."""
    text = Grammar.of(grammar).text
    if _STOCK_CHARACTER not in text:
        return grammar
    return LlamaGrammar.from_string(text.replace(_STOCK_CHARACTER, _JSON_CHARACTER))


def schemas_in(arguments: Arguments) -> ReplySchemas | None:
    """Return the schemas that the reply to these arguments of `create_chat_completion` must fit, if there are any."""
    functions, chosen = _functions_in(arguments), _chosen_in(arguments)
    tools = []
    for name, function in functions.items():
        is_strict = function.get("strict") or INPUT_GRAMMAR in function
        # A plain `Llama` takes any schema, such as one with `"type": "int"`, so only a strict tool's must be valid.
        is_checked = is_strict or (name == chosen and _is_valid(function))
        tools.append(function if is_checked else {"name": name})
    required = [chosen] if chosen in functions else []
    return reply_schemas(_schema_in(arguments["response_format"]), Toolset.of(tools), required)


def validated(result: Any, schemas: ReplySchemas) -> Any:
    """Return a chat completion, or a stream of its chunks, which raises `InvalidAnswerError` if it breaks a schema."""
    if not isinstance(result, dict):
        return _validated_chunks(result, schemas, contextvars.copy_context())
    _check_part(result, {}, schemas)
    return result


def _validated_chunks(chunks: Iterator[Json], schemas: ReplySchemas, context: contextvars.Context) -> Iterator[Json]:
    """Yield the chunks of a stream, each once it has been checked.

    The checks run in `context`, which has the memos of the call that made the stream.
    """
    checks: dict[int, ReplyCheck] = {}
    for chunk in chunks:
        context.run(_check_part, chunk, checks, schemas)
        yield chunk
    # A handler of the user's own may end its stream with no finish reason.
    for check in checks.values():
        context.run(check.finish, is_cut_off=False)


def _check_part(result: Json, checks: dict[int, ReplyCheck], schemas: ReplySchemas) -> None:
    """Check a completion, or one chunk of a stream. `checks` holds the check of each choice that has not ended."""
    for choice in result["choices"]:
        index = choice.get("index", 0)
        message = choice.get("message") or choice.get("delta") or {}
        if index not in checks:
            checks[index] = schemas.new_check()
        if message.get("function_call") and not message.get("tool_calls"):
            message = message | {"tool_calls": [{"function": message["function_call"]}]}
        for event in events_in({"choices": [{"message": message}]}):
            checks[index].take(event)
        if choice.get("finish_reason") or "message" in choice:
            checks.pop(index).finish(is_cut_off=choice.get("finish_reason") == "length")


def _functions_in(arguments: Arguments) -> dict[str, Mapping[str, Any]]:
    """Return the call's tools by name.

    A handler may take tools of any shape, so only the named functions among them are read.
    """
    listed = map(_function_in, arguments["functions"] or arguments["tools"] or ())
    return {each["name"]: each for each in listed if each.get("name") and isinstance(each["name"], str)}


def _chosen_in(arguments: Arguments) -> str:
    """Return the name of the tool that must be called. It is empty if there is none."""
    return str(_function_in(arguments["function_call"] or arguments["tool_choice"]).get("name", ""))


def _function_in(tool: Any) -> Mapping[str, Any]:
    """Return the function that a tool or a `tool_choice` describes. It is empty if there is none."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _is_valid(function: Mapping[str, Any]) -> bool:
    """Return whether a function's parameters are a valid JSON schema."""
    try:
        validator_for(Toolset.of([function]).parameters_of(function["name"]))
    except LlamaKVError:
        return False
    return True


def _schema_in(response_format: Any) -> Mapping[str, Any] | None:
    """Return the JSON schema that a `response_format` asks for, or None.

    Formats of other types are left to the handler, as on a plain `Llama`.
    """
    is_json = isinstance(response_format, Mapping) and response_format.get("type") in ("json_object", "json_schema")
    return schema_of(response_format) if is_json else None


@memoized(64)
def _suits_stock_converter(schema: str) -> bool:
    """Return whether the stock converter makes a grammar that follows this schema, and that llama.cpp accepts."""
    for part in subschemas(json.loads(schema)):
        repetitions = max(part.get(name, 0) for name in _REPETITION_KEYWORDS)
        is_too_large = repetitions > _MOST_REPETITIONS or len(part.get("properties", ())) > _MOST_PROPERTIES
        has_escapes = "\\" in json.dumps([part.get("enum"), part.get("const")], ensure_ascii=False)
        if is_too_large or has_escapes or "pattern" in part or part.keys() & _IGNORED_KEYWORDS:
            return False
    try:
        json_schema_to_gbnf(schema)
    except Exception:  # The converter fails with assertions, bad indices and endless recursion.
        return False
    return True
