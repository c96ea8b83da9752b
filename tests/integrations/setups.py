"""Tries right and wrong set-ups, and writes what each drew or raised to FOLDER/RANK.json."""

import gc
import json
import sys
from itertools import islice
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainingArguments

from mlindex import MixtureOfSamplers, MultiLevelBatchSampler, RecordDataset

FOLDER = Path(sys.argv[1])
STEPS = 3
accelerator = Accelerator(cpu=True)


def sampler(step=None, **options):
    made = MultiLevelBatchSampler(FOLDER / "index", 2, columns=["id"], **options)
    if step is not None:
        made.load_state_dict(made.state_dict(step=step))
    return made


def loader(batches=None, **options):
    return DataLoader(RecordDataset(), batch_sampler=batches or sampler(), **options)


def drawn(batches):
    return [batch["id"].tolist() for batch in islice(batches, STEPS)]


class Stream(IterableDataset):
    def __iter__(self):
        return (record for batch in sampler() for record in batch)


class Sized(RecordDataset):
    def __len__(self):
        return 40


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": self.weight * 1}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(batches, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    model, devices = Model(), accelerator.num_processes
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, max_steps=STEPS, **quiet, **options
    )
    trainer.fit(model, batches)
    return model.seen


def train(methods, resume=None, **options):
    settings = {"max_steps": STEPS, "save_steps": 1, "per_device_train_batch_size": 2, **options}
    arguments = TrainingArguments(FOLDER / "trainer", use_cpu=True, report_to="none", **settings)
    model = Model()
    trainer = type("Custom", (Trainer,), methods)(model, arguments, train_dataset=RecordDataset())
    trainer.train(resume and str(FOLDER / "trainer" / f"checkpoint-{resume}"))
    accelerator.wait_for_everyone()
    return model.seen


def own_loader(step=None):
    return {"get_train_dataloader": lambda _: loader(sampler(step))}


def one_by_one():
    """A sampler of single records."""
    return MixtureOfSamplers([[{"id": 0}]], [1])


def unsharded(batches):
    return prepare_data_loader(batches, num_processes=1, process_index=0)


def in_its_epoch(batches, epoch):
    batches.set_epoch(epoch)
    return batches


def second_epoch():
    return sampler(len(sampler(endless=False)) + 1, endless=False)


SETUPS = {
    "plain": lambda: drawn(loader()),
    "prepared": lambda: drawn(accelerator.prepare(loader())),
    "prepared with workers": lambda: drawn(accelerator.prepare(loader(num_workers=1))),
    "prepared mixture": lambda: drawn(
        accelerator.prepare(loader(MixtureOfSamplers([sampler()], [1])))
    ),
    "prepared stream": lambda: drawn(prepare_data_loader(DataLoader(Stream(), 2))),
    "dispatched": lambda: drawn(
        prepare_data_loader(
            loader(num_workers=1), accelerator.device, put_on_device=True, dispatch_batches=True
        )
    ),
    "prepared for one process": lambda: drawn(unsharded(loader())),
    "sharded by Accelerate alone": lambda: drawn(
        accelerator.prepare(loader(sampler(num_replicas=1)))
    ),
    "replayed": lambda: drawn(skip_first_batches(loader(), 2)),
    "restored": lambda: drawn(loader(sampler(2))),
    "restored and replayed": lambda: drawn(skip_first_batches(loader(sampler(2)), 2)),
    "second epoch": lambda: drawn(loader(second_epoch())),
    "second epoch, prepared": lambda: drawn(unsharded(loader(second_epoch()))),
    "second epoch, prepared and set": lambda: drawn(
        in_its_epoch(unsharded(loader(second_epoch())), 1)
    ),
    "Trainer": lambda: train(own_loader()),
    "Trainer's loader": lambda: train({}),
    "Trainer's loader, our sampler": lambda: train({"_get_train_sampler": lambda *_: one_by_one()}),
    "Trainer replayed": lambda: train(own_loader(), resume=2),
    "Trainer restored": lambda: train(own_loader(2), resume=2, ignore_data_skip=True),
    "Trainer restored and replayed": lambda: train(own_loader(2), resume=2),
    "Lightning": lambda: fit(loader(), use_distributed_sampler=False),
    "Lightning's default": lambda: fit(loader()),
    "Lightning's default, sized": lambda: fit(DataLoader(Sized(), batch_sampler=sampler())),
    "Lightning's default, wrapped": lambda: fit(DataLoader(RecordDataset(), sampler=one_by_one())),
}

outcomes = {}
for name, setup in SETUPS.items():
    try:
        outcomes[name] = setup()
    except Exception as error:
        outcomes[name] = f"{type(error).__name__}: {error}"
(FOLDER / f"{accelerator.process_index}.json").write_text(json.dumps(outcomes))
gc.collect()  # A DDP model that outlives its group can hang the process.
accelerator.end_training()
