"""The time that expert parallelism adds to the MoE layers: the dispatch, the combine, and the copies of hot experts."""

from __future__ import annotations

from typing import NamedTuple

from k3train.config import Config
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.activation_model.weights import PACKED_BYTES, value_bytes
from k3train.planner.costs.links import link_seconds
from k3train.planner.expert_rows import hop_rows
from k3train.planner.hardware import Hardware

BORROWED = 2  # With balanced experts, how many a rank copies in each layer.


class DispatchCost(NamedTuple):
    """Seconds in all MoE layers together. An *exchange* takes the tokens, results or gradients through all hops.

    The first five are for one exchange of one token.
    """

    link_seconds: float
    network_seconds: float
    kernel_seconds: float
    """The time to copy the rows for each hop, or to sum them."""
    beside_shared_seconds: float
    """What the shared experts hide of a dispatch's first hop."""
    beside_gradient_seconds: float
    """What the backward pass hides of a repeated dispatch's first hop."""
    latency_seconds: float
    """What one exchange takes whatever its size."""
    copy_seconds: float
    """The time to send the copies of hot experts once."""
    copy_kernel_seconds: float
    """The time, in both passes, to select those experts and to add their gradients."""

    @classmethod
    def of(cls, config: Config, conditions: Conditions, hardware: Hardware, layers: int) -> DispatchCost:
        model = config.model
        rates = hardware.rates
        itemsize = value_bytes(config)
        in_node = conditions.expert_ranks_in_node(config)
        hops = hop_rows(model, config.parallel.ep, in_node)
        if not hops:
            return cls(*[0.0] * len(cls._fields))
        row = model.routed_expert_hidden_size * itemsize
        shares = [hardware.network_share(hop.peers, hop.stride, all_to_all=True) for hop in hops]
        first, *later = (link_seconds(rates, hop.leaving * row, share) for hop, share in zip(hops, shares, strict=True))
        matmul_rate = rates.matmul if itemsize == 2 else rates.float32
        matrix = model.routed_expert_hidden_size * model.moe_intermediate_size
        shared = 6 * model.num_shared_experts * model.moe_intermediate_size * model.hidden_size / matmul_rate
        last_matmul = 4 * model.num_experts_per_token * matrix / matmul_rate
        balanced = config.parallel.balanced_experts and in_node > 1
        borrowed = balanced * min(BORROWED, model.num_experts // config.parallel.ep) * 3 * matrix
        lora = config.lora
        copy_width = PACKED_BYTES if lora and lora.packed_base else itemsize
        one_layer = cls(
            link_seconds=first + sum(later),
            network_seconds=sum(hop.leaving * row * share for hop, share in zip(hops, shares, strict=True))
            / rates.network,
            kernel_seconds=2 * sum(hop.rows for hop in hops) * row / rates.memory,
            beside_shared_seconds=min(first, shared),
            beside_gradient_seconds=min(first, sum(later) + last_matmul),
            latency_seconds=2 * len(hops) * rates.exchange_latency,
            copy_seconds=link_seconds(rates, borrowed * copy_width, shares[-1]),
            copy_kernel_seconds=borrowed * (4 * copy_width if lora else 5 * itemsize + 8) / rates.memory,
        )
        return cls(*(layers * seconds for seconds in one_layer))
