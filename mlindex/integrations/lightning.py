"""`DataModule`: loaders for Lightning, whose place is kept in every kind of checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from mlindex.errors import ArgumentError, MissingExtraError
from mlindex.loading.loader import Loader, require_whole_rounds

try:
    from lightning.pytorch import LightningDataModule
except ModuleNotFoundError as error:
    raise MissingExtraError.of(__name__, "lightning", "lightning") from error

Make: TypeAlias = Callable[[], Loader]
MakeSome: TypeAlias = Callable[[], Loader | Sequence[Loader] | Mapping[str, Loader]]

# Batches that a checkpoint's weights have not learnt from, and that a resumed job takes again: one
# that an exception cut short, and those whose gradients were still being accumulated.
_UNFINISHED, _ACCUMULATED = "unfinished_batches", "accumulated_batches"


class DataModule(LightningDataModule):
    """Each argument is a function that makes a `Loader`, or for evaluation a list or dict of them.

    It is called once in each process, after Lightning has started the process group from which
    the sampler takes its rank. Loaders for evaluation need `endless=False`.
    """

    def __init__(
        self,
        train: Make | None = None,
        val: MakeSome | None = None,
        test: MakeSome | None = None,
        predict: MakeSome | None = None,
    ) -> None:
        super().__init__()
        self._makers = {"train": train, "val": val, "test": test, "predict": predict}
        for stage, make in self._makers.items():
            if make is None:
                # Lightning runs the stages whose method is not the base class's.
                name = f"{stage}_dataloader"
                if getattr(type(self), name) is getattr(DataModule, name):
                    setattr(self, name, getattr(LightningDataModule, name).__get__(self))
            elif not callable(make):
                raise ArgumentError(
                    f"{stage} must be a function, as in `lambda: Loader(...)`, so that the sampler "
                    f"is made once it can know its rank. This is a {type(make).__name__}."
                )
        self._made: dict[str, Any] = {}
        self._saved: Mapping[str, Any] | None = None  # A state that awaits the loader.
        self._accumulated: int | None = None  # That state's, until Lightning's counts are mended.

    @property
    def loader(self) -> Loader:
        """The loader for training, as for `set_probabilities`."""
        loader: Loader = self._loaders("train")
        if self._saved is not None:
            length = len(loader)
            loader.load_state_dict(self._saved)
            self._accumulated = self._saved.get(_ACCUMULATED, 0)
            loader.seek(loader.step - self._saved.get(_UNFINISHED, 0) - self._accumulated)
            self._saved = None
            if self.trainer is not None and len(loader) != length:
                # The batch size or the data changed in mid-epoch. Lightning would keep this
                # epoch's length, and cut later ones short.
                self.trainer.reload_dataloaders_every_n_epochs = 1
        return loader

    def train_dataloader(self) -> Loader:
        loader = self.loader
        if self._accumulated is not None and self.trainer is not None:
            _mend_counts(self.trainer, loader, self._accumulated)
        self._accumulated = None
        return loader

    def val_dataloader(self) -> Any:
        return self._loaders("val")

    def test_dataloader(self) -> Any:
        return self._loaders("test")

    def predict_dataloader(self) -> Any:
        return self._loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        if self._saved is not None or "train" not in self._made:
            return dict(self._saved or {})
        state: dict[str, Any] = self.loader.state_dict()
        if (trainer := self.trainer) is not None:
            batches = trainer.fit_loop.epoch_loop.batch_progress.current
            state[_UNFINISHED] = batches.ready - batches.processed
            if batches.processed < trainer.num_training_batches:
                state[_ACCUMULATED] = batches.processed % trainer.accumulate_grad_batches
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict or None

    def _loaders(self, stage: str) -> Any:
        if stage not in self._made:
            if (make := self._makers[stage]) is None:
                raise ArgumentError(f"This DataModule was made without `{stage}`.")
            self._made[stage] = _checked(stage, make())
        return self._made[stage]


def _mend_counts(trainer: Any, loader: Loader, accumulated: int) -> None:
    """Correct what Lightning gets wrong after a resume, and would lose records by."""
    loop = trainer.fit_loop
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    loop._combined_loader_states_to_load = []  # Its own copy knows no unfinished batch.
    for count in (batches.total, batches.current):
        for name in ("ready", "started", "processed", "completed"):
            setattr(count, name, getattr(count, name) - accumulated)
    was_cut = not (loader.endless or batches.is_last_batch)
    if was_cut and epochs.current.processed == loader.epoch + 1:
        # It stopped inside this epoch, as at `max_steps`, and has counted that as finished.
        for count in (epochs.total, epochs.current):
            count.processed = count.completed = count.started - 1
    elif epochs.total.processed > epochs.total.completed:
        # With `max_steps`, it would count on from the finished epoch's last batch, and so end the
        # next epoch at once.
        batches.reset_on_run()
    for callback in trainer.checkpoint_callbacks:
        # It would save again after one batch, while gradients are being accumulated.
        if hasattr(callback, "_last_global_step_saved"):
            callback._last_global_step_saved = trainer.global_step


def _checked(stage: str, made: Any) -> Any:
    several = stage != "train" and isinstance(made, Sequence | Mapping)
    for loader in (made.values() if isinstance(made, Mapping) else made) if several else [made]:
        if not isinstance(loader, Loader):
            raise ArgumentError(f"{stage} must make a Loader, not a {type(loader).__name__}.")
        if stage != "train":
            require_whole_rounds(loader)
    return made
