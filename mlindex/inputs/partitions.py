"""Fields that are in the names of folders, as Hive, Spark and pyarrow write `label=cat/`."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from mlindex.index.arrays import strings
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.types.cells import CellSorts, classify

_FOLDER = re.compile(r"/(\w+)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def add_folder_fields(manifests: Sequence[Manifest], existing: pa.Schema | None) -> None:
    """Give files the fields in which their folders differ, or that an append's source has."""
    files = [manifest for manifest in manifests if manifest.path_field is None]
    folders = [dict(_FOLDER.findall(manifest.name)) for manifest in files]
    for name in dict.fromkeys(name for some in folders for name in some):
        differs = len({some.get(name) for some in folders}) > 1
        wanted = differs if existing is None else name in existing.names
        for manifest, some in zip(files, folders, strict=True):
            if name in manifest.columns:
                continue
            if wanted and (name in some or existing is None):
                text = manifest.constants[name] = unquote(some.get(name, "")).replace(_NULL, "")
                manifest.columns[name] = classify(strings([text.encode()]), CellSorts())
            elif name in some:
                manifest.notes.append(f"the folders' {name}=... is not read as a field")
