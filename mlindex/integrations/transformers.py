"""`Trainer`: Transformers' Trainer, which also takes a `Loader` wherever it takes a dataset."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

from mlindex.errors import ArgumentError, MissingExtraError, StateError
from mlindex.index.packs import ATTENTION_MASK, IGNORED, INPUT_IDS, LABELS, POSITION_IDS, PackFields
from mlindex.index.records import PADDING
from mlindex.index.root import Root
from mlindex.loading.collation import SEQ_LENS
from mlindex.loading.loader import STATE_KEY, Loader, require_whole_rounds

try:
    import torch
    import transformers
    from accelerate.utils import recursively_apply
    from transformers.trainer_pt_utils import find_batch_size
    from transformers.trainer_utils import get_last_checkpoint

    from mlindex.integrations.model_inputs import Collator, for_model, holds_packs, model_inputs
except ModuleNotFoundError as error:
    raise MissingExtraError.of(__name__, str(error.name), "transformers") from error

__all__ = ["Trainer", "model_inputs"]

_SHIFT_LABELS = "shift_labels"
# In a config's `layer_types`, the recurrences and convolutions. They do not read `position_ids`.
_CROSSING_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
_TO_ACCEPT = "To accept that, pass data_collator=transformers.default_data_collator."


class Trainer(transformers.Trainer):
    """Pass a `Loader` as `train_dataset` or `eval_dataset`, or to `evaluate` or `predict`.

    Each checkpoint's trainer_state.json keeps the loader's place. The batch size is the loader's.
    Records that are `__padding__` count for neither the gradient nor the metrics. Packs and
    documents of unequal lengths need no `data_collator`.
    """

    gather_function: Callable[[Any], Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        made = self.data_collator
        is_usual = made is transformers.default_data_collator
        is_usual |= type(made) is transformers.DataCollatorWithPadding
        is_given = any(made is argument for argument in (*args, *kwargs.values()))
        self._default_collator = made if is_usual and not is_given else None
        self._resumed_at: int | None = None  # The global step of the checkpoint.
        self._before_step: tuple[int, Any] | None = None  # A global step, and the loader's state.
        self._evaluation: _Evaluation | None = None
        if isinstance(self.train_dataset, Loader):
            self.callback_handler.callbacks.insert(0, _ReportsEpoch(self.train_dataset))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader, skips = self.train_dataset, not self.args.ignore_data_skip
        if not isinstance(loader, Loader):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        self._resumed_at, self._before_step, checkpoint = None, None, resume_from_checkpoint
        if checkpoint is True and os.path.isdir(self.args.output_dir or ""):
            checkpoint = get_last_checkpoint(self.args.output_dir)
        # The loader stands at the right batch, so the Trainer must skip none.
        with _in_step(loader), _assigned(self.args, "ignore_data_skip", True):
            if checkpoint and checkpoint is not True:
                self._resume(loader, os.path.join(checkpoint, "trainer_state.json"), required=skips)
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.train_dataset, Loader):
            self._before_step = self.state.global_step, self.train_dataset.state_dict()
        return super().get_batch_samples(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint begins with this, and ends with the trainer's state."""
        if isinstance(self.train_dataset, Loader):
            step, state = self._before_step or (None, None)
            # A checkpoint for SIGTERM may lie inside a step, whose batches it has not learnt.
            if step != self.state.global_step:
                state = self.train_dataset.state_dict()
            self.state.stateful_callbacks[STATE_KEY] = state
        super().save_model(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        if not loader.endless:
            return _Epochs(loader, self._inputs_from(loader), training=True)
        steps = math.ceil(len(loader) / self.args.gradient_accumulation_steps)
        if self.args.max_steps <= 0:
            if loader.max_steps is None:
                raise ArgumentError(
                    "The loader is endless. Set max_steps in TrainingArguments, or make its "
                    "sampler with endless=False to train for num_train_epochs."
                )
            self.args.max_steps = steps
        elif steps < self.args.max_steps:
            raise ArgumentError(
                f"The loader's max_steps counts batches, so training would end after {steps:,} of "
                f"its {self.args.max_steps:,} steps. Give max_steps only to TrainingArguments."
            )
        return _Batches(loader, self._inputs_from(loader))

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
        outputs = super().prediction_step(model, inputs, *args, **kwargs)
        if self._evaluation is not None and isinstance(inputs, _Padding):
            self._evaluation.add(outputs[0], rows=0, targets=0)
        elif self._evaluation is not None:
            rows, targets = find_batch_size(inputs) or 0, self._targets(inputs)
            self._evaluation.add(outputs[0], rows, rows if targets is None else targets)
        return outputs

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        evaluation = _Evaluation(self.accelerator)
        with (
            _in_step(dataloader.loader),
            _assigned(self, "_evaluation", evaluation),
            _assigned(self, "gather_function", evaluation.gather_real_rows),
            _assigned(self.args, "average_tokens_across_devices", False),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        loss = evaluation.mean_loss()
        if loss is not None:
            prefix = args[3] if len(args) > 3 else kwargs.get("metric_key_prefix", "eval")
            output.metrics[f"{prefix}_loss"] = loss
        return output

    def _get_num_items_in_batch(self, batch_samples: list[Any], *args: Any) -> Any:
        """The targets by which a step's loss is divided. Padding has none."""
        if self._evaluation is not None and self.compute_loss_func is None:
            return None  # The model then gives the batch's own mean.
        counted = [_without_targets(b) if isinstance(b, _Padding) else b for b in batch_samples]
        count = super()._get_num_items_in_batch(counted, *args)
        # A step without a target has a loss of 0, and 0 / 0 would make every weight NaN.
        return torch.where(count == 0, 1, count) if torch.is_tensor(count) else count

    def _targets(self, inputs: dict[str, Any]) -> int | None:
        """How many values a batch's loss is the mean of, if its labels tell."""
        labels = inputs.get(_SHIFT_LABELS, inputs.get(LABELS))
        if not isinstance(labels, torch.Tensor):
            return None
        if _SHIFT_LABELS not in inputs and self._loss_shifts_labels:
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())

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
        require_whole_rounds(loader)
        if self.args.batch_eval_metrics:
            raise ArgumentError("batch_eval_metrics does not work with a Loader. Turn it off.")
        return _Epochs(loader, self._inputs_from(loader), training=False)

    def _inputs_from(self, loader: Loader) -> Callable[[Any], dict[str, Any]]:
        """What makes a batch into the model's arguments. It also gives `loader` a collator."""
        self._set_signature_columns_if_needed()
        takes = set(self._signature_columns or ())
        keys = takes if self.args.remove_unused_columns else None
        given = None if self.data_collator is self._default_collator else self.data_collator
        is_collated_here = _lacks_collate_fn(loader)
        if is_collated_here:
            loader.collate_fn = self._collator(given, keys)
        elif given not in (None, loader.collate_fn) and not self._collates_any():
            raise ArgumentError(
                "The loader has a collate_fn, so the Trainer's data_collator would not be used. "
                "Pass only one of them."
            )

        is_default = is_collated_here and given is None
        is_causal = LABELS in takes and self._is_causal()
        must_be_packs = is_causal and is_default and _has_only_packs(loader.sampler, loader.dataset)

        def inputs(batch: Any) -> dict[str, Any]:
            # What a data collator has made is for the model, whatever its name.
            found = for_model(batch, None if is_collated_here else keys)
            mask_axes = getattr(found.get(ATTENTION_MASK), "ndim", 0)
            if not (is_causal and holds_packs(batch)):
                if must_be_packs and INPUT_IDS in found and mask_axes <= 2:
                    raise ArgumentError(
                        "These packs lack position_ids or seq_lens, so their documents would see "
                        f"each other. Keep both in what a transform returns. {_TO_ACCEPT}"
                    )
                return found if keys is None else _without_extras(found, takes)
            self._check_packs(takes, is_default=is_default)
            if mask_axes == 2:  # It would hide the documents.
                del found[ATTENTION_MASK]
            made = model_inputs(batch)
            made = made if "kwargs" in takes else for_model(made, takes)
            return _without_extras(found, takes) | made

        return inputs

    def _collator(self, given: Any, keys: Collection[str] | None) -> Collator:
        default = self._default_collator
        pads = default if isinstance(default, transformers.DataCollatorWithPadding) else None
        owners = (self.processing_class, getattr(self.model, "config", None))
        pad_ids = (getattr(owner, "pad_token_id", None) for owner in owners)
        return Collator(given, pads, keys, next((n for n in pad_ids if n is not None), 0))

    def _collates_any(self) -> bool:
        """Whether the `data_collator` has any data to collate."""
        evaluated = self.eval_dataset
        datasets = evaluated.values() if isinstance(evaluated, dict) else [evaluated]
        return any(
            _lacks_collate_fn(data) if isinstance(data, Loader) else data is not None
            for data in (self.train_dataset, *datasets)
        )

    def _is_causal(self) -> bool:
        """A model that is not one of Transformers' is taken to be, if it gets packs."""
        can_generate = getattr(self.model, "can_generate", None)
        return can_generate is None or bool(can_generate())

    def _check_packs(self, takes: Collection[str], *, is_default: bool) -> None:
        config: Any = getattr(self.model, "config", None)
        text = config.get_text_config() if hasattr(config, "get_text_config") else config
        fault = None
        if POSITION_IDS not in takes:
            fault = "takes no position_ids"
        elif crossing := _CROSSING_LAYERS.intersection(getattr(text, "layer_types", None) or ()):
            fault = f"has {min(crossing)} layers"
        if is_default and fault:
            raise ArgumentError(
                f"{type(self.model).__name__} {fault}, so the documents of a pack would see each "
                f"other. Build the index without --pack. {_TO_ACCEPT}"
            )
        attention = getattr(config, "_attn_implementation", None)
        if self.args.n_gpu > 1 and "flash" in str(attention):
            raise ArgumentError(
                "With FlashAttention, DataParallel would let the documents of a pack see each "
                "other. Start a process for each GPU, as with torchrun."
            )


class _Evaluation:
    """Gathers an evaluation's batches, which differ in their numbers of rows and of targets."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._rows, self._loss_is_next = 0, False  # Of the latest batch.
        self._loss_sum, self._targets = 0.0, 0

    def add(self, loss: torch.Tensor | None, rows: int, targets: int) -> None:
        self._rows, self._loss_is_next = rows, loss is not None
        if loss is not None and targets:
            self._loss_sum += loss.item() * targets
            self._targets += targets

    def mean_loss(self) -> float | None:
        """The mean over all ranks' targets, if there were any."""
        own = self._tensor([self._loss_sum / max(1, self._targets), self._targets])
        means, targets = self._accelerator.gather(own).cpu().double().reshape(-1, 2).T
        return float(means @ targets / targets.sum()) if targets.any() else None

    def gather_real_rows(self, data: Any) -> Any:
        """All ranks' rows of the latest batch. Its loss is repeated for each record."""
        if self._loss_is_next:
            data, self._loss_is_next = data[:1].repeat(self._rows), False
        counts = self._accelerator.gather(self._tensor([self._rows])).tolist()

        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            padded = tensor.new_zeros((max(1, *counts), *tensor.shape[1:]))
            padded[: self._rows] = tensor[: self._rows]
            parts = self._accelerator.gather(padded).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        return recursively_apply(gathered, data)

    def _tensor(self, values: list[float]) -> torch.Tensor:
        return torch.tensor(values, device=self._accelerator.device)


class _Padding(dict[str, Any]):
    """The inputs of a batch that repeats a record, only so that its rank makes the step."""


class _Batches:
    """A loader as the Trainer iterates it. Without a length, it runs until `max_steps`."""

    def __init__(self, loader: Loader, inputs: Callable[[Any], dict[str, Any]]) -> None:
        self.loader, self._inputs = loader, inputs

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.loader:
            marks = torch.as_tensor(batch[PADDING]) if self.loader.padding else None
            if marks is None:
                yield self._inputs(batch)
            elif marks.all():
                yield _Padding(self._inputs(batch))
            else:
                yield self._inputs(_real_rows(batch, marks))


class _Epochs(_Batches):
    """Each iteration is an epoch of the loader's own count. The Trainer's is wrong after a resume.

    An evaluation always draws the first.
    """

    def __init__(
        self, loader: Loader, inputs: Callable[[Any], dict[str, Any]], *, training: bool
    ) -> None:
        super().__init__(loader, inputs)
        self._training, self._next = training, loader.epoch if training else 0
        # The Trainer keeps one length, so give that of a whole epoch and not of a resumed one.
        self._length = loader.grouping.in_epoch(loader.epoch + 1)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.loader.set_epoch(self._next)
        if self._training:
            self._next += 1
        return super().__iter__()


class _ReportsEpoch(transformers.TrainerCallback):
    """The Trainer would count a resumed epoch from its beginning in its logs."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        machine = self._loader.sampler.machine
        if epoch := machine.steps.epoch_at(machine.step):
            state.epoch = epoch.number + (machine.step - epoch.start) / (epoch.stop - epoch.start)


@contextlib.contextmanager
def _assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _in_step(loader: Loader) -> contextlib.AbstractContextManager[None]:
    """The Trainer has collectives in each step, so ranks must pad. It leaves the repeats out."""
    steps = loader.sampler.machine.steps
    if steps.ranks.num_replicas == 1:
        return contextlib.nullcontext()
    return _assigned(steps, "padding", True)


def _lacks_collate_fn(loader: Loader) -> bool:
    return loader.collate_fn is None or isinstance(loader.collate_fn, Collator)


def _has_only_packs(sampler: Any, dataset: Any) -> bool:
    """Whether every record that the sampler can draw was stored as a pack of `input_ids`."""
    if children := getattr(sampler, "samplers", None):
        return all(_has_only_packs(child, dataset) for child in children)
    root = getattr(getattr(sampler, "index", dataset), "root", None)
    if not isinstance(root, Root):
        return False
    packs = (PackFields.of(source.schema) for source in root.sources)
    return all(fields is not None and INPUT_IDS in fields.lists for fields in packs)


def _without_extras(inputs: dict[str, Any], takes: Collection[str]) -> dict[str, Any]:
    """`inputs` without what describes packs, unless the model takes it."""
    extras = {POSITION_IDS, SEQ_LENS}.difference(takes) if holds_packs(inputs) else ()
    return {name: value for name, value in inputs.items() if name not in extras}


def _without_targets(inputs: dict[str, Any]) -> dict[str, Any]:
    names = inputs.keys() & {LABELS, _SHIFT_LABELS}
    return inputs | {name: torch.full_like(inputs[name], IGNORED) for name in names}


def _real_rows(batch: dict[str, Any], marks: torch.Tensor) -> dict[str, Any]:
    """A batch of positions without those that are padding."""
    rows = (~marks).nonzero()[:, 0].tolist()

    def kept(column: Any) -> Any:
        if isinstance(column, torch.Tensor) and column.shape[:1] == marks.shape:
            return column[rows]
        has_rows = isinstance(column, list) and len(column) == len(marks)
        return [column[row] for row in rows] if has_rows else column

    return {name: kept(column) for name, column in batch.items()}
