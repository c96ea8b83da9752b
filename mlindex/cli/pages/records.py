"""Records as cards, and the page of some steps' records."""

import base64
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mlindex.cli.pages.page import Content, Element, Page, figures, folded
from mlindex.cli.pages.thumbnails import Preview, Previewer
from mlindex.errors import ArgumentError, MlindexError
from mlindex.index.index import Index
from mlindex.index.packs import PackFields, TokenizerMark
from mlindex.index.records import BUCKET, PADDING, ROW, SOURCE, Record
from mlindex.stages.encoder import Encoder, find_tokenizer, parsed
from mlindex.storage import Pool
from mlindex.storage.web_records import is_on_the_web
from mlindex.wording import counted, in_bytes

MOST_RECORDS = 1024
MOST_PAGE_BYTES = 24_000_000
_MOST_FIELDS = 50
_MOST_FILES = 8  # Of one record.
_AT_ONCE = 8
_STEP = re.compile(r"(?<=/)(?=[^/])|(?=[#&?])")
_WORD = re.compile(r"(?<=[_=+])(?=[^_=+])|(?=[.%])")
_LONGEST_STEP = 18  # So many characters fit on a line of any card.
# The characters of a value that are seen beside a thumbnail, without one, and after a click.
_CAPTION, _SHORT, _LONG = 140, 400, 16_000
_NUMBERS = 40  # Of a long list of numbers, which nobody reads.


class Batch(NamedTuple):
    """`whose` says which ranks got it."""

    step: int
    whose: str
    records: Sequence[Record]


class Shown(NamedTuple):
    """What a page holds. `faults` counts the files by what is wrong with them."""

    records: int
    thumbnails: int
    faults: Counter[str]


def cards(page: Page, records: Sequence[Record]) -> Element:
    return _grid([_card(page, record, "", []) for record in records], records)


def add_batches(
    page: Page,
    batches: Sequence[Batch],
    is_cut: bool,
    fetch: Sequence[str],
    previewer: Previewer | None,
) -> Shown:
    """Add as many records as fit. `is_cut` says that more steps were asked for than `batches`."""

    def previews(record: Record) -> list[tuple[str, Preview]]:
        return list(_previews(record, fetch, previewer)) if previewer else []

    records = [record for batch in batches for record in batch.records]
    texts = TokenTexts(page.index, page.storage_options)
    places = (place for batch in batches for place in range(len(batch.records)))
    made, size, thumbnails, faults = [], 0, 0, Counter[str]()
    with Previewer.quietly(), Pool(_AT_ONCE) as pool:
        found = pool.in_order(previews, records[:MOST_RECORDS])
        for own, record, place in zip(found, records, places, strict=False):
            card = _card(page, texts.added_to(record), f"#{place}", own)
            if (size := size + card.size) > MOST_PAGE_BYTES:
                break
            made.append(card)
            thumbnails += sum(preview.jpeg is not None for _, preview in own)
            faults.update(preview.heading.lower() for _, preview in own if preview.is_fault)

    steps, rest = [], iter(made)
    for batch in batches:
        if own_cards := list(itertools.islice(rest, len(batch.records))):
            steps.append((batch, own_cards))
    facts = {"step(s)": len(steps), "record(s)": len(made)}
    facts |= {"thumbnail(s)": thumbnails, **faults} if fetch else {}
    page.add(figures({label: f"{count:,}" for label, count in facts.items()}))
    page.add(Element("p.warning", problem) for problem in texts.problems)
    if is_cut or len(made) < len(records):
        limits = f"{MOST_RECORDS:,} records or {in_bytes(MOST_PAGE_BYTES)}"
        note = f"A page ends at {limits}. For the rest, choose a later --start-step or one --rank."
        page.add(Element("p.warning", f"Only the first {len(made):,} records are shown. {note}"))
    for batch, own_cards in steps:
        heading = Element("h2", f"Step {batch.step:,} ", Element("span.quiet", _about(batch)))
        page.add(heading, _grid(own_cards, () if fetch else batch.records))
    return Shown(len(made), thumbnails, faults)


def _about(batch: Batch) -> str:
    sources = Counter(str(record.get(SOURCE)) for record in batch.records)
    named = [f"{count:,} from {name}" for name, count in sources.most_common(5)]
    if len(sources) > len(named):
        named.append("and others")
    return f"{batch.whose}: {', '.join(named)}"


def _grid(made: Sequence[Element], records: Sequence[Record]) -> Element:
    """Cards are wider if `records` have long values."""
    values = (value for record in records for value in record.values())
    is_wordy = any(isinstance(value, str | list) and len(value) > _SHORT for value in values)
    return Element("div.cards.records.wordy" if is_wordy else "div.cards.records", made)


def _previews(
    record: Record, fields: Sequence[str], previewer: Previewer
) -> Iterator[tuple[str, Preview]]:
    """Each with the name of its field, where there are several fields."""
    for field in fields:
        label = f"{field}: " if len(fields) > 1 else ""
        files = list(_files(record.get(field)))
        if not files:
            why = "It is null or empty." if field in record else "This source has no such field."
            yield "", Preview(f"No {field}", why)
        yield from ((label, previewer.preview(file)) for file in files[:_MOST_FILES])
        if more := len(files[_MOST_FILES:]):
            yield label, Preview(f"And {more:,} more", f"Only the first {_MOST_FILES} are shown.")


def _files(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # As the Hub has media.
        yield from _files(value["path"] if value["bytes"] is None else value["bytes"])
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _files(item)
    elif value is not None:
        yield value


def _card(
    page: Page, record: Record, place: str, previews: Sequence[tuple[str, Preview]]
) -> Element:
    source = str(record.get(SOURCE, ""))
    title = [place, source, f"row {record[ROW]:,}" if ROW in record else ""]
    spans = [
        (Element("bdi" if text is source else "span.whole", text), " ") for text in title if text
    ]
    padding = Element("span.alert", "padding") if record.get(PADDING) else None
    dot = Element(f"i.dot.{page.colour(source)}") if source else None
    fields = {k: v for k, v in record.items() if k not in (SOURCE, ROW, PADDING)}
    rows = [
        (
            Element("dt", "bucket" if name == BUCKET else page.shortened(name, 80)),
            _value(page, value, _CAPTION if previews else _SHORT),
        )
        for name, value in itertools.islice(fields.items(), _MOST_FIELDS)
    ]
    more = len(fields) - len(rows)
    return Element(
        "div.card",
        Element("p.quiet", dot, spans, padding) if spans else None,
        (_figure(page, *pair) for pair in previews),
        Element("dl", rows),
        Element("p.quiet", f"And {counted(more, 'more field')}.") if more else None,
    )


def _figure(page: Page, label: str, preview: Preview) -> Element:
    text = page.shortened(preview.text, 400)
    if preview.mp3 is not None:
        player = Element("audio", controls="", src=_inline("audio/mpeg", preview.mp3))
        return Element("figure", player, Element("figcaption", label, text))
    if preview.jpeg is None:
        kind = "div.note.fault" if preview.is_fault else "div.note.plain"
        return Element("figure", Element(kind, Element("b", label, preview.heading), text))
    picture = Element("img", src=_inline("image/jpeg", preview.jpeg), alt="")
    return Element("figure", picture, Element("figcaption", label, text))


def _inline(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _breakable(text: str) -> Content:
    """Lets a path wrap between its steps, and a long step between its words.

    Credentials must be gone, as it is cut into pieces.
    """
    if " " in text:
        return text
    first, *rest = (
        piece
        for step in _STEP.split(text)
        for piece in (_WORD.split(step) if len(step) > _LONGEST_STEP else [step])
    )
    return first, [(Element("wbr"), piece) for piece in rest]


def _value(page: Page, value: Any, short: int) -> Element:
    if value is None or value == "":
        return Element("dd.quiet", "null" if value is None else "empty text")
    text = value if isinstance(value, str) else _as_text(value)
    if isinstance(value, int | float):
        return Element("dd.whole", text)
    if isinstance(value, list) and len(text) > _CAPTION and isinstance(value[0], int | float):
        short = _NUMBERS
    if len(text) <= short:
        return Element("dd", _breakable(page.shortened(text, _LONG)))
    noun = "item" if isinstance(value, list) else "character"
    size = counted(len(value if isinstance(value, list) else text), noun)
    start: Content = Element("span.start", _breakable(page.shortened(text, short)), " ")
    return Element(
        "dd", folded([start, Element("span.quiet.whole", size)], page.shortened(text, _LONG))
    )


def _as_text(value: Any) -> str:
    def other(found: Any) -> str:
        return f"<{in_bytes(len(found))}>" if isinstance(found, bytes) else str(found)

    if isinstance(value, bool | int | float | list | tuple | Mapping):
        return json.dumps(value, ensure_ascii=False, default=other)
    return other(value)


class TokenTexts:
    """The text that a record's token ids stand for, by the tokenizer that its index names.

    `problems` say why some tokenizers could not be loaded.
    """

    def __init__(self, index: Index, storage_options: Mapping[str, Any]) -> None:
        self._index, self._options = index, storage_options
        self._tokenizers: dict[TokenizerMark, Any] = {}
        self.problems: list[str] = []

    def added_to(self, record: Record) -> Record:
        """The record, with `NAME as text` before each field of token ids."""
        source = self._index.sources.get(record.get(SOURCE, ""))
        if source is None:
            return record
        schema, shown = source.schema, {}
        packs = PackFields.of(schema)
        lengths = record.get(packs.seq_lens) if packs else None
        for name, value in record.items():
            mark = TokenizerMark.of(schema.field(name)) if name in schema.names else None
            if mark and value and (tokenizer := self._tokenizer(mark)):
                ids = value if lengths is None else value[: sum(lengths)]  # Without the padding.
                shown[f"{name} as text"] = tokenizer.decode(ids, skip_special_tokens=False)
            shown[name] = value
        return shown

    def _tokenizer(self, mark: TokenizerMark) -> Any:
        if mark not in self._tokenizers:
            self._tokenizers[mark] = None
            try:
                self._tokenizers[mark] = self._load(*mark)
            except MlindexError as error:
                self.problems.append(f"Tokens are shown only as ids. {error}")
        return self._tokenizers[mark]

    def _load(self, vocabulary: str, name: str) -> Any:
        # Whoever wrote the index chose the name, so it must not lead to the user's files or token.
        if is_on_the_web(self._index.folder) and (name.startswith(("/", ".", "~")) or ":" in name):
            raise ArgumentError(f"The index is on the web, so its tokenizer {name} is not opened.")
        files = find_tokenizer(name, self._options)
        if vocabulary not in ("", Encoder.of(files, None).vocabulary):
            raise ArgumentError(f"The tokenizer {name} has changed since the index was built.")
        return parsed(files)
