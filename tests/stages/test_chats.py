"""Chats go through the model's template, and only the assistant's turns are targets."""

import itertools
import json

import pytest

from mlindex import ArgumentError, ManifestError, MlindexWarning, build_index
from tests.tokenizer import CHATML, chat_model, chats, make_tokenizer, saved

pytestmark = pytest.mark.frameworks

# Each with what follows an assistant's content among the targets.
TEMPLATES = {
    "plain": (CHATML, "<|im_end|>\n"),
    "marked": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
        "<|im_end|>\n{% endfor %}",
        "",
    ),
    "refuses a part": (
        "{% if messages[-1].role != 'assistant' %}"
        "{{ raise_exception('Unfinished') }}{% endif %}" + CHATML,
        "<|im_end|>\n",
    ),
}


def tokenizer_of(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def targets(tokenizer, record):
    """The text of each stretch of labels, which must equal their tokens."""
    pairs = list(zip(record["input_ids"], record["labels"], strict=True))
    assert all(label in (token, -100) for token, label in pairs)
    stretches = itertools.groupby(record["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(ids)) for is_target, ids in stretches if is_target]


def answers(chat, end):
    return [turn["content"] + end for turn in chat if turn["role"] == "assistant"]


def built(out, model, values, **options):
    records = [{"messages": chat} for chat in values]
    return build_index(records, out, tokenize={"messages": model}, **options)


@pytest.mark.parametrize(("template", "end"), TEMPLATES.values(), ids=TEMPLATES)
def test_the_ids_are_the_templates_and_the_targets_the_assistants(out, tmp_path, template, end):
    model = chat_model(tmp_path / "model", template)
    tokenizer, values = tokenizer_of(model), chats(70)
    for record, chat in zip(built(out, model, values), values, strict=True):
        assert record["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
        assert targets(tokenizer, record) == answers(chat, end)


def test_turns_are_found_though_the_template_writes_the_last_one_otherwise(out, tmp_path):
    thinking = "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    model = chat_model(
        tmp_path / "model", CHATML.replace("{{ m.content", thinking + "{{ m.content")
    )
    chat = chats(3)[2]
    *earlier, last = answers(chat, "<|im_end|>")
    (record,) = built(out, model, [chat])
    assert targets(tokenizer_of(model), record) == [*earlier, f"<think></think>{last}\n"]


def test_sharegpt_gives_the_same_records(out, tmp_path):
    model, names = chat_model(tmp_path / "model"), {"user": "human", "assistant": "gpt"}
    shared = [
        [{"from": names.get(turn["role"], "system"), "value": turn["content"]} for turn in chat]
        for chat in chats(6)
    ]
    assert list(built(out, model, shared)) == list(built(tmp_path / "roles", model, chats(6)))


def test_tools_and_their_calls_reach_the_template_as_they_were_written(out, tmp_path):
    calls = "{{ m.content if m.content is defined else m.tool_calls | tojson }}"
    template = "{{ tools | tojson }}" + CHATML.replace("{{ m.content }}", calls)
    model, lines = chat_model(tmp_path / "model", template), []
    for name in ("city", "sum"):
        call = {"role": "assistant", "tool_calls": [{"arguments": {name: "ba"}}]}
        chat = [{"role": "user", "content": "bi"}, call, {"role": "tool", "content": "bo"}]
        lines.append({"messages": chat, "tools": [{"name": name, "parameters": {name: "str"}}]})
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    index = build_index(tmp_path / "in.jsonl", out, tokenize={"messages": model})
    tokenizer = tokenizer_of(model)
    for record, line in zip(index, lines, strict=True):
        theirs = tokenizer.apply_chat_template(line["messages"], line["tools"])
        assert record["input_ids"] == theirs["input_ids"]
        call = json.dumps(line["messages"][1]["tool_calls"])
        assert targets(tokenizer, record) == [f"{call}<|im_end|>\n"]


@pytest.mark.parametrize(
    ("chat", "reason"),
    [
        ([], "is not a list of turns"),
        ([{"role": "user"}], "has a turn without role and content"),
        ([{"role": "bot", "content": "ba"}], "has a turn of 'bot' and none of 'assistant'"),
        ([{"role": "user", "content": "ba"}], r"is refused by the chat template \(Unfinished\)"),
    ],
)
def test_a_bad_chat_stops_the_build_or_is_listed(out, tmp_path, chat, reason):
    model = chat_model(tmp_path / "model", TEMPLATES["refuses a part"][0])
    first, last = chats(2)
    with pytest.raises(ManifestError, match=f"record 2 {reason}.*on_error='skip'"):
        built(out, model, [first, chat, last])
    with pytest.warns(MlindexWarning, match="rejected 1 bad row in tokenizing"):
        index = built(out, model, [first, chat, last], on_error="skip")
    assert list(index) == list(built(tmp_path / "sound", model, [first, last]))
    (rejects,) = out.glob("rejects/*")
    assert json.loads(rejects.read_text())["reason"].startswith("record 2 ")


def test_several_chats_each_get_their_labels(out, tmp_path):
    model, (chosen, rejected) = chat_model(tmp_path / "model"), chats(2)
    both = {"chosen": model, "rejected": model}
    (record,) = build_index([{"chosen": chosen, "rejected": rejected}], out, tokenize=both)
    first, second = built(tmp_path / "alone", model, [chosen, rejected])
    assert list(record) == ["chosen_ids", "chosen_labels", "rejected_ids", "rejected_labels"]
    assert list(record.values()) == [*first.values(), *second.values()]


def test_an_append_is_refused_if_the_template_has_changed(out, tmp_path):
    model = chat_model(tmp_path / "model")
    built(out, model, chats(1))
    assert len(build_index([{"messages": chats(2)[1]}], out, append=True)) == 2
    chat_model(tmp_path / "model", "Hello " + CHATML)
    with pytest.raises(ArgumentError, match="has changed"):
        build_index([{"messages": chats(3)[2]}], out, append=True)


def test_what_chats_cannot_be_tokenized_with_is_named(out, tmp_path):
    model = chat_model(tmp_path / "model")
    with pytest.raises(ArgumentError, match="has no chat template"):
        built(out, saved(make_tokenizer(), tmp_path / "base"), chats(1))
    with pytest.raises(ArgumentError, match="special=token"):
        built(out, f"{model},special=text", chats(1))
    with pytest.raises(ArgumentError, match="would replace the field labels"):
        build_index([{"messages": chats(1)[0], "labels": 1}], out, tokenize={"messages": model})
