"""`SAMPLERS`: samplers by name, and building them from configs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from mlindex.config.blocks import (
    ConfigSource,
    inherited,
    merged,
    name_in,
    sampler_block,
    sub_samplers,
    upper_cased,
)
from mlindex.errors import ArgumentError, unknown, warn
from mlindex.samplers.arguments import COMMON_KEYS, arguments_of, check_keys, dict_to_yaml, is_ours
from mlindex.samplers.mixture import MixtureOfSamplers
from mlindex.samplers.poisson import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)
from mlindex.samplers.positions import (
    DistributedSampler,
    EvalDistributedSampler,
    LoopSampler,
    MultiFoldDistributedSampler,
    TorchDefault,
)
from mlindex.samplers.ranks import find_ranks
from mlindex.samplers.records.arguments import with_objects
from mlindex.samplers.records.samplers import (
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    RecordSampler,
    ResolutionBatchSampler,
)
from mlindex.scepter.config import Config, as_config

C = TypeVar("C", bound=type)

_OUTERMOST_ONLY = ("NAME", "PROB", "SUB_SAMPLERS")
_RANK_KEYS = ("RANK", "NUM_REPLICAS")


class Registry:
    """Sampler classes by name."""

    def __init__(self, *classes: type) -> None:
        self.class_map: dict[str, type] = {cls.__name__: cls for cls in classes}

    def __contains__(self, name: object) -> bool:
        return name in self.class_map

    def __iter__(self) -> Iterator[str]:
        return iter(self.class_map)

    def __repr__(self) -> str:
        return f"<Registry of {', '.join(self)}>"

    def get(self, name: str) -> type | None:
        return self.class_map.get(name)

    def register_class(self, name: str | None = None) -> Callable[[C], C]:
        """A decorator for a class that is made as `cls(cfg, logger=logger)`."""
        if not isinstance(name, str | None):
            raise ArgumentError("Write the decorator with brackets: @SAMPLERS.register_class().")

        def register(cls: C) -> C:
            if not inspect.isclass(cls):
                raise ArgumentError(f"Only a class can be registered, not {cls!r}.")
            key = name or cls.__name__
            if (old := self.class_map.get(key, cls)) is not cls:
                warn(f"{key} was the name of {old!r}, and is now that of {cls!r}.")
            self.class_map[key] = cls
            return cls

        return register

    def get_config_template(self, name: str) -> str:
        return dict_to_yaml("SAMPLERS", name, _para_dict(self._class(name)), set_name=True)

    def build(self, cfg: ConfigSource, logger: Any = None, **overrides: Any) -> Any:
        """Make the sampler that `cfg` describes.

        `cfg` is a sampler's block, the data block around it or a whole training config: a mapping,
        SCEPTER's `Config`, or the path or URL of a YAML file. `overrides` are keys in either case,
        and reach every sub-sampler that takes them.
        """
        given = upper_cased(overrides)
        block, around = sampler_block(
            cfg,
            given.get("STORAGE_OPTIONS"),
            self.class_map,
            lambda: find_ranks(*map(given.get, _RANK_KEYS)).num_replicas,
        )
        block |= as_config({key: given.pop(key) for key in _OUTERMOST_ONLY if key in given})
        tables = [_para_dict(cls) for cls in self._checked_classes(block)]
        if all(tables):
            known = [*(key for table in tables for key in table), *COMMON_KEYS, *_RANK_KEYS]
            for key in given.keys() - known:
                raise unknown("override", key, dict.fromkeys(known))
        return self._build(block, around, given, logger)

    def _class(self, name: str) -> type:
        if name not in self.class_map:
            raise unknown("sampler", name, self.class_map)
        return self.class_map[name]

    def _checked_classes(self, block: Config) -> Iterator[type]:
        """The classes of `block` and of all below it, so that a typo is found before any work."""
        cls = self._class(name := name_in(block))
        if para_dict := _para_dict(cls):
            check_keys(name, block, para_dict if is_ours(cls) else [*para_dict, *_RANK_KEYS])
        yield cls
        for child in sub_samplers(block) if _is_mixture(cls) else ():
            yield from self._checked_classes(child)

    def _build(
        self, block: Config, around: Mapping[str, Any], overrides: Mapping[str, Any], logger: Any
    ) -> Any:
        cls, cfg = self._class(name := name_in(block)), merged(around, block, overrides)
        if not is_ours(cls):
            return cls(cfg, logger=logger)
        if issubclass(cls, ResolutionBatchSampler):
            taken = {key: value for key, value in cfg.items() if key in cls.para_dict}
            return cls(taken, logger)
        arguments = arguments_of(cls, name, cfg)
        if issubclass(cls, RecordSampler):
            return cls(**with_objects(arguments))
        if issubclass(cls, LoopSampler):
            arguments.pop("seed", None)
            return cls(Config({k: v for k, v in cfg.items() if v is not None}), logger, **arguments)
        if not issubclass(cls, MixtureOfSamplers):
            return cls(**arguments)
        blocks, around = arguments.pop("sub_samplers"), inherited(block, around)
        shares = _shares(blocks)
        return cls([self._build(b, around, overrides, logger) for b in blocks], shares, **arguments)


def _para_dict(cls: type) -> dict[str, Any]:
    return getattr(cls, "para_dict", {})


def _is_mixture(cls: type) -> bool:
    return is_ours(cls) and issubclass(cls, MixtureOfSamplers)


def _shares(blocks: list[Config]) -> list[Any]:
    missing = [number for number, block in enumerate(blocks) if block.get("PROB") is None]
    if missing and len(blocks) > 1:
        raise ArgumentError(
            f"Each of SUB_SAMPLERS needs PROB, its share of the steps, and SUB_SAMPLERS"
            f"[{missing[0]}] has none. To leave it out, as SCEPTER would, give it PROB: 0."
        )
    return [1] if missing else [block.PROB for block in blocks]


SAMPLERS = Registry(
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    ResolutionBatchSampler,
    MixtureOfSamplers,
    DistributedSampler,
    MultiFoldDistributedSampler,
    EvalDistributedSampler,
    LoopSampler,
    TorchDefault,
    UniformWithReplacementSampler,
    DistributedUniformWithReplacementSampler,
)
