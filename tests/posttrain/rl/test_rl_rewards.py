from types import SimpleNamespace

import numpy as np
from numpy import nan

from k3train import load_config
from k3train.posttrain.rl.rewards import Judged, rewards_of
from k3train.posttrain.rl.syllabus import Draw


def test_rewards_mix_the_verifier_and_the_judge_and_then_meet_the_budget():
    tasks = "[{path: /a}, {path: /a, effort_budget: 1, judge_weight: 0.5}, {path: /a, judge_weight: 1}]"
    config = load_config("tiny-rl", [f"rl.tasks={tasks}", "rl.effort_budget=2"])
    harvest = SimpleNamespace(
        draws=[Draw(task, task, 0, None) for task in range(3)],
        done=np.array([[1, 1, 1, 0], [1, 1, 1, 1], [1, 1, 1, 1]], bool),
        score=np.array([[1, 1, 0.5, nan], [1, 1, 0, 1], [nan] * 4]),
        length=np.array([[20, 21, 5, 99], [10, 11, 5, 5], [99] * 4]),
        reference=np.array([[10] * 4, [10] * 4, [nan] * 4]),
    )
    rewards = rewards_of(harvest, config, Judged(np.array([[0] * 4, [0.5, 1, 1, nan], [nan, 1, 0, nan]])))
    np.testing.assert_array_equal(rewards.values, [[1, -1, 0.5, nan], [0.75, -1, 0.5, nan], [nan, 1, 0, nan]])
    np.testing.assert_allclose(rewards.advantages()[[0, 2]], [[5 / 6, -7 / 6, 1 / 3, nan], [nan, 0.5, -0.5, nan]])
