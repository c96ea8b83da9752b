"""The half of scepter_interop.py that runs where SCEPTER is installed."""

import importlib.machinery
import importlib.util
import itertools
import json
import logging
import sys
from pathlib import Path
from typing import Any

# SCEPTER's datasets import torchvision, but only its CIFAR dataset uses that.
if importlib.util.find_spec("torchvision") is None:
    empty = importlib.machinery.ModuleSpec("torchvision", None)
    sys.modules["torchvision"] = importlib.util.module_from_spec(empty)

import scepter
from scepter.modules.data.dataset.dataset import ImageTextPairDataset
from scepter.modules.data.dataset.registry import DataObject
from scepter.modules.utils.config import Config
from scepter.modules.utils.file_system import FS

LOGGER = logging.getLogger("scepter_side")


def config(keys: dict[str, Any]) -> Config:
    return Config(cfg_dict=keys, load=False)


def main(request_file: str, answer_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    FS.init_fs_client(config({"NAME": "LocalFs", "TEMP_DIR": "scepter-cache"}))
    dataset = ImageTextPairDataset(config({"MODE": "train"}), logger=LOGGER)
    drawn = {}
    for name, sampler in request["draw"].items():
        block = {"BATCH_SIZE": request["batch_size"], "NUM_WORKERS": 0, "SAMPLER": sampler}
        data = DataObject(config(block), dataset, logger=LOGGER)
        batches = itertools.islice(data.batch_sampler or data.sampler, request["steps"])
        drawn[name] = [record for batch in batches for record in batch]
    loaded = {
        name: [[dataset[record] for record in records] for records in (drawn[name], ours)]
        for name, ours in request["load"].items()
    }
    folder = str(Path(scepter.__file__).parent)
    Path(answer_file).write_text(json.dumps({"drawn": drawn, "loaded": loaded, "folder": folder}))


if __name__ == "__main__":
    main(*sys.argv[1:])
