"""`Trainer`: Transformers' Trainer, which also takes a `Loader` wherever it takes a dataset."""

import json
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from mlindex.errors import ArgumentError, MissingExtraError, StateError
from mlindex.index.records import PADDING
from mlindex.loading.collation import collate
from mlindex.loading.loader import STATE_KEY, Loader

try:
    import torch
    import transformers
    from accelerate.utils import recursively_apply
    from transformers.trainer_pt_utils import find_batch_size
    from transformers.trainer_utils import get_last_checkpoint
except ModuleNotFoundError as error:
    raise MissingExtraError.of(__name__, str(error.name), "transformers") from error

_IGNORED_LABEL = -100


class Trainer(transformers.Trainer):
    """Pass a `Loader` as `train_dataset` or `eval_dataset`, or to `evaluate` or `predict`.

    Each checkpoint's trainer_state.json keeps the loader's place. The batch size is the loader's.
    A batch that is only `__padding__` counts for neither the gradient nor the metrics.
    """

    gather_function: Callable[[Any], Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._resumed_at: int | None = None  # The global step of the checkpoint.
        self._rows, self._loss_is_next = 0, False  # Of the batch that is being evaluated.
        if isinstance(self.train_dataset, Loader):
            self.callback_handler.callbacks.insert(0, _ReportsEpoch(self.train_dataset))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader, skips = self.train_dataset, not self.args.ignore_data_skip
        if not isinstance(loader, Loader):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        self._resumed_at, checkpoint = None, resume_from_checkpoint
        if checkpoint is True and os.path.isdir(self.args.output_dir or ""):
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint and checkpoint is not True:
            self._resume(loader, os.path.join(checkpoint, "trainer_state.json"), required=skips)
        self.args.ignore_data_skip = True  # The loader stands at the right batch already.
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.args.ignore_data_skip = not skips

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint begins with this, and ends with the trainer's state."""
        if isinstance(self.train_dataset, Loader):
            self.state.stateful_callbacks[STATE_KEY] = self.train_dataset.state_dict()
        super().save_model(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        if not loader.endless:
            return _Epochs(loader, self._model_keys(loader), training=True)
        if self.args.max_steps <= 0:
            if len(loader) == sys.maxsize:
                raise ArgumentError(
                    "The loader is endless. Set max_steps in TrainingArguments, or make its "
                    "sampler with endless=False to train for num_train_epochs."
                )
            self.args.max_steps = math.ceil(len(loader) / self.args.gradient_accumulation_steps)
        return _Batches(loader, self._model_keys(loader))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        found = self.eval_dataset if eval_dataset is None else eval_dataset
        found = self.eval_dataset[found] if isinstance(found, str) else found
        if isinstance(found, Loader):
            return self._for_evaluation(found)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._for_evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        """After a resume, count what is left by the loader, whose batch size may have changed."""
        values = super().set_initial_training_values(args, dataloader, *more)
        if self._resumed_at is None:
            return values
        (_, per_epoch, *others, max_steps), loader = values, dataloader.loader
        if args.max_steps <= 0:
            batches = loader.grouping.left_at(loader.sampler.machine.step)
            in_epoch = math.ceil(batches / args.gradient_accumulation_steps)
            later = math.ceil((args.num_train_epochs - loader.epoch - 1) * per_epoch)
            max_steps = self._resumed_at + max(0, in_epoch + later)
        # The Trainer starts its count of epochs from the global step, and stops at `max_steps`.
        left = max_steps - self._resumed_at
        epochs = self._resumed_at // per_epoch + math.ceil(left / per_epoch) + 1 if left > 0 else 0
        return epochs, per_epoch, *others, max_steps

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, _Padding):
            return super().training_step(model, inputs, *args, **kwargs)
        # The rank still takes part in the step, with a gradient of zero.
        compute_loss = self.compute_loss
        self.__dict__["compute_loss"] = lambda *a, **k: compute_loss(*a, **k) * 0
        try:
            return super().training_step(model, dict(inputs), *args, **kwargs)
        finally:
            del self.__dict__["compute_loss"]

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._rows = 0 if isinstance(inputs, _Padding) else find_batch_size(inputs) or 0
        outputs = super().prediction_step(model, inputs, *args, **kwargs)
        self._loss_is_next = outputs[0] is not None
        return outputs

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        usual = self.gather_function
        if isinstance(dataloader, _Batches):
            self.gather_function = self._gather_real_rows
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function = usual

    def _get_num_items_in_batch(self, batch_samples: list[Any], *args: Any) -> Any:
        counted = [
            {**batch, "labels": torch.full_like(batch["labels"], _IGNORED_LABEL)}
            if isinstance(batch, _Padding) and "labels" in batch
            else batch
            for batch in batch_samples
        ]
        return super()._get_num_items_in_batch(counted, *args)

    def _resume(self, loader: Loader, file: str, *, required: bool) -> None:
        saved = {}
        if os.path.isfile(file):
            with open(file, "rb") as reader:
                saved = json.load(reader)
        if state := (saved.get("stateful_callbacks") or {}).get(STATE_KEY):
            loader.load_state_dict(state)
            self._resumed_at = saved["global_step"]
        elif required and saved:
            raise StateError(
                f"{file} holds no place in the data, so the loader would start over. Pass "
                "ignore_data_skip=True to accept that, after loader.seek() if you know the step."
            )

    def _for_evaluation(self, loader: Loader) -> "_Epochs":
        if loader.endless:
            raise ArgumentError("A loader for evaluation needs a sampler with endless=False.")
        sampler = loader.sampler
        if sampler.num_replicas > 1 and sampler.machine.steps.yields == "positions":
            raise ArgumentError(
                "On several ranks, a sampler of positions repeats items or gives ranks unequal "
                "steps. Evaluate on the dataset itself, or with MultiLevelBatchSampler."
            )
        if self.args.batch_eval_metrics:
            raise ArgumentError("batch_eval_metrics does not work with a Loader. Turn it off.")
        return _Epochs(loader, self._model_keys(loader), training=False)

    def _model_keys(self, loader: Loader) -> Collection[str] | None:
        """The keys of a batch that go to the model. It also gives `loader` the `data_collator`."""
        keys = None
        if self.args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            keys = set(self._signature_columns or ())
        is_default = self.data_collator is transformers.default_data_collator
        takes_lists = loader.sampler.machine.steps.yields != "columns"
        if takes_lists and (loader.collate_fn is None or isinstance(loader.collate_fn, _Collator)):
            loader.collate_fn = _Collator(None if is_default else self.data_collator, keys)
        return keys

    def _gather_real_rows(self, data: Any) -> Any:
        """All ranks' rows. Batches may differ in size, so the loss is repeated for each record."""
        if self._loss_is_next:
            data, self._loss_is_next = data[:1].repeat(self._rows), False
        accelerator = self.accelerator
        counts = accelerator.gather(torch.tensor([self._rows], device=accelerator.device)).tolist()

        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            padded = tensor.new_zeros((max(1, *counts), *tensor.shape[1:]))
            padded[: self._rows] = tensor[: self._rows]
            parts = accelerator.gather(padded).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        return recursively_apply(gathered, data)


class _Padding(dict[str, Any]):
    """The inputs of a batch that repeats a record, only so that its rank makes the step."""


class _Collator:
    """Gives a data collator only the fields that it would get from the Trainer."""

    def __init__(self, collator: Callable[[Any], Any] | None, keys: Collection[str] | None) -> None:
        self._collator, self._keys = collator, keys

    def __call__(self, records: list[Any]) -> Any:
        if not isinstance(records[0], Mapping):
            return (self._collator or transformers.default_data_collator)(records)
        kept = [_for_model(record, self._keys) for record in records]
        batch = dict((self._collator or collate)(kept))
        if self._collator is None and "label" in batch:  # As its default collator does.
            batch.setdefault("labels", batch.pop("label"))
        return batch | {PADDING: [record.get(PADDING, False) for record in records]}


class _Batches:
    """A loader as the Trainer iterates it. Without a length, it runs until `max_steps`."""

    def __init__(self, loader: Loader, keys: Collection[str] | None) -> None:
        self.loader, self._keys = loader, keys

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # What a data collator has made is for the model, whatever its name.
        keys = None if isinstance(self.loader.collate_fn, _Collator) else self._keys
        for batch in self.loader:
            inputs = _for_model(batch, keys)
            yield _Padding(inputs) if any(batch.get(PADDING, ())) else inputs


class _Epochs(_Batches):
    """Each iteration is an epoch of the loader's own count. The Trainer's is wrong after a resume.

    An evaluation always draws the first.
    """

    def __init__(self, loader: Loader, keys: Collection[str] | None, *, training: bool) -> None:
        super().__init__(loader, keys)
        self._training, self._next = training, loader.epoch if training else 0
        # The Trainer keeps one length, so give that of a whole epoch and not of a resumed one.
        self._length = loader.grouping.in_epoch(loader.epoch + 1) if training else len(loader)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.loader.set_epoch(self._next)
        self._next += self._training
        return super().__iter__()


class _ReportsEpoch(transformers.TrainerCallback):
    """The Trainer would count a resumed epoch from its beginning in its logs."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        machine = self._loader.sampler.machine
        if epoch := machine.steps.epoch_at(machine.step):
            state.epoch = epoch.number + (machine.step - epoch.start) / (epoch.stop - epoch.start)


def _for_model(fields: Mapping[str, Any], keys: Collection[str] | None) -> dict[str, Any]:
    """Those of `keys`, or else all but a sampler's own, such as `__source__`."""
    return {
        name: value
        for name, value in fields.items()
        if (name in keys if keys is not None else not name.startswith("__"))
    }
