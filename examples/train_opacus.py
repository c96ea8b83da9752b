"""Train a small classifier with DP-SGD over an index, and account for the true sampling rate.

    python examples/train_opacus.py INDEX

The index needs the fields width, height and caption. The model learns to tell wide images from
tall ones. This needs torch and opacus.
"""

import argparse
from typing import Any

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, default_collate

from mlindex import (
    EmptyBatchCollator,
    Index,
    Loader,
    MlindexError,
    UniformWithReplacementSampler,
)


def collate(records: list[dict[str, Any]]) -> dict[str, Any]:
    return default_collate(
        [
            {
                "size": torch.tensor([record["width"], record["height"]]).log(),
                "is_wide": int(record["width"] > record["height"]),
                "caption": record["caption"],
            }
            for record in records
        ]
    )


def train(
    index: Index,
    sampler: UniformWithReplacementSampler,
    epochs: int,
    noise: float,
    engine: PrivacyEngine,
) -> torch.nn.Module:
    loader = Loader(sampler, index, collate_fn=EmptyBatchCollator(index[0], collate))
    model = torch.nn.Sequential(torch.nn.LayerNorm(2), torch.nn.Linear(2, 2))
    model, optimizer, _ = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        # Opacus replaces or refuses any sampler but torch's, so it gets a loader to throw away.
        data_loader=DataLoader(range(len(index)), shuffle=True),
        noise_multiplier=noise,
        max_grad_norm=1.0,
        poisson_sampling=False,
    )
    # It has taken that loader's rate, and no longer guards against accumulation.
    optimizer.expected_batch_size = sampler.sample_rate * len(index)
    optimizer.attach_step_hook(engine.accountant.get_optimizer_hook_fn(sampler.sample_rate))
    model.forbid_grad_accumulation()

    for _ in range(epochs):
        for batch in loader:  # An empty batch is a step like any other: it adds noise.
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["size"]), batch["is_wide"]).backward()
            optimizer.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("index", help="an index's path or URL")
    parser.add_argument("--sample-rate", type=float, default=0.03)
    parser.add_argument("--steps", type=int, help="batches in an epoch (default: 1 / rate)")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--noise-multiplier", type=float, default=1.5)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--secure", action="store_true", help="secure noise; needs torchcsprng")
    args = parser.parse_args()
    try:
        index = Index.open(args.index)
        sampler = UniformWithReplacementSampler(
            num_samples=len(index), sample_rate=args.sample_rate, steps=args.steps
        )
        if missing := {"width", "height", "caption"} - index[0].keys():
            parser.error(f"the index has no field {', '.join(sorted(missing))}")
        engine = PrivacyEngine(accountant="rdp", secure_mode=args.secure)
        train(index, sampler, args.epochs, args.noise_multiplier, engine)
    except MlindexError as error:
        raise SystemExit(str(error)) from None
    print(
        f"{sampler.step} steps at rate {sampler.sample_rate}: "
        f"epsilon {engine.get_epsilon(args.delta):.3f} at delta {args.delta}"
    )


if __name__ == "__main__":
    main()
