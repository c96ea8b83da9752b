"""Each layer imports only those before it, in the order that docs/architecture.md gives."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "mlindex"
TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("## Layers")[2].partition("##")[0]
LAYERS = ["wording", "errors", *re.findall(r"^\| `(\w+)` \|", TABLE, re.M)]


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_folder_and_module_is_a_layer():
    assert {path.stem for path in PACKAGE.iterdir() if path.name[0] != "_"} == {*LAYERS, "py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_lower_ones(layer):
    higher = tuple(f"mlindex.{name}." for name in LAYERS[LAYERS.index(layer) + 1 :])
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert files
    assert [
        (f.name, name) for f in files for name in imported(f) if f"{name}.".startswith(higher)
    ] == []


def test_no_module_imports_anothers_private_name():
    names = {(f.name, name) for f in PACKAGE.rglob("*.py") for name in imported(f)}
    private = {pair for pair in names if re.fullmatch(r"mlindex\..*\._[A-Za-z]\w*", pair[1])}
    assert private == {("opening.py", "mlindex.samplers.records.opening._Held")}  # For old pickles.
