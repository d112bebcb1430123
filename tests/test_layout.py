"""Rules of the source that no linter holds."""

import ast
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
