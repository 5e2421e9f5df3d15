"""Kimi Delta Attention (KDA) under context parallelism, with messages whose size is independent of the length.

A sequence has a zigzag split into 2·cp segments, of which each rank has an early and a late one. KDA is a recurrence,
but the ranks need not wait for each other's states.

A segment's outputs and last state are affine in its entering state S:  O = O₀ + R·S  and  S' = S̃ + M·S. One pass from
the state [0 | I], with values [V | 0], gives [O₀ | R] and [S̃ | M] together. A scan over the segments then gives each
its S. The start of a document zeroes R and M from there on, so no state crosses it. The backward pass is the same scan
in reverse: dS = Rᵀ·dO + Mᵀ·dS'.

The ranks divide that scan by head. An all-to-all takes all segments' [S̃ | M] of a head to one rank, and another returns
their states. So a rank's messages do not grow with the number of ranks either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.kernels.documents import Documents
from k3train.kernels.precision import widen
from k3train.kernels.registry import ops
from k3train.model.kda import Decay, InnerKDA
from k3train.parallel.context.halo import convolve_segments, with_halos
from k3train.parallel.context.segments import SplitDocuments
from k3train.parallel.group import Group
from k3train.parallel.sequence_layout import segments_by_rank


def _segments_as_batch(x: Tensor) -> Tensor:
    """Reshapes [B, 2·L, ...] to [2·B, L, ...], so that each of the rank's two segments is a sequence of its own."""
    return x.reshape(2 * len(x), -1, *x.shape[2:])


class StateScan(InnerKDA):
    """KDA's convolution and recurrence over the segments of a context-parallel `group`."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __call__(
        self,
        inputs: list[Tensor],
        weights: list[Tensor],
        forget: Tensor,
        write: Tensor,
        decay: Decay,
        documents: Documents,
    ) -> Tensor:
        assert isinstance(documents, SplitDocuments)
        heads, keys = decay.dt_bias.shape
        convolved = self._convolve_segments(list(map(_segments_as_batch, inputs)), weights, documents)
        q, k, v, forget = (x.unflatten(-1, (heads, -1)) for x in (*convolved, _segments_as_batch(forget)))
        # The entering state [0 | I] of the module's docstring, and the values [V | 0].
        identity = widen(torch.eye(keys, dtype=k.dtype, device=k.device))
        initial_state = F.pad(identity, (v.shape[-1], 0)).expand(len(k), heads, -1, -1)
        outputs, summaries = ops.gated_kda(
            q, k, F.pad(v, (0, keys)), forget, _segments_as_batch(write), *decay, documents.segments, initial_state
        )
        return _AddEnteringStates.apply(outputs, summaries, self._group).view(*write.shape, -1)

    def _convolve_segments(
        self, inputs: list[Tensor], weights: list[Tensor], documents: SplitDocuments
    ) -> list[Tensor]:
        halo = weights[0].shape[1] - 1
        if not halo:
            return self.convolve(inputs, weights, documents.segments)
        return [
            self.activations.elementwise(convolve_segments, x, opening, weight, documents)
            for (x, opening), weight in zip(with_halos(inputs, halo, self._group), weights, strict=True)
        ]


def _split(x: Tensor, keys: int) -> Sequence[Tensor]:
    """Splits [O₀ | R] or [S̃ | M] into its two parts."""
    return x.split([x.shape[-1] - keys, keys], -1)


def _start_scan(summaries: Tensor, group: Group, *, backward: bool) -> Callable[[], Tensor]:
    """Starts the scan S ← S̃ + M·S over all ranks' segments, from S = 0, and from the last segment if `backward`.

    `summaries` [2·B, H, D, Dv + D] has this rank's [S̃ | M]. The returned call gives S before each of them.
    """
    _, heads, keys, _ = summaries.shape
    by_head = summaries.unflatten(0, (-1, 2)).transpose(1, 2).flatten(0, 1)  # [B·H, 2, D, Dv + D]
    shares = [len(range(rank, len(by_head), group.size)) for rank in range(group.size)]
    from_each = [shares[group.rank]] * group.size
    arrived, wait = group.begin_all_to_all(by_head, shares, from_each)

    def finish() -> Tensor:
        wait()
        by_segment = arrived.unflatten(0, (group.size, shares[group.rank])).transpose(1, 2).flatten(0, 1)
        from_zero, transitions = (part.unbind() for part in _split(by_segment, keys))
        states = by_segment.new_zeros(len(by_segment), *from_zero[0].shape)
        entering = states.unbind()
        numbers = segments_by_rank(group.size)
        for this, following in pairwise(sorted(range(len(numbers)), key=numbers.__getitem__, reverse=backward)):
            torch.baddbmm(from_zero[this], transitions[this], entering[this], out=entering[following])
        leaving = states.unflatten(0, (group.size, 2)).transpose(1, 2).flatten(0, 1)
        own, wait_for_own = group.begin_all_to_all(leaving, from_each, shares)
        wait_for_own()
        return own.unflatten(0, (-1, heads)).transpose(1, 2).flatten(0, 1)

    return finish


def _multiply_heads(x: Tensor, matrices: Tensor, out: Tensor) -> Tensor:
    """Writes to `out` [2·B, L, H, n] each head of `x` [2·B, L, H, m] times its matrix [2·B, H, m, n].

    One batched matmul for each segment reads and writes the heads where they are.
    """
    for rows, matrix, result in zip(x.transpose(1, 2), matrices, out.transpose(1, 2), strict=True):
        torch.bmm(rows, matrix, out=result)
    return out


class _AddEnteringStates(torch.autograd.Function):
    """Returns O [2·B, L, H, Dv], from this rank's [O₀ | R] and its [S̃ | M] as [2·B, H, D, Dv + D]."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, summaries: Tensor, group: Group) -> Tensor:
        keys = summaries.shape[2]
        entering = _start_scan(summaries, group, backward=False)()
        ctx.save_for_backward(outputs, summaries, entering)
        ctx.group = group
        from_zero, response = _split(outputs, keys)
        return _multiply_heads(response, entering.to(outputs.dtype), outputs.new_empty(from_zero.shape)).add_(from_zero)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        outputs, summaries, entering = ctx.saved_tensors
        group = ctx.group
        keys = summaries.shape[2]
        by_head = zip(_split(outputs, keys)[1].permute(0, 2, 3, 1), d_output.transpose(1, 2), strict=True)
        from_outputs = torch.stack([response @ d_rows for response, d_rows in by_head]).to(summaries.dtype)
        steps_back = torch.cat([from_outputs, _split(summaries, keys)[1].mT], -1)
        finish_scan = _start_scan(steps_back, group, backward=True)

        d_outputs = outputs.new_empty(outputs.shape)
        d_from_zero, d_response = _split(d_outputs, keys)
        d_from_zero.copy_(d_output)
        _multiply_heads(d_output, entering.to(outputs.dtype).mT, d_response)

        d_leaving = finish_scan()
        return d_outputs, torch.cat([d_leaving, d_leaving @ entering.mT], -1), None
