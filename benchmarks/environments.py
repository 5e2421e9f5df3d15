"""Environments' workers: what a call and a start cost, and a file of a million problems."""

import json
import time
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.measure import report
from k3train.config.posttrain import RLTask
from k3train.posttrain.environments.pool import EnvironmentPool

CALLS = 500
ROUNDS = 20
PROBLEMS = 1_000_000
_LISTING = {"id": "1", "function": {"name": "list_events", "arguments": "{}"}}


def _workers_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def main(folder: Path) -> None:
    """All times are CPU times."""
    for name, task, reply in [
        ("answers", RLTask(path="builtin:digits"), {"content": "7", "tool_calls": []}),
        ("mailbox", RLTask(environment="mailbox"), {"content": "", "tool_calls": [_LISTING]}),
    ]:
        with closing(EnvironmentPool([task], 2, 60)) as pool:
            states = [future.result().state for future in [pool.start(0, index) for index in range(CALLS)]]
            own = time.process_time()
            started = _workers_seconds()
            for _ in range(ROUNDS):
                for future in [pool.act(0, state, reply, last=False, verify=True) for state in states]:
                    future.result()
            own = time.process_time() - own
            theirs = _workers_seconds() - started
        each = 1e6 / CALLS / ROUNDS
        report(f"a call of {name}: on the rank; in the worker", f"{own * each:.0f} µs; {theirs * each:.0f} µs")
        report(f"a worker's start, with {CALLS // 2} problems of {name}", f"{started / 2:.2f} s")

    with open(path := folder / "problems.jsonl", "w") as file:
        for index in range(PROBLEMS):
            print(json.dumps({"question": f"{'word ' * 50}{index}?", "answer": f"So it is.\n#### {index}"}), file=file)
    with closing(EnvironmentPool([RLTask(path=str(path))], 2, 60)) as pool:
        largest = max(child.memory_info().rss for child in psutil.Process().children())
        figure = f"{_workers_seconds():.1f} s; {largest / 1e6:.0f} MB"
        report(f"{PROBLEMS:,} problems of {path.stat().st_size / 1e6:.0f} MB: reading; a worker's memory", figure)
