"""torch, which is optional: its base classes, or stand-ins where it is not installed."""

from types import ModuleType
from typing import TYPE_CHECKING, Generic, TypeVar

from mlindex.errors import MissingExtraError

__all__ = ["AlreadySharded", "Dataset", "Sampler", "require_torch"]

T_co = TypeVar("T_co", covariant=True)


def require_torch(purpose: str) -> ModuleType:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":  # It is there but broken, which should not be hidden.
            raise
        raise MissingExtraError.of(purpose, "torch", "torch") from error
    return torch


if TYPE_CHECKING:
    from torch.utils.data import Dataset, Sampler

    AlreadySharded = object
else:
    try:
        require_torch("A base class")
    except MissingExtraError:

        class Sampler(Generic[T_co]): ...

        class Dataset(Generic[T_co]): ...

        class AlreadySharded: ...

    else:
        from torch.utils.data import Dataset, Sampler

        # Lightning shards a sampler a second time unless it is an instance of this class.
        from torch.utils.data import DistributedSampler as AlreadySharded
