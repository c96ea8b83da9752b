"""Inputs for builds, and views of what a build stored."""

import io
import itertools
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from mlindex.index.tree import TreeReader


def records(start, stop):
    return [{"id": n, "text": f"record {n}", "kind": n % 3} for n in range(start, stop)]


def write_parts(folder, rows, cuts=()):
    """Write `rows` as Parquet files that end at `cuts`, and return their glob."""
    folder.mkdir(exist_ok=True)
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    first = len(list(folder.iterdir()))
    for number, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(table)]), first):
        pq.write_table(table[start:stop], folder / f"{number:05}.parquet")
    return f"{folder}/*.parquet"


def ids(rows):
    return [record["id"] for record in rows]


def partitions(index):
    return [p for source in index.root.sources for p in source.partitions]


def blocks(index, number=0):
    """(first row, node) for each block of a partition."""
    top = partitions(index)[number].top
    return list(TreeReader(index.folder).blocks(top, 0, top.rows))


def files(folder, pattern="**/*"):
    """Each file's path in `folder`, with what tells whether it was written again."""
    found = (path for path in folder.glob(pattern) if path.is_file())
    return {str(p.relative_to(folder)): (p.stat().st_ino, p.stat().st_mtime_ns) for p in found}


def by_split(index, field="id"):
    return {name: [one[field] for one in index.with_split(name)] for name in index.splits}


def media(folder, kind, *names):
    """A folder, a tar or a zip with a file for each name, which holds that name."""
    folder.mkdir(exist_ok=True)
    if kind == "folder":
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(name.encode())
        return folder
    file = folder / f"data.{kind}"
    with zipfile.ZipFile(file, "w") if kind == "zip" else tarfile.open(file, "w") as archive:
        for name in names:
            if kind == "zip":
                archive.writestr(name, name)
            else:
                info = tarfile.TarInfo(name)
                info.size = len(name)
                archive.addfile(info, io.BytesIO(name.encode()))
    return file
