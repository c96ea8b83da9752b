"""scripts/benchmark, with the contenders that need no environment of their own."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

PEERS = Path(__file__).parents[1] / "benchmarks" / "peers"


def run(script, *arguments):
    command = [sys.executable, PEERS / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def line_of(markdown, start):
    return next(line for line in markdown.splitlines() if line.startswith(f"| {start} |"))


def reported(tmp_path, **contenders):
    """The report on records of contenders that each have their rounds' rates, or an error."""
    row = {
        name: {
            "label": name,
            "setup": "",
            "run": "2026-01-01 00:00:00",
            "seconds": 3,
            "rounds": [] if isinstance(rates, str) else [{"rate": rate} for rate in rates],
            "error": rates if isinstance(rates, str) else None,
        }
        for name, rates in contenders.items()
    }
    results = {
        "machine": "2 cores",
        "versions": {},
        "sizes": dict.fromkeys(["pictures", "records", "covered", "packs"], 1),
        "rows": {"records": row},
    }
    (tmp_path / "results.json").write_text(json.dumps(results))
    return run("report.py", tmp_path / "results.json").stdout


def test_a_lead_is_taken_round_by_round(tmp_path):
    report = reported(tmp_path, mlindex=[400, 900, 500], grain=[200, 300, 100], litdata=[50])
    assert line_of(report, "grain").endswith("| 3.00 (2.00 to 5.00) |")
    assert line_of(report, "litdata").endswith("| 8.00 |")


def test_a_peer_that_failed_has_no_figures(tmp_path):
    report = reported(tmp_path, mlindex=[900], grain=[100], litdata="Traceback\nOSError: full\n")
    assert line_of(report, "litdata").endswith("| **failed** |  |")
    assert "`OSError: full`" in report


@pytest.mark.slow
def test_a_run_measures_each_kind_of_row_and_a_rerun_catches_lost_pictures(tmp_path):
    small = ["--work", tmp_path, "--scale", "0.002", "--seconds", "0.2", "--rounds", "1", "--only"]
    rows = ["pictures-disk", "records-workers", "tokens", "build-parquet"]
    names = ["mlindex", "dataset", "dataloader", "memmap", "duckdb"]
    first = run("compare.py", *small, *rows, *names, "--chart", tmp_path / "chart.svg")
    assert first.returncode == 0, first.stderr
    for peer in ["A plain `Dataset`", "A plain `DataLoader`", "NumPy memmap", "DuckDB"]:
        assert float(line_of(first.stdout, peer).split("|")[-2]) > 0
    texts = {element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter()}
    assert {"mlindex, loose files", "NumPy memmap"} <= texts

    max(tmp_path.glob("data/pictures-*/files/*.jpg")).unlink()
    second = run("compare.py", *small, "pictures-disk", "dataset")
    assert second.returncode == 1
    assert "An epoch of 768 pictures gave 767" in second.stdout
    assert "**failed**" in line_of(second.stdout, "A plain `Dataset`")
    saved = json.loads((tmp_path / "results-0.002.json").read_text())["rows"]
    assert set(saved) == set(rows)
    assert saved["pictures-disk"]["mlindex-tars"]["rounds"][0]["rate"] > 0
