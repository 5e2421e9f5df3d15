"""A real run with a batch ramp and lengths in tokens."""

import pytest

from k3train import Run
from k3train.checkpoint.store.tiers import newest_run_state
from k3train.data.state import DataState
from k3train.oncall.inspect_batch import PastBatch
from k3train.rundir import RunDir
from tests.support.commands import exact
from tests.support.training import quick, resume, start

DATA = "builtin:python-stdlib"
# A sequence has 32 tokens, so the ramp has 6 steps and the run 8.
RAMP = ("train.global_batch=8", "train.batch_ramp_start=2", "train.batch_ramp_tokens=768", "train.tokens=1280")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("ramp") / "run"
    assert start(quick(run, DATA, *RAMP)) == 0
    return Run(run)


def test_each_step_has_its_batch_and_one_baseline_for_spikes(unbroken):
    assert [line["global_batch"] for line in unbroken.metrics()] == [2, 2, 4, 4, 6, 6, 8, 8]
    assert PastBatch(str(unbroken.dir), 5, None).summary["global_batch"] == 6
    history = DataState.from_json(newest_run_state(RunDir(unbroken.dir))["data"])
    assert (history.comparable_since(8), sum(history.tokens_read(8).values())) == (1, 1280)


def test_a_resume_in_mid_ramp_is_bit_for_bit(unbroken, tmp_path):
    assert start(quick(tmp_path / "run", DATA, *RAMP), stop_after=3) == 75
    assert resume(tmp_path / "run") == 0
    assert exact(Run(tmp_path / "run").metrics()) == exact(unbroken.metrics())


def test_a_run_that_changes_its_batch_ends_at_its_tokens(tmp_path):
    run = tmp_path / "run"
    assert start(quick(run, DATA, "train.tokens=512"), stop_after=2) == 75
    assert resume(run, "train.global_batch=4", stop_after=3) == 75
    # The first command, with the new batch, is the same experiment.
    assert start(quick(run, DATA, "train.tokens=512", "train.global_batch=4")) == 0
    state = newest_run_state(RunDir(run))
    assert (state["step"], sum(DataState.from_json(state["data"]).tokens_read(5).values())) == (5, 512)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.dp=2", "parallel.pp=2", "parallel.pp=2 parallel.schedule=overlapped"])
def test_the_layout_does_not_change_a_ramp(unbroken, layout, tmp_path):
    assert start(quick(tmp_path / "run", DATA, *RAMP, *layout.split())) == 0
    lines = Run(tmp_path / "run").metrics()
    assert [line["batch_hash"] for line in lines] == [line["batch_hash"] for line in unbroken.metrics()]
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in unbroken.metrics()], rel=1e-4)
