"""Where the records of a JSON document are."""

from dataclasses import dataclass, field

from mlindex.errors import ManifestError
from mlindex.inputs.base.json_cursor import JsonCursor
from mlindex.inputs.detect.looks import look
from mlindex.wording import option

_MANY = 100  # More members than a record is likely to have.
_MOST_LISTED = 20
# These are advised before a longer list, which may be one of categories.
_USUAL_KEYS = frozenset(("annotations", "images", "videos", "data", "database", "records"))


@dataclass
class _Outline:
    """The members of an object. Those that could hold records map to their lengths.

    `arrays` are arrays of objects, and `others` are large, or made of containers. `inner` has the
    arrays of objects one level down. A `keyed` object's keys are ids or files, not names.
    """

    count: int = 0
    containers: int = 0
    keyed: bool = False
    first: str = ""
    arrays: dict[str, int] = field(default_factory=dict)
    others: dict[str, int] = field(default_factory=dict)
    inner: dict[str, dict[str, int]] = field(default_factory=dict)


def find_records(cursor: JsonCursor) -> str | None:
    """The key of a lone object's only array of objects, or None if objects are the records."""
    top = _outline(cursor, descend=True)
    if cursor.peek():
        return None
    if len(top.arrays) == 1 and not top.others and not top.keyed:
        return next(iter(top.arrays))
    places = top.arrays | top.others
    only_containers = top.containers == top.count > 0
    alike = only_containers and top.count > 1 and len(top.inner) != 1 and not top.arrays
    if places and not top.keyed and (not alike or max(places.values()) > _MANY):
        for key, arrays in top.inner.items():
            places.pop(key, None)
            places |= {f"{key}.{name}": length for name, length in arrays.items()}
        best = max(places, key=lambda path: (path.rpartition(".")[2] in _USUAL_KEYS, places[path]))
        listed = ", ".join(f"{path!r} ({length:,})" for path, length in places.items())
        raise ManifestError(
            f"{cursor.name} may have its records under {listed}. Say where, as in "
            f"{option('records', best)}."
        )
    if top.keyed or only_containers:
        raise ManifestError(
            f"{cursor.name} is one JSON object without an array of records. If each of its "
            f"members is a record, pass {option('records', '*')}. A key in place of the star "
            "reads that member's records."
        )
    return None


def _outline(cursor: JsonCursor, *, descend: bool) -> _Outline:
    found = _Outline()
    for key in cursor.members():
        opening = cursor.peek()
        found.count += 1
        found.containers += opening in "[{"
        found.first = found.first or opening
        found.keyed = found.keyed or found.count > _MANY or look(key) in ("file", "number")
        if opening == "{" and descend and not found.keyed:
            inner = _outline(cursor, descend=False)
            first, length = inner.first, inner.count
            if inner.arrays and not inner.keyed:
                found.inner[key] = inner.arrays
        else:
            first, length = cursor.skip(depth=0 if descend or opening == "[" else 1)
        if opening + first == "[{":
            if len(found.arrays) < _MOST_LISTED:
                found.arrays[key] = length
        elif (first in ("[", "{") or length > _MANY) and len(found.others) < _MOST_LISTED:
            found.others[key] = length
    return found
