"""No command gives its weights to a server that another run samples on. No server is ever called here."""

import shutil

import pytest

from k3train.config.loader import with_overrides
from k3train.config.sweep import read_sweep
from k3train.errors import InputError
from k3train.launch.branch.point import BranchPoint
from k3train.launch.branch.settings import branch_config, warn_of_settings
from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder
from k3train.workflows.borrowed_engines import _urls_of_live_run
from k3train.workflows.sweep.members import members_of
from k3train.workflows.sweep.runner import check_own_engines
from tests.support.policies import talking
from tests.support.training import run_loop
from tests.support.written_runs import FakeRun

ONE = "http://127.0.0.1:1"
OTHER = "http://127.0.0.1:2"


def test_a_sweep_s_runs_need_servers_of_their_own(tmp_path):
    def check(*words):
        check_own_engines(members_of(read_sweep("tiny-rl", words, None, str(tmp_path))))

    with pytest.raises(InputError, match=f"lr-1e-3 and lr-3e-3 would replace each other's weights on {ONE}"):
        check("optim.lr=1e-3,3e-3", f"rl.engine.urls=[{ONE}]")
    check(f"rl.engine.urls=[{ONE}],[{OTHER}]")
    check("optim.lr=1e-3,3e-3", "rl.engine.replicas=1")


@pytest.mark.slow
def test_a_running_run_keeps_the_servers_that_it_was_given_after_its_checkpoint(tmp_path, terse):
    config = talking(tmp_path / "parent", terse, "train.steps=1")
    assert run_loop(config) == 0
    run = RunDir(config.run.dir)
    run.save_config(with_overrides(config, [f"rl.engine.urls={ONE}"]))
    point = BranchPoint(config.run.dir, None, print)
    evaluation = talking(tmp_path / "evaluation", point.checkpoint.folder)

    def branch(url):
        return branch_config(point, [f"run.dir={tmp_path / 'new'}", "train.steps=2", f"rl.engine.urls={url}"])[1]

    warnings = []
    warn_of_settings(point, branch(ONE), warnings.append)
    assert any(f"takes the parent's engines, {ONE}" in warning for warning in warnings)
    assert not _urls_of_live_run(evaluation)

    running = FakeRun(tmp_path / "running", ago=0).start(ready=0).run
    shutil.copytree(attempt_folder(running, 1), attempt_folder(run, 1), dirs_exist_ok=True)
    with pytest.raises(InputError, match=f"the parent samples on {ONE}"):
        branch(ONE)
    assert branch(OTHER).rl.engine.urls == (OTHER,)
    assert _urls_of_live_run(evaluation) == {ONE}
