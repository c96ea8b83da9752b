"""SCEPTER's files, written as its manual describes them."""

import itertools
import json


def lines(name, count, delimiter="#;#"):
    return [f"{name}/{n}.jpg{delimiter}a {name}, number {n}" for n in range(count)]


def write(path, items):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(items) + "\n", encoding="utf-8")
    return str(path)


def tree(folder, name, records, level):
    """An entry whose paths are those of another machine, as they are once an index is copied."""
    items = records
    for depth in range(level - 1):
        groups = [items[start : start + 7] for start in range(0, len(items), 7)]
        for number, group in enumerate(groups):
            write(folder / f"{name}{depth}/{number}.txt", group)
        items = [f"/elsewhere/{name}{depth}/{number}.txt" for number in range(len(groups))]
    return {"index_level": level, "list": items}


def multi_level(folder, level=3, count=70, name="scepter.json"):
    return write(folder / name, [json.dumps(tree(folder, "cat", lines("cat", count), level))])


def multi_source(folder, level=2):
    """70 wide and 35 tall cats, and 35 dogs that have only an image_type."""
    keys = {
        "wide": ("cats", 70, {"image_size": [512, 768]}),
        "tall": ("cats", 35, {"image_size": [768, 512]}),
        "dog": ("dogs", 35, {}),
    }
    document = {
        key: {"data_name": name, "image_type": "square", "total": count, **size}
        | tree(folder, key, lines(key, count), level)
        for key, (name, count, size) in keys.items()
    }
    return write(folder / "sources.json", [json.dumps(document)])


def take(sampler, steps):
    return list(itertools.islice(sampler, steps))


def records(sampler, steps=None):
    return [record for batch in itertools.islice(sampler, steps) for record in batch]
