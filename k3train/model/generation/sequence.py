"""`Generation`: one prompt with its continuation so far, and the file format for a saved one."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from k3train.errors import InputError
from k3train.model.generation.sampling import Sampling
from k3train.storage import locate

FORMAT = "k3train-sequence"
VERSION = 1
_MEDIA = "media"


class _Verified(NamedTuple):
    """The passes of the model that verified drafted tokens, and the number of tokens that they gave."""

    passes: int = 0
    tokens: int = 0

    def after_pass(self, tokens: int) -> _Verified:
        return _Verified(self.passes + 1, self.tokens + tokens)


@dataclass(eq=False)
class Generation:
    """One sequence of a `Generator`. `tokens` are the new ones, and `log_probs` the model's for each of them."""

    prompt: list[int]
    sampling: Sampling
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    # The embeddings for the prompt's media placeholders.
    _media: Tensor | None = field(default=None, repr=False)
    # While it is paused, the cache of its first `_seen` tokens.
    _cache: dict[str, Tensor] = field(default_factory=dict, repr=False)
    _seen: int = field(default=0, repr=False)
    _verified: _Verified = field(default=_Verified(), repr=False)

    @property
    def accepted_length(self) -> float | None:
        """With a draft, the mean number of tokens that a pass of the model gave, counting the model's own token."""
        passes, tokens = self._verified
        return tokens / passes if passes else None

    @property
    def finished(self) -> str | None:
        """Why it is finished, ``stop`` or ``length``, or None if it is not."""
        if self.tokens and self.tokens[-1] in self.sampling.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.sampling.max_new_tokens else None

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes it to a safetensors file, with its cache if it is paused.

        Without the cache, `Generator.resume` has to run the model on its tokens again.
        """
        record = {
            "version": VERSION,
            "sampling": asdict(self.sampling),
            "seen": self._seen,
            "prompt": self.prompt,
            "tokens": self.tokens,
            "log_probs": self.log_probs,
            "verified": self._verified,
        }
        tensors = self._cache | ({} if self._media is None else {_MEDIA: self._media.cpu()})
        locate(file).write_bytes(safetensors.torch.save(tensors, {FORMAT: json.dumps(record)}))

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> Generation:
        """Reads a file that `save` wrote."""
        data = locate(file).read_bytes()
        try:
            tensors = safetensors.torch.load(data)
            # Safetensors begins with the header's length in 8 bytes. `load` does not return the header's metadata.
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            record = json.loads(header["__metadata__"][FORMAT])
            if record["version"] != VERSION:
                raise InputError(
                    f"{file} has format version {record['version']}, and this k3train reads {VERSION}. Upgrade it."
                )
            sampling = Sampling(**record["sampling"] | {"stop_ids": tuple(record["sampling"]["stop_ids"])})
            return cls(
                prompt=record["prompt"],
                sampling=sampling,
                tokens=record["tokens"],
                log_probs=record["log_probs"],
                _media=tensors.pop(_MEDIA, None),
                _cache=tensors,
                _seen=record["seen"],
                _verified=_Verified(*record.get("verified", ())),
            )
        except (safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{file} is not a saved sequence, or is damaged: {error}") from None
