"""Train with the Transformers Trainer. Kill it and run it again: it resumes exactly.

mlindex build sample_data/photos.csv -o photos.index
torchrun --nproc-per-node 2 examples/train_trainer.py photos.index --out runs/trainer
"""

from typing import Any

import torch
from toy import Autoencoder, leave_group, load_image, parse_args, report
from transformers import TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from mlindex import Loader, MultiLevelBatchSampler, RecordDataset
from mlindex.integrations.transformers import Trainer


class ReportingTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
        loss = model(inputs["pixels"])
        report(self.state.global_step, self.args.process_index, loss, inputs["rows"])
        return loss


def main() -> None:
    args = parse_args(__doc__)
    arguments = TrainingArguments(  # Before the sampler, which takes its rank from the group.
        args.out,
        max_steps=args.steps,  # The sampler is endless, so count steps and not epochs.
        remove_unused_columns=False,  # `rows` is for the report, not for the model.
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
    loader = Loader(sampler, dataset, num_workers=args.workers)

    torch.manual_seed(0)
    trainer = ReportingTrainer(Autoencoder(), arguments, train_dataset=loader)
    checkpoint = get_last_checkpoint(args.out) if args.out.exists() else None
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    main()
    leave_group()
