"""The text that a record's token ids stand for, by the tokenizer that its index names."""

from collections.abc import Mapping
from typing import Any

from mlindex.errors import ArgumentError, MlindexError
from mlindex.index.index import Index
from mlindex.index.packs import PackFields, TokenizerMark
from mlindex.index.records import SOURCE, Record
from mlindex.stages.encoder import Encoder, find_tokenizer, parsed
from mlindex.storage.web_records import is_on_the_web


class TokenTexts:
    """`problems` say why some tokenizers could not be loaded."""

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
