"""how long k3 plan takes, and how far it is from what real ranks measure"""

from __future__ import annotations

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import k3, report, side_by_side
from tests.support.planner_accuracy import QUICK, errors


def main(folder: Path) -> None:
    words = "plan", "k3-pretrain", "--gpus", "1024", "--gpu", "h100"
    floor, planning = side_by_side(partial(subprocess.run, [sys.executable, "-c", ""]), partial(k3, *words))
    report("python -c ''", f"{floor:.2f} s")
    report(f"k3 {' '.join(words)}", f"{planning:.1f} s", "under 10 s")
    memory, traffic = zip(*map(errors, QUICK), strict=True)
    for name, found, target in (("peak memory", memory, "10%"), ("bytes by axis", traffic, "2%")):
        worst = max(abs(error) for layout in found for error in layout.values())
        report(f"{name}: the worst error in {len(QUICK)} layouts", f"{worst:.1%}", f"under {target}")
