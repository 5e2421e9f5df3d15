"""Tensor parallelism, always with sequence parallelism.

Between sublayers each rank has its own part of the tokens. A tensor-parallel module all-gathers the tokens and computes
its own heads, channels or vocabulary. The ranks' outputs are then reduce-scattered by token. The modules make those two
calls themselves, on their attribute `tp`, and `k3train.config.parameters` says how their weights are divided.

A rank's tokens are one contiguous part of the flattened micro-batch, so neither collective needs a transposed copy.
They have the shape [B, T / tp, d], but only operations on single tokens may read them: those are not the B sequences.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from k3train.config.memory import MemoryConfig
from k3train.kernels.reference.loss import VocabShard
from k3train.model.backbone import LMHead
from k3train.model.injection import HasTensorParallel, TensorParallel
from k3train.model.layers import Embedding
from k3train.parallel.activations.saved_tensors import SavedTensorManager, active_manager
from k3train.parallel.activations.storage import Saved, unpack
from k3train.parallel.all_to_all import Begin, start_collective
from k3train.parallel.group import Group
from k3train.parallel.overlap.turns import unannounced_transfers


class SequenceParallel(TensorParallel):
    """The all-gather and the reduce-scatter of a micro-batch's tokens, among the tensor-parallel `group`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # For each forward pass under way, the gathers since its last reduce-scatter that its backward pass repeats.
        self._regathers: WeakKeyDictionary[SavedTensorManager, list[ref[_Regather]]] = WeakKeyDictionary()

    def _begin_gather(self, x: Tensor) -> tuple[Tensor, Callable[[], Any]]:
        stacked, wait = self._group.begin_all_gather(x)
        return stacked.view(len(x), -1, *x.shape[2:]), wait

    def _begin_reduce_scatter(self, y: Tensor) -> tuple[Tensor, Callable[[], Any]]:
        return self._group.begin_reduce_scatter(y.reshape(self._group.size, len(y), -1, *y.shape[2:]))

    def start_gather(self, x: Tensor) -> Callable[[], Tensor]:
        wait = start_collective(x, self._begin_gather, self._begin_reduce_scatter)
        manager = active_manager() if torch.is_grad_enabled() else None
        if manager is None:
            return wait

        def wait_and_mark() -> Tensor:
            gathered = wait()
            if saves_only_own_tokens(manager.memory):
                regather = _Regather(self._begin_gather, manager.save(x))
                manager.recompute_from(gathered, regather.finish)
                self._regathers.setdefault(manager, []).append(ref(regather))
            else:
                manager.claim(gathered, "keep")
            return gathered

        return wait_and_mark

    def start_reduce_scatter(self, y: Tensor) -> Callable[[], Tensor]:
        manager = active_manager()
        regathers = self._regathers.pop(manager, []) if manager else []

        def begin_backward(d_y: Tensor) -> tuple[Tensor, Callable[[], Any]]:
            gathered, wait = self._begin_gather(d_y)

            def start_regathers_and_wait() -> None:
                # The module's backward pass begins here, and needs its inputs only at its end.
                for reference in reversed(regathers):
                    if regather := reference():  # It is gone if no operation saved the gathered tensor.
                        regather.start()
                wait()

            return gathered, start_regathers_and_wait

        return start_collective(y, self._begin_reduce_scatter, begin_backward)


class _Regather:
    """The backward pass's repetition of a gather, of which the forward pass saved only this rank's tokens, `own`."""

    def __init__(self, begin: Begin, own: Saved) -> None:
        self._begin = begin
        self._own = own
        self._under_way: tuple[Tensor, Callable[[], Any]] | None = None

    def start(self) -> tuple[Tensor, Callable[[], Any]]:
        if self._under_way is None:
            self._under_way = self._begin(unpack(self._own))
        return self._under_way

    def finish(self) -> Tensor:
        gathered, wait = self.start()
        wait()
        return gathered


def saves_only_own_tokens(memory: MemoryConfig) -> bool:
    """Returns whether gathered tokens are dropped after the forward pass, and gathered again for the backward pass."""
    return memory.policy("elementwise") != "keep" or memory.policy("feed_forward") == "recompute"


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
            module.vocab_shard = VocabShard(first_id, functools.partial(_gather_from_shards, group))


def _gather_from_shards(group: Group, x: Tensor) -> Tensor:
    """All-gathers for a loss, which may do so for each chunk of the tokens that have a target.

    Their number differs between data-parallel ranks, so the overlapped schedule's turns must not depend on it.
    """
    with unannounced_transfers():
        return group.stack(x)


def _lookup_in_shard(first_id: int, shard_size: int, ids: Tensor, table: Tensor) -> Tensor:
    """Returns the embeddings of the ids that are in this rank's `table`, and zeros for the others."""
    is_local = (ids >= first_id) & (ids < first_id + shard_size)
    return nn.functional.embedding((ids - first_id) * is_local, table) * is_local[..., None]
