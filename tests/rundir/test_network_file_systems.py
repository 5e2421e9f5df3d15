"""Listings that are stale or fail, mounts that are lost, and clocks that differ."""

import errno
import shutil
import threading
import time
from dataclasses import asdict
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from k3train import load_config
from k3train.errors import K3Error
from k3train.launch.common.faults import FailureKind, Fault, Symptom, classify
from k3train.launch.supervisor import node_checks
from k3train.launch.supervisor.node_checks import NodeChecks
from k3train.launch.supervisor.node_pool import CheckResult
from k3train.rundir import RunDir, lease
from k3train.rundir.lease import Attempt, Lease, attempt_folder, confirm_lease, wait_until_free
from k3train.storage import LocalPath, locate
from tests.support.commands import events
from tests.support.training import quick, run_loop, saved_steps


def listing_badly(how, module):
    names = LocalPath.names

    def bad_names(folder):
        if folder.name not in ("attempts", "requests"):
            return names(folder)
        if how == "fails":
            raise OSError(errno.ESTALE, "Stale file handle")
        return names(folder)[:-1]

    LocalPath.names = bad_names


@pytest.mark.parametrize("how", ["fails", "is behind"])
def test_a_bad_listing_stops_no_step_and_no_save(how, text_data, tmp_path):
    config = quick(tmp_path, text_data, "train.steps=1", "checkpoint.every_steps=1")
    run_loop(config)
    assert run_loop(config.replace(train={"steps": 3}), prepare=partial(listing_badly, how)) == 0
    assert saved_steps(tmp_path) == [1, 2, 3] and not events(tmp_path, "checkpoint_failed")


def test_a_trainer_still_loses_a_folder_that_holds_a_new_run(tmp_path):
    old = RunDir(tmp_path / "run")
    old.create()
    attempt_folder(old, 3).mkdir(parents=True)
    confirm_lease(old, 3)
    shutil.rmtree(old.path)
    confirm_lease(old, 3)  # So far it may be a lost mount.
    RunDir(old.path).create()
    with pytest.raises(K3Error, match="another run now"):
        confirm_lease(old, 3)


def test_nothing_is_written_into_the_bare_folder_under_a_lost_mount(tmp_path):
    run = RunDir(tmp_path / "run")
    run.create()
    held = Lease(run, lambda _: True, None, 0)
    run.metrics.append({"attempt": 1, "step": 1, "loss": 1.0, "time": 1.0})
    run.path.rename(tmp_path / "mounted")
    run.path.mkdir()
    assert not run.metrics.append({"attempt": 1, "step": 2, "loss": 1.0, "time": 2.0})
    with pytest.raises(FileNotFoundError):
        held.renew("a fault")
    run.path.rmdir()
    (tmp_path / "mounted").rename(run.path)
    assert run.metrics.catch_up() and [line["step"] for line in run.metrics.entries()] == [1, 2]
    held.release("stopped", None)


def without_the_checkpoints(module):
    """On rank 1 alone."""
    is_file = LocalPath.is_file
    size = LocalPath.size

    def lost_size(file):
        if "/run/checkpoints/" in file.path:
            raise FileNotFoundError(file.path)
        return size(file)

    if dist.get_rank() == 1:
        LocalPath.is_file = lambda file: "/run/checkpoints/" not in file.path and is_file(file)
        LocalPath.size = lost_size


def test_a_node_that_does_not_see_a_checkpoint_does_not_get_it_set_aside(text_data, tmp_path):
    run = tmp_path / "run"
    config = quick(run, text_data, "train.steps=2", "parallel.dp=2", f"checkpoint.remote={tmp_path}/remote")
    run_loop(config)
    with pytest.raises(AssertionError, match="does not see the checkpoint"):
        run_loop(config.replace(train={"steps": 3}), prepare=without_the_checkpoints)
    assert saved_steps(run) == [2] and not events(run, "checkpoint_skipped")


class Nodes:
    """A fleet and its hosts, of which some nodes lack some paths."""

    private = True
    comes_back = False

    def __init__(self, unseen):
        self.names = list(unseen)
        self._unseen = unseen
        self.rejected = []

    def ready(self):
        return self.names

    def check(self, orders, give_up):
        return {
            name: CheckResult(True, [path for path in check.paths if path in self._unseen[name]])
            for name, check in orders.items()
        }

    def poll(self):
        self._unseen = {name: [] for name in self.names} if self.comes_back else self._unseen

    def reject(self, name, message):
        self.rejected.append(Fault(Symptom.UNFIT, message, name))

    def take_faults(self):
        return self.rejected


def judged(file, lacking, nodes, comes_back=False):
    fleet = Nodes({f"node{number}": [file] * (number < lacking) for number in range(nodes)})
    fleet.comes_back = comes_back
    config = load_config("tiny", ["data.sources=[/data]", "resilience.hang_timeout_seconds=0.01"])
    missed = Fault(Symptom.RAISED, "it is missing", "node0", 0, types=("InputError", "K3Error"), missing=file)
    with mock.patch.object(node_checks, "_RECHECK_SECONDS", 0.02):
        return [classify(fault) for fault in NodeChecks(config, fleet, fleet, print, lambda: False).after([missed])]


@pytest.mark.parametrize(
    ("lacking", "nodes", "kind"),
    [
        (0, 1, FailureKind.STORAGE),
        (1, 1, FailureKind.BAD_INPUT),
        (0, 4, FailureKind.STORAGE),
        (1, 2, FailureKind.NODE),
        (3, 4, FailureKind.BAD_INPUT),
    ],
)
def test_a_missing_shard_is_judged_by_how_many_nodes_miss_it(lacking, nodes, kind):
    assert judged("/data/part-0/tokens/c/0", lacking, nodes) == [kind]


def test_a_mount_that_comes_back_and_a_file_of_the_nodes_own_blame_no_node():
    assert judged("/data/part-0/tokens/c/0", 2, 4, comes_back=True) == [FailureKind.STORAGE]
    assert judged("/tmp/triton/kernel.cubin", 1, 4) == [FailureKind.BAD_INPUT]


def test_a_clock_that_is_ahead_does_not_take_a_live_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_WATCH_SECONDS", 1.0)
    run = RunDir(tmp_path)
    run.create()

    def beat():
        behind = time.time() - 300
        record = Attempt(1, behind, behind, host="elsewhere", pid=1, machine="another")
        locate(attempt_folder(run, 1) / "lease.json").write_json(asdict(record))

    beat()
    assert wait_until_free(run, lambda _: False) == 1
    threading.Timer(0.3, beat).start()
    with pytest.raises(ValueError, match="is in use"):
        wait_until_free(run, lambda _: False)


def test_the_folder_of_requests_is_there_before_the_first(tmp_path):
    RunDir(tmp_path).create()
    assert (tmp_path / "requests").is_dir()
