"""how long the commands of a login node take, beside an interpreter that does nothing"""

from __future__ import annotations

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.measure import k3, report, side_by_side
from k3train import load_config
from k3train.launch.common.stack_dump import StackDump
from k3train.launch.common.stacks import Stack, merged
from k3train.rundir import RunDir

_STEPS = 1_000_000
_RUNS = 100


def hang_of(ranks: int, culprit: int) -> StackDump:
    """Returns the stacks of a hang: eight pipeline stages that each wait in one place, and a few ranks in rare ones."""

    def stack(rank: int) -> Stack:
        top = 1 + rank * 8 // ranks  # The line of the innermost frame, which tells the stacks apart.
        if rank == culprit:
            top = 0
        elif rank % 301 == 0:
            top = rank + 100
        lines = (f'  File "/opt/k3train/model/layers.py", line {line} in forward\n' for line in (top, *range(60)))
        text = f"Thread {rank:#018x} (most recent call first):\n{''.join(lines)}"
        node = f"node{rank // 8}"
        return Stack([rank], node, ", in step 3", text, [node], waits=rank != culprit)

    by_node = [each for first in range(0, ranks, 8) for each in merged(map(stack, range(first, first + 8)))]
    return StackDump.of(time.time(), 1, True, by_node, {})


def main(folder: Path) -> None:
    run = RunDir(folder / "run")
    k3("train", "tiny", "train.steps=1", "mlflow.enabled=false", f"run.dir={run}")
    run.metrics.path.write_text(run.metrics.path.read_text() * _STEPS + '{"torn": ')
    first, *rest = run.events.path.read_text().splitlines(keepends=True)
    save = next(line for line in rest if '"checkpoint"' in line)
    run.events.path.write_text(first + save * (_STEPS // 5) + "".join(rest))
    hang_of(4096, 2077).save(run.attempt_logs(1))
    for number in range(_RUNS):
        other = RunDir(folder / f"many/{number}")
        other.create()
        other.save_config(load_config("tiny"))
    commands: dict[str, list[str | Path]] = {
        "k3 --help": ["--help"],
        "k3 status, on a million steps and 200,000 saves": ["status", run.path],
        "k3 why, on the same": ["why", run.path],
        "k3 stacks, saved from 4,096 ranks": ["stacks", run.path],
        "k3 submit demo --dry-run": ["submit", "demo", "--dry-run", f"run.dir={folder}/new"],
        f"k3 list, of {_RUNS} runs": ["list", folder / "many"],
    }
    idle = partial(subprocess.run, [sys.executable, "-c", ""])
    floor, *times = side_by_side(idle, *(partial(k3, *words) for words in commands.values()), rounds=5)
    report("python -c ''", f"{floor:.2f} s")
    for name, seconds in zip(commands, times, strict=True):
        report(name, f"{seconds:.2f} s", *([] if name.startswith("k3 list") else ["under 1 s"]))
