"""Finite training on two processes: jobs.py FRAMEWORK FOLDER [KILL_AT].

Each rank logs its batches to FOLDER, and dies by SIGKILL at the batch KILL_AT. A second start
resumes from the framework's last default checkpoint.
"""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch

from mlindex import DistributedSampler, EvalDistributedSampler, Loader, MultiLevelBatchSampler

FRAMEWORK, FOLDER, KILL_AT = sys.argv[1], Path(sys.argv[2]), int((sys.argv[3:] or [-1])[0])


def make_loader(**options):
    return Loader(MultiLevelBatchSampler(FOLDER / "index", 2, endless=False), **options)


def evaluations(index):
    """Each would need padding, or give the ranks unequal steps."""
    in_order = {"endless": False, "shuffle": False}
    return {
        "shuffled": make_loader(),
        "in order": Loader(MultiLevelBatchSampler(index, 2, **in_order)),
        "unpadded": Loader(MultiLevelBatchSampler(index, 2, padding=False, **in_order)),
        "positions": Loader(DistributedSampler(index, shuffle=False), index, batch_size=5),
        "shares": Loader(EvalDistributedSampler(index), index, batch_size=11),
    }


def log(loader, ids):
    if loader.stats()["batches"] - 1 >= KILL_AT >= 0:
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    with open(
        FOLDER / f"{'killed' if KILL_AT >= 0 else 'resumed'}-{loader.sampler.rank}", "a"
    ) as f:
        print(json.dumps(ids.tolist()), file=f)


def ids_of(records):
    return torch.tensor([r["id"] for r in records if not r.get("__padding__")])


def with_lightning(**options):
    import lightning

    from mlindex.integrations.lightning import DataModule

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            log(data.loader, batch)
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    data = DataModule(lambda: make_loader(collate_fn=ids_of))
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=3, default_root_dir=FOLDER, **options
    )
    trainer.fit(Task(), data, ckpt_path=next(FOLDER.glob("**/*.ckpt"), None))


def with_trainer():
    from transformers import TrainingArguments

    from mlindex.integrations.transformers import Trainer

    class Model(torch.nn.Module):
        """With plain SGD at a rate of 1, `uses` counts how often each record gave a gradient."""

        def __init__(self):
            super().__init__()
            self.uses = torch.nn.Parameter(torch.zeros(len(loader.sampler.index)))

        def forward(self, id, input_ids):
            if self.training:
                log(loader, id)
            loss = -self.uses[id].sum() if self.training else id.float().mean()
            return {"loss": loss, "logits": input_ids}

    def pad(records):
        rows = [torch.tensor(record["input_ids"]) for record in records]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"id": ids_of(records), "input_ids": padded}

    arguments = TrainingArguments(
        FOLDER,
        num_train_epochs=3,
        save_steps=2,
        optim="sgd",
        learning_rate=2,  # The gradient is the mean of two ranks'.
        lr_scheduler_type="constant",
        max_grad_norm=0,
        label_names=["id"],
        use_cpu=True,
        report_to="none",
    )
    loader = make_loader()
    trainer = Trainer(Model(), arguments, pad, train_dataset=loader)
    trainer.train(any(FOLDER.glob("checkpoint-*")))
    results = {"uses": trainer.model.uses.tolist(), "predicted": {}, "loss": {}}
    for name, evaluated in evaluations(loader.sampler.index).items():
        found = trainer.predict(evaluated)
        results["predicted"][name] = sorted(found.label_ids.tolist())
        results["loss"][name] = found.metrics["test_loss"]
    (FOLDER / f"results-{arguments.process_index}").write_text(json.dumps(results))


if FRAMEWORK == "trainer":
    with_trainer()
else:
    with_lightning(**{"limit_train_batches": 3} if FRAMEWORK == "short" else {})
gc.collect()  # A DDP model that outlives its group can hang the process.
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
