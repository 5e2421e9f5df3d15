"""Tests one rank's `RLTrainModule`, without a `Trainer`."""

import numpy as np
import pytest
import torch

from k3train.parallel.fsdp import parameter_groups
from k3train.posttrain.rl import train_module
from tests.support.policies import new_rl_module, talking
from tests.support.ranks import on_ranks


def _first_step(config):
    module = new_rl_module(config)
    allowed = {}
    packs = []
    pack = train_module.pack
    module._reporter.set_deadline = lambda _, activity, seconds: allowed.setdefault(activity, seconds)
    train_module.pack = lambda *arguments: packs.append(pack(*arguments)) or packs[0]
    module.forward_backward()
    module.close()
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


def _left_by_sampling(config):
    module = new_rl_module(config)
    module.train_step()
    module.validation(lambda: None)
    (stage,) = module.model._stages.values()
    groups = parameter_groups(stage.module.model.lm_head)
    with module.model.inferring() as call:
        for _ in range(3):
            call(lambda model: (model.lm_head(torch.ones(1, config.model.hidden_size)),))
        noted = len(groups[0]._post_forward_indices), len(groups[0].comm_ctx.post_forward_order)
    module.close()
    return noted, len(module.model.gradients())


def test_sampling_holds_no_gradient_and_fsdp_notes_only_its_last_pass(tmp_path, terse):
    config = talking(tmp_path / "run", terse, "rl.max_new_tokens=3", "train.eval_sequences=2")
    assert on_ranks(1, _left_by_sampling, config) == [((1, 1), 0)]
