"""how long the commands of a login node take, beside an interpreter that does nothing"""

from __future__ import annotations

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import k3, report, side_by_side


def main(folder: Path) -> None:
    k3("train", "tiny", "train.steps=1", "mlflow.enabled=false", f"run.dir={folder}/run")
    journal = folder / "run/metrics.jsonl"
    journal.write_text(journal.read_text() * 1_000_000)
    commands = {
        "k3 --help": ["--help"],
        "k3 status, on a journal of a million steps": ["status", folder / "run"],
        "k3 submit demo --dry-run": ["submit", "demo", "--dry-run", f"run.dir={folder}/new"],
    }
    idle = partial(subprocess.run, [sys.executable, "-c", ""])
    floor, *times = side_by_side(idle, *(partial(k3, *words) for words in commands.values()), rounds=5)
    report("python -c ''", f"{floor:.2f} s")
    for name, time in zip(commands, times, strict=True):
        report(name, f"{time:.2f} s", "under 1 s")
