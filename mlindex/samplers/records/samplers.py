"""The samplers of an index's records."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mlindex.errors import ArgumentError
from mlindex.index.index import Index
from mlindex.samplers.arguments import arguments_of, check_keys, para_dict_of, takes
from mlindex.samplers.base import SteppedSampler, described_shares
from mlindex.samplers.records.arguments import (
    MultiSourceArguments,
    RecordArguments,
    ResolutionArguments,
    with_objects,
)
from mlindex.samplers.records.opening import open_steps
from mlindex.samplers.records.shares import Blend, Probabilities
from mlindex.samplers.records.steps import IndexSteps
from mlindex.samplers.records.walk import WalkSteps
from mlindex.scepter.config import as_config


class RecordSampler(SteppedSampler[Any]):
    """What the samplers of records share."""

    _steps: IndexSteps | WalkSteps
    _read_once = (
        *(field.name for field in dataclasses.fields(Blend)),
        *("batch_size", "seed", "split", "mix", "endless", "shuffle", "drop_last", "padding"),
        *("min_bucket", "window", "seq_len"),
    )

    def __init__(self, arguments: RecordArguments) -> None:
        steps = open_steps(arguments)
        if isinstance(steps, IndexSteps):  # A multi-level index of SCEPTER's is not an `Index`.
            self.index: Index = steps.index
            steps.warn_of_repeats()
        super().__init__(steps, batch_size=arguments.batch_size, seed=steps.seed)

    def stats(self) -> dict[str, Any]:
        """What this rank has drawn and read since the sampler was made.

        `records` (per source), `requests`, `retries`, `bytes_read`, `cached_bytes` (held now) and
        `wait_seconds` (spent in `next()` waiting for the read-ahead). With `min_bucket` there is
        also `left_out`: each source's `buckets` and `records`.
        """
        return self._steps.stats()

    def set_probabilities(self, probabilities: Probabilities) -> None:
        """Mix by these shares from `step` on. Call it at the same step on every rank.

        Workers keep `step` ahead of the training loop, so call `Loader.set_probabilities` there.
        """
        if not isinstance(self._steps, IndexSteps):
            raise ArgumentError(self._steps.cannot("set_probabilities"))
        self._steps.set_probabilities(probabilities, self.step)
        self.machine.refresh()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if isinstance(self._steps, IndexSteps):  # A manifest may have been converted again.
            self.index = self._steps.index

    def _described(self) -> list[str]:
        return [described_shares(self._steps.shares_at(self.step))]


class MultiLevelBatchSampler(RecordSampler):
    """Batches of an index's records, read lazily. Give it to a `Loader`.

    In each pass every record is drawn once, over all ranks together. A batch holds one bucket, and
    sources and buckets are drawn so that their passes take equally long.

    Args:
        index_file: An `Index` or one of its sources, or the path or URL of an index, one of
            SCEPTER's, a plain list or a small manifest.
        batch_size: Records for each rank: a number or a `Budget`, or a mapping to those from
            source or (source, bucket).
        rank: This process in the data-parallel group. By default it is detected.
        seed: Decides the order. It must be the same on every rank.
        num_replicas: The size of the data-parallel group. By default it is detected.
        check_ranks: Whether to check at the first batch that all ranks have the same settings.
        split: The split to draw. By default it is "train", or that of the `Index`.
        mix: What has one source: each step ("batch", the default), each rank's batch ("rank"), or
            only each record ("record").
        endless: Whether to go on from pass to pass. Otherwise an iteration is one epoch, which is
            the default for a held-out split.
        shuffle: If false, rows come in their stored order.
        drop_last: With `endless=False`, whether to drop each partition's short last step.
        padding: Whether a rank that has no record in a short step repeats another's, marked with
            `__padding__`, or makes fewer steps. Evaluation that needs it must choose.
        min_bucket: Buckets with fewer records are left out, and `stats()` counts them.
        window: The steps over which shares are exact, from 16 (the default) to 1,024.
        seq_len: Cuts each pack into rows of this length, or `{first_step: length}`. `batch_size`
            still counts packs.
        mix_tokenizers: Whether to draw sources together although different tokenizers made them.
        with_ids: Whether to add `__source__` and `__row__`, which find a record in the index.
        with_seeds: Whether to add `__seed__`, for augmentations that repeat after a resume.
        columns: The fields and attributes to keep.
        prefixes: Text to put before the values of some fields.
        record_format: "dict" for a list of dicts, "numpy" or "torch" for a dict of columns,
            "arrow" for a RecordBatch, or "scepter" for what SCEPTER's datasets take.
        read: Lanes, memory, disk cache and retries.
        storage_options: fsspec's options for the index's store.

    The arguments from `fields` on are SCEPTER's. docs/reference.md says what each does.
    """

    @takes(RecordArguments)
    def __init__(self, arguments: RecordArguments) -> None:
        super().__init__(arguments)


class MultiLevelBatchSamplerMultiSource(RecordSampler):
    """`MultiLevelBatchSampler` with a say in how sources mix. Records gain `__source__`.

    Give at most one of `probabilities`, `weights` and `temperature`. Wherever a source is named, a
    folder of sources may be, as "web" for "web/en" and "web/de".

    Args:
        select_sources: The sources to draw. By default, all.
        probabilities: Each source's share of the steps, in any scale; one left out is not drawn.
            Or a curriculum, `{first_step: {source: share}}`.
        weights: Multipliers on the sources' sizes; one left out has 1.
        temperature: Shares in proportion to `size ** (1 / temperature)`.
        share_by: What shares and sizes count in place of steps, such as "len(input_ids)".
        max_passes: The most passes of some sources. The others then share their steps.
    """

    @takes(MultiSourceArguments)
    def __init__(self, arguments: MultiSourceArguments) -> None:
        super().__init__(arguments)


class ResolutionBatchSampler(RecordSampler):
    """Batches of one aspect bucket each, whose records have `image_size` as `[height, width]`.

    It is `MultiLevelBatchSampler` over DATA_FILE as `mlindex build --bucket aspect` indexes it.

    Args:
        cfg: DATA_FILE and BATCH_SIZE, and any other keys of `get_config_template()`.
        logger: Kept as the attribute `logger`.
    """

    para_dict = para_dict_of(ResolutionArguments)

    def __init__(self, cfg: Mapping[str, Any], logger: Any = None) -> None:
        self.cfg, self.logger, name = as_config(cfg), logger, type(self).__name__
        check_keys(name, self.cfg, self.para_dict)
        given = with_objects(arguments_of(ResolutionArguments, name, self.cfg))
        super().__init__(ResolutionArguments(**given))
