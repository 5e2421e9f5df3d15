"""The dataset format and its ``manifest.json``. It imports no array library, so that login nodes stay fast.

A dataset is a zarr group of parts. A part holds whole documents, in four one-dimensional arrays:

- ``tokens``: every document, each closed by the tokenizer's end id;
- ``offsets``: where each document starts in ``tokens``, and then the length of ``tokens``;
- ``media``: for each image or video, its first token, frames, rows and columns of patches, and start in ``pixels``;
- ``pixels``: patches of 3 × 14 × 14 bytes.

That is version 1, in which plain text is still written. Version 2 holds conversations, or other documents with a mask,
whose ends only ``offsets`` marks. Each part also has ``trained``, which is 1 for each token that the loss covers, and
the group ``index`` has:

- ``lengths``: pairs of a length and the number of conversations that have it, in rising order;
- ``by_length``: the first token of each conversation in the whole dataset, ordered by length, then by position.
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
MEDIA_FIELDS = 5  # The numbers that ``media`` has for each item.
CRC_BYTES = 4
_MAX_HELD_OUT_TOKENS = 1 << 24
_ITEM_BYTES = {"uint8": 1, "uint16": 2, "uint32": 4, "int64": 8}
# The items in a chunk of each array. A chunk is the smallest unit that is read and checked.
CHUNK_ITEMS = {
    "tokens": 2048,
    "offsets": 2048,
    "media": 256 * MEDIA_FIELDS,
    "pixels": 1 << 15,
    "trained": 2048,
    "lengths": 2048,
    "by_length": 256,
}
SHARD_CHUNKS = 1 << 15  # The chunks in a shard, which is one file.


@dataclass(frozen=True)
class ArrayLayout:
    """The layout of a sharded, uncompressed zarr array whose chunks lie in order, each followed by its CRC-32C."""

    length: int
    dtype: str
    chunk_items: int  # The items in a chunk.
    shard_chunks: int  # The chunks in a full shard.

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_items * self.item_bytes + CRC_BYTES

    def shard_sizes(self) -> Iterator[int]:
        """Yields each shard's size in bytes. A shard ends in an index of 16 bytes a chunk, with a CRC of its own."""
        chunks = -(-self.length // self.chunk_items)
        for first in range(0, chunks, self.shard_chunks):
            yield min(self.shard_chunks, chunks - first) * self.chunk_bytes + 16 * self.shard_chunks + CRC_BYTES


@dataclass(frozen=True)
class Part:
    """One zarr group of a dataset: a run of whole documents, or the index by length."""

    name: str
    arrays: dict[str, ArrayLayout]
    checksum: str  # A digest of its shards' checksums, which the part's own manifest lists.

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Part:
        if "/" in value["name"]:
            raise ValueError(f"the part {value['name']} is outside the folder")
        return cls(value["name"], {k: ArrayLayout(**v) for k, v in value["arrays"].items()}, value["checksum"])

    def shards(self) -> dict[str, int]:
        """Returns the size of each shard, by its path inside the part."""
        return {
            f"{name}/c/{index}": size
            for name, layout in self.arrays.items()
            for index, size in enumerate(layout.shard_sizes())
        }


@dataclass(frozen=True)
class ChatStyle:
    """What a prompt needs in order to look like the conversations that a model was tuned on."""

    # The text of each option message, by its name. Those are the system messages that declare tools, the thinking
    # effort and the like: see `chat.system_prompts`.
    wording: dict[str, str]
    thinking: bool  # Whether most of the conversations have thinking.
    can_think: bool = True  # Whether any has thinking. A dataset does not store it: see `Manifest.has_thinking`.


@dataclass(frozen=True)
class TokenizerInfo:
    """What a dataset or a checkpoint records of its tokenizer. Equal fingerprints mean equal token ids."""

    name: str
    fingerprint: str
    vocab_size: int
    eos_id: int
    media_id: int | None  # The placeholder that an image's embeddings replace.
    chat: ChatStyle | None = None  # Set if the data is in K3's chat format.

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> TokenizerInfo:
        nested: dict[str, Any] = {"chat": ChatStyle(**value["chat"]) if value.get("chat") else None}
        return cls(**value | nested)


BYTES = TokenizerInfo("bytes", "bytes", vocab_size=256, eos_id=253, media_id=254)


@dataclass(frozen=True)
class Conversations:
    """What the manifest adds for a dataset with a loss mask (format version 2)."""

    trained_tokens: int  # How many tokens the loss covers.
    longest: int  # The tokens of the longest document.
    options: list[str]  # The names of the option messages that occur in the dataset.
    index: Part  # The group with ``lengths`` and ``by_length``.


@dataclass(frozen=True)
class Manifest:
    """A dataset's ``manifest.json``. It is written last, so a folder that has one is complete."""

    fingerprint: str  # A hash of the content. It identifies a dataset wherever it is moved.
    documents: int
    tokens: int
    media: int  # How many images, and groups of video frames.
    skipped: int  # How many broken records --skip-bad left out.
    max_token_id: int
    tokenizer: TokenizerInfo
    inputs_digest: str  # A hash of the input files and options, by which a repeated command recognizes its output.
    parts: tuple[Part, ...]
    chat: Conversations | None = None

    @property
    def groups(self) -> tuple[Part, ...]:
        """All zarr groups: the parts, and then any index."""
        return (*self.parts, self.chat.index) if self.chat else self.parts

    @property
    def has_thinking(self) -> bool:
        """Whether any of the conversations has thinking."""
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
        """Reads a folder's manifest, or raises `InputError` with what the folder is instead."""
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
        version = value.pop("version", None)
        if version not in (VERSION, CHAT_VERSION):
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
        """Raises unless every shard exists at its full size. zarr itself would read a missing one as zeros."""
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
    """Returns how many of the dataset's first tokens are for training. The rest is held out for validation.

    A conversation belongs to the side on which it begins.
    """
    return manifest.tokens - min(int(manifest.tokens * holdout), _MAX_HELD_OUT_TOKENS)
