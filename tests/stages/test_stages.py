"""All the stages together, on each engine."""

import pytest

from mlindex import build_index, update_index
from mlindex.engine import records as shaped
from tests.builder.helpers import by_split, records, write_parts
from tests.engine.test_ray import cluster, pytestmark  # noqa: F401


def curated(folder, tmp_path, transform, **running):
    """The outcome of a build, an update and a derivation whose tables do not fit in a task."""
    build_index(
        f"{tmp_path}/in/*",
        folder / "built",
        rename={"kind": "label"},
        join=[{"text": f"record {n}", "score": n % 7} for n in range(0, 1500, 2)],
        on="text",
        compute={"good": "coalesce(score, 1) > 0"},
        transform=transform,
        where="good == true",
        exclude={"id": range(0, 3000, 5)},
        holdout={"val": 0.2},
        holdout_key="id",
        source_by="label",
        **running,
    )
    update_index(folder / "built", include={"id": range(100, 900)}, **running)
    build_index(folder / "built", folder / "copied", **running)
    return by_split(build_index(folder / "copied", folder / "derived", where="id>200", **running))


@pytest.fixture
def expected(tmp_path, small_tasks):
    write_parts(tmp_path / "in", records(0, 1200), [300, 700])
    found = curated(tmp_path / "threads", tmp_path, lambda batch: batch)
    kept = [n for n in range(201, 900) if n % 5 and n % 14]
    assert sorted(found["train"] + found["val"]) == kept
    return found


@pytest.mark.slow
def test_processes_give_what_threads_do(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(shaped, "_MANY_ROWS", 16)
    assert curated(tmp_path / "processes", tmp_path, "copy:copy", workers=2) == expected


@pytest.mark.ray
def test_ray_gives_what_threads_do(tmp_path, expected, cluster):  # noqa: F811
    running = {"engine": "ray", "ray_address": cluster}
    assert curated(tmp_path / "ray", tmp_path, lambda batch: batch, **running) == expected
