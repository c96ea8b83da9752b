"""Lightning with `endless=False`, which its example does not cover."""

import gc

import pytest

from mlindex import MultiLevelBatchSampler, RecordDataset, StateError
from tests.indexes import write_index
from tests.sampling import texts

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


def refusal(fit):
    """Lightning's teardown fails after any error in `iter(loader)`, so ours is the context."""
    with pytest.raises((StateError, RuntimeError)) as caught:
        fit()
    return f"{caught.value.__context__} {caught.value}"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batched", [True, False], ids=["batch_sampler", "sampler"])
def test_it_resumes_inside_and_at_the_end_of_an_epoch(tmp_path, workers, batched):
    import torch
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    index = write_index(tmp_path / "index", {"a": 11})

    class Recorder(LightningModule):
        def __init__(self, seeks):
            super().__init__()
            self.seeks = seeks
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def train_dataloader(self):
            sampler = MultiLevelBatchSampler(index, 4, endless=False)
            if self.seeks:
                sampler.seek(self.global_step)
            # Lightning's set_epoch reaches only the second kind, which Arrow batches use.
            how = (
                {"batch_sampler": sampler} if batched else {"sampler": sampler, "batch_size": None}
            )
            return StatefulDataLoader(RecordDataset(), collate_fn=texts, num_workers=workers, **how)

        def training_step(self, batch):
            self.seen.append((self.current_epoch, batch))
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(checkpoint=None, *, seeks=False):
        savers = [
            ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
        ]
        model, quiet = Recorder(seeks), {"logger": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=savers, **quiet)
        trainer.fit(model, ckpt_path=checkpoint and tmp_path / f"{checkpoint}.ckpt")
        return model.seen

    sampler = MultiLevelBatchSampler(index, 4, endless=False)
    expected = [(epoch, texts(batch)) for epoch in range(3) for batch in sampler]
    assert fit() == expected
    for step in (1, 3, 5):
        assert fit(f"step={step}") == expected[step:], step
    assert "Save with every_n_train_steps" in refusal(lambda: fit("epoch=0"))
    gc.collect()  # torchdata's half-made iterator complains when it goes, so let that be here.
    assert fit("epoch=0", seeks=True) == fit("step=3", seeks=True) == expected[3:]
