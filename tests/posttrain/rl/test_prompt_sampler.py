from collections import Counter

import pytest

from k3train import load_config
from k3train.posttrain.rl.packing import best_fit
from k3train.posttrain.rl.prompt_sampler import PromptRef, PromptSampler, TaskSplit


@pytest.mark.parametrize(("size", "holdout"), [(1, 0.5), (7, 0), (10, 0.5), (99, 0.01), (1000, 0.1), (1234, 0.037)])
def test_each_problem_is_either_trained_on_or_held_out(size, holdout):
    split = TaskSplit(size, holdout)
    held = [split.for_validation(index) for index in range(split.held_out)]
    assert sorted(held + [split.for_training(index) for index in range(split.training)]) == list(range(size))
    assert len(held) == int(size * holdout)
    assert held == [TaskSplit(10**12, holdout).for_validation(index) for index in range(len(held))]


def test_what_is_held_out_follows_no_period_of_the_file():
    assert {TaskSplit(1000, 0.1).for_validation(index) % 10 for index in range(100)} == set(range(10))


def test_tasks_take_turns_by_weight_and_go_through_their_problems_in_epochs():
    tasks = "[{path: /a, weight: 3, effort: [low, max]}, {path: /b}, {path: /c, weight: 0}]"
    sampler = PromptSampler(load_config("tiny-rl", [f"rl.tasks={tasks}"]), [100, 10**9, 50])
    prompt_refs = [sampler.next() for _ in range(240)]
    held = sampler.validation(30)
    assert Counter(prompt_ref.task for prompt_ref in prompt_refs) == {0: 180, 1: 60}
    assert Counter(prompt_ref.task for prompt_ref in held) == {0: 10, 1: 10, 2: 10}
    first = [prompt_ref.problem for prompt_ref in prompt_refs if prompt_ref.task == 0]
    assert first[:90] != first[90:] and len(set(first[:90])) == 90 and set(first[:90]) == set(first[90:])
    assert not {prompt_ref[1:3] for prompt_ref in prompt_refs} & {prompt_ref[1:3] for prompt_ref in held}
    assert {(prompt_ref.task, prompt_ref.effort) for prompt_ref in prompt_refs} == {(0, "low"), (0, "max"), (1, None)}


def test_a_prompt_that_begins_anew_keeps_its_task_while_that_is_trained_on():
    tasks = "[{path: /a, weight: 0}, {path: /a, effort: low}, {path: /a, effort: max}, {path: /b, weight: 0}]"
    sampler = PromptSampler(load_config("tiny-rl", [f"rl.tasks={tasks}"]), [9] * 4)
    prompt_refs = [PromptRef(7, task, 5, "low") for task in range(4)]
    assert [sampler.could_draw(prompt_ref) for prompt_ref in prompt_refs] == [False, True, False, False]
    anew = [sampler.remap(prompt_ref, sampler.identities[prompt_ref.task]) for prompt_ref in prompt_refs]
    assert anew == [(7, 1, 5, "low"), (7, 1, 5, "low"), (7, 2, 5, "max"), None]


def test_packing_fills_rows_without_overlap():
    lengths = [1 + index * 37 % 100 for index in range(500)]
    places = best_fit(lengths, 128)
    cells = [(row, column + at) for (row, column), n in zip(places, lengths, strict=True) for at in range(n)]
    assert len(set(cells)) == sum(lengths) > 0.97 * 128 * (max(places)[0] + 1)
    assert max(column for _, column in cells) < 128
