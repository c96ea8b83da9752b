"""What all samplers do with their arguments: checks, config keys in upper case, and templates."""

import dataclasses
import decimal
import functools
import inspect
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, cast

import yaml

from mlindex.errors import ArgumentError, unknown, whole_number
from mlindex.order.schedule import SMALLEST_WINDOW, WINDOW

ParaDict: TypeAlias = dict[str, Any]

# Every block may have these. SCEPTER puts the last two into each, whether it uses them or not.
COMMON_KEYS = ("NAME", "PROB", "SEED", "BATCH_SIZE")

_ALIASES = {"SUB_DATA_WEIGHTS": "WEIGHTS"}
_DESCRIPTIONS = {
    "BATCH_SIZE": "Records for each rank, or a budget: {FIELD: duration, LIMIT: 300}.",
    "BUCKET_NO_UPSCALE": "Must be false.",
    "BUCKET_RESO_STEPS": "The step between buckets' sides.",
    "CHECK_RANKS": "Whether to check at the first batch that all ranks have the same settings.",
    "COLUMNS": "The fields and attributes to keep.",
    "DATA_FILE": "A plain list or manifest with width and height, or an index with these buckets.",
    "DATASET": "Anything with a length. Pass it to build as dataset=.",
    "DELIMITER": "What joins the fields of a plain list. By default a comma.",
    "DROP_LAST": "Whether to drop an epoch's uneven end.",
    "ENDLESS": "Whether to go on from pass to pass, without epochs. Not for a held-out split.",
    "FIELDS": "The fields of a plain list, by default [img_path, prompt]; or those to keep.",
    "GENERATOR": "Makes draws repeatable, and so not private. Pass it to build as generator=.",
    "IMAGE_SIZE": "A side or [height, width], for records without one. 512 for SCEPTER's files.",
    "INDEX_FILE": "An index, one of SCEPTER's, a plain list or a small manifest.",
    "KARGS": "Values to add to every record, or under a source's name to its records.",
    "KEEP_ORDER": "Whether all ranks take the same sub-sampler at each step.",
    "LAZY": "Whether to shuffle in constant memory, into another order than torch's.",
    "MAX_BUCKET_RESO": "The longest side of a bucket.",
    "MAX_PASSES": "The most passes of some sources. The others then share their steps.",
    "MAX_RESO": "[width, height] of the area that buckets have.",
    "MIN_BUCKET": "Buckets with fewer records are left out.",
    "MIN_BUCKET_RESO": "The shortest side of a bucket.",
    "MIX": "What has one source: each batch, each rank, or only each record.",
    "MIX_TOKENIZERS": "Whether to draw sources together although different tokenizers made them.",
    "NUM_FOLDS": "Trips through the dataset in an epoch.",
    "NUM_REPLICAS": "The size of the data-parallel group. By default it is detected.",
    "NUM_SAMPLES": "The dataset's length for a Poisson sampler; otherwise a rank's most indices.",
    "NUM_SHARDS": "Another name for NUM_REPLICAS.",
    "OFFSET": "The rank that gets the first item. Any but -1 turns padding off.",
    "OSS_PREFIX": "Joined before paths that do not begin with it.",
    "PADDING": "Whether a rank that runs short repeats a record, or makes fewer steps.",
    "PATH_PREFIX": "A folder to join before the first field.",
    "PREFIXES": "Text to put before the values of some fields.",
    "PROBABILITIES": "Each source's share of the steps, or {first step: {source: share}}.",
    "PROMPT_PREFIX": "Text to put before the prompt.",
    "RANK": "This process in the data-parallel group. By default it is detected.",
    "READ": "The fields of ReadOptions, such as LANES and CACHE_DIR.",
    "RECORD_FORMAT": "dict, numpy, torch, arrow, or scepter for SCEPTER's datasets.",
    "SAMPLE_RATE": "The probability that an item is in a batch.",
    "SEED": "Decides the order. It must be the same on every rank.",
    "SELECT_SOURCES": "The sources to draw. By default, all.",
    "SEQ_LEN": "Cuts each pack into rows of this length, or {first step: length}.",
    "SHARD_ID": "Another name for RANK.",
    "SHARE_BY": "What shares count in place of steps, such as len(input_ids).",
    "SHUFFLE": "Whether the order is random.",
    "SHUFFLE_SEED": "Decides the ranks' shares. It is no secret.",
    "SIZE": "Indices are below this.",
    "SPLIT": "The split to draw. By default, train.",
    "STEPS": "The batches in an epoch. By default 1 / SAMPLE_RATE.",
    "STORAGE_OPTIONS": "fsspec's options for the store.",
    "SUB_DATA_WEIGHTS": "SCEPTER's name for WEIGHTS.",
    "SUB_RESOLUTION_MAP": "The image size of each image_type that has none.",
    "SUB_SAMPLERS": "A list of samplers' blocks, each with PROB, its share of the steps.",
    "TEMPERATURE": "Shares in proportion to size ** (1 / TEMPERATURE).",
    "TOTAL_SIZE": "The dataset's length.",
    "WEIGHTS": "Multipliers on the sources' sizes.",
    "WINDOW": "The steps over which shares are exact, from 16 to 1024.",
    "WITH_IDS": "Whether to add __source__ and __row__.",
    "WITH_SEEDS": "Whether to add __seed__.",
}

F = TypeVar("F", bound=Callable[..., None])
P = ParamSpec("P")
S = TypeVar("S")
A = TypeVar("A")

_MIXING = ("probabilities", "weights", "temperature", "select_sources", "share_by", "max_passes")
_OTHER_NAMES = {"world_size": "num_replicas", "global_rank": "rank"}


def exact_share(name: str, value: Any) -> Fraction:
    """The argument `value` as it was written, so that 0.7 and 0.3 mix exactly as 7 and 3 do."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # NumPy's and torch's scalars
        value = value.item()
    is_number = isinstance(value, float | int | Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf:
        raise ArgumentError(f"{name} must be a finite number of at least 0, not {value!r}.")
    if isinstance(value, int | Fraction):
        return Fraction(value)
    return Fraction(decimal.Decimal(str(value)))


def dataset_size(name: str, value: Any) -> int:
    size = whole_number(name, value, 1)
    if size >= 2**63:
        raise ArgumentError(f"{name} must be below 2^63, not {size:,}.")
    return size


def checked_window(value: Any) -> int:
    window = whole_number("window", value, None)
    if not SMALLEST_WINDOW <= window <= WINDOW:
        raise ArgumentError(f"window must be from {SMALLEST_WINDOW} to {WINDOW:,}, not {window:,}.")
    return window


def is_ours(cls: Any) -> bool:
    """Whether `cls` has the constructor of one of our samplers, and not `(cfg, logger)` alone."""
    module = getattr(cls.__init__, "__module__", "")
    return module.startswith("mlindex.") and module != "mlindex.samplers.base"


def para_dict_of(constructor: Any) -> ParaDict:
    """The keys of one of our constructors, as `{KEY: {"value": default, "description": text}}`."""
    defaults = {key: None if p.default is p.empty else p.default for key, p in _keys(constructor)}
    if "SAMPLERS" in defaults:
        del defaults["SAMPLERS"], defaults["PROBABILITIES"]
        defaults = {"SUB_SAMPLERS": None} | defaults
    if "CFG" in defaults:
        del defaults["CFG"], defaults["LOGGER"]
        defaults = {"SEED": 8888} | defaults
    if "READ" in defaults:
        defaults["READ"] = None
    defaults |= {alias: None for alias, key in _ALIASES.items() if key in defaults}
    return {
        key: {"value": value, "description": _DESCRIPTIONS.get(key, "")}
        for key, value in defaults.items()
    }


def check_keys(name: str, keys: Iterable[Any], own: Iterable[str]) -> None:
    known = dict.fromkeys([*own, *COMMON_KEYS])
    for key in keys:
        if key not in known:
            raise unknown(f"key of {name}:", key, known)


def arguments_of(constructor: Any, name: str, cfg: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `cfg` stands for. A key that is null or foreign counts as left out."""
    known = para_dict_of(constructor)
    given = {key: value for key, value in cfg.items() if key in known and value is not None}
    for alias, key in _ALIASES.items():
        if (value := given.pop(alias, {})) != {} and given.setdefault(key, value) != value:
            raise ArgumentError(f"{alias} is another name for {key}. Give only one.")
    for key, parameter in _keys(constructor):
        needed = parameter.default is parameter.empty and key in known
        if needed and key not in given:
            raise ArgumentError(f"{name} needs {key}. {_DESCRIPTIONS[key]}")
        # YAML makes text of a quoted or misspelt "false", which would count as true.
        is_switch = isinstance(parameter.default, bool) or parameter.annotation == bool | None
        if is_switch and given.get(key, True) not in (True, False):
            raise ArgumentError(f"{key} must be true or false, not {given[key]!r}.")
    names = {key: parameter.name for key, parameter in _keys(constructor)}
    return {names.get(key, key.lower()): value for key, value in given.items()}


def dict_to_yaml(
    module_name: str,
    name: str,
    json_config: Mapping[str, Any],
    set_name: bool = False,
    exclude_keys: Iterable[str] = (),
) -> str:
    """A commented YAML template of a `para_dict`, under the key `module_name`.

    `set_name` adds `NAME: name`. A key whose value is None is commented out.
    """
    keys = {"NAME": {"value": name}} if set_name else {}
    lines = _lines(keys | dict(json_config), set(exclude_keys))
    return "".join(f"{line}\n" for line in (f"{module_name}:", *(f"  {line}" for line in lines)))


def from_block(kind: Any, name: str, block: Mapping[Any, Any]) -> Any:
    """The dataclass `kind`, from a block that has its fields in either case."""
    given = {str(key).upper(): value for key, value in block.items()}
    fields = {field.name.upper(): field for field in dataclasses.fields(kind)}
    for key in given.keys() - fields.keys():
        raise unknown(f"key of {name}:", key, fields)
    for key, field in fields.items():
        if key not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise ArgumentError(f"{name} needs {key}.")
    return kind(**{key.lower(): value for key, value in given.items()})


def _keys(constructor: Any) -> Iterator[tuple[str, inspect.Parameter]]:
    renamed = getattr(constructor, "renamed_keys", {})
    for name, parameter in inspect.signature(constructor).parameters.items():
        if name != "self":
            yield renamed.get(name, name.upper()), parameter


def _lines(para_dict: Any, excluded: set[str]) -> Iterator[str]:
    if not isinstance(para_dict, Mapping):
        raise ArgumentError(
            f"Expected {{KEY: {{'value': ..., 'description': ...}}}}, not {para_dict!r:.80}."
        )
    for key, item in para_dict.items():
        if key == "description" or key in excluded:
            continue
        if isinstance(item, list):
            yield f"{key}:" if item else f"{key}: []"
            for block in item:
                yield "  -"
                yield from (f"    {line}" for line in _lines(block, excluded))
            continue
        if isinstance(item, Mapping):
            yield from (f"# {line}" for line in str(item.get("description", "")).splitlines())
        if not (isinstance(item, Mapping) and "value" in item):
            yield f"{key}:"
            yield from (f"  {line}" for line in _lines(item, excluded))
        elif item["value"] is None:
            yield f"# {key}:"
        else:
            yield f"{key}: {_flow(item['value'])}"


def _flow(value: Any) -> str:
    """`value` as YAML on one line."""
    plain = json.loads(json.dumps(value, default=str))
    text = yaml.safe_dump([plain], default_flow_style=True, allow_unicode=True, width=1 << 30)
    return json.dumps(plain) if "\n" in text.strip() else text.strip()[1:-1]


class _UnknownArgumentError(ArgumentError, TypeError):
    """Python's own error for this is a TypeError."""


def explains_unknown_arguments(constructor: F) -> F:
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(*args: Any, **kwargs: Any) -> None:
        for name in kwargs:
            if name not in known:
                raise _UnknownArgumentError(_advice(name, known))
        constructor(*args, **kwargs)

    return cast(F, checked)


def takes(
    specification: Callable[P, A],
) -> Callable[[Callable[[S, A], None]], Callable[Concatenate[S, P], None]]:
    """For a constructor that is called with the fields of a dataclass, and gets an instance."""

    def decorate(constructor: Callable[[S, A], None]) -> Callable[Concatenate[S, P], None]:
        @functools.wraps(constructor)
        def spelled_out(self: S, /, *args: P.args, **kwargs: P.kwargs) -> None:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:  # Python's own message would name the dataclass.
                raise TypeError(f"{type(self).__name__}(): {error}") from None
            constructor(self, specification(*args, **kwargs))

        signature = inspect.signature(specification)
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [own, *signature.parameters.values()]
        vars(spelled_out)["__signature__"] = signature.replace(parameters=parameters)
        return explains_unknown_arguments(spelled_out)

    return decorate


def _advice(name: str, known: list[str]) -> str:
    if _OTHER_NAMES.get(name) in known:
        return f"Unknown argument {name!r}. It is called {_OTHER_NAMES[name]} here."
    if name in _MIXING and "index_file" in known:
        return f"To mix sources with {name}, use MultiLevelBatchSamplerMultiSource."
    return str(unknown("argument", name, known))
