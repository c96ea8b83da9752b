"""Three corpora go through one build command and one sampler into a language model."""

import importlib
import json
import re
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import Index, MultiLevelBatchSampler, MultiLevelBatchSamplerMultiSource
from tests.commands import mlindex
from tests.integrations.launching import REPOSITORY, output_of
from tests.sampling import take, through_json
from tests.tokenizer import END, make_tokenizer, pieces_of, saved, texts, tokens_of

TOKENIZER = make_tokenizer()
CORPORA = {"web": texts(700, 60, 1), "code": texts(300, 25, 2), "math": texts(230, 6, 3)}
SHARES = {"web": 0.6, "code": 0.3, "math": 0.1}
LENGTH, GLOBAL_BATCH, ANNEAL, STEPS = 64, 6, 160, 200


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    with pa.output_stream(folder / "web.jsonl.zst") as file:
        for number, text in enumerate(CORPORA["web"]):
            file.write(json.dumps({"url": f"page/{number}", "text": text}).encode() + b"\n")
    pq.write_table(pa.table({"text": CORPORA["code"]}), folder / "code.parquet")
    lines = [json.dumps({"input_ids": ids}) for ids in tokens_of(TOKENIZER, CORPORA["math"])]
    (folder / "math.jsonl").write_text("\n".join(lines))
    done = mlindex(
        *("build", "-o", folder / "index", "--shuffle", "--pack", f"input_ids:{LENGTH}"),
        *("--tokenize", f"text={saved(TOKENIZER, folder / 'model')}"),
        *("--source", f"web={folder}/web.jsonl.zst", "--source", f"code={folder}/code.parquet"),
        *("--source", f"math={folder}/math.jsonl"),
    )
    assert done.status == 0, done.err
    return Index.open(folder / "index")


def drawn_by(index, ranks, steps, state=None):
    """Each step's (source, row) over all ranks, and rank 0's state after them."""
    samplers = [
        MultiLevelBatchSamplerMultiSource(
            index,
            GLOBAL_BATCH // ranks,
            rank,
            num_replicas=ranks,
            probabilities={0: SHARES, ANNEAL: {"web": 0.2, "code": 0.3, "math": 0.5}},
            share_by="len(input_ids)",
            max_passes={"math": 4},
            window=40,
            with_ids=True,
        )
        for rank in range(ranks)
    ]
    for sampler in samplers if state else ():
        sampler.load_state_dict(through_json(state))
    end = samplers[0].step + steps
    batches = zip(*(take(sampler, steps) for sampler in samplers), strict=True)
    drawn = [sorted((r["__source__"], r["__row__"]) for b in step for r in b) for step in batches]
    return drawn, samplers[0].state_dict(step=end)


@pytest.mark.parametrize("name", CORPORA)
def test_every_token_is_in_exactly_one_pack(index, name):
    tokens = [token for piece in pieces_of(index.sources[name]) for token in piece]
    assert len(tokens) == sum(map(len, tokens_of(TOKENIZER, CORPORA[name])))
    *documents, rest = TOKENIZER.decode(tokens, skip_special_tokens=False).split(END)
    assert (sorted(documents), rest) == (sorted(CORPORA[name]), "")
    assert documents != CORPORA[name]
    assert index.sources[name].schema.field("input_ids").type == pa.list_(pa.uint16(), LENGTH)


def test_tokens_are_shared_as_asked_and_the_small_corpus_stops_in_the_anneal(index):
    drawn, _ = drawn_by(index, 2, STEPS)
    sizes = {name: [sum(r["seq_lens"]) for r in view] for name, view in index.sources.items()}
    tokens = Counter()
    for step in drawn[:ANNEAL]:
        for name, row in step:
            tokens[name] += sizes[name][row]
    assert {n: count / tokens.total() for n, count in tokens.items()} == pytest.approx(
        SHARES, abs=0.01
    )

    repeats = Counter(row for step in drawn for name, row in step if name == "math")
    assert max(repeats.values()) == 4
    assert 0 <= 4 * len(sizes["math"]) - repeats.total() < GLOBAL_BATCH
    annealing = Counter(step[0][0] for step in drawn[ANNEAL:])
    assert annealing["math"] > 0.3 * annealing.total() > annealing["web"]


def test_a_run_on_two_ranks_goes_on_on_three(index):
    first, state = drawn_by(index, 2, 130)
    rest, _ = drawn_by(index, 3, STEPS - 130, state)
    assert first + rest == drawn_by(index, 1, STEPS)[0]


@pytest.mark.frameworks
def test_the_example_trains_on_those_batches_across_a_resume(index, tmp_path):
    script = REPOSITORY / "examples/train_language.py"
    flags = [index.url, "--out", tmp_path, "--vocabulary", TOKENIZER.get_vocab_size()]
    output = output_of(script, *flags, "--steps", 130, processes=2)
    output += output_of(script, *flags, processes=3)
    drawn, losses = defaultdict(list), defaultdict(list)
    for step, loss, name, rows in re.findall(r"step (\d+) rank \d loss (\S+) (\w+) (.*)", output):
        drawn[int(step)] += [(name, row) for row in json.loads(rows)]
        losses[int(step) // 10].append(float(loss))
    assert [sorted(drawn[step]) for step in sorted(drawn)] == drawn_by(index, 1, STEPS)[0]
    # The weights were restored too: the first steps on three ranks are not those of a new model.
    assert max(losses[13]) < min(losses[0])


@pytest.mark.frameworks
def test_the_examples_loss_on_packs_is_that_of_their_documents_one_by_one(index, monkeypatch):
    import torch

    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    example = importlib.import_module("train_language")
    math = index.sources["math"]
    (batch,) = take(MultiLevelBatchSampler(math, len(math), record_format="torch"), 1)
    assert any(lengths.sum() < LENGTH for lengths in batch["seq_lens"])
    torch.manual_seed(0)
    model = example.make_model(TOKENIZER.get_vocab_size())
    with torch.no_grad():
        for weights in model.parameters():
            weights.normal_(std=0.5)  # So that what a token attends to shows in the loss.
        labels = example.labels_of(batch)
        packed = model(batch["input_ids"], position_ids=batch["position_ids"], labels=labels).loss
        pieces = [torch.tensor([piece]) for piece in pieces_of(math) if len(piece) > 1]
        alone = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in pieces)
        joined = model(batch["input_ids"], labels=labels).loss
    expected = pytest.approx(alone.item() / sum(ids.numel() - 1 for ids in pieces), rel=1e-5)
    assert packed.item() == expected
    assert joined.item() != expected
