"""Divides each axis's traffic between the network and NVLink, and says how long it takes."""

from __future__ import annotations

from collections import Counter

from k3train.config import Config
from k3train.parallel.rank_grid import RankGrid
from k3train.planner.activation_model import muon
from k3train.planner.activation_model.rank_memory import RankMemory
from k3train.planner.activation_model.traffic import optimizer_bytes
from k3train.planner.activation_model.weights import Sharding, Unit
from k3train.planner.expert_rows import hop_rows
from k3train.planner.hardware import Hardware, Rates


def link_seconds(rates: Rates, size: float, network_share: float) -> float:
    """Returns the time to send `size` bytes, `network_share` of them over the network and the rest over NVLink."""
    return size * max(network_share / rates.network, (1 - network_share) / rates.nvlink)


def network_shares(config: Config, hardware: Hardware) -> dict[str, float]:
    """Returns, for each axis, the share of its traffic that goes over the network and not over NVLink.

    FSDP is left to `sharding_shares`, since it has other groups for the experts, and ep to `expert_share`.
    """
    parallel = config.parallel
    share = hardware.network_share
    stage_ranks = (parallel.dp or 1) * parallel.tp * parallel.cp
    return {
        "tp": share(parallel.tp, 1),
        "cp": share(parallel.cp, parallel.tp, all_to_all=True),
        "pp": share(parallel.pp, stage_ranks),
        "sequence": share(parallel.tp * parallel.cp, 1, all_to_all=True),
    }


def optimizer_share(config: Config, hardware: Hardware, units: Counter[Unit]) -> float:
    """Returns the share of `optimizer_bytes` that goes over the network.

    Muon's relays add a hop within a row of the rank grid, which may stay on NVLink.
    """
    parallel = config.parallel
    grid = RankGrid.of((parallel.dp or 1) * parallel.tp * parallel.cp)
    between_rows = hardware.network_share(grid.ranks, 1, all_to_all=True)
    relayed = muon.relayed_bytes(config, units)
    if not relayed:
        return between_rows
    within_rows = hardware.network_share(grid.width, 1, all_to_all=True)
    return between_rows + (within_rows - between_rows) * relayed / optimizer_bytes(config, units)


def sharding_shares(config: Config, hardware: Hardware, sharding: Sharding, *, experts: bool) -> tuple[float, float]:
    """Returns the network's share of an FSDP unit's traffic among its shards, and of that among its replicas."""
    stride = config.parallel.ep if experts else config.parallel.tp
    among_shards = hardware.network_share(sharding.shards, stride)
    among_replicas = hardware.network_share(sharding.replicas, stride * sharding.shards)
    return among_shards, among_replicas


def expert_share(rank: RankMemory, hardware: Hardware) -> float:
    """Returns the share of a rank's traffic along ep that goes over the network."""
    sizes = rank.sizes
    hops = hop_rows(sizes.model, sizes.ep, sizes.ep_in_node)
    shares = {hop: hardware.network_share(hop.peers, hop.stride, all_to_all=True) for hop in hops}
    tokens = sum(hop.leaving * share for hop, share in shares.items()) / (sum(hop.leaving for hop in hops) or 1)
    sent = Counter[str]()
    for passes in rank.passes.values():
        sent.update(passes.sent)
    copies = sent["expert_copies"] and sent["expert_copies"] * shares[hops[-1]]
    return (sent["ep"] * tokens + copies) / (sent["ep"] + sent["expert_copies"] or 1)
