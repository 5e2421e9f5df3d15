"""The selection of documents by length, and its record in a dataset's ``selection.json``.

The record is apart from the manifest, so that a job which runs an earlier release can still read the dataset.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from k3train.errors import InputError
from k3train.storage import StoragePath

SELECTION = "selection.json"
_VERSION = 1


@dataclass(frozen=True)
class LengthLimits:
    """The least and the most tokens that a document may have, as it is stored. None is no limit."""

    min_tokens: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise InputError(f"--min-tokens {self.min_tokens} is above --max-tokens {self.max_tokens}, so nothing fits")

    def __bool__(self) -> bool:
        return bool(self.min_tokens or self.max_tokens)

    def reason_against(self, tokens: int) -> str | None:
        """Returns why a document of this length is left out, if it is. That completes "records that ..."."""
        if self.min_tokens and tokens < self.min_tokens:
            return f"have fewer than {self.min_tokens:,} tokens"
        if self.max_tokens and tokens > self.max_tokens:
            return f"have more than {self.max_tokens:,} tokens"
        return None


@dataclass(frozen=True)
class Selection:
    """The limits by which a dataset's documents were selected, and what they left out, by the reason."""

    min_tokens: int | None
    max_tokens: int | None
    left_out: Mapping[str, int]
    left_out_tokens: Mapping[str, int]

    def write(self, folder: StoragePath) -> None:
        (folder / SELECTION).write_json({"version": _VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: StoragePath) -> Selection | None:
        """Returns a dataset's selection, or None if its documents were not selected by length."""
        file = folder / SELECTION
        if not file.is_file():
            return None
        value = file.read_json()
        if (version := value.pop("version", None)) != _VERSION:
            raise InputError(
                f"{file} has format version {version}, and this k3train reads {_VERSION}. Upgrade k3train."
            )
        try:
            return cls(**value)
        except TypeError as error:
            raise InputError(f"{file} is damaged: {error!r}") from None
