"""A group of ranks and its collectives. In a group of one they do nothing, so callers need no special case."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from k3train.parallel import gloo_pair
from k3train.parallel.comm_timer import waits
from k3train.parallel.overlap.script import Link
from k3train.parallel.overlap.turns import begin_transfer

# Newer torch renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# For the overlapped schedule's plan: the most rows that a token sends, which is K3's number of experts for a token.
_MOST_ROWS_PER_TOKEN = 16


class Group:
    """A process group, with collectives that count their bytes and their waiting time.

    `ranks` are the members' global ranks, and `rank` is this rank's index among them. `axis` names the group's role.
    `spans_nodes` says whether its bytes cross the network, and must be the same for all groups of one role.
    """

    def __init__(
        self, ranks: Sequence[int], process_group: Any, axis: str = "world", *, spans_nodes: bool = False
    ) -> None:
        self.ranks = list(ranks)
        self.process_group = process_group
        self.axis = axis
        self.spans_nodes = spans_nodes
        self.size = len(ranks)
        self.rank = self.ranks.index(dist.get_rank())
        self.sent_bytes = 0  # The payload that this rank has sent to others.

    def all_reduce(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduces `x` in place, and returns it."""
        if self.size > 1:
            self.sent_bytes += x.nbytes
            with waits:
                dist.all_reduce(x, op, self.process_group)
        return x

    def all_max(self, x: Tensor) -> Tensor:
        return self.all_reduce(x, dist.ReduceOp.MAX)

    def stack(self, x: Tensor) -> Tensor:
        """All-gathers `x` as [size, ...]. It is differentiable: the backward pass is a reduce-scatter."""
        return _CollectiveWithTranspose.apply(x, self._gather, self._scatter) if self.size > 1 else x[None]

    def sum_and_split(self, x: Tensor) -> Tensor:
        """Reduce-scatters `x` [size, ...]: returns the sum over ranks of ``x[self.rank]``. It is differentiable."""
        return _CollectiveWithTranspose.apply(x, self._scatter, self._gather) if self.size > 1 else x[0]

    def _gather(self, x: Tensor) -> Tensor:
        stacked, wait = self.begin_all_gather(x)
        wait()
        return stacked

    def _scatter(self, x: Tensor) -> Tensor:
        total, wait = self.begin_reduce_scatter(x)
        wait()
        return total

    def begin_all_gather(self, x: Tensor) -> tuple[Tensor, Callable[[], Any]]:
        """Starts all-gathering `x` as [size, ...]. Returns the result's buffer and a call that waits."""
        if self.size == 1:
            return x[None], lambda: None
        self.sent_bytes += x.nbytes
        stacked = x.new_empty(self.size, *x.shape)
        buffers = stacked.view(-1), x.contiguous().view(-1)
        if gloo_pair.is_gloo_pair(self.size, x.is_cpu):
            work = gloo_pair.begin_all_gather(*buffers, self.process_group)
        else:
            work = _all_gather(*buffers, self.process_group, async_op=True)
        return stacked, self._waiter(work, stacked)

    def begin_reduce_scatter(self, x: Tensor) -> tuple[Tensor, Callable[[], Any]]:
        """Starts summing ``x[self.rank]`` over the ranks. Returns the result's buffer and a call that waits."""
        if self.size == 1:
            return x[0], lambda: None
        self.sent_bytes += x.nbytes - x[0].nbytes
        total = x.new_empty(x.shape[1:])
        buffers = total.view(-1), x.contiguous().view(-1)
        if gloo_pair.is_gloo_pair(self.size, x.is_cpu):
            work: Any = gloo_pair.ReduceScatterWork(*buffers, self.process_group)
        else:
            work = _reduce_scatter(*buffers, group=self.process_group, async_op=True)
        return total, self._waiter(work, x)

    def begin_all_to_all(self, x: Tensor, send: list[int], receive: list[int]) -> tuple[Tensor, Callable[[], Any]]:
        """Starts sending `send[r]` rows of `x` to each rank r. Returns the receive buffer and a call that waits."""
        if self.size == 1:
            return x.clone(), lambda: None
        self.sent_bytes += x.nbytes - x[: send[self.rank]].nbytes
        arriving = x.new_empty(sum(receive), *x.shape[1:])
        work = dist.all_to_all_single(arriving, x.contiguous(), receive, send, self.process_group, async_op=True)
        return arriving, self._waiter(work, x)

    def announce(self, bytes_per_token: int) -> Callable[[], None]:
        """Tells the overlapped schedule of a transfer. Returns a call in which the other pass may run meanwhile."""
        return begin_transfer(Link.NETWORK if self.spans_nodes else Link.NODE, bytes_per_token)

    def _waiter(self, work: Any, rows: Tensor) -> Callable[[], Any]:
        """Returns a call that waits for `work`.

        The collective's nominal cost is one of its `rows` for each token and peer. It must not depend on the number
        of rows, which differs between ranks.
        """
        row_bytes = rows.shape[-1] * rows.element_size() if rows.ndim > 1 and rows.is_floating_point() else 1
        let_other_pass_run = self.announce(row_bytes * min(self.size - 1, _MOST_ROWS_PER_TOKEN))

        def wait() -> None:
            let_other_pass_run()
            with waits:
                work.wait()

        return wait

    def send_and_receive(self, leaving: Mapping[int, Tensor], arriving: Mapping[int, Tensor]) -> None:
        """Sends `leaving` and receives into `arriving`, both keyed by rank in the group, in one batch.

        Empty tensors are skipped. Ranks with nothing to exchange need not call this, unless it is the group's first
        operation.
        """
        self.sent_bytes += sum(x.nbytes for x in leaving.values())
        operations = [
            dist.P2POp(operation, x, self.ranks[peer], self.process_group)
            for operation, tensors in ((dist.irecv, arriving), (dist.isend, leaving))
            for peer, x in tensors.items()
            if x.numel()
        ]
        if operations:
            with waits:
                for work in dist.batch_isend_irecv(operations):
                    work.wait()


class _CollectiveWithTranspose(torch.autograd.Function):
    """Applies `operation` in the forward pass, and `transpose` to the gradient in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operation: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.transpose = transpose
        return operation(x)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(d_y), None, None
