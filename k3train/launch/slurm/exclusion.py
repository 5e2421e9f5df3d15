"""Keeps a run's jobs off its bad nodes, without ever asking for what the partition cannot give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from k3train.config.deferred import resolved
from k3train.config.slurm import SlurmConfig
from k3train.launch.slurm import client
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import bad_nodes, excluded_by_hand, has_had_bad_nodes


@dataclass(frozen=True)
class NodeExclusion:
    nodes: int  # Spares included.
    bad: list[str]
    own: str | None  # The user's own --exclude.

    @property
    def exclude(self) -> str | None:
        return ",".join(filter(None, [self.own, *self.bad])) or None


def fit(slurm: SlurmConfig, bad: Sequence[str], in_service: Mapping[str, bool]) -> tuple[int, list[str]]:
    """Spares are given up first. If the job still cannot run, the nodes that failed longest ago get another chance."""
    bad = [node for node in bad if node in in_service]
    bad = bad[max(0, len(bad) + slurm.nodes - len(in_service)) :]
    offered = [node for node in bad if in_service[node]]
    if 0 < (lacking := slurm.nodes + len(offered) - sum(in_service.values())) <= len(offered):
        bad = [node for node in bad if node not in offered[:lacking]]
    usable = sum(in_service.values()) - sum(in_service[node] for node in set(bad))
    return min(max(usable, slurm.nodes), slurm.nodes + slurm.spare_nodes), bad


def request(run: RunDir, slurm: SlurmConfig, partition: str | None, doubted: str | None = None) -> NodeExclusion:
    """A `doubted` node is avoided, and not remembered. One that a person has excluded gets no other chance."""
    bad = list(dict.fromkeys(filter(None, [doubted, *bad_nodes(run)])))
    own = resolved("slurm.options.exclude", slurm.options.get("exclude"))
    nodes = slurm.nodes + slurm.spare_nodes
    if bad and (in_service := client.nodes_in_service(partition)):
        by_hand = [node for node in excluded_by_hand(run) if node in in_service]
        ruled_out = {*client.expand(own or ""), *by_hand}
        nodes, bad = fit(slurm, bad, {node: serves for node, serves in in_service.items() if node not in ruled_out})
        bad += by_hand
    return NodeExclusion(nodes, bad, own)


def requeue(
    run: RunDir,
    slurm: SlurmConfig,
    job: str,
    restarts: int,
    cpus: int,
    avoid: str | None = None,
    *,
    even_if_failed: bool = False,
) -> bool:
    """Puts the job back into the queue, off its bad nodes and off `avoid`. Gives whether it will start again.

    `cpus` are those of a node. Slurm takes a list of nodes to exclude only from a job that waits.
    """
    now = client.job_state(job)
    wanted = request(run, slurm, now.partition if now else slurm.partition, avoid)
    will_start = client.requeue(job, restarts, even_if_failed=even_if_failed)
    if will_start and (wanted.bad or has_had_bad_nodes(run)):
        amend(job, slurm, wanted, cpus)
    return will_start


def amend(job: str, slurm: SlurmConfig, wanted: NodeExclusion, cpus: int) -> None:
    """For a job that waits."""
    if slurm.spare_nodes and cpus:
        size = wanted.nodes
        client.update(job, NumNodes=f"{size}-{size}", NumTasks=size, NumCPUs=size * cpus)
    client.update(job, ExcNodeList=wanted.exclude or "")
