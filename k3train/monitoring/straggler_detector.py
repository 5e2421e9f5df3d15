"""Finds stragglers, the ranks that hold up the others, and their cause, from each rank's times in a few steps.

A rank is compared only with its peers, the ranks of the same pipeline stage. A host counts as slow only for the time
that its share of the work does not explain.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

SAMPLES = 4  # A host is reported once it has been slow in this many timed steps in a row.
# The share of a step that a rank's extra compute time, or its wait for data, must reach to be reported.
_MIN_DELAY_SHARE = 0.05
_MIN_DATA_SHARE = 0.1
_MAX_SHOWN_LOAD = 1e6  # The ratio is huge if the median rank's experts got no tokens.


class RankTimes(NamedTuple):
    """The measurements of one step. Each field is one rank's number, or an array [ranks] for all of them."""

    compute: Any  # Seconds of computing.
    wait: Any  # Seconds blocked on communication.
    data: Any  # Seconds spent getting the batch.
    expert_rows: Any  # The rows that its experts computed: one for each token and expert that it was routed to.
    flops: Any  # The FLOPs of its sequences, which long documents and images raise.


class SlowHost(NamedTuple):
    """A node that the detector has found to be a straggler."""

    node: str
    ranks: list[int]  # Its slow ranks.
    ratio: float  # The compute time of the slowest of them, over its peers' median.


def _lower_median(values: np.ndarray) -> np.ndarray:
    """Returns the lower median over the last axis, [..., n] -> [..., 1]. With two hosts, it is the faster one's."""
    return np.sort(values)[..., (values.shape[-1] - 1) // 2, None]


class StragglerDetector:
    """Keeps the last `SAMPLES` timed steps of all ranks, and diagnoses them.

    Args:
        nodes: Each rank's host name. The ranks of a pipeline stage are consecutive.
        stages: The number of pipeline stages.
        threshold: The ratio to its peers' compute time at which a rank is slow.
        sample: Whether the ranks generate their own data, as in RL. A long wait for data is then expected.
    """

    def __init__(self, nodes: Sequence[str], stages: int, threshold: float, *, sample: bool = False) -> None:
        self._nodes = nodes
        self._stages = stages
        self._ranks_per_stage = len(nodes) // stages
        self._threshold = threshold
        self._generates_data = sample
        self._samples: deque[RankTimes] = deque(maxlen=SAMPLES)
        self._slow_masks: deque[np.ndarray] = deque(maxlen=SAMPLES)  # For each sample, which ranks were slow.

    def add(self, sample: RankTimes) -> dict[str, float]:
        """Takes one step's measurements of all ranks, and returns the metrics for that step's record."""
        ratio = self._relative_to_peers(sample.compute)
        # This assumes that all of a rank's time grows with its load, so a heavy load is never mistaken for a slow host.
        work = np.maximum(self._relative_to_peers(sample.expert_rows), self._relative_to_peers(sample.flops))
        delay = sample.compute * (1 - 1 / ratio)  # The seconds beyond the peers' median.
        delay_matters = delay >= _MIN_DELAY_SHARE * (sample.compute + sample.wait + sample.data)
        self._samples.append(sample)
        self._slow_masks.append((ratio / work.clip(min=1) >= self._threshold) & delay_matters)
        return {
            "compute_seconds": float(np.median(sample.compute)),
            "wait_seconds": float(np.median(sample.wait)),
            "data_seconds": float(np.median(sample.data)),
            "slowest_rank_ratio": float(ratio.max()),
        }

    def forget(self) -> None:
        """Drops all samples, for when later steps cannot be compared with them."""
        self._samples.clear()
        self._slow_masks.clear()

    def slow_hosts(self) -> list[SlowHost]:
        """Returns the hosts with a rank that was slow in every sample, the slowest first."""
        if len(self._slow_masks) < SAMPLES:
            return []
        slow_ranks = np.flatnonzero(np.all(self._slow_masks, axis=0)).tolist()
        if not slow_ranks:
            return []
        ratio = self._relative_to_peers(self._medians().compute)
        hosts: dict[str, SlowHost] = {}
        for rank in sorted(slow_ranks, key=lambda rank: -ratio[rank]):
            node = self._nodes[rank]
            hosts.setdefault(node, SlowHost(node, [], float(ratio[rank]))).ranks.append(rank)
        return [host._replace(ranks=sorted(host.ranks)) for host in hosts.values()]

    def diagnosis(self) -> dict[str, Any]:
        """Returns the content of ``timing.json``: the diagnosis, and each rank's medians over the samples."""
        medians = self._medians()
        ratio = self._relative_to_peers(medians.compute)
        expert_load = self._relative_to_peers(medians.expert_rows)
        times = {"compute": medians.compute, "wait": medians.wait, "data": medians.data}
        columns = times | {"ratio": ratio, "expert_load": expert_load.clip(max=_MAX_SHOWN_LOAD)}
        slowest = int(ratio.argmax())
        cause, summary = self._diagnose(medians, ratio, expert_load)
        return {
            "cause": cause,
            "summary": summary,
            "samples": len(self._samples),
            "median": {name: float(np.median(values)) for name, values in times.items()},
            "slowest": {"rank": slowest, "node": self._nodes[slowest], "ratio": float(ratio[slowest])},
            "ranks": {
                "node": list(self._nodes),
                "stage": [rank // self._ranks_per_stage for rank in range(len(self._nodes))],
                **{name: values.round(6).tolist() for name, values in columns.items()},
            },
        }

    def _relative_to_peers(self, values: np.ndarray) -> np.ndarray:
        """Divides each rank's value by the median of its pipeline stage, [ranks] -> [ranks]."""
        by_stage = values.reshape(self._stages, -1) + 1e-9
        return (by_stage / _lower_median(by_stage)).ravel()

    def _medians(self) -> RankTimes:
        """Returns each rank's median measurements over the samples."""
        return RankTimes(*np.median(np.array(self._samples), axis=0))

    def _diagnose(self, medians: RankTimes, ratio: np.ndarray, expert_load: np.ndarray) -> tuple[str | None, str]:
        """Returns the name of what slows the steps down, or None, and a sentence about it."""
        if hosts := self.slow_hosts():
            host = hosts[0]
            summary = (
                f"{host.node} is slow: rank {host.ranks[0]} takes {host.ratio:.2f} times as long for the same work"
            )
            others = f" ({len(hosts) - 1} more hosts are slow)" if len(hosts) > 1 else ""
            return "slow_host", summary + others
        rank = int(medians.data.argmax())
        step_seconds = medians.compute[rank] + medians.wait[rank] + medians.data[rank]
        if not self._generates_data and medians.data[rank] >= _MIN_DATA_SHARE * step_seconds:
            return (
                "slow_data",
                f"rank {rank} on {self._nodes[rank]} waits {medians.data[rank]:.3g} s a step for its data",
            )
        rank = int(ratio.argmax())
        if ratio[rank] >= self._threshold:
            batch_load = self._relative_to_peers(medians.flops)
            return self._diagnose_rank(rank, ratio[rank], expert_load[rank], batch_load[rank])
        return self._diagnose_stages(medians)

    def _diagnose_rank(self, rank: int, ratio: float, expert_load: float, batch_load: float) -> tuple[str | None, str]:
        """Explains a rank's long compute time by its load, if that can. All three numbers are relative to its peers."""
        fact = f"rank {rank} on {self._nodes[rank]} computes {ratio:.2f} times as long"
        work = max(expert_load, batch_load)
        # The load is blamed only if it is clearly raised (half-way to the threshold, on a log scale), and if the rank
        # would no longer count as slow once its time is divided by it.
        if work < self._threshold**0.5 or ratio / work >= self._threshold:
            return None, f"{fact} as its peers, but has not done so steadily"
        if expert_load >= batch_load:
            shown_load = min(expert_load, _MAX_SHOWN_LOAD)
            return "hot_expert", f"{fact}, since its experts get {shown_load:.2f} times the usual tokens"
        return "heavy_batch", f"{fact}, since its documents and images are {batch_load:.2f} times the usual work"

    def _diagnose_stages(self, medians: RankTimes) -> tuple[str | None, str]:
        """Looks for a pipeline stage that computes much longer than the others."""
        by_stage = _lower_median(medians.compute.reshape(self._stages, -1))[:, 0]
        stage = int(by_stage.argmax())
        ratio = by_stage[stage] / _lower_median(by_stage)[0]
        if ratio >= self._threshold:
            nodes = set(self._nodes[stage * self._ranks_per_stage : (stage + 1) * self._ranks_per_stage])
            doubt = f"; all of it is on {nodes.pop()}, which may be slow" if len(nodes) == 1 else ""
            return "heavy_stage", f"pipeline stage {stage} computes {ratio:.2f} times as long as the usual stage{doubt}"
        return None, "no rank holds the others up"
