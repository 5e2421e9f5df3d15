"""A rank's part of a tensor. Initialisation, optimizers, checkpoints and the released format all speak in these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn


@dataclass(frozen=True)
class TensorShard:
    """`data` is the box at `offset` of a tensor of `shape`. Of the ranks with the same box, one is `primary`."""

    data: Tensor
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    primary: bool = True

    @classmethod
    def whole(cls, data: Tensor, primary: bool = True) -> TensorShard:
        return cls(data, tuple(data.shape), (0,) * data.ndim, primary)

    def holding(self, data: Tensor) -> TensorShard:
        """The same box of another tensor of the same shape."""
        return replace(self, data=data)

    def overlap(self, offset: Sequence[int], size: Sequence[int]) -> tuple[Tensor, tuple[slice, ...]] | None:
        """The part of `data` that lies in another box, and where it is in that box."""
        mine = []
        theirs = []
        for start, length, other_start, other_length in zip(self.offset, self.data.shape, offset, size, strict=True):
            low = max(start, other_start)
            high = min(start + length, other_start + other_length)
            if low >= high:
                return None
            mine.append(slice(low - start, high - start))
            theirs.append(slice(low - other_start, high - other_start))
        return self.data[tuple(mine)], tuple(theirs)


def whole_pieces(model: nn.Module) -> dict[str, TensorShard]:
    return {name: TensorShard.whole(tensor) for name, tensor in model.state_dict().items()}
