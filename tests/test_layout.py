"""Rules of the source that no linter holds, and the architecture page's map of it."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import llamakv

SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in Path(llamakv.__file__).parent.rglob("*.py")}


def test_no_two_types_share_a_name():
    homes = defaultdict(list)
    for path, module in SOURCES.items():
        for node in module.body:
            name = node.name if isinstance(node, ast.ClassDef) else ""
            if isinstance(node, ast.Assign) and "TypeVar" not in ast.unparse(node.value):
                name = ast.unparse(node.targets[0])
            name = name.lstrip("_")
            if name[:1].isupper() and not name.isupper():
                homes[name].append(path.name)
    assert "Model" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_architecture_page_names_only_real_paths_and_every_folder():
    root = Path(llamakv.__file__).parent
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page)) - {"llamakv/", "tests/"}
    assert {name for name in named if not (root / name).exists()} == set()
    assert {f"{path.parent.relative_to(root).as_posix()}/" for path in SOURCES} - named == {"./"}
