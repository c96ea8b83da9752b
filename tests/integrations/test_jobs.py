"""Epochs of length buckets on two processes, with a kill and a resume from default checkpoints."""

import json
from pathlib import Path

import pytest

from mlindex import MultiLevelBatchSampler, build_index
from tests.integrations.launching import launched, output_of
from tests.sampling import take

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

SCRIPT = Path(__file__).with_name("jobs.py")
ROWS = 23  # Buckets of 9 and 14. The first ends with one record for two ranks, so one is padded.


@pytest.fixture
def index(tmp_path):
    records = [
        {"id": n, "input_ids": [n] * (1 + n % 3 if n < 9 else 5 + n % 3)} for n in range(ROWS)
    ]
    return build_index(records, tmp_path / "index", bucket="len(input_ids):4")


def kill_and_resume(framework, folder, kill_at):
    with launched(SCRIPT, framework, folder, kill_at, processes=2) as process:
        output, _ = process.communicate()
    assert "SIGKILL" in output, output
    output_of(SCRIPT, framework, folder, processes=2)


def logged(file):
    return list(map(json.loads, file.read_text().splitlines()))


@pytest.mark.parametrize(("framework", "steps"), [("whole", 7), ("short", 3)])
def test_lightning_goes_on_from_the_end_of_the_last_epoch(index, tmp_path, framework, steps):
    kill_and_resume(framework, tmp_path, steps + 2)
    for rank in range(2):
        sampler, expected = (
            MultiLevelBatchSampler(index, 2, rank, num_replicas=2, endless=False),
            [],
        )
        for epoch in range(3):
            sampler.set_epoch(epoch)
            batches = take(sampler, steps)
            expected += [[r["id"] for r in batch if "__padding__" not in r] for batch in batches]
        assert logged(tmp_path / f"killed-{rank}") == expected[: steps + 2]
        assert logged(tmp_path / f"resumed-{rank}") == expected[steps:]


def test_the_trainer_learns_from_each_example_three_times_and_evaluates_it_once(index, tmp_path):
    kill_and_resume("trainer", tmp_path, 11)
    for rank in range(2):
        killed, resumed = (logged(tmp_path / f"{name}-{rank}") for name in ("killed", "resumed"))
        assert (len(killed), len(resumed), killed[10]) == (11, 11, resumed[0])
        results = json.loads((tmp_path / f"results-{rank}").read_text())
        assert results["uses"] == [3] * ROWS
        assert list(results["predicted"].values()) == [list(range(ROWS))] * 5
        assert list(results["loss"].values()) == [pytest.approx(11)] * 5
