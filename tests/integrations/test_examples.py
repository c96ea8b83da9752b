"""Each example under examples/ is killed in mid-run, and must end as if it had not been."""

import json
import re
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from mlindex import MultiLevelBatchSampler, build_index
from tests import servers
from tests.integrations.launching import REPOSITORY, launched, output_of
from tests.sampling import take

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

STEPS, SAVE_EVERY, KILLED_AT, BATCH = 12, 4, 7, 3
LAST_SAVE = KILLED_AT // SAVE_EVERY * SAVE_EVERY
REPORT = re.compile(r"step (\d+) rank (\d+) loss \S+ rows (\[.*?\])")
WEIGHTS = {
    "ddp": "last.pt",
    "lightning": "last.ckpt",
    "accelerate": f"step-{STEPS:09}/model.safetensors",
    "trainer": f"checkpoint-{STEPS}/model.safetensors",
}


class Withholding(servers.FileHandler):
    """Answers for `server.withheld` only on `server.release`, so a run waits to be killed."""

    def do_GET(self):
        if self.path in self.server.withheld:
            self.server.release.wait()
        super().do_GET()


@pytest.fixture
def data(tmp_path):
    """An index of images that are served over HTTP. No image comes twice in a run."""
    from PIL import Image

    random = np.random.default_rng(0)
    names = [f"{row}.png" for row in range(200)]
    for name in names:
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(tmp_path / name)
    build_index([{"path": name} for name in names], tmp_path / "index", workers=1)
    with servers.http_server(tmp_path, Withholding) as server:
        server.withheld, server.release = set(), threading.Event()
        try:
            yield SimpleNamespace(index=tmp_path / "index", server=server)
        finally:
            server.release.set()


def command(name, data, out, batch_size=BATCH):
    flags = {"media": f"{data.server.url}/", "out": out, "batch-size": batch_size}
    flags |= {"steps": STEPS, "save-every": SAVE_EVERY}
    script = REPOSITORY / "examples" / f"train_{name}.py"
    return [script, data.index, *(f"--{flag}={value}" for flag, value in flags.items())]


def reported(output):
    """[(step, rank, rows)]"""
    return sorted(tuple(map(json.loads, found)) for found in REPORT.findall(output))


def drawn(index, ranks, start=0, stop=STEPS):
    """What `reported` should give, from one process that draws the whole of each step."""
    size = 2 * BATCH // ranks
    batches = take(MultiLevelBatchSampler(index, 2 * BATCH, with_ids=True), stop)
    return [
        (step, rank, [record["__row__"] for record in batches[step][rank * size :][:size]])
        for step in range(start, stop)
        for rank in range(ranks)
    ]


def kill_in_mid_run(arguments, data, processes):
    *_, (_, _, first), (_, _, second) = drawn(data.index, 2, stop=KILLED_AT + 1)
    data.server.withheld = {f"/{row}.png" for row in first + second}
    output = ""
    with launched(*arguments, processes=processes) as process:
        for line in process.stdout:
            output += line
            if len(reported(output)) == 2 * KILLED_AT:
                break
    assert process.returncode == -signal.SIGKILL, output
    data.server.release.set()
    return output


def weights(name, out):
    import safetensors.torch
    import torch

    path = out / WEIGHTS[name]
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path)["model" if name == "ddp" else "state_dict"]


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_killed_run_resumes_with_the_unbroken_runs_batches_and_weights(name, data, tmp_path):
    import torch

    processes = None if name == "lightning" else 2  # Lightning starts its own.
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    unbroken = output_of(*command(name, data, whole), processes=processes)
    killed = kill_in_mid_run(command(name, data, broken), data, processes)
    resumed = output_of(*command(name, data, broken), processes=processes)

    assert reported(unbroken) == drawn(data.index, 2)
    assert reported(killed) == drawn(data.index, 2, stop=KILLED_AT)
    assert reported(resumed) == drawn(data.index, 2, start=LAST_SAVE)
    assert len(weights(name, whole)) == 4
    torch.testing.assert_close(weights(name, broken), weights(name, whole), rtol=0, atol=0)


def test_a_run_killed_on_two_processes_goes_on_with_three(data, tmp_path):
    kill_in_mid_run(command("ddp", data, tmp_path / "out"), data, 2)
    resumed = output_of(*command("ddp", data, tmp_path / "out", batch_size=2), processes=3)
    assert reported(resumed) == drawn(data.index, 3, start=LAST_SAVE)
