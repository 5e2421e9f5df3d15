"""a simulation of 30 days of failures under the real restart policy, beside plain requeue with blocking saves"""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

from benchmarks.measure import report
from benchmarks.simulation import Inputs, K3Train, PlainRequeue, draw_failures

_SEEDS = 10


def _compare(inputs: Inputs) -> None:
    """Prints the goodput of each restart policy, over the same random failures."""
    traces = [draw_failures(inputs, seed) for seed in range(_SEEDS)]
    failures = statistics.mean(map(len, traces))
    report(
        f"{inputs.gpus:,} GPUs: steps of {inputs.step_seconds:.0f} s", f"{failures:.0f} failures; seeds 0-{_SEEDS - 1}"
    )
    bare = replace(inputs, spare_nodes=0)
    for name, kind, given in (
        (f"k3train, slurm.spare_nodes={inputs.spare_nodes}", K3Train, inputs),
        ("k3train, no spare", K3Train, bare),
        ("plain requeue", PlainRequeue, bare),
    ):
        runs = [kind(given, trace).run() for trace in traces]
        goodputs = [run.goodput for run in runs]
        mean = statistics.mean(goodputs)
        paid_for = given.nodes / (given.nodes + given.spare_nodes)
        spread = f"{mean:.1%} ({min(goodputs):.1%} to {max(goodputs):.1%})"
        with_spares = f"; {mean * paid_for:.1%} counting the spares" if paid_for < 1 else ""
        report(f"  goodput of {name}", spread + with_spares)
        shares = {cause: statistics.mean(run.seconds[cause] / run.now for run in runs) for cause in runs[0].seconds}
        report("    the rest", ", ".join(f"{cause} {share:.1%}" for cause, share in shares.items() if cause != "kept"))
        actions = sum((run.actions for run in runs), Counter[str]())
        report("    after failures", ", ".join(f"{action} {count / _SEEDS:.1f}" for action, count in actions.items()))


def main(folder: Path) -> None:
    for each in fields(Inputs):
        if source := each.metadata.get("source"):
            value = each.default
            shown = ", ".join(f"{k} {n}" for k, n in value) if isinstance(value, tuple) else f"{value:.5g}"
            report(each.name, f"{shown}   [{source}]")
    _compare(Inputs(1024, spare_nodes=1))
    _compare(Inputs(16384, spare_nodes=10))
