"""Uploads over links and stores that are slow, busy or failing."""

import os
import subprocess
import threading
import time
from collections import Counter
from functools import partial

import pytest
import torch.distributed as dist

import k3train
from k3train.checkpoint import save_policy, tier_state
from k3train.checkpoint.reader import find_damage
from k3train.checkpoint.store.catalog import choose
from k3train.rundir import RunDir
from k3train.storage import LocalPath
from tests.support.commands import K3, events, started, training
from tests.support.faults import ENDLESS
from tests.support.gateway import gateway_to, use_credentials_file, write_credentials
from tests.support.services import wait_for
from tests.support.training import adopt, quick, resume, saved_steps, start
from tests.support.written_runs import listening

SMALL = ["model.num_hidden_layers=1", "train.eval_sequences=0", "train.global_batch=4", "parallel.dp=4"]
SMALL += ["optim.schedule=constant", "optim.warmup_steps=0"]


def copying(hook, module):
    """Calls `hook` with the target before each shard is copied to the remote folder."""
    tier_state._FIRST_BACKOFF_SECONDS = 0.05
    save_policy._FINAL_RETRY_SECONDS = 1.0
    copy_from = LocalPath.copy_from

    def hooked(target, path, on_progress):
        hook(target, on_progress)
        copy_from(target, path, on_progress)

    LocalPath.copy_from = hooked


def note(log, *words):
    with open(log, "a") as stream:
        stream.write(" ".join(map(str, words)) + "\n")


def slowly(log, target, on_progress):
    note(log, 1)
    for _ in range(80):
        time.sleep(0.05)
        on_progress()
    note(log, -1)


def test_so_many_ranks_send_at_once_for_as_long_as_they_make_progress(text_data, tmp_path):
    limits = "checkpoint.remote_ranks=2", "checkpoint.remote_timeout_seconds=3", "train.steps=1"
    config = quick(tmp_path / "run", text_data, *SMALL, *limits, f"checkpoint.remote={tmp_path}/remote")
    assert start(config, prepare=partial(copying, partial(slowly, tmp_path / "log"))) == 0
    changes = [int(line) for line in (tmp_path / "log").read_text().split()]
    assert len(changes) == 8 and max(sum(changes[: end + 1]) for end in range(8)) == 2
    assert saved_steps(tmp_path / "remote") == [1] and events(tmp_path / "run", "upload_under_way")


def failing_at_the_last_shard(log, target, on_progress):
    if target.name == "rank-00003.safetensors":
        raise OSError("the link is down")
    note(log, target.parent.name, target.name)


def noting(log, target, on_progress):
    note(log, target.parent.name, target.name)


def test_a_begun_upload_is_finished_first_across_attempts_and_sends_no_shard_twice(text_data, tmp_path):
    run = tmp_path / "run"
    remote = tmp_path / "remote"
    log = tmp_path / "log"
    saving = "checkpoint.every_steps=1", "checkpoint.keep=1", "checkpoint.remote_ranks=1"
    config = quick(run, text_data, *SMALL, *saving, f"checkpoint.remote={remote}")
    broken = partial(copying, partial(failing_at_the_last_shard, log))
    start(config.replace(train={"steps": 1}), prepare=broken)
    resume(run, "train.steps=4", prepare=broken)
    assert saved_steps(run) == [1, 4] and saved_steps(remote) == []
    resume(run, "train.steps=4", prepare=partial(copying, partial(noting, log)))
    assert [event["step"] for event in events(run, "checkpoint", tier="remote")] == [1, 4]
    assert saved_steps(run) == saved_steps(remote) == [4] and find_damage(choose(str(remote), 4)) is None
    sent = Counter(log.read_text().splitlines())
    assert len(sent) == 8 and set(sent.values()) == {1}


def failing_on_one_rank(target, on_progress):
    if dist.get_rank() == 2:
        raise PermissionError("this node has no credentials")


def test_the_others_send_the_shard_of_a_rank_that_cannot(text_data, tmp_path):
    config = quick(tmp_path / "run", text_data, *SMALL, "train.steps=1", f"checkpoint.remote={tmp_path}/remote")
    start(config, prepare=partial(copying, failing_on_one_rank))
    (failure,) = events(tmp_path / "run", "checkpoint_failed")
    assert "rank 2" in failure["reason"] and find_damage(choose(str(tmp_path / "remote"), 1)) is None


def until_step_3_is_saved(run, target, on_progress):
    wait_for(lambda: events(run, "checkpoint", tier="shared", step=3) or on_progress(), "the last save")
    wait_for(lambda: not (run / "checkpoints/step-00000002").exists() or on_progress(), "the pruning after it")


def uploading_step_1_to_the_end(run, module):
    copying(partial(until_step_3_is_saved, run), module)
    step = module.forward_backward

    def forward_backward():
        if module.step == 1:
            wait_for((run / "checkpoints/step-00000001/uploading").exists, "the upload to begin")
        return step()

    module.forward_backward = forward_backward


def test_a_checkpoint_that_was_kept_for_its_upload_is_pruned_after_it(text_data, tmp_path):
    run = tmp_path / "run"
    saving = "checkpoint.every_steps=1", "checkpoint.keep=1", "train.steps=3", "parallel.dp=1"
    config = quick(run, text_data, *SMALL, *saving, f"checkpoint.remote={tmp_path}/remote")
    start(config, prepare=partial(uploading_step_1_to_the_end, run))
    assert len(events(run, "checkpoint", tier="remote")) == 2 and saved_steps(run) == [3]


def holding_the_last_shard(folder, target, on_progress):
    """The first try fails. The second ends only once the failure is forgotten."""
    if not (folder / "failed").exists():
        (folder / "failed").touch()
        raise RuntimeError("a blip")
    if dist.get_rank() == 3:  # Its turn is the last.
        wait_for(lambda: on_progress() or (folder / "forgotten").exists(), "the outage to end", seconds=30)


def watching_the_outage(folder, module):
    copying(partial(holding_the_last_shard, folder), module)
    forget_failures = tier_state.TierSaveState.forget_failures

    def noting_it(tier):
        if tier.error:
            (folder / "forgotten").touch()
        forget_failures(tier)

    tier_state.TierSaveState.forget_failures = noting_it


def test_an_outage_ends_with_the_first_shard_that_arrives_and_not_with_the_last(text_data, tmp_path):
    settings = "checkpoint.remote_ranks=1", "train.steps=1", f"checkpoint.remote={tmp_path}/remote"
    start(quick(tmp_path / "run", text_data, *SMALL, *settings), prepare=partial(watching_the_outage, tmp_path))
    assert len(events(tmp_path / "run", "checkpoint_failed")) == 1 and saved_steps(tmp_path / "remote") == [1]


def unreadable(module):
    read_into = LocalPath.read_into

    def failing(file, *arguments):
        if dist.get_rank() == 1 and "remote/checkpoints/step-00000002" in file.path:
            raise OSError("503 Slow Down")
        return read_into(file, *arguments)

    LocalPath.read_into = failing


def test_a_resume_tries_the_newest_remote_checkpoint_again_before_an_older_one(text_data, tmp_path):
    remote = tmp_path / "remote"
    new = tmp_path / "new"
    saving = "checkpoint.every_steps=1", "train.steps=2", "parallel.dp=2"
    start(quick(tmp_path / "run", text_data, *SMALL, *saving, f"checkpoint.remote={remote}"))
    with pytest.raises(AssertionError, match="Slow Down"):
        adopt(remote, new, "train.steps=3", prepare=unreadable)
    assert resume(new) == 0 and [event["step"] for event in events(new, "resume")] == [2]


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_a_checkpoint_arrives_over_a_link_that_needs_over_twice_the_timeout(
    cluster, s3, s3_server, text_data, tmp_path
):
    run = tmp_path / "run"
    endpoint = cluster.serve(s3_server.endpoint).replace("127.0.0.1", "storage")
    settings = (
        *SMALL,
        "train.steps=1",
        "model.vocab_size=16384",
        "checkpoint.remote_timeout_seconds=8",
        "checkpoint.remote_ranks=2",
    )
    command = cluster.on("node1", *K3, *training(run, text_data, *settings, f"checkpoint.remote={s3}"))
    with cluster.link_slowed("storage", "8mbit"):
        subprocess.run(command, env=os.environ | {"AWS_ENDPOINT_URL": endpoint}, check=True)
    (upload,) = events(run, "checkpoint", tier="remote")
    assert upload["seconds"] > 2 * 8 and not events(run, "checkpoint_failed") and find_damage(choose(s3, 1)) is None


@pytest.mark.xdist_group("s3")
@pytest.mark.slow
def test_expired_credentials_wake_someone_and_new_ones_need_no_restart(s3, s3_server, text_data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    file = tmp_path / "credentials"
    use_credentials_file(file, monkeypatch)
    settings = *ENDLESS, "parallel.dp=2", "checkpoint.every_steps=10", "alerts.storage_minutes=0.05"
    with gateway_to(s3_server) as gateway, listening() as webhook:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        monkeypatch.setenv("K3_WEBHOOK", webhook.url)
        key = write_credentials(file, 1)
        with started(*training(run, text_data, *settings, f"checkpoint.remote={s3}")) as launcher:
            threading.Thread(target=launcher.stdout.read, daemon=True).start()
            wait_for(lambda: events(run, "checkpoint", tier="remote"), "an upload")
            gateway.expired_keys.add(key)
            wait_for(lambda: webhook.texts, "the alert")
            write_credentials(file, 2)
            wait_for(lambda: len(webhook.texts) == 2, "the all-clear")
            now = k3train.Run(run).stop()
    assert "uploads to checkpoint.remote have failed for" in webhook.texts[0] and "work again" in webhook.texts[1]
    assert now["attempt"] == 1 and RunDir(run).metrics.entries()[-1]["step"] == now["remote_checkpoint_step"]
