"""A wheel and a git URL each install into an empty environment, and run the main job there."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1500)]

ROOT = Path(__file__).resolve().parents[1]
MAIN_JOB = """
import collections, importlib.util, itertools, sys
import mlindex

assert mlindex.__file__.startswith(sys.prefix)
shares = {"photos": 3, "art": 1}
sampler = mlindex.MultiLevelBatchSamplerMultiSource("index", 4, probabilities=shares)
if importlib.util.find_spec("torch"):
    from torch.utils.data import DataLoader

    loader = DataLoader(mlindex.RecordDataset(), batch_sampler=sampler)
    sources = (batch["__source__"][0] for batch in loader)
else:
    sources = (batch[0]["__source__"] for batch in sampler)
print("torch" in sys.modules, sorted(collections.Counter(itertools.islice(sources, 1024)).items()))
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_runs_without_torch_and_with_it(tmp_path, origin):
    package = "git+" + ROOT.as_uri().replace("://", "://localhost", 1)  # Older pips want a host.
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (wheel,) = tmp_path.glob("mlindex-*.whl")
        package = wheel.as_uri()
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    install = [
        programs / "pip",
        "install",
        "--no-compile",
        "-c",
        ROOT / "requirements" / "pins.txt",
    ]
    shutil.copytree(ROOT / "sample_data", tmp_path / "data")
    shares = [("art", 256), ("photos", 768)]

    run(*install, f"mlindex @ {package}", cwd=tmp_path)
    sources = ["--source", "photos=data/photos.csv", "--source", "art=data/art.jsonl"]
    run(programs / "mlindex", "build", *sources, "-o", "index", cwd=tmp_path)
    assert run(programs / "python", "-c", MAIN_JOB, cwd=tmp_path) == f"False {shares}\n"
    remote = subprocess.run([programs / "mlindex", "inspect", "s3://b/i"], capture_output=True)
    assert b"'s3' extra" in remote.stderr

    run(*install, f"mlindex[torch] @ {package}", cwd=tmp_path)
    assert run(programs / "python", "-c", MAIN_JOB, cwd=tmp_path) == f"True {shares}\n"
    shutil.rmtree(tmp_path / "venv")
