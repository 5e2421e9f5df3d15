"""Tensor parallelism, always with sequence parallelism.

Between sublayers each rank has its own part of the tokens. A tensor-parallel module all-gathers the tokens and computes
its own heads, channels or vocabulary. The ranks' outputs are then reduce-scattered by token. The modules make those two
calls themselves, on their attribute `tp`, and `k3train.config.parameters` says how their weights are divided.
"""

from __future__ import annotations

import functools

from torch import Tensor, nn

from k3train.kernels.reference.loss import VocabShard
from k3train.model.backbone import LMHead
from k3train.model.injection import HasTensorParallel, TensorParallel
from k3train.model.layers import Embedding
from k3train.parallel.activations.saved_tensors import mark_recomputable
from k3train.parallel.group import Group


class SequenceParallel(TensorParallel):
    """The all-gather and the reduce-scatter along the sequence, among the tensor-parallel `group`."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def gather(self, x: Tensor) -> Tensor:
        # Under memory.elementwise=recompute, only this rank's tokens are saved, and the backward pass gathers again.
        return mark_recomputable("elementwise", self._all_gather(x), self._all_gather, x)

    def _all_gather(self, x: Tensor) -> Tensor:
        return self._group.stack(x).movedim(0, 1).flatten(1, 2)

    def reduce_scatter(self, y: Tensor) -> Tensor:
        return self._group.sum_and_split(y.unflatten(1, (self._group.size, -1)).movedim(1, 0))


def apply_tensor_parallel(model: nn.Module, group: Group, vocab_size: int) -> None:
    """Gives the model's modules their collectives, and the embedding and the head their part of the vocabulary."""
    collectives = SequenceParallel(group)
    shard_size = vocab_size // group.size
    first_id = group.rank * shard_size
    for module in model.modules():
        if isinstance(module, HasTensorParallel):
            module.tp = collectives
        if isinstance(module, Embedding):
            module.lookup = functools.partial(_lookup_in_shard, first_id, shard_size)
        elif isinstance(module, LMHead):
            module.vocab_shard = VocabShard(first_id, group.stack)


def _lookup_in_shard(first_id: int, shard_size: int, ids: Tensor, table: Tensor) -> Tensor:
    """Returns the embeddings of the ids that are in this rank's `table`, and zeros for the others."""
    is_local = (ids >= first_id) & (ids < first_id + shard_size)
    return nn.functional.embedding((ids - first_id) * is_local, table) * is_local[..., None]
