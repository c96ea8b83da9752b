"""Packs and unpacked documents give a causal model the loss of each document by itself."""

import itertools

import numpy as np
import pytest

import mlindex as m

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

VOCABULARY = 50
FORMATS = ["dict", "torch", "numpy", "arrow"]
RANDOM = np.random.default_rng(0)
DOCUMENTS = [RANDOM.integers(1, VOCABULARY, 2 + n * 5 % 11).tolist() for n in range(20)]


def records(labelled):
    """With labels, only the second half of a document is a target."""
    if not labelled:
        return [{"input_ids": ids} for ids in DOCUMENTS]
    halves = ((ids, len(ids) // 2) for ids in DOCUMENTS)
    return [{"input_ids": ids, "labels": [-100] * half + ids[half:]} for ids, half in halves]


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    def built(labelled, **options):
        return m.build_index(records(labelled), tmp_path_factory.mktemp("index"), **options)

    packing = {"pack": "input_ids:24,whole"}
    return {
        "packs": built(False, **packing),
        "labelled packs": built(True, **packing),
        "labelled documents": built(True),
    }


def llama(attention="sdpa"):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.5, **sizes)
    model = LlamaForCausalLM(config)
    model.config._attn_implementation_internal = attention
    return model


def exact_loss(name):
    import torch

    model, total, count = llama(), 0.0, 0
    for record in records("labelled" in name):
        ids = torch.tensor(record["input_ids"])
        targets = torch.tensor(record.get("labels", record["input_ids"]))[1:]
        logits = model(ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += int((targets != -100).sum())
    return total / count


def loader_of(index, size=100, dataset=None, **options):
    return m.Loader(m.MultiLevelBatchSampler(index, size, endless=False, **options), dataset)


def trainer_of(folder, model, loader=None, collator=None, tokenizer=None, **options):
    from transformers import TrainingArguments

    from mlindex.integrations.transformers import Trainer

    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(folder, **quiet, **options)
    return Trainer(model, arguments, collator, train_dataset=loader, processing_class=tokenizer)


@pytest.fixture
def flash_attention(monkeypatch):
    """Transformers' own code for FlashAttention, over plain kernels that need no GPU."""
    import torch
    from transformers import modeling_flash_attention_utils as flash

    def dense(q, k, v, **_):
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return attended.transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, **_):
        bounds = itertools.pairwise(cu_seqlens_q.tolist())
        return torch.cat([dense(q[None, a:b], k[None, a:b], v[None, a:b])[0] for a, b in bounds])

    kernels = (dense, varlen, None, flash._pad_input, flash._unpad_input), (dict, dict)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: kernels)


@pytest.mark.usefixtures("flash_attention")
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash_attention_2"])
@pytest.mark.parametrize("name", ["packs", "labelled packs"])
def test_documents_do_not_see_each_other_with_any_back_end(indexes, tmp_path, name, attention):
    from mlindex.integrations.model_inputs import model_inputs

    model, exact = llama(attention), pytest.approx(exact_loss(name), abs=1e-4)
    for record_format in FORMATS[:3]:
        inputs = model_inputs(loader_of(indexes[name], record_format=record_format).peek())
        assert model(**inputs).loss.item() == exact
    trainer = trainer_of(tmp_path, model, loader_of(indexes[name]), max_steps=1)
    assert trainer.train().training_loss == exact


@pytest.mark.usefixtures("flash_attention")
def test_with_position_ids_alone_they_would_under_flash_attention(indexes):
    from mlindex.integrations.model_inputs import model_inputs

    inputs = model_inputs(loader_of(indexes["packs"]).peek())
    del inputs["cu_seq_lens_q"]
    assert abs(llama("flash_attention_2")(**inputs).loss.item() - exact_loss("packs")) > 0.01


@pytest.mark.parametrize("record_format", FORMATS)
@pytest.mark.parametrize("name", ["packs", "labelled packs", "labelled documents"])
def test_the_loss_is_exact_at_any_batch_size(indexes, tmp_path, name, record_format):
    def loader(size):
        return loader_of(indexes[name], size, record_format=record_format, with_ids=True)

    exact = pytest.approx(exact_loss(name), abs=1e-4)
    trainer = trainer_of(tmp_path, llama(), loader(3), max_steps=1, gradient_accumulation_steps=9)
    assert [trainer.evaluate(loader(size))["eval_loss"] for size in (1, 3, 100)] == [exact] * 3
    assert trainer.train().training_loss == exact


def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({str(n): n for n in range(VOCABULARY)}, "1")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0")


@pytest.mark.parametrize("record_format", ["dict", "torch"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("packs", None),
        ("labelled documents", None),
        ("packs", "DataCollatorWithPadding"),
        ("packs", "DataCollatorForLanguageModeling"),
        ("labelled packs", "DataCollatorForSeq2Seq"),
        ("labelled documents", "DataCollatorForSeq2Seq"),
    ],
)
def test_so_it_is_with_a_tokenizer_and_its_collators(indexes, tmp_path, name, kind, record_format):
    import transformers

    options = {"mlm": False} if kind == "DataCollatorForLanguageModeling" else {}
    collator = kind and getattr(transformers, kind)(tokenizer(), **options)
    trainer = trainer_of(tmp_path, llama(), None, collator, tokenizer())
    found = trainer.evaluate(loader_of(indexes[name], 3, record_format=record_format))
    assert found["eval_loss"] == pytest.approx(exact_loss(name), abs=1e-4)


@pytest.mark.parametrize("fault", ["stand-in", "no target"])
def test_a_step_without_a_target_leaves_the_weights_finite(indexes, tmp_path, fault):
    seen = []

    def transform(record):
        seen.append(record)
        if len(seen) == 2 and fault == "stand-in":
            raise ValueError("damaged")
        return record | {"labels": [-100] * 24} if len(seen) == 2 else record

    def loader():
        seen.clear()
        return loader_of(indexes["labelled packs"], 1, m.RecordDataset(transform, on_error="skip"))

    trainer = trainer_of(tmp_path, llama(), loader(), max_steps=3)
    trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    assert np.isfinite(trainer.evaluate(loader())["eval_loss"])


def test_what_would_let_documents_see_each_other_stops(indexes, tmp_path):
    from transformers import (
        BloomConfig,
        BloomForCausalLM,
        DataCollatorWithFlattening,
        default_data_collator,
    )

    def loss(model, collator=None, **options):
        trainer = trainer_of(tmp_path, model, None, collator)
        return trainer.evaluate(loader_of(indexes["packs"], **options))["eval_loss"]

    bloom = BloomForCausalLM(BloomConfig(vocab_size=VOCABULARY, hidden_size=8, n_head=1))
    with pytest.raises(m.ArgumentError, match=r"takes no position_ids.*default_data_collator"):
        loss(bloom)
    assert np.isfinite(loss(bloom, default_data_collator))
    with pytest.raises(m.ArgumentError, match="Packs need no data_collator"):
        loss(llama(), DataCollatorWithFlattening())
    with pytest.raises(m.ArgumentError, match="needs 'seq_lens'"):
        loss(llama(), columns=["input_ids"])


def test_a_hybrid_model_would_let_documents_see_each_other_and_stops(indexes, tmp_path):
    import torch
    from transformers import Lfm2Config, Lfm2ForCausalLM, default_data_collator

    from mlindex.integrations.model_inputs import model_inputs

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    model = Lfm2ForCausalLM(Lfm2Config(vocab_size=VOCABULARY, **sizes, **layers))
    pack = {"position_ids": [[0, 1, 0, 1]], "seq_lens": [[2, 2]]}
    first, second = (
        model(**model_inputs(pack | {"input_ids": [[1, token, 3, 4]]})).logits[0, 2:]
        for token in (2, 5)
    )
    assert not torch.equal(first, second)
    with pytest.raises(m.ArgumentError, match=r"has conv layers.*default_data_collator"):
        trainer_of(tmp_path, model).evaluate(loader_of(indexes["packs"]))
    accepting = trainer_of(tmp_path, model, None, default_data_collator)
    assert np.isfinite(accepting.evaluate(loader_of(indexes["packs"]))["eval_loss"])


def test_packs_that_have_lost_their_documents_stop(indexes, tmp_path):
    from transformers import default_data_collator

    def bare(record):
        return {name: record[name] for name in ("input_ids", "labels")}

    loader = loader_of(indexes["labelled packs"], 3, m.RecordDataset(bare))
    with pytest.raises(m.ArgumentError, match=r"lack position_ids.*default_data_collator"):
        trainer_of(tmp_path, llama()).evaluate(loader)
    accepting = trainer_of(tmp_path, llama(), None, default_data_collator)
    assert np.isfinite(accepting.evaluate(loader)["eval_loss"])


def test_packs_that_are_drawn_by_position_keep_their_documents(indexes, tmp_path):
    index, trainer = indexes["labelled packs"], trainer_of(tmp_path, llama())
    by_position = m.Loader(m.EvalDistributedSampler(index), index, batch_size=3)
    ours, usual = (trainer.evaluate(one)["eval_loss"] for one in (by_position, loader_of(index, 3)))
    assert ours == pytest.approx(usual, abs=1e-5)
