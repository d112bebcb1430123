"""What mypy makes of a user's program."""

import inspect
import subprocess
import sys
from pathlib import Path

from llama_cpp import Llama

ROOT = Path(__file__).parents[2]
# Following every import would take mypy half a minute.
CONFIG = f"""
[mypy]
strict = True
follow_imports = skip
mypy_path = {ROOT}
[mypy-llamakv,llamakv.wrapper.llama,llamakv.wrapper.signatures,llamakv.wrapper.kv,llama_cpp,llama_cpp.llama,llama_cpp.llama_types]
follow_imports = silent
"""
PROGRAM = """
from pathlib import Path

import llamakv
from llama_cpp import Llama

llm = llamakv.wrap(Llama("model.gguf"))
plain: Llama = llm
system = {"role": "system", "content": "Be brief."}
answer = llm.create_chat_completion([system, {"role": "user", "content": "Hi"}], max_tokens=16)
count: int = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
count = llm("Once")["usage"]["prompt_tokens_details"]["cached_tokens"]
*chunks, last = llm("Once", max_tokens=8, stream=True, stream_options={"include_usage": True})
count = last["usage"]["prompt_tokens_details"]["cached_tokens"]
for chunk in llm.create_chat_completion(messages=[system], stream=True, stream_options={"include_usage": True}):
    print(chunk["choices"][0]["delta"], chunk.get("usage"))
llm.create_completion([1, 2], None, 8, stream=count > 0, stream_options=None)
llm.kv.warm(Path("handbook.txt"))

text: str = answer["usage"]["prompt_tokens_details"]["cached_tokens"]  # type: ignore[assignment]
answer["usage"]["details"]  # type: ignore[typeddict-item]
llm("Once", max_token=8)  # type: ignore[call-overload]
llm.create_completion("Once", temperature="hot")  # type: ignore[call-overload]
"""


def test_mypy_takes_the_documented_calls_and_still_finds_mistakes(tmp_path):
    """Under `strict`, an ignored error that does not occur is an error itself."""
    program = PROGRAM + "\nfrom typing import Any\nvalue: Any = None\n"
    for name in ("__call__", "create_completion", "create_chat_completion"):
        _, *parameters = inspect.signature(getattr(Llama, name)).parameters
        program += f"llm.{name}({', '.join(f'{each}=value' for each in parameters)})\n"
    (tmp_path / "program.py").write_text(program)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    result = subprocess.run([sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
