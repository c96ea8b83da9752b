"""The samplers of an index's records."""

from typing import Any

from mlindex.samplers.base import BaseSampler
from mlindex.samplers.records.signatures import MultiSource, SingleSource


class MultiLevelBatchSampler(SingleSource, BaseSampler[Any]):
    """Batches of an index's records, read lazily. Give it to a DataLoader as `batch_sampler`.

    In each pass every record is drawn once, over all ranks together. A batch holds one source and
    one bucket, and those are drawn so that their passes take equally long.

    Args:
        index_file: An `Index`, or the path or URL of an index, one of SCEPTER's, a plain list or
            a small manifest.
        batch_size: Records for each rank: a number, or a mapping from source or (source, bucket).
        rank: This process in the data-parallel group. By default it is detected.
        seed: Decides the order. It must be the same on every rank.
        num_replicas: The size of the data-parallel group. By default it is detected.
        endless: Whether to go on from pass to pass. Otherwise an iteration is one epoch.
        shuffle: If false, rows come in their stored order.
        drop_last: With `endless=False`, whether to drop each partition's short last step.
        with_ids: Whether to add `__source__` and `__row__`, which find a record in the index.
        columns: The fields and attributes to keep.
        prefixes: Text to put before the values of some fields.
        record_format: "dict" for a list of dicts, "arrow" for a RecordBatch, or "scepter" for what
            SCEPTER's datasets take.
        read: Lanes, memory, disk cache and retries.
        storage_options: fsspec's options for the index's store.
        scepter: SCEPTER's arguments, by keyword: `fields`, `delimiter`, `image_size`,
            `path_prefix`, `prompt_prefix`, `oss_prefix`, `sub_resolution_map` and `kargs`.
    """


class MultiLevelBatchSamplerMultiSource(MultiSource, BaseSampler[Any]):
    """`MultiLevelBatchSampler` with a say in how sources mix. Records gain `__source__`.

    Shares are exact at the end of every window of 1,024 steps. Give at most one of
    `probabilities`, `weights` and `temperature`.

    Args:
        select_sources: The sources to draw. By default, all.
        probabilities: Each source's share of the steps, in any scale; one left out is not drawn.
            Or a curriculum, `{first_step: {source: share}}`.
        weights: Multipliers on the sources' sizes; one left out has 1.
        temperature: Shares in proportion to `size ** (1 / temperature)`.
        mix: What picks a source: each step ("batch"), each rank's batch ("rank"), or each record
            ("record").
    """
