"""from a rank's SIGKILL to the next finished step of tiny on two ranks, beside torchrun --max-restarts"""

from __future__ import annotations

import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.measure import K3, report
from k3train import load_config
from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder

_SETTINGS = ["parallel.dp=2", "train.steps=1000", "checkpoint.every_steps=1", "mlflow.enabled=false"]
_KILLS = 5
# torchrun would listen on every interface, but it shares a store that its process already has on the port.
_TORCHRUN = """
import socket, sys, torch.distributed as dist, torch.distributed.run
port = int(sys.argv[1].partition("=")[2])
listener = socket.create_server(("127.0.0.1", port)).detach()
store = dist.TCPStore("127.0.0.1", port, None, True, multi_tenant=True, master_listen_fd=listener)
dist.run.main()
"""


def bare_rank(path: str) -> None:
    """Runs the trainer as torchrun's own worker, with the same checkpoints and no supervisor or agent."""
    import torch
    import torch.distributed as dist

    from k3train.orchestrator.distributed import join
    from k3train.orchestrator.trainer import Trainer
    from k3train.parallel.mesh import Mesh
    from k3train.rundir.reporter import RankReporter

    config = load_config("tiny", [*_SETTINGS, f"run.dir={path}"])
    device = torch.device("cpu")
    run = RunDir(path)
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
    attempt_folder(run, attempt).mkdir(parents=True, exist_ok=True)
    store, rank, ranks = next(dist.rendezvous("env://"))
    join(config, device, dist.PrefixStore(str(attempt), store), rank, ranks)
    Trainer(config, Mesh(config.parallel, device), RankReporter(run, attempt)).fit()


def recovery_seconds(command: list[str], run: RunDir) -> float:
    """Starts a job, kills a rank several times, and returns the median time to the next finished step."""

    def lines(attempt: int, count: int) -> list[dict[str, float]]:
        while len(found := [line for line in run.metrics.entries() if line["attempt"] == attempt]) < count:
            assert job.poll() is None, "the job has ended"
            time.sleep(0.05)
        return found

    times = []
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
    try:
        for attempt in range(1, _KILLS + 1):
            lines(attempt, 3)
            time.sleep(0.2)
            rank = max(psutil.Process(job.pid).children(recursive=True), key=lambda process: process.pid)
            killed = time.time()
            rank.kill()
            times.append(lines(attempt + 1, 1)[0]["time"] - killed)
    finally:
        job.terminate()
        job.wait()
    return statistics.median(times)


def main(folder: Path) -> None:
    run = RunDir(folder / "ours")
    bare = RunDir(folder / "torchrun")
    ours = recovery_seconds([*K3, "train", "tiny", *_SETTINGS, f"run.dir={run}"], run)
    bare.create()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        options = [f"--master-port={probe.getsockname()[1]}", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-c", _TORCHRUN, *options, f"--max-restarts={_KILLS}", "-m", __name__, str(bare)]
    theirs = recovery_seconds(command, bare)
    step = statistics.median(line["seconds"] for line in run.metrics.entries())
    report(f"k3 train, of which the step itself is {step:.2f} s", f"{ours:.2f} s")
    report("torchrun", f"{theirs:.2f} s")
    report("ours over torchrun's", f"{ours / theirs:.2f}", "at most 0.2")


if __name__ == "__main__":
    bare_rank(sys.argv[1])
