import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mlindex import (
    ArgumentError,
    Index,
    ManifestError,
    MissingExtraError,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    NotFoundError,
    Source,
    build_index,
)
from mlindex.stages import tokenize
from mlindex.stages.encoder import Encoder
from tests.builder.helpers import write_parts
from tests.commands import mlindex
from tests.sampling import take
from tests.tokenizer import END, chat_model, make_tokenizer, saved, texts, tokens_of

TOKENIZER = make_tokenizer()
TRANSFORMERS = pytest.mark.frameworks
FORMAT_2 = Path(__file__).parents[1] / "fixtures/format-2-tokens"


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
    monkeypatch.setattr(tokenize, "_TEXT_BYTES_AT_ONCE", 300)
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
    seen, encode = [], Encoder.encode

    def counting(self, values):
        seen.extend(values)
        return encode(self, values)

    monkeypatch.setattr(Encoder, "encode", counting)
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
        pytest.param({"model_max_length": 8}, "", [0, 2], marks=TRANSFORMERS),
        pytest.param({"eos_token": "<|im_end|>"}, "", [0, 3], marks=TRANSFORMERS),
        pytest.param({"eos_token": "<|im_end|>"}, ",eos=[SEP]", [0, 1], marks=TRANSFORMERS),
        (None, ",eos=none", [0]),
    ],
)
def test_the_end_is_the_users_or_the_configs_or_has_a_usual_name(
    out, tmp_path, config, suffix, ids
):
    saved(of_words(["a", "[SEP]", END, "<|im_end|>"]), tmp_path / "model", config)
    assert tokenized(out, f"{tmp_path / 'model'}{suffix}", ["a"]) == [ids]


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_no_mark_is_added_that_the_text_has_there(out, tmp_path, template):
    tokenizer = of_words(["<s>", "</s>", "a"])
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    values = ["<s> a </s>", "<s> a", "a </s>", " <s> a </s>\n", "a </s> <s> a"]
    expected = [*[[0, 2, 1]] * 4, [0, 2, 1, 0, 2, 1]]
    assert tokenized(out, saved(tokenizer, tmp_path / "model"), values) == expected


def test_a_special_token_can_stay_text(out, file):
    end, page = TOKENIZER.token_to_id(END), f"ba {END} bi {END}"
    assert tokenized(out, file, [page])[0].count(end) == 2
    (ids,) = tokenized(out, f"{file},special=text", [page], overwrite=True)
    assert (TOKENIZER.decode(ids[:-1]), ids.count(end), ids[-1]) == (page, 1, end)
    with pytest.raises(ArgumentError, match="special="):
        tokenized(out, f"{file},special=yes", [page], overwrite=True)


@TRANSFORMERS
@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"split_special_tokens": True},
        {"extra_special_tokens": ["<tool>"]},
    ],
    ids=str,
)
def test_a_models_ids_are_those_of_auto_tokenizer(out, tmp_path, config):
    from transformers import AutoTokenizer

    saved(TOKENIZER, tmp_path / "model", {"eos_token": END, **config})
    text, theirs = f"ba {END} bi <tool> bo", AutoTokenizer.from_pretrained(tmp_path / "model")
    expected = [[*theirs(text).input_ids, theirs.eos_token_id]]
    assert tokenized(out, tmp_path / "model", [text]) == expected != tokens_of(TOKENIZER, [text])


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from mlindex import build_index

chat = [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "bi"}]
index = build_index([{"messages": chat}], sys.argv[1], tokenize={"messages": sys.argv[2]})
assert index[0]["labels"]
"""


@TRANSFORMERS
def test_a_models_tokenizer_and_template_need_no_torch(out, tmp_path):
    command = [sys.executable, "-c", WITHOUT_TORCH, out, chat_model(tmp_path / "model")]
    subprocess.run(command, check=True)


def test_several_fields_each_get_their_ids_also_in_an_append(out, tmp_path, file):
    (tmp_path / "a.jsonl").write_text(json.dumps({"chosen": "ba", "n": 1, "rejected": "bi"}))
    flags = ["--tokenize", f"chosen={file}", "--tokenize", f"rejected={file}"]
    assert mlindex("build", tmp_path / "a.jsonl", "-o", out, *flags).status == 0
    index = build_index([{"chosen": "bo", "n": 2, "rejected": "bu"}], out, append=True)
    ba, bi, bo, bu = tokens_of(TOKENIZER, ["ba", "bi", "bo", "bu"])
    assert list(index) == [
        {"chosen_ids": ba, "n": 1, "rejected_ids": bi},
        {"chosen_ids": bo, "n": 2, "rejected_ids": bu},
    ]
    with pytest.raises(ArgumentError, match="this append tokenizes chosen"):
        build_index([{"chosen": "be"}], out, append=True, tokenize={"chosen": file})


@pytest.mark.parametrize("pack", [None, "input_ids:4"])
def test_sources_of_two_tokenizers_are_not_drawn_together(out, tmp_path, file, pack):
    other = saved(make_tokenizer(300), tmp_path / "other")
    tuned = saved(make_tokenizer(special=(END, "<tool>")), tmp_path / "tuned")
    sources = {
        name: Source([{"text": "ba"}], tokenize={"text": tokenizer}, pack=pack)
        for name, tokenizer in {"a": file, "b": other, "c": tuned}.items()
    }
    index = build_index(sources, out)
    with pytest.raises(ArgumentError, match=r"'a' were made by .*model.* 'b' by .*other"):
        MultiLevelBatchSamplerMultiSource(index, 1)
    sampler = MultiLevelBatchSamplerMultiSource(index, 1, select_sources=["a", "c"])
    assert {batch[0]["__source__"] for batch in take(sampler, 20)} == {"a", "c"}
    assert take(MultiLevelBatchSamplerMultiSource(index, 1, mix_tokenizers=True), 1)


def test_a_source_of_format_2_is_known_by_the_name_of_its_tokenizer(out, file):
    shutil.copytree(FORMAT_2 / "index", out)
    new = Source([{"text": "ba"}], tokenize={"text": file}, pack="input_ids:8")
    index = build_index({"new": new}, out, append=True)
    with pytest.raises(ArgumentError, match=r"made by /tmp/fixture/model, .* may mean other"):
        MultiLevelBatchSamplerMultiSource(index, 1)
    assert take(MultiLevelBatchSamplerMultiSource(index, 1, mix_tokenizers=True), 1)


@pytest.mark.parametrize("pack", [None, "input_ids:4"])
def test_ids_of_two_tokenizers_do_not_become_one_source(out, tmp_path, file, pack):
    other = saved(make_tokenizer(300), tmp_path / "other")
    a, b, c = (tmp_path / name for name in "abc")
    for index, tokenizer, text in [(a, file, "ba"), (b, other, "be"), (c, file, "bi")]:
        build_index([{"text": text}], index, tokenize={"text": tokenizer}, pack=pack)
    refusal = r"made by .*model.* by .*other.* two sources"
    with pytest.raises(ArgumentError, match=refusal):
        build_index([a, b], out)
    build_index(a, out)
    with pytest.raises(ArgumentError, match=refusal):
        build_index(b, out, append=True)
    assert len(build_index(c, out, append=True)) == 2


def test_packs_of_two_lengths_do_not_become_one_source(out, tmp_path):
    for length in (4, 8):
        build_index([{"ids": [1, 2]}], tmp_path / str(length), pack=f"ids:{length}")
    with pytest.raises(ArgumentError, match=r"length of 4 in .* and 8 in"):
        build_index([tmp_path / "4", tmp_path / "8"], out)


def test_what_is_derived_from_format_2_keeps_its_tokenizer_and_packing(out, tmp_path, file):
    derived = build_index(FORMAT_2 / "index", out)
    with pytest.raises(ArgumentError, match="keeps whole"):
        MultiLevelBatchSampler(derived, 1, seq_len=4)
    build_index([{"text": "ba"}], tmp_path / "new", tokenize={"text": file}, pack="input_ids:8")
    with pytest.raises(ArgumentError, match="made by /tmp/fixture/model"):
        build_index(tmp_path / "new", out, append=True)


@TRANSFORMERS
def test_packs_that_are_taken_as_tokenized_stay_packs(out):
    index = build_index(FORMAT_2 / "index", out, tokenize={"text": FORMAT_2 / "model"})
    assert index[0]["position_ids"] == [0, 1, 2, 3, 4, 5, 0, 1]


def test_ids_of_another_tokenizer_are_not_taken_as_tokenized(out, tmp_path, file):
    tokenized(tmp_path / "ids", saved(make_tokenizer(300), tmp_path / "other"), ["ba"])
    with pytest.raises(ArgumentError, match=r"made by .*other"):
        build_index(tmp_path / "ids", out, tokenize={"text": file})


def test_a_source_of_format_2_goes_on_with_the_tokens_that_it_had(out):
    """Its tokenizer's config adds `<new>`, which that format ignored, and it doubled the marks."""
    shutil.copytree(FORMAT_2 / "index", out)
    moved = {"text": FORMAT_2 / "model"}
    build_index([{"text": "<s> a <new> </s>"}], out, append=True, tokenize=moved)
    index = build_index([{"text": "<s> a <new> </s>"}], out, append=True)
    packs = index.to_arrow().to_pylist()
    assert packs[0] == packs[2] == packs[3]
    assert packs[0] == {"input_ids": [1, 1, 3, 0, 2, 2, 0, 0], "seq_lens": [6]}


def test_a_tokenizer_without_an_end_is_refused_with_advice_that_works(out, tmp_path):
    file = saved(of_words(["a", "STOP"]), tmp_path / "model")
    with pytest.raises(ArgumentError, match=r"names no end-of-text token.*,eos=TOKEN"):
        tokenized(out, file, ["a"])
    assert tokenized(out, f"{file},eos=STOP", ["a"]) == [[0, 1]]


@TRANSFORMERS
def test_a_name_comes_from_the_hubs_cache(out, tmp_path, monkeypatch):
    model = tmp_path / "hub/models--org--tiny"
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text("0" * 40)
    (model / "snapshots").mkdir()
    saved(of_words(["a", END, "<x>"]), model / "snapshots" / ("0" * 40), {"eos_token": "<x>"})
    (model / "snapshots" / ("0" * 40) / "config.json").write_text("{}")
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
        ({"text": 5}, "text", "Only text and chats can be tokenized, but text holds int64"),
        ({"text": "a", "input_ids": [1]}, "text", "would replace the field input_ids"),
    ],
)
def test_a_field_that_cannot_be_tokenized_is_named(out, file, record, field, message):
    with pytest.raises(ArgumentError, match=message):
        build_index([record], out, tokenize={field: file})


@pytest.mark.parametrize("value", ["gpt2", {}, {"a": TOKENIZER}, 5])
def test_a_malformed_option_is_refused_before_anything_is_read(value):
    with pytest.raises(ArgumentError, match="Expected a field"):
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
