"""A small tokenizer, and text for it. Nothing is downloaded."""

import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SYLLABLES = [first + second for first in "bdgklmnprst" for second in "aeiouéø"]
_WORDS = ["".join(random.Random(n).choices(_SYLLABLES, k=1 + n % 3)) for n in range(300)]


def texts(count, mean_words=20, seed=0):
    """Texts of very unequal lengths, all different."""
    draw = random.Random(seed)
    sizes = (int(draw.expovariate(1 / mean_words)) for _ in range(count))
    return [" ".join([f"{seed}.{n}", *draw.choices(_WORDS, k=k)]) for n, k in enumerate(sizes)]


def make_tokenizer(size=600, special=(END,)):
    """A byte-level BPE, like GPT-2's, which gives back exactly the text that it was given."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts(200), trainer)
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def saved(tokenizer, folder, config=None):
    """Save it as a model's folder, and return the path of its tokenizer.json."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder / "tokenizer.json")


def chat_model(folder, template=CHATML, **config):
    """Save a tokenizer with a chat template as a model's folder, and return that."""
    marks = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    tokenizer = make_tokenizer(special=(END, *marks.values()))
    saved(tokenizer, folder, {"chat_template": template, **marks, **config})
    return str(folder)


def chats(count):
    """Chats of one to three exchanges, of which some begin with a system turn."""
    said, found = iter(texts(7 * count, 5)), []
    for number in range(count):
        roles = [*(["system"] if number % 2 else []), *["user", "assistant"] * (1 + number % 3)]
        found.append([{"role": role, "content": next(said)} for role in roles])
    return found


def tokens_of(tokenizer, all_texts):
    end = tokenizer.token_to_id(END)
    return [[*encoding.ids, end] for encoding in tokenizer.encode_batch(all_texts)]


def as_stored(index):
    """The packs without what reading gives them for a model."""
    return index.to_arrow().to_pylist()


def pieces_of(records, field="input_ids"):
    """The pieces of documents in packed records, without the padding."""
    pieces = []
    for record in records:
        start = 0
        for length in record["seq_lens"]:
            pieces.append(record[field][start : start + length])
            start += length
    return pieces
