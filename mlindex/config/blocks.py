"""Configs as SCEPTER writes them: where a sampler's block is, and what it inherits.

Nothing here needs torch, so the commands can read a config too.
"""

import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeAlias

import yaml

from mlindex.errors import ArgumentError, unknown
from mlindex.samplers.arguments import arguments_of, check_keys, para_dict_of
from mlindex.samplers.records.arguments import (
    MultiSourceArguments,
    RecordArguments,
    ResolutionArguments,
    with_objects,
)
from mlindex.scepter.config import Config, as_config
from mlindex.storage import Location, StorageOptions

ConfigSource: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_DATA_BLOCK_BATCH_SIZE = 4  # SCEPTER's default.
_TRAINING = "TRAIN_DATA"
_MAX_BYTES = 16 << 20

_INDEX_SAMPLERS: dict[str, type[RecordArguments]] = {
    "MultiLevelBatchSampler": RecordArguments,
    "MultiLevelBatchSamplerMultiSource": MultiSourceArguments,
    "ResolutionBatchSampler": ResolutionArguments,
}
_INHERITED = ("BATCH_SIZE", "SEED", "RANK", "NUM_REPLICAS")


def sampler_block(
    cfg: ConfigSource,
    storage_options: StorageOptions | None = None,
    names: Container[str] = (),
    ranks: Callable[[], int] = lambda: 1,
) -> tuple[Config, dict[str, Any]]:
    """The sampler's own keys in `cfg`, and the defaults that the blocks around them give.

    `cfg` is a sampler's block, the data block around one, a whole training config, or a YAML or
    JSON file of any of those. `names` are the samplers' names, which tell their blocks from data
    blocks. A data block that names no sampler gets SCEPTER's default for the number of `ranks`.
    """
    if isinstance(cfg, str | os.PathLike):
        cfg = _load(Location.of(cfg, storage_options))
    config = as_config(cfg)
    seed = config["ENV"].get("SEED") if isinstance(config.get("ENV"), Config) else None
    if config.keys() == {"SAMPLERS"} and isinstance(config.SAMPLERS, Config):  # A template.
        return config.SAMPLERS, {}
    blocks = dict(_data_blocks(config, ()))
    if not blocks and "MODE" in config and str(config.get("NAME")) not in names:
        blocks = {(): config}
    if not blocks:
        return config, {}
    training = [path for path in blocks if path[-1:] == (_TRAINING,)]
    if len(training or blocks) > 1:
        paths = ", ".join(".".join(path) for path in training or blocks)
        raise ArgumentError(f"The config has several samplers, in {paths}. Pass one of the blocks.")
    data = blocks[next(iter(training or blocks))]
    around = {"BATCH_SIZE": _DATA_BLOCK_BATCH_SIZE, "SEED": seed}
    around |= {key: data[key] for key in around if data.get(key) is not None}
    around["NUM_FOLDS"] = data.get("NUM_FOLDS") or None  # SCEPTER's 0 means that it is not set.
    block = data.get("SAMPLER")
    is_default = not block or (isinstance(block, Config) and not any(block.values()))
    if is_default:
        has_folds = (around["NUM_FOLDS"] or 0) > 1
        sharing = "MultiFoldDistributedSampler" if has_folds else "DistributedSampler"
        block = Config(NAME=sharing if ranks() > 1 else "TorchDefault")
    if not isinstance(block, Config):
        raise ArgumentError(f"SAMPLER must be a block with a NAME, not {block!r:.80}.")
    if is_default or block.get("NAME") == "TorchDefault":
        around["SHUFFLE"] = data.get("MODE") == "train"
    return block, {key: value for key, value in around.items() if value is not None}


def _data_blocks(config: Config, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Config]]:
    # Elsewhere in SCEPTER's configs, SAMPLER is the name of a diffusion solver.
    if isinstance(config.get("SAMPLER"), Config) or path[-1:] == (_TRAINING,):
        yield path, config
    elif path or "NAME" not in config or _TRAINING in config:
        for key, value in config.items():
            if isinstance(value, Config):
                yield from _data_blocks(value, (*path, str(key)))


class _ScepterYaml(yaml.SafeLoader):
    """As SCEPTER's, this reads `1e-5` as a number, and `${NAME}` from the environment."""


def _expanded(loader: _ScepterYaml, node: yaml.ScalarNode) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda found: os.environ.get(found[1], found[0]), node.value)


_ScepterYaml.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\de-\d+$"), "0123456789")
_ScepterYaml.add_implicit_resolver("!environment", re.compile(r".*\$\{\w+\}"), None)
_ScepterYaml.add_constructor("!environment", _expanded)


def _load(file: Location) -> Any:
    data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ArgumentError(f"{file} is too large to be a config.")
    try:
        document = yaml.load(data, _ScepterYaml)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", type(error).__name__)
        place = f"{file}, line {mark.line + 1}" if mark else file
        raise ArgumentError(f"{place}: this is not YAML ({problem}).") from None
    if not isinstance(document, dict):
        raise ArgumentError(f"{file} must hold a mapping, such as `NAME: MultiLevelBatchSampler`.")
    for key in document.keys() & {"_BASE", "_BASE_RUN", "_BASE_MODEL"}:
        raise ArgumentError(
            f"{file} includes another file by {key}, which is not followed. Load it with "
            "SCEPTER's Config, and pass that."
        )
    return document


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
