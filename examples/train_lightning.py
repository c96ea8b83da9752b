"""Train with Lightning on two processes. Kill it and run it again: it resumes exactly.

mlindex build sample_data/photos.csv -o photos.index
python examples/train_lightning.py photos.index --out runs/lightning
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from toy import Autoencoder, load_image, parse_args, report

from mlindex import Loader, MultiLevelBatchSampler, RecordDataset
from mlindex.integrations.lightning import DataModule


def make_loader(args: argparse.Namespace) -> Loader:
    sampler = MultiLevelBatchSampler(
        args.index, args.batch_size, prefixes={"path": args.media}, with_ids=True
    )
    return Loader(sampler, RecordDataset(load_image, fetch="path"), num_workers=args.workers)


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Autoencoder()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(batch["pixels"])
        report(self.global_step, self.global_rank, loss, batch["rows"])
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    args = parse_args(__doc__)
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_steps=args.steps,  # The sampler is endless, so count steps and not epochs.
        callbacks=ModelCheckpoint(args.out, every_n_train_steps=args.save_every, save_last=True),
        accelerator="cpu",
        devices=2,
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = args.out / "last.ckpt"
    data = DataModule(lambda: make_loader(args))  # It is called once the ranks are known.
    trainer.fit(Task(), data, ckpt_path=checkpoint if checkpoint.exists() else None)


if __name__ == "__main__":
    main()
