"""Finding a tokenizer by its name or its file, and the token that ends a text."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mlindex.errors import ArgumentError, MissingExtraError, NotFoundError, StorageError
from mlindex.storage import Location, StorageOptions

_DEFINITION = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
# For a tokenizer without a config: the usual names of the token, from the most telling.
_END_NAMES = ("end.?of.?text", "/s", "eos", "eot", "sep")


class TokenizerFiles(NamedTuple):
    """`name` finds the same files from any folder. `config` is empty if there is none."""

    name: str
    definition: bytes
    config: bytes


def find_tokenizer(name: str, storage_options: StorageOptions | None) -> TokenizerFiles:
    """`name` is a tokenizer's JSON file, a folder with a tokenizer.json, or a model on the Hub."""
    is_path = os.path.exists(name) or "://" in name or name.endswith(".json")
    if not is_path and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return TokenizerFiles(
            name, _from_hub(name, _DEFINITION), _optional(_from_hub, name, _CONFIG)
        )
    place = Location.of(name, storage_options)
    file = place if name.endswith(".json") or os.path.isfile(name) else place / _DEFINITION
    try:
        definition = file.read()
    except NotFoundError:
        raise NotFoundError(f"There is no tokenizer at {file}.") from None
    # A config beside a file of another name may well be that of another tokenizer.
    config = _optional((file.parent / _CONFIG).read) if file.name == _DEFINITION else b""
    return TokenizerFiles(str(place), definition, config)


def end_token(files: TokenizerFiles, tokenizer: Any) -> str | None:
    """The config's `eos_token`, or else the special token that has a usual name for it."""
    try:
        named = json.loads(files.config or "{}").get("eos_token")
    except (ValueError, AttributeError):
        raise ArgumentError(f"The {_CONFIG} of {files.name} is not a JSON object.") from None
    if named:
        return str(named.get("content") if isinstance(named, dict) else named)
    bracketed = sorted(token for token in tokenizer.get_vocab() if token[:1] in ("<", "["))
    for name in _END_NAMES:
        for token in bracketed:
            if re.fullmatch(rf"(<\|?|\[){name}(\|?>|\])", token, re.I):
                return str(token)
    return None


def _from_hub(name: str, file: str) -> bytes:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise MissingExtraError.of("A tokenizer's name", "huggingface_hub", "text") from None
    try:
        return Path(hf_hub_download(name, file)).read_bytes()
    except Exception as error:  # The Hub's client raises those of several HTTP libraries.
        absent = isinstance(error, errors.EntryNotFoundError)
        raise (NotFoundError if absent else StorageError)(
            f"The tokenizer {name!r} is not a file here, and the Hugging Face Hub gave no {file} "
            f"for it: {error}"
        ) from None


def _optional(read: Callable[..., bytes], *arguments: str) -> bytes:
    try:
        return read(*arguments)
    except NotFoundError:
        return b""
