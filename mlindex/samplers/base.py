"""The base of all samplers."""

from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from mlindex.errors import ArgumentError, whole_number
from mlindex.samplers.keys import dict_to_yaml, is_ours, para_dict_of
from mlindex.samplers.optional_torch import Sampler
from mlindex.samplers.ranks import find_ranks
from mlindex.scepter.config import Config, as_config

T_co = TypeVar("T_co", covariant=True)


class _ParaDict:
    """`para_dict`, read off the constructor so that the two cannot disagree."""

    def __get__(self, instance: object, owner: type) -> dict[str, Any]:
        return para_dict_of(owner) if is_ours(owner) else {}


class BaseSampler(Sampler[T_co]):
    """The base of all samplers: a `torch.utils.data.Sampler` where torch is installed.

    A subclass of your own calls this constructor, and defines `__iter__` and `__len__`. It gets
    `cfg`, `logger`, `seed`, `batch_size`, `rank` and `num_replicas`. If it lists its keys in
    `para_dict`, the registry refuses any others.
    """

    para_dict: ClassVar[Any] = _ParaDict()
    cfg: Any
    seed: Any
    batch_size: Any

    if TYPE_CHECKING:  # Plain attributes here, but read-only in our own samplers.

        @property
        def rank(self) -> int: ...
        @property
        def num_replicas(self) -> int: ...

    def __init__(self, cfg: Any = None, logger: Any = None) -> None:
        self.cfg = cfg if isinstance(cfg, Config) else as_config({} if cfg is None else cfg)
        self.logger = logger
        given = {key: value for key, value in self.cfg.items() if value is not None}
        self.seed = whole_number("SEED", given.get("SEED", 8888), None)
        self.batch_size = whole_number("BATCH_SIZE", given.get("BATCH_SIZE", 1), 1)
        ranks = find_ranks(given.get("RANK"), given.get("NUM_REPLICAS"))
        if ranks.overlap:  # A subclass has no first batch that we could see.
            raise ArgumentError(ranks.overlap)
        vars(self).update(rank=ranks.rank, num_replicas=ranks.num_replicas)

    @classmethod
    def get_config_template(cls) -> str:
        """YAML with every key and its default, which `SAMPLERS.build` reads once it is filled."""
        return dict_to_yaml("SAMPLERS", cls.__name__, cls.para_dict, set_name=True)
