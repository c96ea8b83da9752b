"""Our samplers in the real SCEPTER's `DataObject`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from mlindex import build_index
from tests.integrations.launching import REPOSITORY, output_of

pytestmark = pytest.mark.frameworks


def test_scepters_datasets_load_what_our_samplers_draw(tmp_path, monkeypatch):
    requirements = REPOSITORY / "requirements" / "peers-scepter.txt"
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "packages"]
    subprocess.run([sys.executable, "-m", *install, "-r", requirements], check=True)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'packages'}:{REPOSITORY}")
    monkeypatch.chdir(tmp_path)
    paths = [f"{n:02}.jpg" for n in range(40)]
    index = build_index([{"img_path": path, "prompt": "a cat"} for path in paths], "index")
    ours = {"NAME": "MultiLevelBatchSampler", "INDEX_FILE": index.url}
    pairs = {"NAME": "ImageTextPairDataset", "MODE": "train", "BATCH_SIZE": 4, "NUM_WORKERS": 0}
    mixture = {"NAME": "MixtureOfSamplers", "SUB_SAMPLERS": [ours | {"PROB": 1}]}
    uneven = {"NAME": "Numbers", "MODE": "eval", "NUM_WORKERS": 0, "LENGTH": 3}
    advised = {"NAME": "DistributedSampler", "SHUFFLE": False, "PADDING": True}
    blocks = {
        "index": pairs | {"SAMPLER": ours, "NUM_WORKERS": 1},
        "mixture": pairs | {"SAMPLER": mixture},
        "theirs": pairs | {"SAMPLER": {"NAME": "TheirOwnBatchSampler"}},
        "default": {"NAME": "Numbers", "MODE": "eval", "NUM_WORKERS": 0},
        "uneven": uneven,
        "advised": uneven | {"SAMPLER": advised},
    }
    output = output_of(Path(__file__).with_name("scepter_job.py"), json.dumps(blocks))
    found = json.loads(next(line for line in output.splitlines() if line.startswith('{"index')))
    assert sorted(found["index"]) == sorted(found["mixture"]) == paths
    assert found["theirs"] == ["their.jpg"] * 2
    assert found["default"] == list("02461357")
    assert "{NAME: DistributedSampler, SHUFFLE: false, PADDING: true}" in found["uneven"][0]
    assert found["advised"] == list("0210")
