"""requirements/lowest.txt, on which CI runs a selection of the tests."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
# A second copy of these is too large to install at every run.
UNTESTED = {"accelerate", "lightning", "ray", "torch", "transformers"}


def versions(lines):
    requirements = (Requirement(line) for line in lines if line and not line.startswith("#"))
    return {
        (canonicalize_name(one.name), Version(bound.version))
        for one in requirements
        for bound in one.specifier
        if bound.operator in (">=", "==") and one.name not in UNTESTED
    }


def test_it_has_every_lower_bound_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    pinned = versions((ROOT / "requirements/lowest.txt").read_text().splitlines())
    assert versions(project["dependencies"] + extras) - pinned == set()
