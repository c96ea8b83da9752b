"""Check mlindex against the real SCEPTER, in both directions.

    python benchmarks/scepter_interop.py PEERS_PYTHON [--json]

PEERS_PYTHON is an interpreter with SCEPTER 1.4.1, torch and PyYAML. It runs scepter_side.py, and
needs no mlindex. All files are made here, in a temporary folder. The exit status is 1 if a check
fails.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlindex import SAMPLERS, MlindexWarning, Source, build_index, export_index

FIELDS = ["img_path", "width", "height", "prompt"]
LINES = {"FIELDS": FIELDS, "DELIMITER": "#;#"}
SINGLE = {"NAME": "MultiLevelBatchSampler", **LINES}
MULTI = {"NAME": "MultiLevelBatchSamplerMultiSource", **LINES}
SHAPES = [(640, 480), (500, 500), (900, 1600)]
BATCH_SIZE, STEPS = 8, 1500

Check = tuple[str, bool, str]  # What was checked, whether it held, and what was seen.


def rows(name: str, count: int) -> list[dict[str, Any]]:
    values = (
        (f"{name}/{n:03}.jpg", *SHAPES[n % 3], f'"{name}", n°{n} #;# 猫') for n in range(count)
    )
    return [dict(zip(FIELDS, one, strict=True)) for one in values]


def write(path: str, lines: Iterable[str]) -> str:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def plain(path: str, records: list[dict[str, Any]]) -> str:
    return write(path, ("#;#".join(map(str, record.values())) for record in records))


def tree(name: str, count: int) -> dict[str, Any]:
    """Three levels, with paths from another machine."""
    records = rows(name, count)
    leaves = [plain(f"theirs/{name}/{n}.txt", records[n::4]) for n in range(4)]
    middle = [write(f"theirs/{name}/of-{n}.txt", leaves[n::2]) for n in range(2)]
    return {"index_level": 3, "list": [f"/mnt/old/{path}" for path in middle]}


def their_configs() -> dict[str, dict[str, Any]]:
    """Configs of files in SCEPTER's layout."""
    prefixes = {"PATH_PREFIX": "data", "PROMPT_PREFIX": "<sce> ", "IMAGE_SIZE": [768, 512]}
    keys = {
        "cats-wide": {"data_name": "cats", "total": 48, "image_size": [512, 768]},
        "cats-tall": {"data_name": "cats", "total": 24, "image_size": [768, 512]},
        "dogs": {"data_name": "dogs", "total": 24},
    }
    sources = {k: v | {"image_type": "square"} | tree(k, v["total"]) for k, v in keys.items()}
    listed = plain("theirs/list.txt", rows("list", 48))
    levels = write("theirs/levels.json", [json.dumps(tree("levels", 48))])
    return {
        "plain list": SINGLE | prefixes | {"INDEX_FILE": listed},
        "multi-level index": SINGLE | prefixes | {"INDEX_FILE": levels},
        "multi-source index": MULTI
        | {
            "INDEX_FILE": write("theirs/sources.json", [json.dumps(sources)]),
            "PATH_PREFIX": "data",
            "SUB_DATA_WEIGHTS": {"dogs": 3},
            "SUB_RESOLUTION_MAP": {"SQUARE": [640, 640]},
            "KARGS": {"TASK": "t2i", "DOGS": {"TASK": "edit"}},
        },
    }


def exported_configs() -> Iterator[tuple[str, dict[str, Any], list[dict[str, Any]]]]:
    """Configs of our exports, each with the records that went in."""
    one = build_index(rows("one", 48), "one")
    small = Source(rows("small", 24), attributes={"image_size": [256, 256]})
    two = build_index({"small": small, "mixed": Source(rows("mixed", 48), bucket="aspect")}, "two")
    for kind, cfg, index, path in (
        ("plain list", SINGLE, one, "ours/list.txt"),
        ("multi-level index", SINGLE, one, "ours/levels.json"),
        ("multi-source index", MULTI, two, "ours/sources.json"),
    ):
        export_index(index, path, format="scepter")
        yield kind, cfg | {"INDEX_FILE": path}, list(index)


def draw(cfg: dict[str, Any], **overrides: Any) -> list[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* holds no counts", MlindexWarning)
        sampler = SAMPLERS.build(cfg, batch_size=BATCH_SIZE, record_format="scepter", **overrides)
    return [record for batch in itertools.islice(sampler, STEPS) for record in batch]


def distinct(records: Iterable[Any]) -> set[str]:
    return {json.dumps(record, sort_keys=True) for record in records}


def same(what: str, theirs: Iterable[Any], ours: Iterable[Any]) -> Check:
    a, b = distinct(theirs), distinct(ours)
    return what, a == b and bool(a), f"{len(a & b)} of {len(a | b)} distinct records agree"


def shipped_configs(folder: Path) -> Check:
    """Build each training config of SCEPTER's from its file, with a local list for its own."""
    built, failed = Counter[str](), []
    for file in sorted(folder.rglob("*.yaml")):
        text = file.read_text(encoding="utf-8")
        if "NAME: LoopSampler" not in text and "NAME: MixtureOfSamplers" not in text:
            continue
        local = {"index_file": "theirs/list.txt"} if "INDEX_FILE" in text else {}
        try:
            sampler = SAMPLERS.build(file, **local)
            next(iter(sampler))
            built[type(sampler).__name__] += 1
        except ValueError as error:
            failed.append(f"{file.name}: {error}")
    seen = "; ".join([", ".join(f"{n} {name}" for name, n in built.items()), *failed])
    return "SCEPTER's shipped configs build and draw", bool(built) and not failed, seen


def checks(python: str) -> Iterator[Check]:
    theirs, exports = their_configs(), list(exported_configs())
    bucketed = {"NAME": "ResolutionBatchSampler", "DATA_FILE": "theirs/list.txt", **LINES}
    bucketed |= {"MAX_RESO": [512, 512], "PATH_PREFIX": "data"}
    configs = theirs | {f"exported {kind}": cfg for kind, cfg, _ in exports}
    request = {
        "batch_size": BATCH_SIZE,
        "steps": STEPS,
        "draw": configs | {"buckets": bucketed},
        "load": {"plain list": draw(theirs["plain list"]), "buckets": draw(bucketed)},
    }
    write("request.json", [json.dumps(request)])
    side = Path(__file__).resolve().with_name("scepter_side.py")
    done = subprocess.run([python, side, "request.json", "answer.json"], capture_output=True)
    if done.returncode:
        sys.exit(f"SCEPTER failed under {python}:\n{done.stderr.decode(errors='replace')}")
    answer = json.loads(Path("answer.json").read_text())
    drawn, loaded = answer["drawn"], answer["loaded"]

    for kind, cfg, records in exports:
        found = drawn[f"exported {kind}"]
        expected = [[str(record[name]) for name in FIELDS] for record in records]
        if cfg["NAME"] == MULTI["NAME"]:
            found = [[record[name] for name in (*FIELDS, "image_size")] for record in found]
            expected = [[*e, r["image_size"]] for e, r in zip(expected, records, strict=True)]
        else:
            found = [record[: len(FIELDS)] for record in found]
        yield same(f"SCEPTER reads our exported {kind}", found, expected)
    for number, (kind, cfg) in enumerate(theirs.items()):
        yield same(f"We read its {kind} as it does", drawn[kind], draw(cfg))
        index = build_index(cfg["INDEX_FILE"], f"built-{number}", fields=FIELDS, delimiter="#;#")
        converted = draw(cfg, index_file=index)
        yield same(f"Its {kind} gives the same after `build`", drawn[kind], converted)
        if cfg["NAME"] == MULTI["NAME"]:
            a, b = (Counter(r["data_key"] for r in side) for side in (drawn[kind], converted))
            gap = max(abs(a[key] - b[key]) for key in a) / a.total()
            yield "Its keys get the same shares", gap < 0.05, f"the largest gap is {gap:.3f}"
    yield same("Its dataset makes the same items of our records", *loaded["plain list"])
    for item in loaded["buckets"][0]:  # Its own sampler names a prompt prefix, but gives none.
        item["meta"]["prompt_prefix"] = ""
    yield same("ResolutionBatchSampler gives its dataset the same items", *loaded["buckets"])
    yield shipped_configs(Path(answer["folder"]))


def main() -> int:
    parser = argparse.ArgumentParser(description="Check mlindex against the real SCEPTER.")
    parser.add_argument("python", metavar="PEERS_PYTHON", help="an interpreter that has SCEPTER")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    args = parser.parse_args()
    python = os.path.abspath(args.python) if os.sep in args.python else args.python
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = list(checks(python))
    if args.json:
        print(json.dumps([{"check": c, "ok": ok, "seen": seen} for c, ok, seen in results]))
    else:
        for what, ok, seen in results:
            print(f"{'ok' if ok else 'FAILED':6} {what}: {seen}")
    return 0 if all(ok for _, ok, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
