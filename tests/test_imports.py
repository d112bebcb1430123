"""Commands pay only for the libraries that they use."""

import subprocess
import sys

from llamakv.conversations.conversation import Turn
from llamakv.conversations.folder import ConversationFolder, Transcript

SERVER = {"fastapi", "prometheus_client", "pydantic_settings", "starlette", "uvicorn", "yaml"}
TABLES = {"narwhals", "pandas", "polars", "pyarrow", "python_calamine", "xlsxwriter", "ray"}
SCRIPT = """
import shlex, sys
from llamakv.cli.main import main
for command in sys.argv[1:]:
    try:
        main(shlex.split(command))
    except SystemExit as ending:
        print("status", ending.code, file=sys.stderr)
print(*sys.modules)
"""


def imported_by(commands):
    """`commands` has the exit status of each."""
    arguments = [sys.executable, "-c", SCRIPT, *commands]
    done = subprocess.run(arguments, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True)
    statuses = [int(line.split()[1]) for line in done.stderr.splitlines() if line.startswith("status ")]
    assert statuses == list(commands.values()), done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_commands_that_need_no_model_import_neither_the_servers_nor_the_tables_libraries():
    working = ["--help", "stats", "ls", "clear", "budget", "verify", "conversations", "batch --help", "serve --help"]
    failing = ["unpin gone", "export gone file", "import gone"]
    assert not (SERVER | TABLES) & imported_by(dict.fromkeys(working, 0) | dict.fromkeys(failing, 1))


def test_one_answer_imports_nothing_for_terminals_pdfs_or_downloads(models):
    unused = {
        "prompt_toolkit",
        "rich",
        "pygments",
        "pathspec",
        "llguidance",
        "pypdf",
        "huggingface_hub",
        "gguf",
    }
    assert not (SERVER | TABLES | unused) & imported_by({f"chat -m '{models['dense']}' -t 1 -n 1 Hi": 0})


def test_listing_conversations_and_the_chats_help_import_neither_llama_cpp_nor_pydantics_models():
    Transcript(ConversationFolder(), "saved").put(Turn("Hi"))
    imported = imported_by({"conversations": 0, "conversations show": 0, "chat --help": 0})
    assert not {"llama_cpp", "numpy", "pydantic"} & imported
