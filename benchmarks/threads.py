"""a step with the default threads over a step with one, on an idle machine and beside three busy processes"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import k3train
from benchmarks.measure import K3, report

# One model on each side of the width from which a rank has more than one thread.
_RUNS = {"tiny": ["train.steps=12"], "small": ["train.steps=6", "train.global_batch=1", "data.seq_len=256"]}
_WARM_UP_STEPS = 2


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Each is a session of its own, as another user's would be, and so gets its own share of the cores."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100000))"
    processes = [subprocess.Popen([sys.executable, "-c", spin], start_new_session=True) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def step_seconds(run: Path, recipe: str, variables: dict[str, str]) -> float:
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | variables
    settings = [*_RUNS[recipe], f"run.dir={run}", "mlflow.enabled=false", "train.eval_sequences=0", "train.device=cpu"]
    subprocess.run([*K3, "train", recipe, *settings], env=environment, check=True, capture_output=True)
    return median(line["seconds"] for line in k3train.Run(run).metrics()[_WARM_UP_STEPS:])


def main(folder: Path) -> None:
    for count in (0, 3):
        for recipe in _RUNS:
            with busy_processes(count):
                default = step_seconds(folder / f"{recipe}-{count}", recipe, {})
                one = step_seconds(folder / f"{recipe}-{count}-one", recipe, {"OMP_NUM_THREADS": "1"})
            figure = f"{default / one:.2f}: {default:.2f} s against {one:.2f} s"
            report(f"{recipe}, beside {count} busy processes", figure, "at most 2")
