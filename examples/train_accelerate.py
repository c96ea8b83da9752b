"""Train with Accelerate. Kill it and run it again: it resumes exactly.

mlindex build sample_data/photos.csv -o photos.index
torchrun --nproc-per-node 2 examples/train_accelerate.py photos.index --out runs/accelerate
"""

import json

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from toy import Autoencoder, leave_group, load_image, parse_args, report

from mlindex import MultiLevelBatchSampler, RecordDataset


def main() -> None:
    args = parse_args(__doc__)
    accelerator = Accelerator(cpu=True)  # Before the sampler, which takes its rank from the group.
    sampler = MultiLevelBatchSampler(
        args.index, args.batch_size, prefixes={"path": args.media}, with_ids=True
    )
    dataset = RecordDataset(load_image, fetch="path")
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=args.workers)

    torch.manual_seed(0)
    model = Autoencoder()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = accelerator.prepare(model, optimizer)  # Not the loader: it is sharded.

    if saved := sorted(args.out.glob("step-*/sampler.json")):
        accelerator.load_state(saved[-1].parent)
        sampler.load_state_dict(json.loads(saved[-1].read_text()))

    for step, batch in zip(range(sampler.step, args.steps), loader, strict=False):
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
            if accelerator.is_main_process:  # Last, so that it marks a whole checkpoint.
                state = sampler.state_dict(step=done)  # The loader has prefetched past it.
                (folder / "partial.json").write_text(json.dumps(state))
                (folder / "partial.json").replace(folder / "sampler.json")


if __name__ == "__main__":
    main()
    leave_group()
