"""DeepEP 2's `ElasticBuffer` as the only hop of a dispatch (``parallel.dispatcher=deepep``).

DeepEP takes a token across the network and within the node in one kernel. It is given the slots as its experts, so it
serves balanced experts too. The gradient of its dispatch is its combine, and the reverse.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k3train.config import Config
from k3train.config.phases import phases_of
from k3train.errors import InputError
from k3train.parallel.all_to_all import start_collective
from k3train.parallel.comm_timer import waits
from k3train.parallel.expert.hop import as_choices, followed_by
from k3train.parallel.expert.plan import Placement
from k3train.parallel.group import Group

_MOST_NODES_PER_TOKEN = 16  # For the overlapped schedule's nominal time.


class DeepEP:
    """DeepEP's buffer for the expert-parallel `group`, which all layers share. The ranks make it together.

    It has room for `most_tokens` from each rank: a training micro-batch of the run's largest phase.
    """

    def __init__(self, config: Config, group: Group) -> None:
        try:
            import deep_ep
        except ImportError as error:
            raise InputError(
                f"parallel.dispatcher=deepep cannot be used on this node: {error}. "
                "parallel.dispatcher=all_to_all works anywhere."
            ) from error
        parallel = config.parallel
        tokens = max(phase.micro_batch * phase.seq_len for phase in phases_of(config))
        seconds = math.ceil(parallel.timeout_seconds)
        self.group = group
        self.most_tokens = tokens // (parallel.tp * parallel.cp)
        self.index_dtype = deep_ep.topk_idx_t
        self.buffer = deep_ep.ElasticBuffer(
            group.process_group,
            num_max_tokens_per_rank=self.most_tokens,
            hidden=config.model.routed_expert_hidden_size,
            num_topk=config.model.num_experts_per_token,
            deterministic=True,  # Otherwise rows arrive in any order, which changes the sums in the weights' gradients.
            num_cpu_timeout_secs=seconds,
            num_gpu_timeout_secs=seconds,
        )


class DeepEPHop:
    """A `Hop` from each token's rank to the ranks that compute it."""

    def __init__(self, deepep: DeepEP, placement: Placement) -> None:
        self._deepep = deepep
        self._placement = placement
        self._handle: Any = None  # DeepEP's record of the first dispatch, by which it repeats and reverses that.
        self._under_way: list[tuple[Any, Callable[[], None]]] = []

    def start(self, rows: Tensor, choices: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        weights, slots = choices.chunk(2, 1)
        placeholder = _StartDispatch.apply(self, rows, weights, slots.to(self._deepep.index_dtype))

        def wait() -> tuple[Tensor, Tensor]:
            rows, weights, own_slots = _WaitForDispatch.apply(self, placeholder)
            # DeepEP numbers this rank's slots from 0, and gives −1 for those of other ranks.
            return rows, as_choices(weights, own_slots + self._placement.rank * self._placement.rank_slots)

        return wait

    def start_again(self, rows: Tensor) -> Callable[[], Tensor]:
        return start_collective(rows, self._begin_dispatch_again, self._begin_combine)

    def send_back(self, results: Tensor, behind_gradient: Callable[[], None]) -> Tensor:
        begin_gradient = followed_by(self._begin_dispatch_again, behind_gradient)
        return start_collective(results, self._begin_combine, begin_gradient)()

    def begin_dispatch(self, rows: Tensor, weights: Tensor, slots: Tensor) -> None:
        """Starts the first dispatch. The host waits until DeepEP knows how many rows will arrive."""
        with waits:
            arriving, own_slots, arriving_weights, self._handle, event = self._deepep.buffer.dispatch(
                rows.contiguous(),
                topk_idx=slots.contiguous(),
                topk_weights=weights.contiguous(),
                num_experts=self._placement.nodes * self._placement.node_slots,
                async_with_compute_stream=True,
            )
        self._under_way.append(((arriving, arriving_weights, own_slots), self._waiter(event, rows)))

    def begin_gradient(self, d_rows: Tensor, d_weights: Tensor) -> None:
        """Starts returning the gradients of what the first dispatch brought."""
        *sums, event = self._deepep.buffer.combine(
            d_rows.contiguous(), self._handle, topk_weights=d_weights.contiguous(), async_with_compute_stream=True
        )
        self._under_way.append((sums, self._waiter(event, d_rows)))

    def finish(self) -> Any:
        """Waits for `begin_dispatch` or `begin_gradient`, and returns its tensors."""
        tensors, wait = self._under_way.pop()
        wait()
        return tensors

    def _begin_dispatch_again(self, rows: Tensor) -> tuple[Tensor, Callable[[], None]]:
        arriving, *_, event = self._deepep.buffer.dispatch(
            rows.contiguous(), handle=self._handle, async_with_compute_stream=True
        )
        return arriving, self._waiter(event, rows)

    def _begin_combine(self, rows: Tensor) -> tuple[Tensor, Callable[[], None]]:
        sums, _, event = self._deepep.buffer.combine(rows.contiguous(), self._handle, async_with_compute_stream=True)
        return sums, self._waiter(event, rows)

    def _waiter(self, event: Any, rows: Tensor) -> Callable[[], None]:
        """Returns a call that waits for `event`. Under the overlapped schedule, the other pass may run before that."""
        placement = self._placement
        peers = min((placement.nodes if placement.nodes > 1 else placement.node_ranks) - 1, _MOST_NODES_PER_TOKEN)
        let_other_pass_run = self._deepep.group.announce(rows.shape[1] * rows.element_size() * peers)

        def wait() -> None:
            let_other_pass_run()
            with waits:
                event.current_stream_wait()

        return wait


class _StartDispatch(torch.autograd.Function):
    """With `_WaitForDispatch`, this is `start_collective` for rows and weights that travel together."""

    @staticmethod
    def forward(ctx: Any, hop: DeepEPHop, rows: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
        ctx.hop = hop
        hop.begin_dispatch(rows, weights, slots)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.hop.finish(), None


class _WaitForDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hop: DeepEPHop, placeholder: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.hop = hop
        return hop.finish()

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_weights: Tensor, _: Tensor) -> tuple[None, Tensor]:
        ctx.hop.begin_gradient(d_rows, d_weights)
        return None, d_rows.new_empty(0)
