"""From a config to the arguments of a sampler of records, without torch."""

from collections.abc import Mapping
from typing import Any

from mlindex.config.files import ConfigSource, sampler_block
from mlindex.errors import ArgumentError, unknown
from mlindex.samplers.keys import arguments_of, check_keys, para_dict_of
from mlindex.samplers.records.arguments import (
    MultiSourceArguments,
    RecordArguments,
    ResolutionArguments,
    with_objects,
)
from mlindex.scepter.config import Config

_INDEX_SAMPLERS: dict[str, type[RecordArguments]] = {
    "MultiLevelBatchSampler": RecordArguments,
    "MultiLevelBatchSamplerMultiSource": MultiSourceArguments,
    "ResolutionBatchSampler": ResolutionArguments,
}
_INHERITED = ("BATCH_SIZE", "SEED", "RANK", "NUM_REPLICAS")


def arguments_from(cfg: ConfigSource, **overrides: Any) -> RecordArguments:
    """Those of the sampler that `SAMPLERS.build` makes of `cfg`, if it draws one index.

    `overrides` are keys in either case; None leaves a key as it is. `index_file` also stands for
    DATA_FILE. A mixture of one sampler counts as that sampler, whose batches it yields.
    """
    given = upper_cased(overrides)
    block, around = sampler_block(cfg, given.get("STORAGE_OPTIONS"))
    while name_in(block) == "MixtureOfSamplers":
        if len(children := sub_samplers(block)) > 1:
            raise ArgumentError(
                f"The config mixes {len(children)} samplers, and this needs one sampler of an "
                "index. Give one of its SUB_SAMPLERS."
            )
        block, around = children[0], inherited(block, around)
    name = name_in(block)
    if name not in _INDEX_SAMPLERS:
        raise unknown("sampler of an index:", name, _INDEX_SAMPLERS)
    kind = _INDEX_SAMPLERS[name]
    if kind is ResolutionArguments and "INDEX_FILE" in given:
        given["DATA_FILE"] = given.pop("INDEX_FILE")
    check_keys(name, [*block, *given], para_dict_of(kind))
    return kind(**with_objects(arguments_of(kind, name, merged(around, block, given))))


def upper_cased(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key.upper(): value for key, value in overrides.items() if value is not None}


def merged(around: Mapping[str, Any], block: Config, overrides: Mapping[str, Any]) -> Config:
    """Overrides win over a block's own keys, and those over what it inherits."""
    defaults = {key: value for key, value in around.items() if block.get(key) is None}
    return Config({**block, **defaults, **overrides})


def inherited(mixture: Config, around: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of a mixture's sub-samplers."""
    return {**around, **{key: mixture[key] for key in _INHERITED if mixture.get(key) is not None}}


def name_in(block: Config) -> str:
    name = block.get("NAME")
    if not isinstance(name, str):
        keys = ", ".join(map(str, block)) or "none"
        raise ArgumentError(
            f"A sampler's config needs a NAME, or a SAMPLER block with one. Its keys: {keys:.200}."
        )
    return name


def sub_samplers(mixture: Config) -> list[Config]:
    blocks = mixture.get("SUB_SAMPLERS")
    if not (isinstance(blocks, list) and blocks and all(isinstance(b, Config) for b in blocks)):
        raise ArgumentError("MixtureOfSamplers needs SUB_SAMPLERS, a list of samplers' blocks.")
    return blocks
