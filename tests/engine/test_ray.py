import os
import sys
import time

import pytest

from mlindex import (
    ArgumentError,
    Index,
    ManifestError,
    MissingExtraError,
    build_index,
    update_index,
    verify_index,
)
from mlindex.cli import main
from mlindex.engine import ray as ray_engine
from mlindex.storage import Location
from tests.builder.helpers import records, write_parts
from tests.engine.cluster import ray_cluster
from tests.indexes import write_index

# Ray leaves files and child processes to its own finalisers, and warns of its future defaults.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::FutureWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ray_cluster(tmp_path_factory.mktemp("home"), nodes=2) as address:
        yield address


@pytest.mark.ray
def test_a_cluster_drops_duplicates_and_repeats_as_one_machine_does(cluster, tmp_path, small_tasks):
    rows = [{"id": n, "key": n * n % 701} for n in range(3000)]
    glob = write_parts(tmp_path / "in", rows, range(500, 3000, 500))
    options = {"unique": "key", "repeat": "id % 3 / 2"}
    local = build_index(glob, tmp_path / "local", **options)
    remote = build_index(glob, tmp_path / "remote", engine="ray", ray_address=cluster, **options)
    assert list(remote) == list(local) != []


@pytest.mark.ray
def test_a_cluster_that_loses_workers_builds_the_same_index(
    cluster, minio, tmp_path, small_tasks, monkeypatch
):
    log, run = tmp_path / "log", ray_engine._run
    log.mkdir()

    def dying(task, marker):
        """Kill the worker once for each kind of task, when its files are written."""
        import ray

        result = run(task, marker)
        (log / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        kind = type(task.args[0]).__name__ if getattr(task, "args", None) else ""
        if kind in ("Scatter", "WriteLeaves") and not (log / f"killed-{kind}").exists():
            (log / f"killed-{kind}").touch()
            os.kill(os.getpid(), 9)
        return result

    glob = write_parts(tmp_path / "in", records(0, 3000), range(300, 3000, 300))
    text = tmp_path / "a.csv"
    text.write_text("id,kind\n" + "".join(f"{n},{n % 2}\n" for n in range(500)))
    sources = {"parquet": glob, "csv": text, "dicts": records(0, 50)}
    options = {"where": "id>4", "bucket": "kind", "shuffle": True}
    local = build_index(sources, tmp_path / "local", **options)

    monkeypatch.setattr(ray_engine, "_run", dying)
    url = f"{minio.url}/on-ray"
    options |= {"engine": "ray", "ray_address": cluster, "storage_options": minio.options}
    index = build_index(sources, url, **options)
    assert len(list(log.glob("killed-*"))) == len(list(log.glob("node-*"))) == 2
    assert index.fingerprint == local.fingerprint
    assert list(index) == list(local)
    assert verify_index(url, minio.options)


@pytest.mark.ray
def test_the_command_builds_on_a_shared_disk_and_reads_no_records_itself(
    cluster, out, tmp_path, monkeypatch
):
    glob = write_parts(tmp_path / "in", records(0, 100), [50])
    with monkeypatch.context() as patch:
        for method in ("open", "read_range"):
            patch.delattr(Location, method)
        # A summary looks at some written records, for what their media will cost.
        flags = ["--shuffle", "--quiet", "--engine", "ray", "--ray-address", cluster]
        assert main(["build", glob, "-o", str(out), *flags]) == 0
    assert list(Index.open(out)) == list(build_index(glob, tmp_path / "local", shuffle=True))


@pytest.mark.ray
def test_a_cluster_updates_an_index_as_one_machine_does(cluster, tmp_path, small_tasks):
    def updated(name, **running):
        write_index(tmp_path / name, {"a": {"x": 900, "y": 20}, "b": 50})  # Without statistics.
        stages = {"exclude": {"id": range(100, 900, 7)}, "where": "id!=333"}
        return update_index(tmp_path / name, **stages, **running).root

    local, remote = updated("local"), updated("remote", engine="ray", ray_address=cluster)
    assert (remote.all_sources, remote.lineage) == (local.all_sources, local.lineage)
    assert (remote.splits, len(remote.lineage)) == ({"train": 854}, 1)
    assert verify_index(tmp_path / "remote")


@pytest.mark.ray
def test_a_tasks_error_comes_back_as_it_is_and_the_callers_ray_stays_up(cluster, out, tmp_path):
    import ray

    (tmp_path / "a.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(ManifestError) as local:
        build_index(tmp_path / "a.parquet", out)
    with ray.init(cluster):
        with pytest.raises(ManifestError) as remote:
            build_index(tmp_path / "a.parquet", out, engine="ray")
        assert ray.is_initialized()
    assert str(remote.value) == str(local.value)


@pytest.mark.ray
def test_a_failed_build_lets_its_running_tasks_end(cluster, tmp_path):
    def fail():
        raise ManifestError("bad row")

    def write():
        time.sleep(1)
        (tmp_path / "late").touch()

    engine = ray_engine.ray_engine(cluster, None, Location.of(tmp_path))
    with pytest.raises(ManifestError, match="bad row"), engine as run:
        list(run([fail, write]))
    assert (tmp_path / "late").exists()


def test_a_node_that_cannot_see_the_output_runs_no_task(out):
    with pytest.raises(ArgumentError, match=f"cannot see {out}\\. "):
        ray_engine._run(pytest.fail, Location.of(out) / "scratch/0/shared")


def test_a_missing_ray_is_named(out, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match="'ray' extra"):
        build_index(records(0, 1), out, engine="ray")
