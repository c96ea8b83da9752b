"""No two folders import each other, and the top ones go in the order of docs/architecture.md."""

import ast
import graphlib
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "mlindex"
TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("## Layers")[2].partition("##")[0]
LAYERS = ["wording", "errors", *re.findall(r"^\| `(\w+)` \|", TABLE, re.M)]
TREES = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}


def imported(file):
    for node in ast.walk(TREES[file]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def folder_of(name):
    path = ROOT.joinpath(*name.split("."))
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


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


def test_no_folders_import_each_other_at_any_depth():
    needs = defaultdict(set)
    for file in (file for file in TREES if file.parent != PACKAGE):
        needs[file.parent] |= {folder_of(name) for name in imported(file)} - {file.parent, ROOT}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) >= len(LAYERS) - 2


def test_no_two_classes_have_one_name():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name.lstrip("_") for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_module_imports_anothers_private_name():
    names = {(f.name, name) for f in TREES for name in imported(f)}
    private = {pair for pair in names if re.fullmatch(r"mlindex\..*\._[A-Za-z]\w*", pair[1])}
    assert {name.rpartition(".")[2] for _, name in private} == {"_Held"}  # For old pickles.
