"""The base of all samplers."""

from typing import TYPE_CHECKING, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)

if TYPE_CHECKING:
    from torch.utils.data import Sampler
else:
    try:
        from torch.utils.data import Sampler
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise

        class Sampler(Generic[T_co]):
            """Stands in for torch's class where torch is not installed."""


class BaseSampler(Sampler[T_co]):
    """A `torch.utils.data.Sampler` where torch is installed."""
