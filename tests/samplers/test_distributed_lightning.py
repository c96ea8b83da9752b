import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from mlindex import (
    DistributedSampler,
    EvalDistributedSampler,
    LoopSampler,
    MultiFoldDistributedSampler,
)

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

DATA = range(24)


def test_lightning_does_not_shard_a_second_time():
    from lightning import Trainer

    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    would_shard = trainer._data_connector._requires_distributed_sampler
    assert would_shard(DataLoader(DATA))
    for make in (DistributedSampler, MultiFoldDistributedSampler, EvalDistributedSampler):
        assert not would_shard(DataLoader(DATA, sampler=make(DATA)))
    assert not would_shard(DataLoader(DATA, sampler=LoopSampler(size=len(DATA))))


@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_trains_on_torchs_order_and_resumes_it(tmp_path, workers):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Recorder(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen += batch.tolist()
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(sampler, checkpoint=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        model, quiet = Recorder(), {"logger": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet)
        loader = StatefulDataLoader(DATA, 4, sampler=sampler, num_workers=workers)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        return model.seen

    theirs, expected = torch.utils.data.DistributedSampler(DATA, 1, 0), []
    for epoch in range(3):
        theirs.set_epoch(epoch)
        expected += theirs
    assert fit(DistributedSampler(DATA)) == expected
    for step in (2, 6, 7, 11):
        assert fit(DistributedSampler(DATA), tmp_path / f"step={step}.ckpt") == expected[4 * step :]
