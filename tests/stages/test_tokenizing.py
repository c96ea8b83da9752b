import json
import shutil
import sys

import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mlindex import (
    ArgumentError,
    Index,
    ManifestError,
    MissingExtraError,
    NotFoundError,
    Source,
    build_index,
)
from mlindex.stages import tokenizing
from tests.builder.helpers import write_parts
from tests.commands import mlindex
from tests.tokenizer import END, make_tokenizer, saved, texts, tokens_of

TOKENIZER = make_tokenizer()


@pytest.fixture
def file(tmp_path):
    return saved(TOKENIZER, tmp_path / "model")


def tokenized(out, tokenizer, values, **options):
    index = build_index(pa.table({"text": values}), out, tokenize={"text": tokenizer}, **options)
    return [record["input_ids"] for record in index]


def of_words(words):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def test_text_becomes_its_tokens_and_an_end_whatever_the_tasks(
    out, tmp_path, file, small_tasks, monkeypatch
):
    monkeypatch.setattr(tokenizing, "_TEXT_BYTES_AT_ONCE", 300)
    values = [*texts(300), "", "😀 \x00\n"]
    table = pa.table({"id": range(len(values)), "text": values, "last": [0] * len(values)})
    index = build_index(write_parts(tmp_path / "in", table, [1, 170]), out, tokenize={"text": file})
    assert index.sources["default"].fields == ["id", "input_ids", "last"]
    assert [record["input_ids"] for record in index] == tokens_of(TOKENIZER, values)


def test_an_index_of_texts_can_be_tokenized(out, tmp_path, file):
    url = build_index(pa.table({"text": texts(9)}), tmp_path / "texts").url
    index = build_index(url, out, tokenize={"text": file})
    assert [record["input_ids"] for record in index] == tokens_of(TOKENIZER, texts(9))


def test_a_null_stays_a_null(out, file):
    assert tokenized(out, file, [None, "ba", None]) == [None, *tokens_of(TOKENIZER, ["ba"]), None]


def test_each_text_is_encoded_once(out, file, small_tasks, monkeypatch):
    seen, encode = [], tokenizing.Tokenizing._encode

    def counting(self, values, vocabulary):
        seen.extend(values.to_pylist())
        return encode(self, values, vocabulary)

    monkeypatch.setattr(tokenizing.Tokenizing, "_encode", counting)
    tokenized(out, file, texts(300), shuffle=True, bucket="len(input_ids):20", where="len(text)>9")
    assert sorted(seen) == sorted(text for text in texts(300) if len(text) > 9)


@pytest.mark.parametrize(
    ("size", "kind"), [(256, "uint8"), (257, "uint16"), (65_536, "uint16"), (65_537, "uint32")]
)
def test_ids_have_the_narrowest_type_that_holds_the_vocabulary(out, tmp_path, size, kind):
    file = saved(of_words([*map(str, range(size - 1)), "</s>"]), tmp_path / "model")
    assert tokenized(out, file, [f"7 {size - 2}"]) == [[7, size - 2, size - 1]]
    assert Index.open(out).sources["default"].schema.field(0).type.value_type == kind


def test_a_files_own_truncation_padding_and_dropout_are_turned_off(out, tmp_path):
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=500)
    tokenizer.model.dropout = 0.5
    file = saved(tokenizer, tmp_path / "model")
    assert tokenized(out, file, texts(20)) == tokens_of(TOKENIZER, texts(20))


@pytest.mark.parametrize(
    ("template", "ids"), [("<s> $A", [0, 2, 1]), ("$A </s>", [2, 1]), ("<s> $A </s>", [0, 2, 1])]
)
def test_a_tokenizers_own_marks_are_kept_and_the_end_comes_once(out, tmp_path, template, ids):
    tokenizer = of_words(["<s>", "</s>", "a"])
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    assert tokenized(out, saved(tokenizer, tmp_path / "model"), ["a"]) == [ids]


@pytest.mark.parametrize(
    ("config", "suffix", "ids"),
    [
        (None, "", [0, 2]),
        ({"model_max_length": 8}, "", [0, 2]),
        ({"eos_token": "<|im_end|>"}, "", [0, 3]),
        ({"eos_token": {"content": "<|im_end|>"}}, "", [0, 3]),
        ({"eos_token": "<|im_end|>"}, ",eos=[SEP]", [0, 1]),
        (None, ",eos=none", [0]),
    ],
)
def test_the_end_is_the_users_or_the_configs_or_has_a_usual_name(
    out, tmp_path, config, suffix, ids
):
    saved(of_words(["a", "[SEP]", END, "<|im_end|>"]), tmp_path / "model", config)
    assert tokenized(out, f"{tmp_path / 'model'}{suffix}", ["a"]) == [ids]


def test_a_tokenizer_without_an_end_is_refused_with_advice_that_works(out, tmp_path):
    file = saved(of_words(["a", "STOP"]), tmp_path / "model")
    with pytest.raises(ArgumentError, match=r"names no end-of-text token.*,eos=TOKEN"):
        tokenized(out, file, ["a"])
    assert tokenized(out, f"{file},eos=STOP", ["a"]) == [[0, 1]]


def test_a_name_comes_from_the_hubs_cache(out, tmp_path, monkeypatch):
    model = tmp_path / "hub/models--org--tiny"
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text("0" * 40)
    (model / "snapshots").mkdir()
    saved(of_words(["a", END, "<x>"]), model / "snapshots" / ("0" * 40), {"eos_token": "<x>"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert tokenized(out, "org/tiny", ["a"]) == [[0, 2]]
    with pytest.raises(NotFoundError, match="'org/other' is not a file here"):
        tokenized(out, "org/other", ["a"], overwrite=True)


def test_lists_of_tokens_are_checked_and_narrowed_but_not_changed(out, file):
    sources = {"words": [{"text": "ba"}], "ids": [{"input_ids": [5, 300]}]}
    index = build_index(sources, out, tokenize={"text": file})
    assert list(index.sources["ids"]) == [{"input_ids": [5, 300]}]
    assert index.sources["ids"].schema == index.sources["words"].schema
    with pytest.raises(ManifestError, match=r"token id 70,000, but .* has ids from 0 to"):
        build_index([{"ids": [70_000]}], out, tokenize={"ids": file}, overwrite=True)


def test_an_append_uses_the_same_tokenizer_or_is_refused(out, tmp_path, file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenized(out, "model", ["ba"])
    monkeypatch.chdir(out)
    build_index([{"text": "bi"}], out, append=True)
    moved = shutil.copytree(tmp_path / "model", tmp_path / "moved")
    saved(make_tokenizer(300), tmp_path / "model")
    for options in ({}, {"tokenize": {"text": file}}):
        with pytest.raises(ArgumentError, match=r"has changed|gives other tokens"):
            build_index([{"text": "bo"}], out, append=True, **options)
    assert tokenized(out, moved, ["bu"], append=True) == tokens_of(TOKENIZER, ["ba", "bi", "bu"])


def test_the_flag_applies_to_its_source_and_the_summary_names_the_end(out, tmp_path, file):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "ba"}))
    a = tmp_path / "a.jsonl"
    done = mlindex(
        "build", "-o", out, "--source", f"x={a}", "--tokenize", f"text={file}", "--source", f"y={a}"
    )
    assert f"ending in {END}" in done.err
    assert [view.fields for view in Index.open(out).sources.values()] == [["input_ids"], ["text"]]


@pytest.mark.parametrize(
    ("record", "field", "message"),
    [
        ({"text": "a"}, "txet", "Did you mean 'text'"),
        ({"text": 5}, "text", "Only text can be tokenized, but text holds int64"),
        ({"text": "a", "input_ids": [1]}, "text", "would replace the field input_ids"),
    ],
)
def test_a_field_that_cannot_be_tokenized_is_named(out, file, record, field, message):
    with pytest.raises(ArgumentError, match=message):
        build_index([record], out, tokenize={field: file})


@pytest.mark.parametrize("value", ["gpt2", {}, {"a": "x", "b": "x"}, {"a": TOKENIZER}, 5])
def test_a_malformed_option_is_refused_before_anything_is_read(value):
    with pytest.raises(ArgumentError, match="Expected one field"):
        Source("unread.csv", tokenize=value)


def test_a_missing_or_foreign_file_is_named(out, tmp_path):
    with pytest.raises(NotFoundError, match=r"no tokenizer at .*absent\.json"):
        tokenized(out, tmp_path / "absent.json", ["a"])
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    with pytest.raises(ArgumentError, match=r"vocab\.json is not a tokenizer\.json"):
        tokenized(out, tmp_path / "vocab.json", ["a"])


def test_a_text_that_the_tokenizer_refuses_stops_the_build(out, tmp_path):
    with pytest.raises(ManifestError, match="cannot encode text"):
        tokenized(out, saved(of_words(["a", END]), tmp_path / "model"), ["a", "b"])


def test_the_extra_is_named_when_it_is_missing(out, file, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MissingExtraError, match="'text' extra"):
        tokenized(out, file, ["a"])
