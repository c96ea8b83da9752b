"""Builds data blocks as SCEPTER's solver does, and prints what their loaders give."""

import importlib.machinery
import importlib.util
import itertools
import json
import logging
import sys

# SCEPTER's datasets import torchvision, but only its CIFAR dataset uses that.
empty = importlib.machinery.ModuleSpec("torchvision", None)
sys.modules["torchvision"] = importlib.util.module_from_spec(empty)

from scepter.modules.data.dataset.registry import DATASETS  # noqa: E402
from scepter.modules.data.sampler import SAMPLERS, BaseSampler  # noqa: E402
from scepter.modules.utils.config import Config  # noqa: E402
from scepter.modules.utils.distribute import we  # noqa: E402

from mlindex.integrations.scepter import install  # noqa: E402


@SAMPLERS.register_class()
class TheirOwnBatchSampler(BaseSampler):
    def __iter__(self):
        yield [["their.jpg", ["img_path"]]]

    def __len__(self):
        return 1


@DATASETS.register_class()
class Numbers:
    def __init__(self, cfg, logger=None):
        self.length = cfg.get("LENGTH", 8)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"meta": {"img_path": str(index)}}


install()
install()
found = {}
for name, block in json.loads(sys.argv[1]).items():
    found[name] = []
    for we.rank in range(2):
        we.world_size = 2
        try:
            data = DATASETS.build(Config(cfg_dict=block, load=False), logger=logging.getLogger())
        except Exception as error:  # SCEPTER wraps ours.
            found[name].append(str(error))
            continue
        batches = itertools.islice(data.dataloader, 5)
        found[name] += [path for batch in batches for path in batch["meta"]["img_path"]]
print(json.dumps(found))
