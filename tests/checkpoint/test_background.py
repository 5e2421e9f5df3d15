"""Saves beside the steps: what a slow, full or stuck disk can and cannot do to a run."""

import contextlib
import errno
import os
import shutil
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest

import k3train
from k3train.checkpoint import save_policy, tier_state
from k3train.checkpoint.reader import find_damage
from k3train.checkpoint.store import retention
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.checkpoint.store.tiers import committed
from k3train.rundir import RunDir
from k3train.rundir.events import Evaluated
from k3train.storage import LocalPath
from tests.support.commands import events, k3, k3_json, refusal
from tests.support.services import small_disk, wait_for
from tests.support.training import differing, quick, run_loop, saved_tensors

TWO = ["parallel.dp=2", "optim.schedule=constant", "optim.warmup_steps=0"]


def steps(run):
    return [checkpoint.step for checkpoint in committed(RunDir(run))]


def before_each_step(module, call):
    step = module.forward_backward

    def forward_backward():
        call(module.step + 1)
        return step()

    module.forward_backward = forward_backward


def hold_shards(module, gate):
    """Calls `gate` before each shard file is written."""
    create = LocalPath.create

    def gated(self):
        if self.name.startswith("rank-"):
            gate(self)
        return create(self)

    LocalPath.create = gated


def block_the_writer_until_step_6(module):
    save_policy.WAIT_SECONDS = 0.1
    opened = threading.Event()
    hold_shards(module, lambda _: opened.wait())

    def open_at_step_6(step):
        if step == 6:
            opened.set()

    before_each_step(module, open_at_step_6)


def test_a_blocked_writer_holds_up_no_step_and_saves_the_values_of_its_own(text_data, tmp_path):
    config = quick(tmp_path / "a", text_data, *TWO, "train.steps=6", "checkpoint.every_steps=2")
    assert run_loop(config, prepare=block_the_writer_until_step_6) == 0
    assert steps(tmp_path / "a") == [2, 6] and events(tmp_path / "a", "checkpoint_put_off")[0]["step"] == 4
    shutil.rmtree(tmp_path / "a/checkpoints/step-00000006")
    run_loop(quick(tmp_path / "b", text_data, *TWO, "train.steps=2"))
    assert differing(saved_tensors(tmp_path / "a"), saved_tensors(tmp_path / "b")) == []


def slow_storage_under_watch(module):
    """After every rename in the run, something can be loaded, once anything could."""
    run = RunDir(module.config.run.dir)
    rename = os.rename
    save_policy.WAIT_SECONDS = 0
    hold_shards(module, lambda _: time.sleep(0.2 * module.mesh.world.rank))

    def watched(*paths):
        rename(*paths)
        if "checkpoints" in str(paths[0]):
            whole = any(find_damage(checkpoint) is None for checkpoint in committed(run))
            run.record(1, Evaluated(result={"whole": whole}))

    os.rename = watched


def test_with_keep_1_and_slow_storage_a_good_checkpoint_exists_at_every_moment(text_data, tmp_path):
    config = quick(tmp_path, text_data, *TWO, "train.steps=25", "checkpoint.every_steps=1", "checkpoint.keep=1")
    assert run_loop(config, prepare=slow_storage_under_watch) == 0
    looks = [event["result"]["whole"] for event in events(tmp_path, "result")]
    assert len(looks) > 2 and all(looks)
    assert steps(tmp_path) == [25]


def block_deletes(module):
    save_policy._FINAL_PRUNING_SECONDS = 0.1
    retention.shutil = SimpleNamespace(rmtree=lambda *_, **__: threading.Event().wait())


def test_a_blocked_delete_delays_no_step_and_no_save(text_data, tmp_path):
    config = quick(tmp_path, text_data, *TWO, "train.steps=6", "checkpoint.every_steps=1", "checkpoint.keep=1")
    assert run_loop(config, prepare=block_deletes) == 0
    assert [event["step"] for event in events(tmp_path, "checkpoint")] == [1, 2, 3, 4, 5, 6]
    assert list(tmp_path.glob("checkpoints/.trash-*")) and steps(tmp_path)[-1] == 6


def fill_the_disk(first, last, module):
    tier_state._FIRST_BACKOFF_SECONDS = 0
    ballast = f"{module.config.run.dir}/ballast"

    def fill_or_free(step):
        if step == first:
            wait_for(lambda: events(module.config.run.dir, "checkpoint"), "the first save")
            with contextlib.suppress(OSError), open(ballast, "wb", buffering=0) as stream:
                while True:
                    stream.write(bytes(1 << 16))
        elif step == last:
            os.remove(ballast)

    if module.mesh.world.rank == 0:
        before_each_step(module, fill_or_free)


def test_a_disk_that_is_full_for_a_while_loses_no_line_and_a_full_one_stops_the_run(text_data, tmp_path):
    with small_disk(tmp_path / "run", 16):
        config = quick(tmp_path / "run", text_data, *TWO, "train.steps=30", "checkpoint.every_steps=5")
        assert run_loop(config, prepare=partial(fill_the_disk, 7, 27)) == 0
        failed = events(tmp_path / "run", "checkpoint_failed")
        assert failed[0]["step"] == 10 and "No space left" in failed[0]["reason"] and "rank 0 on" in failed[0]["reason"]
        assert [line["step"] for line in RunDir(tmp_path / "run").metrics.entries()] == list(range(1, 31))
        # The save that is under way as the disk is freed may or may not be in time.
        assert [step for step in steps(tmp_path / "run") if not 26 <= step < 30] == [5, 30]

        config = load_run_config(RunDir(tmp_path / "run"), ["train.steps=10000", "checkpoint.outage_minutes=0.01"])
        ending = run_loop(config, prepare=partial(fill_the_disk, 33, None))
        assert "checkpoint.outage_minutes=0.01" in ending and "No space left" in ending
        assert find_damage(committed(RunDir(tmp_path / "run"))[-1]) is None


def test_retention_keeps_the_last_every_nth_and_the_pinned(text_data, tmp_path):
    settings = ["train.steps=14", "checkpoint.every_steps=1", "checkpoint.keep=2", "checkpoint.keep_every_steps=5"]
    run_loop(quick(tmp_path, text_data, *settings), stop_after=3)
    assert "pinned step 3" in k3("checkpoint", "pin", tmp_path).stdout and k3("checkpoint", "pin", tmp_path, 2)
    assert "only of 2, 3" in refusal("checkpoint", "pin", tmp_path, "--step", 1)
    run_loop(quick(tmp_path, text_data, *settings))
    rows = k3_json("checkpoint", "list", tmp_path)
    assert [(row["step"], row["pinned"]) for row in rows] == [(2, 1), (3, 1), (5, 0), (10, 0), (13, 0), (14, 0)]

    k3("checkpoint", "pin", tmp_path, 2, "--remove")
    (tmp_path / "checkpoints/step-00000015").mkdir()  # A save under way.
    os.truncate(tmp_path / "checkpoints/step-00000014/rank-00000.safetensors", 9)
    assert "would remove step 2" in k3("checkpoint", "prune", tmp_path, "--dry-run").stdout
    assert k3_json("checkpoint", "prune", tmp_path, "--keep", 1) == [{"step": 2, "tier": "shared"}]
    assert steps(tmp_path) == [3, 5, 10, 13, 14] and (tmp_path / "checkpoints/step-00000015").exists()
    assert k3train.Run(tmp_path).status()["checkpoint_step"] == 14


def test_a_milestone_whose_save_came_late_is_kept():
    assert retention.milestones([4, 11, 13, 20, 45], 10) == {11, 20, 45}


def failing(call, name, module):
    """A file system that gives EIO when `call` is asked about a file of that name in step 4."""
    owner = os if call == "stat" else LocalPath
    real = getattr(owner, call)

    def fail(path, *arguments, **keywords):
        if str(path).endswith(f"step-00000004/{name}"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **keywords)

    setattr(owner, call, fail)


def test_a_failing_file_system_is_not_taken_for_a_missing_or_damaged_checkpoint(text_data, tmp_path):
    config = quick(tmp_path, text_data, "train.steps=4", "checkpoint.every_steps=2")
    run_loop(config)
    unreadable = partial(failing, "read_into", "rank-00000.safetensors")
    for fault in (partial(failing, "stat", "manifest.json"), *[unreadable] * 3):
        with pytest.raises(AssertionError, match="Input/output error"):
            run_loop(config, prepare=fault)
        assert steps(tmp_path) == [2, 4]
    assert run_loop(config, prepare=unreadable) == 0 and events(tmp_path, "resume")[0]["step"] == 2
