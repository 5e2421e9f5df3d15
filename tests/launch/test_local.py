"""k3 train and its companions, as real processes."""

import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import k3train
from k3train.checkpoint.store.tiers import Tier, committed
from k3train.rundir import RunDir
from tests.support.commands import K3, events, exact, k3, k3_json, refusal, started, training, wait_for_step
from tests.support.faults import ENDLESS, all_gone, ranks_of
from tests.support.services import free_ports, running, wait_for
from tests.support.training import differing, quick, run_loop, saved_tensors


def freeze_in_a_save(launcher, run):
    def is_saving():
        return not Tier.shared(RunDir(run)).folders()[-1].is_committed()

    while True:
        wait_for(is_saving, "a save", pause=0.001)
        os.killpg(launcher.pid, signal.SIGSTOP)
        if is_saving():
            return
        os.killpg(launcher.pid, signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.promise
def test_killed_twice_and_started_again_is_the_unbroken_run(text_data, tmp_path):
    run = tmp_path / "killed"
    # It has no end until both kills have found their moments. The rate is still rising at the first.
    settings = [*ENDLESS, "optim.warmup_steps=9", "checkpoint.every_steps=3", "parallel.dp=2"]
    with started(*training(run, text_data, *settings)) as launcher:
        wait_for_step(run, 5)
        wait_for(lambda: committed(RunDir(run)), "the first checkpoint", pause=0.01)
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()  # Only the launcher: its ranks must follow.
        all_gone(family)
        assert k3_json("status", run)["state"] == "failed"
    with started(*training(run, text_data, *settings)) as launcher:
        wait_for_step(run, committed(RunDir(run))[-1].step + 4, attempt=2)
        freeze_in_a_save(launcher, run)
    assert [k3_json("why", run)[key] for key in ("state", "class")] == ["failed", "killed"]  # All were killed at once.
    last = max(line["step"] for line in RunDir(run).metrics.entries()) + 4
    settings.append(f"train.steps={last}")
    assert "skipped the checkpoint of step" in k3(*training(run, text_data, *settings)).stdout

    run_loop(quick(tmp_path / "unbroken", text_data, *settings))
    assert exact(k3train.Run(run).metrics()) == exact(k3train.Run(tmp_path / "unbroken").metrics())
    assert differing(saved_tensors(run), saved_tensors(tmp_path / "unbroken")) == []
    now = k3_json("status", run)
    assert [now[key] for key in ("state", "step", "attempt", "checkpoint_step")] == ["finished", last, 3, last]


def test_every_way_to_stop_saves_one_step_and_a_crash_is_named(text_data, tmp_path):
    run = tmp_path / "run"
    first = training(tmp_path / "run", text_data, "train.steps=100000", "parallel.dp=2")

    def stopped(launcher):
        assert launcher.wait(60) == 75, launcher.stdout.read()
        now = k3_json("status", run)
        assert now["state"] == "stopped" and now["checkpoint_step"] == now["step"]

    with started(*first, "checkpoint.every_steps=null", f"checkpoint.local_dir={tmp_path}/local") as launcher:
        wait_for_step(run, 1)
        family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
        listening = [c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}
        assert "is in use" in refusal(*first) and "is in use" in refusal("resume", run)
        assert "saved step" in k3("save", run).stdout and k3_json("status", run)["state"] == "running"
        assert "stopped, with a checkpoint" in k3("stop", run).stdout
        stopped(launcher)

    assert "model.hidden_size: 64 -> 32" in refusal("resume", run, "model.hidden_size=32")
    assert "data.holdout" in refusal("resume", run, "data.holdout=0.2")
    with started("resume", run, "optim.lr=1e-4") as launcher:
        wait_for_step(run, 1, attempt=2)
        os.killpg(launcher.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
        stopped(launcher)
    assert [event["changes"] for event in events(run, "config_changed")] == [{"optim.lr": [3e-3, 1e-4]}]

    with started("resume", run) as launcher:
        wait_for(lambda: len(events(run, "start")) == 3, "the start")
        launcher.terminate()  # While torch is still loading.
        stopped(launcher)

    with started("resume", run, "resilience.max_restarts_without_progress=0") as launcher:
        wait_for_step(run, 1, attempt=4)
        ranks = ranks_of(launcher.pid)
        ranks[1].kill()
        assert launcher.wait(60) == 1 and "rank 1 on" in launcher.stdout.read()
        all_gone(ranks)
    assert "killed by SIGKILL" in k3_json("status", run)["reason"]
    steps = [line["step"] for line in RunDir(run).metrics.entries()]
    assert steps == list(range(1, len(steps) + 1))
    assert (
        "attempt 2 starts" in k3("logs", run, "--attempt", 2).stdout
        and "failed: rank 1" in k3("logs", run, "-f").stdout
    )


@pytest.mark.slow
def test_torchrun(text_data, tmp_path):
    # torchrun would listen on every interface, but it shares a store that its process already has on the port.
    port = free_ports(0)
    torchrun = (
        "import socket, torch.distributed as dist, torch.distributed.run\n"
        f"fd = socket.create_server(('127.0.0.1', {port})).detach()\n"
        f"store = dist.TCPStore('127.0.0.1', {port}, None, True, multi_tenant=True, master_listen_fd=fd)\n"
        "dist.run.main()"
    )
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with running(
        [sys.executable, "-c", torchrun, *options, *K3[1:], *training(tmp_path, text_data, "train.steps=2")]
    ) as job:
        assert job.wait(200) == 0
    assert events(tmp_path, "ready")[0]["ranks"] == 2 and k3_json("status", tmp_path)["state"] == "finished"


@pytest.mark.slow
def test_a_terminal_gets_a_bar(text_data, tmp_path):
    ours, theirs = pty.openpty()
    command = [*K3, *training(tmp_path, text_data, "train.steps=30")]
    shown = b""
    with running(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as launcher:
        os.close(theirs)
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 65536)
        assert launcher.wait() == 0
    assert "━".encode() in shown and b"finished at step 30" in shown and b"step 1/30" not in shown


def test_python_gets_a_run_or_the_ranks_own_error(text_data, tmp_path):
    run = k3train.train(quick(tmp_path / "a", text_data, "train.steps=2"))
    assert (run.dir, run.wait()["state"], len(run.metrics())) == (tmp_path / "a", "finished", 2)
    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match=r"train.device=cuda needs GPU 0"):
            k3train.train(quick(tmp_path / "a", text_data, "train.device=cuda"))
        assert RunDir(run.dir).config().train.device == "cpu"
    with pytest.raises(ValueError, match="is before the checkpoint of step 2"):
        k3train.train(quick(tmp_path / "a", text_data, "train.steps=1"))


@pytest.mark.slow
def test_an_agent_loads_no_compiler_and_leaves_compiling_on():
    program = (
        "import os, sys, k3train; from k3train.launch.agent.main import _preload\n"
        "_preload(k3train.load_config('tiny'))\n"
        "assert 'torch._inductor.compile_fx' not in sys.modules and 'TORCHDYNAMO_DISABLE' not in os.environ"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TORCHDYNAMO_DISABLE"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
