"""A checkpoint that cannot be deleted is reported, and never counts as freed."""

import contextlib
import shutil
import subprocess

import pytest

import k3train
from k3train.errors import K3Error
from tests.support.commands import events
from tests.support.services import unavailable
from tests.support.training import prune_to_one, quick, resume, saved_steps, start


@contextlib.contextmanager
def undeletable(checkpoint, everything):
    """Makes a file that not even root can delete. Its folder may be renamed meanwhile, within `everything`."""
    if not shutil.which("chattr") or subprocess.run(["chattr", "+i", checkpoint / "index.json"]).returncode:
        unavailable("this needs root, and a file system with immutable files")
    try:
        yield
    finally:
        subprocess.run(["chattr", "-R", "-i", everything], check=True)


def test_pruning_reports_what_it_leaves_in_each_tier_and_goes_on(text_data, tmp_path):
    run = tmp_path / "run"
    remote = tmp_path / "remote"
    settings = ["checkpoint.every_steps=1", "checkpoint.keep=9", f"checkpoint.remote={remote}", "train.steps=3"]
    assert start(quick(run, text_data, *settings)) == 0
    first = "checkpoints/step-00000001"
    with undeletable(run / first, run), undeletable(remote / first, remote):
        with pytest.raises(K3Error) as raised:
            prune_to_one(run)
        *failures, freed = str(raised.value).splitlines()
        assert freed == "Only these were freed: step 2 (shared), step 2 (remote)"
        assert len(failures) == 2 and all(
            "step-00000001" in line and "still takes its space" in line for line in failures
        )

        assert resume(run, "train.steps=6", "checkpoint.keep=1") == 0
        assert sorted(event["tier"] for event in events(run, "prune_failed")) == ["remote", "shared"]
        assert saved_steps(run) == saved_steps(remote) == [6]
        assert "prune_failed" in [finding["kind"] for finding in k3train.Run(run).status()["findings"]]
    prune_to_one(run)
    assert not list(tmp_path.glob("*/checkpoints/.trash-*"))
