"""Train with Accelerate. Kill it and run it again: it resumes exactly.

mlindex build sample_data/photos.csv -o photos.index
torchrun --nproc-per-node 2 examples/train_accelerate.py photos.index --out runs/accelerate
"""

import torch
from accelerate import Accelerator
from toy import Autoencoder, leave_group, load_image, parse_args, report

from mlindex import Loader, MultiLevelBatchSampler, RecordDataset


def main() -> None:
    args = parse_args(__doc__)
    accelerator = Accelerator(cpu=True)  # Before the sampler, which takes its rank from the group.
    sampler = MultiLevelBatchSampler(
        args.index, args.batch_size, prefixes={"path": args.media}, with_ids=True
    )
    dataset = RecordDataset(load_image, fetch="path")
    loader = Loader(sampler, dataset, max_steps=args.steps, num_workers=args.workers)

    torch.manual_seed(0)
    model = Autoencoder()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)

    if saved := sorted(args.out.glob("step-*/whole")):
        accelerator.load_state(saved[-1].parent)

    for step, batch in enumerate(loader, loader.step):
        loss = model(batch["pixels"].to(accelerator.device))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        report(step, sampler.rank, loss, batch["rows"])

        done = step + 1
        if done % args.save_every == 0 or done == args.steps:
            folder = args.out / f"step-{done:09}"
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
            (folder / "whole").touch()  # Last, so that a killed save is not resumed from.


if __name__ == "__main__":
    main()
    leave_group()
