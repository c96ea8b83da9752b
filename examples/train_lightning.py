"""Train with Lightning on two processes. Kill it and run it again: it resumes exactly.

mlindex build sample_data/photos.csv -o photos.index
python examples/train_lightning.py photos.index --out runs/lightning
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader
from toy import Autoencoder, load_image, parse_args, report

from mlindex import MultiLevelBatchSampler, RecordDataset


class Task(lightning.LightningModule):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.args, self.model = args, Autoencoder()

    def train_dataloader(self) -> StatefulDataLoader:
        # Make the sampler here: only now has Lightning started the process group.
        args = self.args
        sampler = MultiLevelBatchSampler(
            args.index, args.batch_size, prefixes={"path": args.media}, with_ids=True
        )
        dataset = RecordDataset(load_image, fetch="path")
        # Lightning keeps this loader's state, and so the sampler's, in its checkpoints.
        return StatefulDataLoader(dataset, batch_sampler=sampler, num_workers=args.workers)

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
        use_distributed_sampler=False,  # The sampler shards itself.
        max_steps=args.steps,  # It is endless, so count steps and not epochs.
        callbacks=ModelCheckpoint(args.out, every_n_train_steps=args.save_every, save_last=True),
        accelerator="cpu",
        devices=2,
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = args.out / "last.ckpt"
    trainer.fit(Task(args), ckpt_path=checkpoint if checkpoint.exists() else None)


if __name__ == "__main__":
    main()
