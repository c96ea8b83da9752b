"""The names that fields may have."""

from collections.abc import Sequence

RESERVED = (
    *("__source__", "__row__", "__bucket__", "__padding__", "__bytes__", "__seed__"),  # Samplers'.
    # The builder adds these to records on their way.
    *("__split__", "__marked__", "__low__", "__listed__", "__origin__", "__asker__", "__fault__"),
    *("__weight__", "__unique__", "__own__", "__first__", "__held_out_key__", "__training_key__"),
)


def usable_names(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Names with the empty, repeated and reserved ones replaced, and a note for each of those."""
    taken, usable, notes = set(names), dict[str, None](), []
    for position, name in enumerate(names):
        new = name
        if not name or name in RESERVED or name in usable:
            new = stem = name.strip("_") if name in RESERVED else name or f"f{position}"
            number = 1
            while new in taken:
                new = f"{stem}_{(number := number + 1)}"
            taken.add(new)
            notes.append(renaming(name, new, position))
        usable[new] = None
    return list(usable), notes


def renaming(name: str, new: str, position: int) -> str:
    """Why `usable_names` changed a name."""
    why = "is reserved" if name in RESERVED else "is repeated" if name else "is empty"
    return f"the name {name!r} {why}, so field {position + 1} is called {new!r}"
