"""The base of all samplers, and that of ours: a step that counts on, and can be saved and set."""

import copy
import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from mlindex.errors import ArgumentError, StateError, whole_number
from mlindex.samplers import guards
from mlindex.samplers.arguments import dict_to_yaml, is_ours, para_dict_of
from mlindex.samplers.machine import Machine
from mlindex.samplers.optional_torch import Sampler
from mlindex.samplers.ranks import find_ranks
from mlindex.samplers.steps import Steps, load_state, save_state
from mlindex.scepter.config import Config, as_config

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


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


def described_shares(weights: Mapping[Any, float]) -> str:
    """The largest shares, for a `repr`."""
    total, ranked = sum(weights.values()), sorted(weights.items(), key=lambda item: -item[1])
    parts = [f"{name!r} {weight / total:.1%}" for name, weight in ranked if weight]
    return ", ".join(parts[:8] + ([f"{len(parts) - 8:,} more"] if parts[8:] else []))


# `sampler.epoch`: the epoch that the next iteration belongs to. Assigning it sets that.
NEXT_EPOCH: Any = property(
    lambda sampler: sampler.machine.next_epoch, lambda sampler, epoch: sampler.set_epoch(epoch)
)


class Setting:
    """An attribute of a sampler that its steps hold, and that assigning changes."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, sampler: Any, owner: type | None = None) -> Any:
        return self if sampler is None else getattr(sampler._steps, self._name)

    def __set__(self, sampler: Any, value: Any) -> None:
        if "_steps" in vars(sampler):  # A subclass may assign before it calls our constructor.
            setattr(sampler._steps, self._name, value)


class _EpochTarget:
    """`batch_sampler.sampler`, the only place where Lightning announces an epoch to one."""

    def __get__(self, sampler: Any, owner: type | None = None) -> Any:
        if sampler is None or "machine" not in vars(sampler):
            return self
        return SimpleNamespace(set_epoch=sampler.machine.announce_epoch)


class SteppedSampler(BaseSampler[T]):
    """Holds a `Machine`, which keeps a place in the sampler's `Steps`."""

    # Arguments that are read once. A program that assigns one later expects what will not happen.
    _read_once: ClassVar[tuple[str, ...]] = ()

    sampler = _EpochTarget()

    def __init__(self, steps: Steps[T], **arguments: Any) -> None:
        """`arguments` become attributes."""
        vars(self).update(arguments)
        self._steps, self.machine = steps, Machine(steps)

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = name in self._read_once and "_steps" in vars(self)
        if is_fixed and (name not in vars(self) or vars(self)[name] != value):
            live = "Call set_probabilities, or make" if name == "probabilities" else "Make"
            raise ArgumentError(
                f"Assigning sampler.{name} would not change what is drawn. {live} a new sampler "
                "and load this one's state into it."
            )
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        twin = self.follower()
        twin._steps = twin.machine.steps = copy.copy(self._steps)
        return twin

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.num_replicas}, step {self.step:,}"
        return f"<{type(self).__name__}: {', '.join([place, *self._described()])}>"

    @property
    def rank(self) -> int:
        return self._steps.ranks.rank

    @property
    def num_replicas(self) -> int:
        return self._steps.ranks.num_replicas

    @property
    def step(self) -> int:
        """The next step to hand out. A loader's prefetching keeps it ahead of the training loop."""
        return self.machine.step

    def __iter__(self) -> Iterator[T]:
        """This has no effect until the first `next()`, as a DataLoader may call it twice."""
        guards.refuse_second_sharding(self.num_replicas)
        if self.machine.step == 0 and not self._steps.resumes_by_epoch:
            guards.refuse_dropped_state()
        return self.machine.iteration()

    def __len__(self) -> int:
        epoch = self._steps.epoch_at(self.machine.step)
        return sys.maxsize if epoch is None else self._steps.own_steps(epoch)

    def follower(self) -> Self:
        """A sampler that draws these very steps, from a place of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), machine=copy.copy(self.machine))
        return twin

    def seek(self, step: int) -> None:
        """Make `step` the next one, at a cost that does not depend on it."""
        self.machine.seek(self._steps.checked(step))

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next iteration, but keep a restored position inside that epoch.

        A position restored at the very end of that epoch leaves the next iteration empty. An
        endless sampler has no epochs, and ignores this.
        """
        self.machine.set_epoch(whole_number("epoch", epoch))

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Plain JSON, the same on every rank, from which the job goes on at `step`.

        Behind a DataLoader with workers, pass the number of steps consumed since the job began.
        `Loader` does that counting for you.
        """
        machine = self.machine
        if step is not None:
            step = self._steps.checked(step)
            self._require_consumed(step)
        elif machine.prefetch is not None:
            machine.prefetch.refuse_unconsumed_state()
        return save_state(self._steps, machine.step if step is None else step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, or raise StateError and change nothing if that cannot be exact."""
        self.machine.restore(load_state(self._steps, state))

    def _described(self) -> list[str]:
        """What `repr` shows after the rank and the step."""
        return []

    def _require_consumed(self, step: int) -> None:
        machine = self.machine
        if machine.is_child:
            return
        if step < machine.restored:
            fault = "lies before this sampler's restored step, so records would repeat"
        elif machine.reached is not None and step > machine.reached:
            fault = "lies past all that this sampler has handed out, so records would be skipped"
        else:
            return
        unit = "positions, not batches," if self._steps.yields == "positions" else "batches"
        raise StateError(
            f"The step given to state_dict {fault}. Count this rank's {unit} since the job began, "
            "across epochs and restarts, or let mlindex.Loader count. To go on from that step all "
            "the same, seek to it first."
        )
