"""Pretrain a tiny Llama on three corpora, mixed by tokens, with an anneal at the end.

Stop it at any time and run it again, on any number of processes that divides --global-batch.
docs/language.md explains it, and makes small corpora and a tokenizer to try it on.

mlindex build -o corpus.index --tokenize text=gpt2 --pack input_ids:2048 \\
    --source web=web.jsonl.zst --source code=code.parquet --source math=math.jsonl
torchrun --nproc-per-node 2 examples/train_language.py corpus.index --out runs/language
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toy import leave_group
from transformers import LlamaConfig, LlamaForCausalLM

from mlindex import Loader, MultiLevelBatchSamplerMultiSource
from mlindex.integrations.model_inputs import model_inputs

MAIN_SHARES = {"web": 0.6, "code": 0.3, "math": 0.1}
ANNEAL_SHARES = {"web": 0.2, "code": 0.3, "math": 0.5}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("index", help="a packed index with the sources web, code and math")
    add("--out", type=Path, required=True, help="the folder of checkpoints, to resume from too")
    add("--steps", type=int, default=200, help="the step at which to stop")
    add("--anneal-at", type=int, default=160, help="the step at which the shares change")
    add("--save-every", type=int, default=50, help="the steps between checkpoints")
    add("--global-batch", type=int, default=6, help="packs in a step, over all processes")
    add("--vocabulary", type=int, default=50_257, help="the tokenizer's number of tokens")
    return parser.parse_args()


def make_model(vocabulary: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return LlamaForCausalLM(config)


def main() -> None:
    args = parse_args()
    dist.init_process_group("gloo")  # Before the sampler, which takes its rank from the group.
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if args.global_batch % ranks:
        raise SystemExit(f"--global-batch must be a multiple of the {ranks} processes.")
    sampler = MultiLevelBatchSamplerMultiSource(
        args.index,
        args.global_batch // ranks,
        probabilities={0: MAIN_SHARES, args.anneal_at: ANNEAL_SHARES},
        share_by="len(input_ids)",
        max_passes={"math": 4},
        record_format="torch",
        with_ids=True,
    )
    loader = Loader(sampler, max_steps=args.steps)

    torch.manual_seed(0)
    model = DistributedDataParallel(make_model(args.vocabulary))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    checkpoint = args.out / "last.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])  # Rank 0's state serves any number of ranks.

    for step, batch in enumerate(loader, loader.step):
        loss = model(**model_inputs(batch)).loss
        # In the short step that ends math, a rank may have only a repeat, which must not count.
        is_new = ~batch["__padding__"]
        (loss if is_new.any() else 0 * loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        # In one write, so that the lines of several processes do not mingle.
        drawn = f"{batch['__source__'][0]} {batch['__row__'][is_new].tolist()}"
        print(f"step {step} rank {rank} loss {loss.item():.4f} {drawn}\n", end="", flush=True)

        if rank == 0 and (loader.step % args.save_every == 0 or loader.step == args.steps):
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
