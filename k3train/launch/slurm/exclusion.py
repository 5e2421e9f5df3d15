"""Keeps a run's jobs off its bad nodes, without ever asking for what the partition cannot give.

*Bad nodes* are those that the run directory lists as failed, or as excluded by a person. *Spares* are the nodes that a
job asks for beyond ``slurm.nodes``, to take the place of one that fails.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.deferred import resolved
from k3train.config.engine_layout import engine_nodes
from k3train.config.slurm import SlurmConfig
from k3train.launch.slurm import client
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import bad_nodes, excluded_by_hand, has_had_bad_nodes


@dataclass(frozen=True)
class NodeExclusion:
    """How many nodes a job asks for, and which it excludes."""

    nodes: int  # Spares included.
    bad: list[str]  # The run's bad nodes that it excludes.
    user_exclude: str | None  # The user's own --exclude.

    @property
    def exclude(self) -> str | None:
        """The value for sbatch's ``--exclude``."""
        return ",".join(filter(None, [self.user_exclude, *self.bad])) or None


def whole_job(config: Config) -> SlurmConfig:
    """Returns the ``slurm`` section with the engines' nodes counted in. The functions below take it in this form.

    A job needs the nodes of one replica. It can do without those of the others, as without its spares.
    """
    slurm = config.slurm
    engines = engine_nodes(config)
    needed = min(engines, config.rl.engine.nodes)
    return slurm.model_copy(update={"nodes": slurm.nodes + needed, "spare_nodes": slurm.spare_nodes + engines - needed})


def fit(slurm: SlurmConfig, bad: Sequence[str], in_service: Mapping[str, bool]) -> tuple[int, list[str]]:
    """Returns how many nodes to ask for and which of `bad` to exclude, so that the partition can run the job.

    `bad` is ordered from the oldest failure on. Spares are given up first. If the job still cannot run, the nodes that
    failed longest ago get another chance. `in_service` says for each node of the partition whether it takes jobs now.
    """
    bad = [node for node in bad if node in in_service]
    # Leave enough nodes for the job in the partition as a whole, counting those that are out of service.
    bad = bad[max(0, len(bad) + slurm.nodes - len(in_service)) :]
    # If too few good nodes are in service, admit bad ones that are, provided that this makes up the number.
    offered = [node for node in bad if in_service[node]]
    lacking = slurm.nodes + len(offered) - sum(in_service.values())
    if 0 < lacking <= len(offered):
        bad = [node for node in bad if node not in offered[:lacking]]
    usable = sum(in_service.values()) - sum(in_service[node] for node in set(bad))
    return min(max(usable, slurm.nodes), slurm.nodes + slurm.spare_nodes), bad


def request(run: RunDir, slurm: SlurmConfig, partition: str | None, avoid: str | None = None) -> NodeExclusion:
    """Returns what the run's next job should ask for, given its bad nodes and the partition's state.

    The node `avoid` is excluded this once, and not recorded. One that a person has excluded gets no other chance.
    """
    bad = list(dict.fromkeys(filter(None, [avoid, *bad_nodes(run)])))
    user_exclude = resolved("slurm.options.exclude", slurm.options.get("exclude"))
    nodes = slurm.nodes + slurm.spare_nodes
    in_service = client.nodes_in_service(partition) if bad else None
    if in_service:
        by_hand = [node for node in excluded_by_hand(run) if node in in_service]
        ruled_out = {*client.expand(user_exclude or ""), *by_hand}
        nodes, bad = fit(slurm, bad, {node: serves for node, serves in in_service.items() if node not in ruled_out})
        bad += by_hand
    return NodeExclusion(nodes, bad, user_exclude)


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
    """Puts the job back into the queue, off its bad nodes and off `avoid`. Returns whether it will start again.

    `cpus` is the number of CPUs asked of each node. The job is requeued first and amended afterwards, because Slurm
    changes the excluded nodes only of a job that waits.
    """
    now = client.job_state(job)
    wanted = request(run, slurm, now.partition if now else slurm.partition, avoid)
    will_start = client.requeue(job, restarts, even_if_failed=even_if_failed)
    if will_start and (wanted.bad or has_had_bad_nodes(run)):
        amend(job, slurm, wanted, cpus)
    return will_start


def amend(job: str, slurm: SlurmConfig, wanted: NodeExclusion, cpus: int) -> None:
    """Changes the size and the excluded nodes of a job that waits in the queue. `cpus` are those of a node."""
    if slurm.spare_nodes and cpus:
        size = wanted.nodes
        client.update(job, NumNodes=f"{size}-{size}", NumTasks=size, NumCPUs=size * cpus)
    client.update(job, ExcNodeList=wanted.exclude or "")
