"""What the train_*.py examples share: their flags, a transform and a tiny autoencoder."""

import argparse
import gc
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

SIDE = 8


def parse_args(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("index", help="an index whose records have the `path` of an image")
    add("--media", default="sample_data/", help="what to put before each path: a folder/ or URL/")
    add("--out", type=Path, required=True, help="the folder of checkpoints, to resume from too")
    add("--steps", type=int, default=100, help="the step at which to stop")
    add("--save-every", type=int, default=20, help="the steps between checkpoints")
    add("--batch-size", type=int, default=8, help="records for each process in a step")
    add("--workers", type=int, default=1, help="loader workers for each process")
    return parser.parse_args()


def load_image(record: dict[str, Any]) -> dict[str, Any]:
    """Runs in the loader's workers, once the record's file has been fetched."""
    image = Image.open(io.BytesIO(record["__bytes__"])).convert("RGB").resize((SIDE, SIDE))
    pixels = torch.from_numpy(np.array(image)).flatten() / 255
    return {"pixels": pixels, "rows": record["__row__"]}


class Autoencoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = torch.nn.Linear(3 * SIDE**2, 16)
        self.decode = torch.nn.Linear(16, 3 * SIDE**2)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """The loss."""
        return torch.nn.functional.mse_loss(self.decode(self.encode(pixels).tanh()), pixels)


def report(step: int, rank: int, loss: torch.Tensor, rows: torch.Tensor) -> None:
    # In one write, so that the lines of several processes do not mingle.
    line = f"step {step} rank {rank} loss {loss.item():.4f} rows {rows.tolist()}\n"
    print(line, end="", flush=True)


def leave_group() -> None:
    """End the process group, once nothing refers to the model any more.

    A DDP model that outlives its group joins gloo's threads while it holds the GIL, and can hang.
    """
    gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
