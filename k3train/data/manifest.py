"""What a dataset folder holds. Imports no array library, so a login node can check a dataset at once.

A dataset is a zarr group of parts. A part holds whole documents, in four one-dimensional arrays:

- ``tokens``: every document, each closed by the tokenizer's end id;
- ``offsets``: where each document starts in ``tokens``, and then the length of ``tokens``;
- ``media``: for each picture or clip, its first token, frames, rows and columns of patches, and place in ``pixels``;
- ``pixels``: patches of 3 × 14 × 14 bytes.

That is version 1, in which plain text is still written. Version 2 holds conversations, or other documents with a mask,
whose ends only ``offsets`` marks. Each part also has ``trained``, which is 1 for each token that the loss covers, and
the group ``index`` has:

- ``lengths``: pairs of a length and the number of conversations that have it, in rising order;
- ``by_length``: the first token of each conversation in the whole dataset, ordered by length and then by place.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from k3train.errors import InputError, some
from k3train.storage import StoragePath

FORMAT = "k3train-dataset"
VERSION = 1
CHAT_VERSION = 2
MANIFEST = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
INDEX = "index"
MEDIA_FIELDS = 5
CRC_BYTES = 4
_MOST_HELD_OUT = 1 << 24
_ITEM_BYTES = {"uint8": 1, "uint16": 2, "uint32": 4, "int64": 8}
CHUNK_ITEMS = {"tokens": 2048, "offsets": 2048, "media": 256 * MEDIA_FIELDS, "pixels": 1 << 15}
CHUNK_ITEMS |= {"trained": 2048, "lengths": 2048, "by_length": 256}
SHARD_CHUNKS = 1 << 15


@dataclass(frozen=True)
class ArrayLayout:
    """A sharded, uncompressed zarr array whose chunks lie in order, each followed by its CRC-32C."""

    length: int
    dtype: str
    chunk_items: int
    shard_chunks: int

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_items * self.item_bytes + CRC_BYTES

    def shard_sizes(self) -> Iterator[int]:
        """A shard ends in an index of 16 bytes a chunk, with a CRC of its own."""
        chunks = -(-self.length // self.chunk_items)
        for first in range(0, chunks, self.shard_chunks):
            yield min(self.shard_chunks, chunks - first) * self.chunk_bytes + 16 * self.shard_chunks + CRC_BYTES


@dataclass(frozen=True)
class Part:
    name: str
    arrays: dict[str, ArrayLayout]
    checksum: str  # Of the checksums of its shards, which the part's own manifest lists.

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Part:
        if "/" in value["name"]:
            raise ValueError(f"the part {value['name']} is outside the folder")
        return cls(value["name"], {k: ArrayLayout(**v) for k, v in value["arrays"].items()}, value["checksum"])

    def shards(self) -> dict[str, int]:
        """The size of each shard, by its name inside the part."""
        return {
            f"{name}/c/{index}": size
            for name, layout in self.arrays.items()
            for index, size in enumerate(layout.shard_sizes())
        }


@dataclass(frozen=True)
class ChatStyle:
    """What a prompt needs in order to look like the conversations that a model was tuned on."""

    wording: dict[str, str]  # Of the option messages.
    thinking: bool  # Whether most of them think.
    can_think: bool = True  # Whether any does. A dataset does not store it, since its option messages tell.


@dataclass(frozen=True)
class TokenizerInfo:
    name: str
    fingerprint: str
    vocab_size: int
    eos_id: int
    media_id: int | None
    chat: ChatStyle | None = None

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> TokenizerInfo:
        nested: dict[str, Any] = {"chat": ChatStyle(**value["chat"]) if value.get("chat") else None}
        return cls(**value | nested)


@dataclass(frozen=True)
class Conversations:
    trained_tokens: int
    longest: int
    options: list[str]  # The option messages that any of them has.
    index: Part


@dataclass(frozen=True)
class Manifest:
    fingerprint: str  # Of the content. It identifies a dataset wherever it is moved.
    documents: int
    tokens: int
    media: int
    skipped: int
    max_token_id: int
    tokenizer: TokenizerInfo
    inputs_digest: str
    parts: tuple[Part, ...]
    chat: Conversations | None = None

    @property
    def groups(self) -> tuple[Part, ...]:
        return (*self.parts, self.chat.index) if self.chat else self.parts

    @property
    def has_thinking(self) -> bool:
        style = self.tokenizer.chat
        return bool(style and self.chat and (style.thinking or "thinking-effort" in self.chat.options))

    def write(self, folder: StoragePath) -> None:
        content = asdict(self)
        if not self.chat:
            del content["chat"]
        if self.tokenizer.chat:
            del content["tokenizer"]["chat"]["can_think"]
        else:
            del content["tokenizer"]["chat"]
        (folder / MANIFEST).write_json({"format": FORMAT, "version": CHAT_VERSION if self.chat else VERSION, **content})

    @classmethod
    def read(cls, folder: StoragePath) -> Manifest:
        file = folder / MANIFEST
        if not file.is_file():
            if folder.is_file():
                found = "is a file, not a prepared dataset"
            elif next(folder.walk(), None):
                found = f"has no {MANIFEST}: it is not a dataset, or its preparation has not finished"
            else:
                found = "does not exist, or is empty"
            raise InputError(
                f"{folder} {found}. Make a dataset with: k3 data prepare INPUT... --out DIR --tokenizer NAME",
                missing=file,
            )
        value = file.read_json()
        if value.pop("format", None) != FORMAT:
            raise InputError(f"{file} is not the manifest of a k3train dataset")
        if (version := value.pop("version", None)) not in (VERSION, CHAT_VERSION):
            raise InputError(
                f"{file} has format version {version}, and this k3train reads up to {CHAT_VERSION}. Upgrade k3train."
            )
        try:
            nested: dict[str, Any] = {
                "tokenizer": TokenizerInfo.from_json(value["tokenizer"]),
                "parts": tuple(map(Part.from_json, value["parts"])),
            }
            if version == CHAT_VERSION:
                nested["chat"] = Conversations(**value["chat"] | {"index": Part.from_json(value["chat"]["index"])})
            return cls(**value | nested)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{file} is damaged: {error!r}") from None

    def check_shards(self, folder: StoragePath) -> None:
        """zarr itself would read a missing shard as zeros."""
        found = dict(folder.walk())
        expected = {f"{part.name}/{name}": size for part in self.groups for name, size in part.shards().items()}
        faults = [
            f"{name} is missing" if name not in found else f"{name} has {found[name]} bytes, not {size}"
            for name, size in expected.items()
            if found.get(name) != size
        ]
        if faults:
            raise InputError(f"the dataset {folder} is damaged: shard {some(faults)}. Restore it or prepare it again.")


def training_tokens(manifest: Manifest, holdout: float) -> int:
    """The rest is held out. A conversation belongs to the side on which it begins."""
    return manifest.tokens - min(int(manifest.tokens * holdout), _MOST_HELD_OUT)
