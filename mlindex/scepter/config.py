"""A config that behaves as SCEPTER's does."""

from collections.abc import Mapping
from typing import Any

from mlindex.errors import ArgumentError, unknown

_MAX_VALUES = 1_000_000


class Config(dict[str, Any]):
    """A dict that also works as SCEPTER's config does: `cfg.KEY`, `cfg.get` and `cfg.have`."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(str(unknown("config key", key, map(str, self))))
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def have(self, key: str) -> bool:
        return key in self

    def get_dict(self) -> dict[str, Any]:
        return {k: v.get_dict() if isinstance(v, Config) else v for k, v in self.items()}

    def get_lowercase_dict(self) -> dict[str, Any]:
        return {
            k.lower() if isinstance(k, str) else k: (
                v.get_lowercase_dict() if isinstance(v, Config) else v
            )
            for k, v in self.items()
        }


def as_config(cfg: Any) -> Config:
    """A copy of a mapping or of SCEPTER's own config, in which every dict is a `Config`."""
    budget = iter(range(_MAX_VALUES))  # YAML's aliases can nest without end.

    def copied(value: Any) -> Any:
        if next(budget, None) is None:
            raise RecursionError
        if hasattr(type(value), "get_dict") and not isinstance(value, Mapping):
            value = value.get_dict()
        if isinstance(value, dict) or value is cfg:
            # A dataset may be a long list, and must stay the same object.
            return Config({k: v if k == "DATASET" else copied(v) for k, v in value.items()})
        return list(map(copied, value)) if type(value) is list else value

    if not (isinstance(cfg, Mapping) or hasattr(type(cfg), "get_dict")):
        raise ArgumentError(f"A config must be a mapping, not of type {type(cfg).__name__}.")
    try:
        config: Config = copied(cfg)
    except RecursionError:
        raise ArgumentError("The config contains itself, or is far too large.") from None
    return config
