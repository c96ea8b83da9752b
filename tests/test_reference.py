"""docs/reference.md names all that is public, and nothing that does not exist.

A signature gives every argument with its default, and the tables say what each means. A section
shares the rows of each section that it links to in a paragraph that begins with "It also". After
"The command also", it shares only the flags.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
import tomllib
import typing
from collections import Counter
from pathlib import Path

import pytest

import mlindex
import mlindex.integrations
from mlindex.builder.source import SOURCE_OPTIONS
from mlindex.cli import COMMANDS
from mlindex.index.index import SourceView
from mlindex.maintenance.verify import Verification
from mlindex.stages.pipeline import UPDATE_FLAGS

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs" / "reference.md").read_text()
SECTIONS = {
    re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-"): text
    for heading, text in re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", PAGE, re.M)
}
SIGNATURES = {
    title: " ".join(arguments.split())
    for block in re.findall(r"^```text\n(.*?)^```", PAGE, re.M | re.S)
    for title, arguments in re.findall(r"^([\w.]+)\((.*?)\)$", block, re.M | re.S)
}
PUBLIC = {name: getattr(mlindex, name) for name in mlindex.__all__}
ERRORS = {n for n, one in PUBLIC.items() if isinstance(one, type) and issubclass(one, Exception)}

# What `**options` stands for. A Loader's are torch's.
OPTIONS = {
    "Source": SOURCE_OPTIONS,
    "build_index": SOURCE_OPTIONS,
    "update_index": UPDATE_FLAGS,
}
# These have no underscore, as other modules or frameworks use them, but are not for users.
INTERNAL = {
    "Budget": {"records"},
    "ReadOptions": {"disk_cache", "file_reader", "retry_policy", "threads"},
    "Loader": {"batch_sampler"},
    "SteppedSampler": {"sampler", "follower"},
    "PositionSampler": {"padding"},
    "Source": {"is_last"},
    "_Rows": {"folder", "root"},
}


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def own_rows(anchor):
    for table in re.findall(r"(?:^\|.*\n)+", SECTIONS[anchor], re.M):
        head, _, *body = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        yield from (dict(zip(head, cells, strict=True)) for cells in body)


def shared(anchor, opening="It"):
    """This section, and those that it shares."""
    yield anchor
    for paragraph in re.findall(rf"^{opening} also (?:.+\n)+", SECTIONS[anchor], re.M):
        for other in re.findall(r"\]\(#(.*?)\)", paragraph):
            yield from shared(other, opening)


def listed_in(anchor, *columns, opening="It"):
    rows = (row for section in shared(anchor, opening) for row in own_rows(section))
    return {name for row in rows for column in columns for name in quoted(row.get(column, ""))}


def flags_of(anchor):
    cells = listed_in(anchor, "Argument", "Flag", opening="(?:It|The command)")
    return {cell.split()[0] for cell in cells if cell.startswith("-")}


def spelled(function):
    """Its parameters as the page writes them, without `self` and annotations."""
    parameters = inspect.signature(function).parameters.values()
    return [
        one.replace(
            annotation=one.empty, default=... if inspect.isfunction(one.default) else one.default
        )
        for one in parameters
        if one.name != "self"
    ]


def documented(title):
    """The parameters of its signature. A closing `...` stands for those of the sampler above."""
    own = SIGNATURES[title].removesuffix(", ...")
    parameters = spelled(eval(f"lambda {own}: None", dict(PUBLIC)))
    if own != SIGNATURES[title]:
        above = documented("MultiLevelBatchSampler")
        parameters += [one for one in above if one.kind is one.KEYWORD_ONLY]
    return parameters


def check_arguments(anchor, title, function, options=()):
    parameters = spelled(function)
    assert f"\n{title}(" in SECTIONS[anchor]
    assert documented(title) == parameters

    named = (one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    real = {one.name for one in named}
    in_tables = {name for name in listed_in(anchor, "Argument") if not name.startswith("-")}
    assert in_tables - real - set(options) == set()

    prose = re.sub(r"```.*?```", "", SECTIONS[anchor], flags=re.S)
    explained = in_tables | set(quoted(prose))
    assert set(options) - real - explained == set()
    assert real - explained - listed_in("common-arguments", "Argument") == set()
    return real


def check_members(anchor, cls, arguments=()):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mlindex")]
    real = {name for base in ours for name in {*vars(base), *inspect.get_annotations(base)}}
    real -= {name for base in ours for name in INTERNAL.get(base.__name__, ())}
    listed = listed_in(anchor, "Member")
    names = {one.partition("(")[0] for one in listed}
    if not dataclasses.is_dataclass(cls):  # Others' annotations may promise what a subclass sets.
        real = {name for name in real if hasattr(cls, name)}
    assert names - real - set(arguments) == set()

    inherited = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    public = {name for name in real - inherited if not name.startswith("_")}
    assert public - names - set(arguments) == set()
    for member in listed:
        name = member.partition("(")[0]
        if inspect.isroutine(method := getattr(cls, name, None)):
            assert member == f"{name}{inspect.Signature(spelled(method))}"


def check(title, thing):
    anchor = thing.__name__.lower()
    arguments = check_arguments(anchor, title, thing, OPTIONS.get(title, ()))
    if inspect.isclass(thing):
        check_members(anchor, thing, arguments)


SPECIAL = {"Index", "SAMPLERS", "ResolutionBatchSampler"}


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - ERRORS - SPECIAL))
def test_a_name_has_its_signature_arguments_defaults_and_members(name):
    check(name, PUBLIC[name])


def test_an_index_and_its_sources_have_their_members():
    check_arguments("index", "Index.open", mlindex.Index.open)
    check_members("index", mlindex.Index, {"open"})
    check_members("a-source-of-an-index", SourceView)


def test_the_registry_has_its_members():
    assert [name for name in vars(mlindex.SAMPLERS) if name[0] != "_"] == ["class_map"]
    check_members("samplers", type(mlindex.SAMPLERS), {"class_map"})


def test_the_resolution_sampler_has_the_keys_that_are_its_own():
    cls, anchor = mlindex.ResolutionBatchSampler, "resolutionbatchsampler"
    check_arguments(anchor, cls.__name__, cls)
    check_members("multilevelbatchsampler", cls)
    own = cls.para_dict.keys() - mlindex.MultiLevelBatchSampler.para_dict.keys()
    assert listed_in(anchor, "Key") == own


def test_results_have_their_members():
    check_members("verification", Verification)
    for function in (mlindex.gc_index, mlindex.export_index):
        check_members(function.__name__, typing.get_type_hints(function)["return"])


@pytest.mark.parametrize(
    "name",
    [
        # Importing a framework takes seconds.
        pytest.param(one.name, marks=[pytest.mark.frameworks] * (one.name != "scepter"))
        for one in pkgutil.iter_modules(mlindex.integrations.__path__)
        if one.name != "model_inputs"  # `transformers` exports what is public of it.
    ],
)
def test_an_integration_has_its_names(name):
    module = importlib.import_module(f"mlindex.integrations.{name}")
    own = {
        f"{module.__name__}.{name}": one
        for name, one in vars(module).items()
        if name in getattr(module, "__all__", ())
        or (name[0] != "_" and getattr(one, "__module__", None) == module.__name__)
    }
    assert {title for title in SIGNATURES if title.startswith(module.__name__)} == set(own)
    for title, thing in own.items():
        check(title, thing)


def test_every_error_has_its_bases():
    listed = {
        quoted(row["Class"])[0]: quoted(row["Is also"]) for row in own_rows("errors-and-warnings")
    }
    assert listed == {
        name: [base.__name__ for base in PUBLIC[name].__bases__ if base is not mlindex.MlindexError]
        for name in ERRORS
    }


def test_no_signature_is_of_a_name_that_does_not_exist():
    ours = {title.removesuffix(".open") for title in SIGNATURES if "integrations" not in title}
    assert ours <= PUBLIC.keys()
    assert set(re.findall(r"^mlindex (\w+) \[?[A-Z]", PAGE, re.M)) == COMMANDS.keys()


def test_every_common_argument_is_in_several_signatures():
    uses = Counter(one.name for title in SIGNATURES for one in documented(title))
    assert [name for name in listed_in("common-arguments", "Argument") if uses[name] < 2] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_its_flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"mlindex.cli.{command}").add_arguments(parser)
    (anchor,) = (key for key, text in SECTIONS.items() if f"\nmlindex {command} " in text)
    listed = flags_of(anchor) | flags_of("commands")
    assert listed == {flag for action in parser._actions for flag in action.option_strings}


def test_every_extra_is_listed():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert listed_in("extras", "Extra") == extras["optional-dependencies"].keys()
