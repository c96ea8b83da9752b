"""Train with DistributedDataParallel. Kill it at any time and run it again: it resumes exactly.

mlindex build sample_data/photos.csv -o photos.index
torchrun --nproc-per-node 2 examples/train_ddp.py photos.index --out runs/ddp
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toy import Autoencoder, leave_group, load_image, parse_args, report

from mlindex import Loader, MultiLevelBatchSampler, RecordDataset


def main() -> None:
    args = parse_args(__doc__)
    dist.init_process_group("gloo")  # Before the sampler, which takes its rank from the group.
    sampler = MultiLevelBatchSampler(
        args.index, args.batch_size, prefixes={"path": args.media}, with_ids=True
    )
    dataset = RecordDataset(load_image, fetch="path")
    loader = Loader(sampler, dataset, max_steps=args.steps, num_workers=args.workers)

    torch.manual_seed(0)
    model = DistributedDataParallel(Autoencoder())
    optimizer = torch.optim.AdamW(model.parameters())

    checkpoint = args.out / "last.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])  # Rank 0's state serves every rank.

    for step, batch in enumerate(loader, loader.step):
        loss = model(batch["pixels"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report(step, sampler.rank, loss, batch["rows"])

        done = step + 1
        if sampler.rank == 0 and (done % args.save_every == 0 or done == args.steps):
            saved = {
                "model": model.module.state_dict(),
                "optimizer": optimizer.state_dict(),
                "loader": loader.state_dict(),
            }
            args.out.mkdir(parents=True, exist_ok=True)
            torch.save(saved, args.out / "partial.pt")
            (args.out / "partial.pt").replace(checkpoint)


if __name__ == "__main__":
    main()
    leave_group()
