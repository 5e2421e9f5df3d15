"""A step's gradient, against autograd on the report's formula, with one plain model and one rollout at a time."""

import itertools

import pytest
import torch

from k3train import load_model
from k3train.posttrain.rl import train_module
from tests.support.numerics import error
from tests.support.policies import new_rl_module, save_terse_model, talk, talking
from tests.support.ranks import assemble, on_ranks, snapshot

BOUNDS = (0.9, 1.1)
PENALTY = 0.3
TEMPERATURE = 0.8
BOUND = 0.2
SETTINGS = f"rl.ratio_bounds={list(BOUNDS)}", f"rl.log_ratio_penalty={PENALTY}", f"rl.temperature={TEMPERATURE}"


def _third_step(config):
    module = new_rl_module(config)
    seen = []
    pack = train_module.pack
    for _ in range(2):
        module.train_step()
    train_module.pack = lambda groups, *rest: seen.extend(groups.own) or pack(groups, *rest)
    line = module.forward_backward()
    model = module.model
    module.close()
    return line, seen, snapshot(model.weights | model.biases), snapshot(model.weights, model.gradients())


def _log_probs(model, rollout):
    ids = torch.tensor(rollout.tokens)
    made = torch.tensor(rollout.steps)[1:] > 0
    return (model(ids[None, :-1])[0] / TEMPERATURE).log_softmax(-1).gather(1, ids[1:, None])[made, 0]


def _check(config, terse, advantage):
    lines, rollouts, weights, gradients = zip(*on_ranks(config.parallel.dp or 1, _third_step, config), strict=True)
    model = load_model(terse)
    model.load_state_dict(assemble(weights))
    in_order = sorted(itertools.chain(*rollouts), key=lambda rollout: rollout.prompt_ref.serial)
    groups = [list(g) for _, g in itertools.groupby(in_order, lambda r: r.prompt_ref.serial)]
    gains = []
    ratios = []
    for group in groups:
        terms = []
        for rollout in group:
            now = _log_probs(model, rollout)
            ratios.append((now - torch.tensor(rollout.log_probs)[torch.tensor(rollout.steps) > 0]).exp())
            gain = ratios[-1].clamp(*BOUNDS) * advantage(rollout, group, now.detach())
            terms.append(gain - PENALTY * ratios[-1].log() ** 2)
        gains.append(torch.cat(terms).mean())
    (loss := -torch.stack(gains).mean()).backward()

    ratio = torch.cat(ratios)
    line = lines[0]
    assert {len(group) for group in groups} == {4}
    assert (ratio < BOUNDS[0]).any() and (ratio > BOUNDS[1]).any() and line["max_staleness"] > 0
    assert line["clipped"] == pytest.approx(float((ratio != ratio.clamp(*BOUNDS)).float().mean()))
    assert (line["tokens"], line["loss"]) == (len(ratio), pytest.approx(loss.item(), abs=1e-6))
    assert line["reward"] == pytest.approx(sum(rollout.score for rollout in in_order) / len(in_order))
    ours = assemble(gradients)
    theirs = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert {name: e for name, wanted in theirs.items() if not (e := error(ours[name], wanted)) < 1e-4} == {}


@pytest.mark.parametrize("layout", [(), ("parallel.dp=2", "parallel.ep=2", "parallel.sharding=zero3")])
def test_the_gradient_is_that_of_the_objective(tmp_path, terse, layout):
    config = talking(tmp_path / "run", terse, *SETTINGS, *layout)
    _check(config, terse, lambda rollout, group, _: rollout.score - sum(r.score for r in group) / len(group))


SHARDED = "parallel.dp=2", "parallel.ep=2", "distill.keep_on_host=true"


@pytest.mark.parametrize("more", [pytest.param((), marks=pytest.mark.slow), SHARDED])
def test_each_token_learns_from_the_teacher_of_its_domain_and_effort(tmp_path, terse, more):
    folders = [save_terse_model(tmp_path / name, seed=seed) for seed, name in enumerate("ab", 1)]
    folders.append(save_terse_model(tmp_path / "c", "model.num_hidden_layers=3", seed=3))
    kinds = "domain: one", "domain: two, effort: low", "domain: two, effort: max"
    tasks = f"[{', '.join(talk(kind) for kind in kinds)}]"
    teachers = "[{{path: {}}}, {{path: {}, domain: two}}, {{path: {}, domain: two, effort: low}}]".format(*folders)
    settings = (
        f"rl.tasks={tasks}",
        f"distill.teachers={teachers}",
        f"distill.max_advantage={BOUND}",
        "rl.prompts=9",
        "rl.pause_share=0.7",
        "rl.max_new_tokens=12",
    )
    models = dict(zip([None, "max", "low"], map(load_model, folders), strict=True))
    used = set()

    def advantage(rollout, _, student):
        used.add(rollout.prompt_ref.effort)
        return (_log_probs(models[rollout.prompt_ref.effort], rollout).detach() - student).clamp(-BOUND, BOUND)

    _check(talking(tmp_path / "run", terse, *SETTINGS, *settings, "data.seq_len=512", *more), terse, advantage)
    assert used == set(models)
