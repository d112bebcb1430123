"""Describes the tools that a protocol defines and the client runs, such as a shell or a file editor.

A client gives only the type of such a tool, since the provider's models were trained on it. A local model needs it as
an ordinary function, with a description and a schema.
"""

import re
from collections.abc import Sequence

from llamakv.errors import LlamaKVError
from llamakv.protocols.completions import Json

_VERSION = re.compile(r"_\d{8}$")
# These need a model that was trained to point at a screen.
_SCREEN_TOOLS = ("computer", "browser")


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _number(description: str) -> Json:
    return {"type": "integer", "description": description}


def _texts(description: str) -> Json:
    return {"type": "array", "items": {"type": "string"}, "description": description}


def _function(description: str, required: Sequence[str], **properties: Json) -> Json:
    return {
        "description": description,
        "parameters": {"type": "object", "properties": properties, "required": list(required)},
    }


_EDITS = ["view", "create", "str_replace", "insert"]
_EDIT_ARGUMENTS = {
    "path": _text("The file or folder."),
    "view_range": {"type": "array", "items": {"type": "integer"}, "description": "For view: the first and last line."},
    "file_text": _text("For create: the whole text of the file."),
    "old_str": _text("For str_replace: the exact text to replace, which must occur once."),
    "new_str": _text("For str_replace: the new text."),
    "insert_line": _number("For insert: the line after which the text goes, or 0 for the start."),
    "insert_text": _text("For insert: the text."),
}
_FUNCTIONS = {
    # Anthropic's
    "bash": _function(
        "Run a command in a bash shell, which keeps its state between calls.",
        [],
        command=_text("The command."),
        restart={"type": "boolean", "description": "Restart the shell, in place of running a command."},
    ),
    "text_editor": _function(
        "View, create and edit text files.",
        ["command", "path"],
        command={"type": "string", "enum": _EDITS},
        **_EDIT_ARGUMENTS,
    ),
    "memory": _function(
        "Read and write notes that outlast this conversation. They are files in the folder /memories.",
        ["command"],
        command={"type": "string", "enum": [*_EDITS, "delete", "rename"]},
        **_EDIT_ARGUMENTS,
        old_path=_text("For rename: the present path."),
        new_path=_text("For rename: the new path."),
    ),
    "wait": _function("Wait until a running tool has its result.", [], timeout_seconds=_number("The longest wait.")),
    # OpenAI's
    "local_shell": _function(
        "Run a program on the user's machine.",
        ["command"],
        command=_texts('The program and its arguments, such as ["bash", "-c", "ls"].'),
        working_directory=_text("The folder to run it in."),
        timeout_ms=_number("The time limit in milliseconds."),
    ),
    "shell": _function(
        "Run shell commands on the user's machine, one after another.",
        ["commands"],
        commands=_texts("The command lines."),
        timeout_ms=_number("The time limit in milliseconds."),
    ),
    "apply_patch": _function(
        "Create, update or delete one file.",
        ["type", "path"],
        type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
        path=_text("The file."),
        diff=_text(
            "For create_file: every line of the file, each after a +. For update_file: hunks that each start with a "
            "line @@, and have a space before each unchanged line, - before each removed one and + before each new one."
        ),
    ),
}


def client_function(tool: Json) -> Json | None:
    """Return the description and the parameters of a typed tool, or None if it runs on the provider's side.

    Raise `LlamaKVError` for one that runs on the client, and cannot be offered.
    """
    kind = _VERSION.sub("", str(tool.get("type")))
    if kind.startswith(_SCREEN_TOOLS):
        raise LlamaKVError(f"a tool of type {tool['type']!r:.80} is not supported; describe it as a function")
    if kind == "tool_search" and tool.get("execution") == "client":
        return {"description": tool.get("description"), "parameters": tool.get("parameters")}
    environment = tool.get("environment")
    if isinstance(environment, dict) and environment.get("type") != "local":
        return None
    return _FUNCTIONS.get(kind)
