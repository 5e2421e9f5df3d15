import collections
import os

import pytest

from k3train.rundir import RunDir
from tests.soak.tormentor import Tormentor
from tests.support.commands import events, k3, k3_json, training
from tests.support.faults import ENDLESS, assert_as_if_unbroken
from tests.support.services import small_disk

SETTINGS = [*ENDLESS, "parallel.pp=2", "parallel.tp=2", "parallel.ep=2", "checkpoint.every_steps=2"]
BOUNDS = ["resilience.hang_timeout_seconds=6", "resilience.max_restarts_without_progress=8"]


def soak(folder, data, s3, s3_server, layout, seed, faults, names=None):
    run, local, settings = folder / "disk/run", folder / "local", [*SETTINGS, *layout]
    tiers = [f"checkpoint.local_dir={local}", "checkpoint.local_every_steps=1", f"checkpoint.remote={s3}"]
    command = training(run, data, *settings, *BOUNDS, *tiers, "checkpoint.remote_timeout_seconds=5")
    with (
        small_disk(folder / "disk", 512) as full,
        Tormentor(command, run, local, s3, full, s3_server, seed) as tormentor,
    ):
        tormentor.torment(faults, names)
        k3("stop", run)
        assert tormentor.launcher.wait(120) == 75 and tormentor.left_behind() == []
        k3("resume", run, f"train.steps={k3_json('status', run)['step'] + 2}")
        assert_as_if_unbroken(run, data, *settings)
        assert k3_json("checkpoint", "list", run)[-1]["tiers"][-2:] == ["shared", "remote"]
        lines, resumes = RunDir(run).metrics.entries(), events(run, "resume")
        print(f"{faults} faults: {dict(tormentor.done)}")
        steps = lines[-1]["step"]
        print(f"{len(events(run, 'start'))} attempts, {steps} steps, {len(lines) - steps} replayed")
        print(f"resumed from {dict(collections.Counter(event['tier'] for event in resumes))}")
        print(f"skipped {len(events(run, 'checkpoint_skipped'))} checkpoints")


@pytest.mark.xdist_group("s3")
@pytest.mark.slow
def test_short(tmp_path, text_data, s3, s3_server):
    names = ["kill_in_a_save", "truncate_shards", "kill_in_a_restart", "fill_the_disk", "freeze_in_a_load", "stall_s3"]
    soak(tmp_path, text_data, s3, s3_server, [], 1, len(names), names)


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_long(tmp_path, text_data, s3, s3_server):
    seed, faults = int(os.environ.get("SOAK_SEED", 1)), int(os.environ.get("SOAK_FAULTS", 200))
    soak(tmp_path, text_data, s3, s3_server, ["parallel.dp=2"], seed, faults)
