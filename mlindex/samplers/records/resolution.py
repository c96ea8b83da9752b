"""SCEPTER's sampler of aspect buckets."""

from collections.abc import Mapping
from typing import Any

from mlindex.config.files import as_config
from mlindex.config.keys import arguments_of, check_keys, para_dict_of
from mlindex.samplers.base import BaseSampler
from mlindex.samplers.records.signatures import ByResolution


class ResolutionBatchSampler(ByResolution, BaseSampler[Any]):
    """Batches of one aspect bucket each, whose records have `image_size` as `[height, width]`.

    It is `MultiLevelBatchSampler` over DATA_FILE as `mlindex build --bucket aspect` indexes it.

    Args:
        cfg: DATA_FILE and BATCH_SIZE, and any other keys of `get_config_template()`.
        logger: Kept as the attribute `logger`.
    """

    para_dict = para_dict_of(ByResolution)

    def __init__(self, cfg: Mapping[str, Any], logger: Any = None) -> None:
        self.cfg, self.logger, name = as_config(cfg), logger, type(self).__name__
        check_keys(name, self.cfg, self.para_dict)
        super().__init__(**arguments_of(ByResolution, name, self.cfg))
