"""Tokenizing and packing give the same index wherever their tasks run, and after a kill."""

import json
import subprocess
import sys

import pytest

from mlindex import Index, build_index, update_index
from mlindex.engine import work as running
from tests.commands import mlindex
from tests.engine import test_ray
from tests.tokenizer import chat_model, chats, make_tokenizer, saved, texts

cluster, pytestmark = test_ray.cluster, test_ray.pytestmark

KILLED_BEFORE_WRITING = """
import os, sys
from mlindex.builder import build
from mlindex.cli import main

build.write_partitions = lambda *_: os._exit(9)
main(sys.argv[1:])
"""


@pytest.fixture
def job(tmp_path):
    """A build's inputs and options, and the fingerprint that threads give."""
    for number in range(3):
        lines = (json.dumps({"text": text}) for text in texts(100, seed=number))
        (tmp_path / f"{number}.jsonl").write_text("\n".join(lines))
    file = saved(make_tokenizer(), tmp_path / "model")
    options = {"tokenize": {"text": file}, "shuffle": True, "pack": "input_ids:400,whole"}
    glob = f"{tmp_path}/*.jsonl"
    return glob, options, build_index(glob, tmp_path / "threads", **options).fingerprint


@pytest.mark.slow
def test_processes_give_the_same_packs(job, out, small_tasks, monkeypatch):
    glob, options, fingerprint = job
    monkeypatch.setattr(running, "_PROCESS_BYTES", 0)
    assert build_index(glob, out, workers=2, **options).fingerprint == fingerprint


@pytest.mark.ray
def test_a_cluster_gives_the_same_packs(job, out, small_tasks, cluster):
    glob, options, fingerprint = job
    index = build_index(glob, out, engine="ray", ray_address=cluster, **options)
    assert index.fingerprint == fingerprint


@pytest.mark.ray
def test_a_cluster_tokenizes_chats_and_takes_one_down_alike(out, tmp_path, small_tasks, cluster):
    records = [{"id": n, "messages": chat} for n, chat in enumerate(chats(60))]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = {"tokenize": {"messages": chat_model(tmp_path / "m")}, "pack": "input_ids:99,keep=id"}
    found = []
    for url, engine in {
        tmp_path / "threads": {},
        out: {"engine": "ray", "ray_address": cluster},
    }.items():
        build_index(tmp_path / "in.jsonl", url, **options, **engine)
        found.append(update_index(url, exclude={"id": [7]}, **engine))
    assert found[0].fingerprint == found[1].fingerprint
    assert {n for pack in found[1] for n in pack["id"]} == {*range(60)} - {7}


@pytest.mark.slow
def test_a_killed_build_does_not_tokenize_or_pack_again(job, out):
    glob, options, fingerprint = job
    words = ["build", glob, "-o", str(out), "--shuffle", "--pack", options["pack"]]
    words += ["--tokenize", f"text={options['tokenize']['text']}"]
    assert subprocess.run([sys.executable, "-c", KILLED_BEFORE_WRITING, *words]).returncode == 9
    assert "Reused 3 finished tasks" in mlindex(*words).err
    assert Index.open(out).fingerprint == fingerprint
