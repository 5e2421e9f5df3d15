"""`TensorShard`, the type in which initialization, optimizers, checkpoints and exports handle sharded tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class TensorShard:
    """One rank's rectangular slice of a tensor."""

    data: Tensor
    shape: tuple[int, ...]  # Of the whole tensor.
    offset: tuple[int, ...]  # Of `data` within the whole tensor.
    primary: bool = True  # True on exactly one of the ranks with the same slice, which saves it and counts it in norms.

    @classmethod
    def whole(cls, data: Tensor, primary: bool = True) -> TensorShard:
        """Returns the shard that is all of `data`."""
        return cls(data, tuple(data.shape), (0,) * data.ndim, primary)

    @property
    def is_packed(self) -> bool:
        """Whether it is of a stack of experts in MXFP4, as `ParameterSpec.packed` describes."""
        return self.data.dtype == torch.uint8

    def holding(self, data: Tensor) -> TensorShard:
        """Returns the same slice of another tensor of the same shape, such as a weight's gradient."""
        return replace(self, data=data)

    def overlap(self, offset: Sequence[int], size: Sequence[int]) -> tuple[Tensor, tuple[slice, ...]] | None:
        """Intersects this shard with another slice of the whole tensor, which starts at `offset` and has `size`.

        Returns a view of the common part of `data` and that part's indices within the other slice, or None if the two
        do not meet.
        """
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


def whole_shards(model: nn.Module) -> dict[str, TensorShard]:
    """Returns all tensors of an unsharded model as shards."""
    return {name: TensorShard.whole(tensor) for name, tensor in model.state_dict().items()}
