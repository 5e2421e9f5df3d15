from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy import nan

from k3train import load_config
from k3train.errors import InputError
from k3train.launch.validate import check_run
from k3train.parallel.mesh import Mesh
from k3train.posttrain.judge.tournament import Judge
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.reference_lengths import ReferenceLengths, write_lengths
from k3train.posttrain.rl.rewards import JudgeScores, judge_groups, rewards_of
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.rundir.events import Answered, Progressed
from k3train.storage import locate
from k3train.workflows.rollout_stats import RolloutStats
from tests.support.ranks import on_ranks
from tests.support.services import free_ports


def test_rewards_mix_the_verifier_and_the_judge_and_then_meet_the_budget():
    tasks = "[{path: /a}, {path: /a, effort_budget: 1, judge_weight: 0.5}, {path: /a, judge_weight: 1}]"
    config = load_config("tiny-rl", [f"rl.tasks={tasks}", "rl.effort_budget=2"])
    groups = SimpleNamespace(
        prompt_refs=[PromptRef(task, task, 0, None) for task in range(3)],
        done=np.array([[1, 1, 1, 0], [1, 1, 1, 1], [1, 1, 1, 1]], bool),
        score=np.array([[1, 1, 0.5, nan], [1, 1, 0, 1], [nan] * 4]),
        length=np.array([[20, 21, 5, 99], [10, 11, 5, 5], [99] * 4]),
        reference=np.array([[10] * 4, [10] * 4, [nan] * 4]),
    )
    rewards = rewards_of(groups, config, JudgeScores(np.array([[0] * 4, [0.5, 1, 1, nan], [nan, 1, 0, nan]])))
    np.testing.assert_array_equal(rewards.values, [[1, -1, 0.5, nan], [0.75, -1, 0.5, nan], [nan, 1, 0, nan]])
    known = rewards.known
    np.testing.assert_array_equal(sum(rewards.terms.values())[known], rewards.values[known])
    by_term = {name: values[1, :3].tolist() for name, values in rewards.terms.items()}
    assert by_term == {"verifier": [0.5, 0.5, 0], "judge": [0.25, 0.5, 0.5], "budget": [0, -2, 0]}
    np.testing.assert_allclose(rewards.advantages()[[0, 2]], [[5 / 6, -7 / 6, 1 / 3, nan], [nan, 0.5, -0.5, nan]])


def _judged_lengths(config):
    """Two answers that think alike, of which one is wordy."""
    mesh = Mesh(config.parallel, torch.device("cpu"))
    prompt_ref = PromptRef(0, 0, 0, "low")
    same = {"id": "a", "counts_thinking": True, "thought": 5, "reference_length": 6}
    own = [
        Rollout(prompt_ref, answer, RolloutPhase.DONE, generated=size, **same) for answer, size in enumerate((20, 90))
    ]
    references = ReferenceLengths(config)
    with closing(Judge(config.judge)) as judge:
        groups = FinishedGroups(mesh, [prompt_ref], 2, own, references.of)
        judged = judge_groups(groups, config, mesh, judge, references, lambda: None)
    return judged.scores.tolist(), groups.reference.tolist()


def test_the_judges_length_rule_counts_the_reply_too(tmp_path):
    """The rule decides without a request, so nothing listens at the judge's address."""
    task = "rl.tasks=[{path: builtin:riddles, effort: low, judge_weight: 1}]"
    settings = [task, "judge.length_limit=2", "judge.model=m", "data.seq_len=512"]
    settings += [f"judge.url=http://127.0.0.1:{free_ports(0)}/v1"]
    config = load_config("tiny-rl", [*settings, f"rl.reference_lengths={tmp_path}/l.json", f"run.dir={tmp_path}/run"])
    write_lengths(locate(tmp_path / "l.json"), "sft", {("general", True): {"a": 5}})
    with pytest.raises(InputError, match=r"judge.length_limit to multiply: .* has none of generated tokens"):
        check_run(config)

    row = {"task": 0, "id": "a", "length": 5, "counts_thinking": True, "generated": 30, "truncated": False}
    answers = RolloutStats(config)
    answers.add_event(Answered(rows=[row | {"score": None, "fault": None}]))
    answers.add_event(Progressed(done=1, problems=1))
    write_lengths(locate(tmp_path / "l.json"), "sft", {kind: {"a": x["a"][0]} for kind, x in answers.lengths.items()})
    assert on_ranks(1, _judged_lengths, config) == [([[1, 0]], [[5, 5]])]
