"""How much of a ResNet-50's training speed is left when its pictures come from tar shards.

    python benchmarks/resnet.py

It needs a GPU and torchvision. The same steps are timed on one batch that stays on the GPU, through
a Loader from tars on the local disk, and through a plain Dataset from loose files. They take turns.
"""

import argparse
import io
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

from mlindex import Loader, MultiLevelBatchSampler, RecordDataset, build_index

sys.path.insert(0, str(Path(__file__).resolve().parent / "peers"))
import pictures

BATCH, CLASSES, WARM_UP = 256, 1000, 60  # The warm-up uses up what workers have loaded ahead.
AUGMENT = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])


def decoded(data: bytes, label: int) -> tuple[torch.Tensor, int]:
    return AUGMENT(Image.open(io.BytesIO(data))), label % CLASSES


def from_record(record: dict[str, Any]) -> tuple[torch.Tensor, int]:
    return decoded(record["__bytes__"], record["label"])


class Files:
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.iterdir())

    def __getitem__(self, label: int) -> tuple[torch.Tensor, int]:
        return decoded(self.paths[label].read_bytes(), label)


def trainer() -> Callable[[torch.Tensor, torch.Tensor], None]:
    """One step of SGD, in bfloat16 and with the channels last."""
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        images = images.cuda(non_blocking=True).to(memory_format=torch.channels_last) / 255
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels.cuda(non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def rate(step: Callable[..., None], batches: Iterator[Any], steps: int) -> float:
    """Pictures a second."""
    for count in (WARM_UP, steps):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            step(*next(batches))
    torch.cuda.synchronize()
    return steps * BATCH / (time.perf_counter() - began)


def measure(folder: Path, args: argparse.Namespace) -> dict[str, list[float]]:
    files, tars, index = folder / "files", folder / "tars", folder / "index"
    files.mkdir()
    tars.mkdir()
    pictures.write_files(args.pictures, files)
    pictures.write_tars(files, tars)
    build_index(f"{tars}/*.tar", index)
    options = {"num_workers": args.workers, "pin_memory": True}
    ours = Loader(
        MultiLevelBatchSampler(index, BATCH), RecordDataset(from_record, fetch="path"), **options
    )
    endless = torch.utils.data.RandomSampler(range(args.pictures), num_samples=1 << 40)
    plain = torch.utils.data.DataLoader(Files(files), BATCH, sampler=endless, **options)
    fixed = [tensor.cuda() for tensor in next(iter(ours))]
    cases = {
        "A fixed batch on the GPU": itertools.repeat(fixed),
        "`Loader`, from tars": ours,
        "A plain `Dataset`, from loose files": plain,
    }
    step, rates = trainer(), {name: list[float]() for name in cases}
    for _ in range(args.rounds):
        for name, batches in cases.items():
            rates[name].append(rate(step, iter(batches), args.steps))
    return rates


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pictures", type=int, default=30_000, help="how many are stored")
    parser.add_argument("--steps", type=int, default=200, help="how many a round times")
    parser.add_argument("--rounds", type=int, default=3, help="how often each case is timed")
    parser.add_argument("--workers", type=int, default=max(1, cores - 2), help="of each loader")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rates = measure(Path(folder), args)
    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, {cores} cores, {args.workers} workers, torch {torch.__version__}\n")
    print("| | Pictures/s | Lowest | Highest | Share |\n|---|---|---|---|---|")
    ceiling = statistics.median(next(iter(rates.values())))
    for name, found in rates.items():
        median = statistics.median(found)
        figures = " | ".join(f"{figure:,.0f}" for figure in (median, min(found), max(found)))
        print(f"| {name} | {figures} | {median / ceiling:.1%} |")


if __name__ == "__main__":
    main()
