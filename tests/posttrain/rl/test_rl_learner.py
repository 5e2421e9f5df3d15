"""One rank's learner, outside the loop."""

import numpy as np
import pytest

from k3train.posttrain.rl import learner as learning
from tests.support.policies import new_learner, talking
from tests.support.ranks import on_ranks


def _first_step(config):
    learner, allowed, packs, pack = new_learner(config), {}, [], learning.pack
    learner._link.expect = lambda _, activity, seconds: allowed.setdefault(activity, seconds)
    learning.pack = lambda *arguments: packs.append(pack(*arguments)) or packs[0]
    learner.compute_gradients()
    learner.close()
    return allowed, packs[0].batch


@pytest.fixture(scope="module")
def first_step(tmp_path_factory, terse):
    limits = "resilience.hang_timeout_seconds=5", "resilience.start_timeout_seconds=5", "rl.patience_seconds=60"
    return on_ranks(1, _first_step, talking(tmp_path_factory.mktemp("step") / "run", terse, *limits))[0]


def test_waiting_for_another_ranks_environment_is_no_hang(first_step):
    assert first_step[0] == {"the rollouts of step 1": 65, "the update of step 1": 5}


def test_padding_has_nothing_that_the_rollouts_lack(first_step):
    batch = first_step[1]
    edges = np.flatnonzero(batch.starts)[1:]
    documents = list(zip(np.split(batch.ids.ravel(), edges), np.split(batch.targets.ravel(), edges), strict=True))
    real, padding = ([ids.tobytes() for ids, y in documents if (y >= 0).any() == wanted] for wanted in (True, False))
    assert batch.starts[:, 0].all() and padding
    assert all(any(ids.startswith(pad) for ids in real) for pad in padding)
