"""One prompt with its continuation so far, and the file that holds a paused one."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field

import safetensors
import safetensors.torch
from torch import Tensor

from k3train.errors import InputError
from k3train.model.generation.sampling import Sampling
from k3train.storage import locate

FORMAT = "k3train-sequence"
VERSION = 1
_MEDIA = "media"


@dataclass(eq=False)
class Generation:
    """`tokens` are the new ones, each with the model's log-probability of it."""

    prompt: list[int]
    sampling: Sampling
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    # The embeddings for the prompt's media ids; and, while it is paused, the cache of its first `_seen` tokens.
    _media: Tensor | None = field(default=None, repr=False)
    _cache: dict[str, Tensor] = field(default_factory=dict, repr=False)
    _seen: int = field(default=0, repr=False)
    # The passes that verified drafted tokens, and the tokens that they gave.
    _verified: tuple[int, int] = field(default=(0, 0), repr=False)

    @property
    def accepted_length(self) -> float | None:
        """With a draft: the mean of the tokens that a pass of the model gave, its own among them."""
        passes, tokens = self._verified
        return tokens / passes if passes else None

    @property
    def finished(self) -> str | None:
        """Why it is: ``stop`` or ``length``."""
        if self.tokens and self.tokens[-1] in self.sampling.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.sampling.max_new_tokens else None

    def save(self, file: str | os.PathLike[str]) -> None:
        """With its cache if it is paused. Otherwise `Generator.resume` reads its tokens again."""
        record = {"version": VERSION, "sampling": asdict(self.sampling), "seen": self._seen}
        record |= {
            "prompt": self.prompt,
            "tokens": self.tokens,
            "log_probs": self.log_probs,
            "verified": self._verified,
        }
        tensors = self._cache | ({} if self._media is None else {_MEDIA: self._media.cpu()})
        locate(file).write_bytes(safetensors.torch.save(tensors, {FORMAT: json.dumps(record)}))

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> Generation:
        data = locate(file).read_bytes()
        try:
            tensors = safetensors.torch.load(data)
            record = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"][FORMAT])
            if record["version"] != VERSION:
                raise InputError(
                    f"{file} has format version {record['version']}, and this k3train reads {VERSION}. Upgrade it."
                )
            sampling = Sampling(**record["sampling"] | {"stop_ids": tuple(record["sampling"]["stop_ids"])})
            lists = record["prompt"], sampling, record["tokens"], record["log_probs"]
            return cls(
                *lists, tensors.pop(_MEDIA, None), tensors, record["seen"], tuple(record.get("verified", (0, 0)))
            )
        except (safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{file} is not a saved sequence, or is damaged: {error}") from None
