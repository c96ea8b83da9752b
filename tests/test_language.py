"""Corpora and chats go through one build command and one sampler into a language model."""

import importlib
import json
import re
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import (
    Index,
    Loader,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    build_index,
)
from tests.commands import mlindex
from tests.integrations.launching import REPOSITORY, output_of
from tests.sampling import take, through_json
from tests.tokenizer import (
    END,
    chat_model,
    chats,
    make_tokenizer,
    pieces_of,
    saved,
    texts,
    tokens_of,
)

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
            with_ids=True,
        )
        for rank in range(ranks)
    ]
    for sampler in samplers if state else ():
        sampler.load_state_dict(through_json(state))
    end = samplers[0].step + steps
    batches = zip(*(take(sampler, steps) for sampler in samplers), strict=True)
    real = ([r for batch in step for r in batch if "__padding__" not in r] for step in batches)
    drawn = [sorted((r["__source__"], r["__row__"]) for r in step) for step in real]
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
        inputs = example.model_inputs(batch)
        packed = model(**inputs).loss
        pieces = [torch.tensor([piece]) for piece in pieces_of(math) if len(piece) > 1]
        alone = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in pieces)
        joined = model(batch["input_ids"], labels=inputs["labels"]).loss
    expected = pytest.approx(alone.item() / sum(ids.numel() - 1 for ids in pieces), rel=1e-5)
    assert packed.item() == expected
    assert joined.item() != expected


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("record_format", ["dict", "torch"])
def test_chats_train_in_packs_as_they_do_one_by_one(tmp_path, record_format):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainingArguments

    from mlindex.integrations.transformers import Trainer

    folder, examples = chat_model(tmp_path / "model"), chats(12)
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in examples))
    flags = ["--tokenize", f"messages={folder}", "--pack", "input_ids:400,whole"]
    assert mlindex("build", tmp_path / "in.jsonl", "-o", tmp_path / "index", *flags).status == 0
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=2, **sizes)
    config.initializer_range = 0.5  # So that what a token attends to shows in the loss.
    model = LlamaForCausalLM(config)

    def ids_of(turns, **options):
        return tokenizer.apply_chat_template(turns, **options)["input_ids"]

    losses = []
    for chat in examples:
        ids = torch.tensor(ids_of(chat))
        with torch.no_grad():
            each = torch.nn.functional.cross_entropy(
                model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
        for n in (n for n, turn in enumerate(chat) if turn["role"] == "assistant"):
            start, stop = (
                len(ids_of(chat[:n], add_generation_prompt=True)),
                len(ids_of(chat[: n + 1])),
            )
            losses += each[start - 1 : stop - 1].tolist()

    def loader(size):
        options = {"endless": False, "record_format": record_format}
        return Loader(MultiLevelBatchSampler(tmp_path / "index", size, **options))

    packs = len(Index.open(tmp_path / "index"))
    assert 2 < packs < len(examples)
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(tmp_path / "run", num_train_epochs=1, **quiet)
    trainer = Trainer(model, arguments, train_dataset=loader(packs))
    expected = pytest.approx(np.mean(losses), abs=1e-4)
    assert trainer.evaluate(loader(2))["eval_loss"] == expected
    assert trainer.train().training_loss == expected


@pytest.fixture
def numbered(tmp_path):
    """An index of 48 packs of 4,096, in which token t belongs to the document `owners[t]`."""
    lengths = np.random.default_rng(0).integers(1, 3000, 140)
    ends = np.minimum(lengths.cumsum(), 48 * 4096 - 700)
    offsets = np.unique([0, *ends]).astype(np.int32)
    lists = pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32))
    ids = [f"page/{n}" for n in range(len(lists))]
    table = pa.table({"id": ids, "input_ids": lists})
    build_index(table, tmp_path / "index", pack="input_ids:4096,pad=-1,keep=id", block_rows=2)
    return tmp_path / "index", np.repeat(ids, np.diff(offsets))


def run(url, ranks, steps, state=None, **options):
    """Each step's batches of a pass in steps of 6 packs, and the state after them."""
    options = {"num_replicas": ranks, "record_format": "numpy", "endless": False, **options}
    samplers = [MultiLevelBatchSampler(url, 6 // ranks, rank, **options) for rank in range(ranks)]
    for sampler in samplers if state else ():
        sampler.load_state_dict(through_json(state))
    end = samplers[0].step + steps
    batches = list(zip(*(take(sampler, steps) for sampler in samplers), strict=True))
    return batches, samplers[0].state_dict(step=end)


def tokens_in(steps):
    real = (b["input_ids"][~b["__padding__"]] for step in steps for b in step)
    tokens = np.concatenate([rows.ravel() for rows in real])
    return np.sort(tokens[tokens >= 0])


def test_a_job_lengthens_its_context_in_mid_pass_and_resumes_on_other_ranks(numbered):
    url, owners = numbered
    first, state = run(url, 2, 5, seq_len={0: 512, 3: 4096})
    rest, _ = run(url, 3, 3, state, seq_len=1024)
    shapes = [step[0]["input_ids"].shape for step in first + rest]
    assert shapes == [(24, 512)] * 3 + [(3, 4096)] * 2 + [(8, 1024)] * 3
    assert np.array_equal(tokens_in(first + rest), np.arange(len(owners)))


def test_a_spike_is_traced_to_a_document_which_is_taken_down_as_the_job_goes_on(numbered, tmp_path):
    url, owners = numbered
    first, state = run(url, 2, 4)
    (tmp_path / "state.json").write_text(json.dumps(state))
    job = [url, "--state", tmp_path / "state.json"]

    shown = mlindex("sample", *job, "--start-step", 2, "--steps", 1, "--columns", "id")
    assert shown.status == 0, shown.err
    assert {*re.findall(r"page/\d+", shown.out)} == {*owners[tokens_in([first[2]])]}

    # One that the job has seen only a part of.
    seen = np.isin(np.arange(len(owners)), tokens_in(first))
    culprit = min({*owners[tokens_in([first[2]])]} & {*owners[~seen]})
    found = mlindex("locate", *job, "--where", f"id=={culprit}")
    assert 2 in [json.loads(line)["step"] for line in found.out.splitlines()]

    (tmp_path / "gone.txt").write_text(culprit)
    assert mlindex("update", url, "--exclude", f"id={tmp_path / 'gone.txt'}").status == 0
    rest, _ = run(url, 3, 4, state)
    assert np.array_equal(tokens_in(rest), np.flatnonzero(~seen & (owners != culprit)))
