"""A parent that many tests branch from."""

import shutil

import pytest

from k3train import api
from tests.support.training import pass_for_the_original, quick, start

PHASES = "stages=[{steps: 5}, {steps: 3, seq_len: 16, global_batch: 4}]"


@pytest.fixture(scope="session")
def _trained_parent(tmp_path_factory, text_data):
    run = tmp_path_factory.mktemp("parent") / "run"
    assert start(quick(run, text_data, PHASES, "checkpoint.every_steps=2", "checkpoint.keep=9")) == 0
    return run


@pytest.fixture
def parent(_trained_parent, tmp_path):
    """A finished run of two phases, with checkpoints of steps 2, 4, 6 and 8."""
    run = shutil.copytree(_trained_parent, tmp_path / "parent")
    pass_for_the_original(run)
    return run


@pytest.fixture
def forked(monkeypatch):
    """Has a local start fork its ranks from a process that has torch loaded, which takes far less time."""

    def run_locally(config, intent, warn):
        assert start(config, intent) == 0
        return api.Trained(config, stopped=False, is_rank_zero=True)

    monkeypatch.setattr(api, "run_locally", run_locally)


@pytest.fixture
def unstarted(monkeypatch):
    """Has a local start only check the run."""
    from k3train.launch.validate import check_run

    monkeypatch.setattr(api, "run_locally", lambda config, intent, warn: check_run(config, intent))
