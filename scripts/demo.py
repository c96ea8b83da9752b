"""Index sample_data/, and draw a mix of its three sources through a Loader."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from mlindex import Loader, MultiLevelBatchSamplerMultiSource, RecordDataset, Source, build_index

DATA = Path(__file__).resolve().parents[1] / "sample_data"
PROBABILITIES = {"photos": 0.6, "art": 0.3, "speech": 0.1}
STEPS = 1024


def load(record: dict[str, Any]) -> dict[str, Any]:
    """Runs in the loader's workers. A real one would decode the bytes."""
    return {"source": record["__source__"], "size": len(record["__bytes__"])}


def main() -> None:
    sources = {
        "photos": DATA / "photos.csv",
        "art": DATA / "art.jsonl",
        "speech": Source(DATA / "speech.txt", fields=["path", "text"]),
    }
    with tempfile.TemporaryDirectory() as folder:
        index = build_index(sources, folder)
        sampler = MultiLevelBatchSamplerMultiSource(
            index, batch_size=4, probabilities=PROBABILITIES, prefixes={"path": f"{DATA}/"}
        )
        loader = Loader(sampler, RecordDataset(load, fetch="path"), max_steps=STEPS, num_workers=2)
        steps, media = Counter[str](), Counter[str]()
        for batch in loader:
            steps[batch["source"][0]] += 1
            media[batch["source"][0]] += int(batch["size"].sum())

    print(f"{STEPS:,} batches of 4 from {len(index)} records\n")
    print("source   records  asked  drawn  media read")
    for name, asked in PROBABILITIES.items():
        records, drawn = len(index.sources[name]), steps[name] / STEPS
        print(f"{name:8} {records:7} {asked:6.1%} {drawn:6.1%} {media[name] / 1e6:8.1f} MB")


if __name__ == "__main__":
    main()
