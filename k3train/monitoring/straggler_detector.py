"""From each rank's times in a few steps to what holds the others up.

A rank is compared only with those of its pipeline stage, and only the time that its work does not explain counts.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

SAMPLES = 4  # A host is slow if it is so in this many running.
_LEAST_SHARE = 0.05  # Of a step, for a delay to be worth a word.


class RankTimes(NamedTuple):
    """One rank's step; or all ranks', with an array for each field."""

    compute: Any
    wait: Any
    data: Any
    expert_rows: Any  # The token-expert pairs that it computed.
    flops: Any  # Of its rows of the batch, which long documents and pictures raise.


class SlowHost(NamedTuple):
    node: str
    ranks: list[int]
    ratio: float


def _lower_median(values: np.ndarray) -> np.ndarray:
    """Along the last axis. Of two hosts, the faster is the measure."""
    return np.sort(values)[..., (values.shape[-1] - 1) // 2, None]


class StragglerDetector:
    """The ranks of a stage are consecutive. Those that `sample` their data are meant to spend long on it."""

    def __init__(self, nodes: Sequence[str], stages: int, threshold: float, *, sample: bool = False) -> None:
        self._nodes = nodes
        self._stages = stages
        self._threshold = threshold
        self._loads = not sample
        self._samples: deque[RankTimes] = deque(maxlen=SAMPLES)
        self._slow: deque[np.ndarray] = deque(maxlen=SAMPLES)

    def _over_peers(self, values: np.ndarray) -> np.ndarray:
        by_stage = values.reshape(self._stages, -1) + 1e-9
        return (by_stage / _lower_median(by_stage)).ravel()

    def add(self, sample: RankTimes) -> dict[str, float]:
        """Gives the figures for the step's line."""
        ratio = self._over_peers(sample.compute)
        # As if all of a rank's time grew with its load, so that no load is ever taken for a slow host.
        work = np.maximum(self._over_peers(sample.expert_rows), self._over_peers(sample.flops)).clip(min=1)
        matters = sample.compute * (1 - 1 / ratio) >= _LEAST_SHARE * (sample.compute + sample.wait + sample.data)
        self._samples.append(sample)
        self._slow.append((ratio / work >= self._threshold) & matters)
        medians = {f"{name}_seconds": float(np.median(getattr(sample, name))) for name in ("compute", "wait", "data")}
        return medians | {"slowest_rank_ratio": float(ratio.max())}

    def forget(self) -> None:
        self._samples.clear()
        self._slow.clear()

    def _usual(self) -> RankTimes:
        return RankTimes(*np.median(np.array(self._samples), axis=0))

    def slow_hosts(self) -> list[SlowHost]:
        """The slowest first."""
        slow = np.flatnonzero(np.all(self._slow, axis=0)) if len(self._slow) == SAMPLES else np.arange(0)
        ratio = self._over_peers(self._usual().compute) if len(slow) else np.zeros(0)
        hosts: dict[str, SlowHost] = {}
        for rank in sorted(slow.tolist(), key=lambda rank: -ratio[rank]):
            node = self._nodes[rank]
            hosts.setdefault(node, SlowHost(node, [], float(ratio[rank]))).ranks.append(rank)
        return [host._replace(ranks=sorted(host.ranks)) for host in hosts.values()]

    def picture(self) -> dict[str, Any]:
        """Each rank's medians over the samples, and what they show."""
        usual = self._usual()
        ratio = self._over_peers(usual.compute)
        load = self._over_peers(usual.expert_rows)
        times = {name: getattr(usual, name) for name in ("compute", "wait", "data")}
        slowest = int(ratio.argmax())
        each = len(self._nodes) // self._stages
        cause, summary = self._cause(usual, ratio, load)
        columns = times | {"ratio": ratio, "expert_load": load.clip(max=1e6)}
        return {
            "cause": cause,
            "summary": summary,
            "samples": len(self._samples),
            "median": {name: float(np.median(values)) for name, values in times.items()},
            "slowest": {"rank": slowest, "node": self._nodes[slowest], "ratio": float(ratio[slowest])},
            "ranks": {"node": list(self._nodes), "stage": [rank // each for rank in range(len(self._nodes))]}
            | {name: values.round(6).tolist() for name, values in columns.items()},
        }

    def _cause(self, usual: RankTimes, ratio: np.ndarray, load: np.ndarray) -> tuple[str | None, str]:
        nodes = self._nodes
        threshold = self._threshold
        if hosts := self.slow_hosts():
            node, ranks, times = hosts[0]
            others = f" ({len(hosts) - 1} more hosts are slow)" if hosts[1:] else ""
            return (
                "slow_host",
                f"{node} is slow: rank {ranks[0]} takes {times:.2f} times as long for the same work{others}",
            )
        rank = int(usual.data.argmax())
        if self._loads and usual.data[rank] >= 2 * _LEAST_SHARE * (usual.compute + usual.wait + usual.data)[rank]:
            return "slow_data", f"rank {rank} on {nodes[rank]} waits {usual.data[rank]:.3g} s a step for its data"
        if ratio[rank := int(ratio.argmax())] >= threshold:
            fact = f"rank {rank} on {nodes[rank]} computes {ratio[rank]:.2f} times as long"
            batch = usual.flops
            heavier = self._over_peers(batch)[rank]
            if (work := max(load[rank], heavier)) < threshold**0.5 or ratio[rank] / work >= threshold:
                return None, f"{fact} as its peers, but has not done so steadily"
            if load[rank] >= heavier:
                return "hot_expert", f"{fact}, since its experts get {min(load[rank], 1e6):.2f} times the usual tokens"
            return "heavy_batch", f"{fact}, since its documents and pictures are {heavier:.2f} times the usual work"
        by_stage = _lower_median(usual.compute.reshape(self._stages, -1))[:, 0]
        stage = int(by_stage.argmax())
        each = len(nodes) // self._stages
        if (times := by_stage[stage] / _lower_median(by_stage)[0]) >= threshold:
            own = set(nodes[stage * each : (stage + 1) * each])
            doubt = f"; all of it is on {own.pop()}, which may be slow" if len(own) == 1 else ""
            return "heavy_stage", f"pipeline stage {stage} computes {times:.2f} times as long as the usual stage{doubt}"
        return None, "no rank holds the others up"
