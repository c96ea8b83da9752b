import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from mlindex import Index, MlindexWarning, build_index, gc_index, update_index, verify_index
from mlindex.index.lineage import Lineage
from tests.builder.helpers import records


def contents(folder):
    assert verify_index(folder).problems == {}
    index = Index.open(folder)
    return index.version, list(index)


@pytest.mark.slow
def test_kill_9_at_any_step_leaves_the_old_version_or_the_new(tmp_path, small_tasks):
    (before,) = (
        build_index(records(0, 200), tmp_path / "old", block_rows=16).root.sources[0].partitions
    )
    options = {"exclude": {"id": [3, 199]}}
    command = [
        sys.executable,
        "-m",
        "tests.builder.killed_updates",
        tmp_path,
        json.dumps(options),
    ]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])

    *killed, finished = (tmp_path / str(n) for n in range(len(list(tmp_path.iterdir())) - 1))
    old, new = contents(tmp_path / "old"), contents(finished)
    assert new == (2, records(0, 3) + records(4, 199))
    found = [contents(folder) for folder in killed]
    assert len(found) > 20
    assert all(one in (old, new) for one in found)
    assert (found[0], found[-1]) == (old, new)
    for folder in killed:
        with warnings.catch_warnings(action="ignore", category=MlindexWarning):  # Done already.
            index = update_index(folder, **options)
        gc_index(folder, keep_days=0)
        assert contents(folder)[1] == new[1]
        rows = Lineage(index.folder, index.root).since("default", None, 200, before.fingerprint)
        assert rows.dropped_within(0, 200).tolist() == [3, 199]
