"""From a sampler's arguments to its steps: those of an index, or a walk through SCEPTER's lists."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from mlindex.errors import ArgumentError
from mlindex.index.index import Index
from mlindex.samplers.opening import open_index_file
from mlindex.samplers.ranks import Ranks, find_ranks
from mlindex.samplers.records.arguments import MultiSourceArguments, RecordArguments
from mlindex.samplers.records.layout import RecordOptions
from mlindex.samplers.records.steps import IndexSteps
from mlindex.samplers.records.walk import WalkSteps, require_walkable
from mlindex.scepter.lists import ScepterIndex
from mlindex.scepter.records import DEFAULT_IMAGE_SIZE, Finisher, Form, ScepterOptions
from mlindex.storage.web_records import is_on_the_web


def open_steps(given: RecordArguments) -> IndexSteps | WalkSteps:
    ranks = find_ranks(given.rank, given.num_replicas, check_ranks=given.check_ranks)
    return _open(given, ranks, may_shuffle=given.shuffle)


def open_index_steps(given: RecordArguments) -> IndexSteps:
    """`open_steps`, for the commands."""
    steps = open_steps(given)
    if not isinstance(steps, IndexSteps):
        raise ArgumentError(steps.cannot("Looking at a job's steps"))
    return steps


def _unshuffled(given: RecordArguments, ranks: Ranks) -> IndexSteps:
    steps = _open(given, ranks, may_shuffle=False)
    assert isinstance(steps, IndexSteps)
    return steps


def _open(given: RecordArguments, ranks: Ranks, *, may_shuffle: bool) -> IndexSteps | WalkSteps:
    scepter = ScepterOptions.of(vars(given))
    in_columns = given.record_format not in ("dict", "scepter")
    if in_columns and scepter.change_records:
        raise ArgumentError(
            f"{scepter.change_records[0]} does not apply to record_format="
            f"{given.record_format!r}. Use `prefixes`, or another format."
        )
    opened = open_index_file(
        given.index_file,
        given.storage_options,
        given.read.retry_policy,
        scepter,
        as_text=given.record_format == "scepter",
        bucket=given.bucket,
        may_shuffle=may_shuffle,
    )
    data = opened.data
    options = RecordOptions(
        given.columns or (scepter.fields if in_columns else given.columns),
        given.prefixes,
        with_source=isinstance(given, MultiSourceArguments),
        with_ids=given.with_ids,
        with_seeds=given.with_seeds,
        record_format=given.record_format if in_columns else "dict",
        mix_tokenizers=given.mix_tokenizers,
    )
    if is_on_the_web(data.folder if isinstance(data, Index) else data.location):
        own = given.prefixes.values() if isinstance(given.prefixes, Mapping) else ()
        options = replace(options, web_prefixes=tuple(filter(None, [*own, scepter.path_prefix])))
    if not in_columns:
        scepter = replace(scepter, oss_prefix=scepter.oss_prefix or opened.oss_prefix)
        if opened.lines and not (options.with_source or options.columns or scepter.image_size):
            scepter = replace(scepter, image_size=[DEFAULT_IMAGE_SIZE] * 2)

    if isinstance(data, ScepterIndex):
        assert opened.lines is not None
        require_walkable(given, opened.command)
        fields = {entry.source: list(opened.lines.fields) for entry in data.entries}
        finishing = _finisher(given, options, scepter, fields)
        return WalkSteps(data, opened.lines, given, ranks, options, finishing, opened.command)

    index = data if given.split is None else data.with_split(given.split)
    _require_buckets(index, given.bucket)
    finisher = None
    asked = given.record_format == "scepter" or scepter.fields or scepter.change_records
    if asked and not in_columns:
        fields = {source.name: source.schema.names for source in index.root.sources}
        finisher = _finisher(given, options, scepter, fields)
        options = replace(options, with_source=True)
    is_shuffled = opened.command and any(source.shuffled for source in index.root.sources)
    unshuffled = partial(_unshuffled, given, ranks) if is_shuffled else None
    return IndexSteps(index, given, ranks, options, finisher, unshuffled)


def _finisher(
    given: RecordArguments,
    options: RecordOptions,
    scepter: ScepterOptions,
    fields: dict[str, list[str]],
) -> Finisher:
    as_text = given.record_format == "scepter"
    form: Form = "dict" if not as_text else "multi" if options.with_source else "single"
    return Finisher(
        scepter,
        form,
        fields,
        with_source=options.with_ids or (options.with_source and not as_text),
        path_field="img_path" if given.bucket and "img_path" in (scepter.fields or ()) else None,
    )


def _require_buckets(index: Index, bucket: str | None) -> None:
    for source in index.root.sources if bucket else ():
        # What follows the sizes only names the fields.
        if not f"{source.bucket_by},".startswith(f"{bucket},"):
            raise ArgumentError(
                f"Source {source.name!r} of {index.url} has "
                f"{f'the buckets {source.bucket_by}' if source.bucket_by else 'no buckets'}. "
                f"Build it with --bucket {bucket}, or draw it as it is with MultiLevelBatchSampler."
            )
