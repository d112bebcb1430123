"""Run the benchmarks on this machine, and write the tables of docs/benchmarks.md and the chart beside it."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.parts import PARTS
from benchmarks.runner import MODEL_REPOS, flag_of, run_parts

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
_INPUTS = {name: f"{repo} in Q8_0, which is downloaded by default" for name, repo in MODEL_REPOS.items()} | {
    "llama_server": "llama-server, built from the source of the installed llama-cpp-python",
    "vocabulary": "ggml-vocab-qwen35.gguf, from llama.cpp's folder of models",
    "banking": "a CSV file of banking queries, with the columns text and truth",
    "conversations": "gzipped JSON Lines, with a list of messages on each line",
    "trace": "Mooncake's conversation trace, as gzipped JSON Lines",
}


def existing_file(text: str) -> Path:
    if not os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    for name, description in _INPUTS.items():
        parser.add_argument(flag_of(name), type=existing_file, metavar="FILE", help=description)
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--quick", action="store_true", help="check the parts at tiny sizes, on a copy of the page")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="write a copy of the page into this folder")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of llama.cpp, on every side")
    parser.add_argument("--gpu-layers", type=int, default=0, help="how many layers every side puts on a GPU")
    parser.add_argument("--patience", type=float, default=2, help="stop a part after this many times its usual time")
    options = parser.parse_args()
    options.page = PAGE
    if options.quick or options.output:
        folder = options.output or Path(tempfile.mkdtemp(prefix="llamakv-benchmarks-"))
        folder.mkdir(parents=True, exist_ok=True)
        options.page = folder / PAGE.name
        if not options.page.exists():
            shutil.copy(PAGE, options.page)
    failed = run_parts({name: PARTS[name] for name in options.only or PARTS}, options)
    print(f"\nThe tables are in {options.page}.")
    if failed:
        raise SystemExit(f"Some parts failed. To run them again, add --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
