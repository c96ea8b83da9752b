"""Train with the Transformers Trainer. Kill it and run it again: it resumes exactly.

mlindex build sample_data/photos.csv -o photos.index
torchrun --nproc-per-node 2 examples/train_trainer.py photos.index --out runs/trainer
"""

from typing import Any

import torch
from torch.utils.data import DataLoader
from toy import Autoencoder, leave_group, load_image, parse_args, report
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from mlindex import MultiLevelBatchSampler, RecordDataset


class SamplerState(TrainerCallback):
    """Keeps the sampler's state in each checkpoint's trainer_state.json."""

    def __init__(self, sampler: MultiLevelBatchSampler) -> None:
        self.sampler = sampler

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step:
            self.sampler.load_state_dict(state.stateful_callbacks["mlindex"])

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        consumed = state.global_step * args.gradient_accumulation_steps
        state.stateful_callbacks["mlindex"] = self.sampler.state_dict(step=consumed)


class LoaderTrainer(Trainer):
    """Trains on the loader as it is. The Trainer's own would be sharded a second time."""

    def __init__(self, loader: DataLoader, **options: Any) -> None:
        super().__init__(callbacks=[SamplerState(loader.batch_sampler)], **options)
        self.loader = loader

    def get_train_dataloader(self) -> DataLoader:
        return self.loader

    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
        loss = model(inputs["pixels"])
        report(self.state.global_step, self.args.process_index, loss, inputs["rows"])
        return loss


def main() -> None:
    args = parse_args(__doc__)
    arguments = TrainingArguments(  # Before the sampler, which takes its rank from the group.
        args.out,
        max_steps=args.steps,  # The sampler is endless, so count steps and not epochs.
        ignore_data_skip=True,  # It is restored, so there is nothing to replay.
        save_steps=args.save_every,
        learning_rate=1e-3,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    sampler = MultiLevelBatchSampler(
        args.index, args.batch_size, prefixes={"path": args.media}, with_ids=True
    )
    dataset = RecordDataset(load_image, fetch="path")
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=args.workers)

    torch.manual_seed(0)
    trainer = LoaderTrainer(loader, model=Autoencoder(), args=arguments)
    checkpoint = get_last_checkpoint(args.out) if args.out.exists() else None
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    main()
    leave_group()
