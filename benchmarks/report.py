"""k3 report on a million steps, beside only parsing the metrics log with the standard library"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

from benchmarks.measure import K3, k3, report

STEPS = 1_000_000
RESTART_EVERY = 5000
SAVE_EVERY = 5


def lengthen(run: Path) -> None:
    """Turns a run of one real step into a long one, with a save every few steps and a crash now and then."""
    line = json.loads((run / "metrics.jsonl").read_text())
    shutil.rmtree(run / "attempts")
    now = line["time"] - 1.1 * STEPS
    with open(run / "metrics.jsonl", "w") as metrics, open(run / "events.jsonl", "w") as events:

        def record(kind: str, **details: object) -> None:
            print(json.dumps({"time": now, "attempt": attempt, "kind": kind, **details}), file=events)

        for attempt, first in enumerate(range(1, STEPS, RESTART_EVERY), 1):
            record("start", host="node1", job=None, ranks=1)
            now += 60
            record("ready", step=first - 1, parameters=1, active_parameters=1, ranks=1, device="cpu")
            for step in range(max(first - 3, 1), first + RESTART_EVERY):
                now += 1.001
                own = {"attempt": attempt, "step": step, "loss": 2 + 30 / step**0.5, "seconds": 1.0, "time": now}
                print(json.dumps(line | own), file=metrics)
                if step % SAVE_EVERY == 0:
                    record("checkpoint", tier="local", step=step, bytes=1, seconds=0.5, stall_seconds=0.001)
            if step < STEPS:
                cause = {"class": "crash", "node": "node1", "rank": 0, "message": "raised", "counts": True}
                record("fault", **cause, action="restart", reason="rank 0 raised", step=step, checkpoint_step=step)
        record("finished", step=STEPS, reason=None)


def cost(*arguments: object) -> tuple[float, float]:
    """Runs a k3 command, and returns its CPU seconds and its peak memory in MB."""
    process = subprocess.Popen([*K3, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(folder: Path) -> None:
    run = folder / "run"
    page = folder / "report.html"
    k3("train", "tiny", "train.steps=1", "train.eval_sequences=0", "mlflow.enabled=false", f"run.dir={run}")
    lengthen(run)
    began = time.process_time()
    with open(run / "metrics.jsonl") as metrics_log:
        for line in metrics_log:
            json.loads(line)
    report("json.loads of every line", f"{time.process_time() - began:.1f} CPU s")
    report("k3 report", "{:.1f} CPU s, {:.0f} MB".format(*cost("report", run)))
    report("k3 report --html", "{:.1f} CPU s, {:.0f} MB".format(*cost("report", run, "--html", page)))
    report("the HTML file", f"{page.stat().st_size / 1e6:.1f} MB")
