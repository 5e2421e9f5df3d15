"""The gradient on fixed rollouts in each layout, against autograd with one plain model and one rollout at a time.

The rollouts have images, and experts that no router would choose. They need no engine.
"""

import functools
from unittest import mock

import numpy as np
import pytest
import torch

from k3train import load_config, load_model, save_model
from k3train.config.parallel_checks import check_layout, world_size
from k3train.data.dataset import MediaItem
from k3train.model.moe import Router
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.rl import exchange
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.holders import is_holder
from k3train.posttrain.rl.log_probs import sequence_log_probs
from k3train.posttrain.rl.objective import PolicyObjective
from k3train.posttrain.rl.packing import hash_terms, pack
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rewards import JudgeScores, rewards_of
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.posttrain.rl.teachers import Teachers
from k3train.posttrain.rl.update_metrics import update_metrics
from tests.support.layouts import beyond
from tests.support.numerics import new_model
from tests.support.ranks import assemble, on_ranks, snapshot

ANSWERS = 3
PROMPTS_BY_STEP = {1: 1, 2: 4}  # So that one step has fewer micro-batches than stages, and one has unequal rounds.
BOUNDS = (0.5, 2.0)
PENALTY = 0.3
TEMPERATURE = 0.8
MAX_ADVANTAGE = 0.5
TEXTS = [list(range(40, 40 + length)) for length in (2, 17, 31)]


def _saved_model(folder, layers, seed):
    sizes = f"model.num_hidden_layers={layers}", "model.attn_res_block_size=2", "model.vision.num_hidden_layers=1"
    save_model(new_model("model.preset=tiny-vision", *sizes, "model.initializer_range=0.1", seed=seed), folder)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The student, and its teachers. One of those has too few layers for the student's virtual stages."""
    root = tmp_path_factory.mktemp("models")
    return tuple(_saved_model(root / str(seed), layers, seed) for seed, layers in enumerate((4, 4, 2)))


def _rollouts(model, prompts):
    """Returns rollouts of two turns. Some have images, and some have experts for only some tokens, or for none."""
    random = np.random.default_rng(prompts)
    rollouts = []
    for serial, answer in np.ndindex(prompts, ANSWERS):
        rollout = Rollout(PromptRef(serial, 0, serial, None), answer)
        rollout.append_context(random.integers(0, 200, 3).tolist())
        for grid in [(1, 2, 4), (1, 4, 2)][: (serial + answer) % 3]:
            item = MediaItem(grid, random.integers(0, 256, (8, 3, 14, 14), np.uint8))
            rollout.images = [*rollout.images, (len(rollout.tokens), item)]
            rollout.append_context([model.media_placeholder_token_id] * item.tokens + [7])
        for _ in range(2):
            rollout.append_context([8])
            for token in random.integers(0, 200, random.integers(2, 10)).tolist():
                rollout.append_generated(token, random.normal(-6, 0.5), 1)
        positions = [len(rollout.tokens) - 1, 5, len(rollout.tokens) - 1, 0][len(rollouts) % 4]
        if positions:
            order = random.random((positions, model.num_hidden_layers, model.num_experts)).argsort()
            rollout.append_experts(order[..., : model.num_experts_per_token])
        rollout.phase = RolloutPhase.DONE
        rollout.score = random.random()
        rollouts.append(rollout)
    return rollouts


def _groups(config, mesh, prompts):
    rollouts = _rollouts(config.model, prompts)
    own = rollouts[mesh.dp.rank :: mesh.dp.size] if is_holder(mesh) else []
    groups = FinishedGroups(mesh, [each.prompt_ref for each in rollouts[::ANSWERS]], ANSWERS, own, lambda _: None)
    return groups, rewards_of(groups, config, JudgeScores(np.zeros(groups.done.shape)))


def _steps(config):
    exchange._PIECE_BYTES = 1000
    mesh = Mesh(config.parallel, torch.device("cpu"))
    model = ParallelModel(config, mesh)
    fill_first_weights(model)
    teachers = Teachers(config, mesh, lambda _: None) if config.distill.teachers else None
    results = []
    for step, prompts in PROMPTS_BY_STEP.items():
        groups, rewards = _groups(config, mesh, prompts)
        parts = [serial % 2 if teachers else 0 for serial in range(prompts)]
        packed = pack(groups, rewards, parts, config, mesh, step)
        objective = PolicyObjective(config, packed, teachers.log_probs(packed) if teachers else None, mesh.device)
        sums = model.forward_backward(packed.batch, packed.micro_batch, objective)
        metrics = update_metrics(config, mesh, hash_terms(groups, rewards), packed, objective, sums, 0)
        results.append((metrics, snapshot(model.weights, model.gradients())))
    return results, sequence_log_probs(model, TEXTS, TEMPERATURE)


def _log_probs(model, tokens, images=()):
    ids = torch.tensor(tokens)
    media = {}
    if images:
        patches = np.concatenate([item.patches for _, item in images])
        media = {"pixel_values": torch.tensor(patches) / 127.5 - 1, "grid_thws": [item.grid for _, item in images]}
    return (model(ids[None, :-1], **media)[0] / TEMPERATURE).log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def _replaying(model, rollout, mismatches):
    """Returns a context in which the model's routers choose the rollout's experts. It lists which they would not."""
    layers = {router: int(name.split(".")[1]) for name, router in model.named_modules() if isinstance(router, Router)}
    choose = Router.choose

    def replay(router, scores):
        ids = choose(router, scores)
        for position in range(rollout.positions_with_experts):
            experts = rollout.experts[position, layers[router]].tolist()
            mismatches.extend(expert not in ids[position] for expert in experts)
            ids[position] = torch.tensor(experts)
        return ids

    return mock.patch.object(Router, "choose", replay)


@functools.cache
def _expected(student, teachers, prompts):
    model = load_model(student)
    teachers = [load_model(folder) for folder in teachers]
    rollouts = _rollouts(model.config, prompts)
    mismatches = []
    gains = []
    for serial in range(prompts):
        group = rollouts[serial * ANSWERS : (serial + 1) * ANSWERS]
        terms = []
        for rollout in group:
            with _replaying(model, rollout, mismatches):
                now = _log_probs(model, rollout.tokens, rollout.images)
            advantage = rollout.score - np.mean([each.score for each in group])
            if teachers:
                lead = _log_probs(teachers[serial % 2], rollout.tokens, rollout.images) - now
                advantage = lead.detach().clamp(-MAX_ADVANTAGE, MAX_ADVANTAGE)
            log_ratio = now - torch.tensor(rollout.log_probs[1:])
            gain = log_ratio.exp().clamp(*BOUNDS) * advantage - PENALTY * log_ratio**2
            terms.append(gain[torch.tensor(rollout.steps[1:]) > 0])
        gains.append(torch.cat(terms).mean())
    (loss := -torch.stack(gains).mean()).backward()
    metrics = {
        "loss": loss.item(),
        "tokens": sum(each.generated for each in rollouts),
        "entropy": -sum(sum(each.log_probs) for each in rollouts) / sum(each.generated for each in rollouts),
        "expert_mismatch": np.mean(mismatches),
        "replayed_tokens": sum(r.positions_with_experts for r in rollouts) / sum(len(r.tokens) - 1 for r in rollouts),
    }
    trained = {name: p for name, p in model.named_parameters() if not name.startswith("vision.")}
    return metrics, {name: p.grad for name, p in trained.items() if p.grad is not None}


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "activations", "distills"),
    [
        ("tp=2 pp=2 virtual_stages=2", "recompute", True),
        _slow("", "keep", False),
        _slow("dp=2 cp=2 ep=4 balanced_experts=true", "keep", True),
        _slow("pp=2 stage_layers=[1,3] schedule=zero_bubble dp=2 sharding=zero3", "keep", True),
        _slow("pp=2 tp=2 cp=2 ep=2 schedule=overlapped", "recompute", False),
        _slow("pp=4", "keep", False),
    ],
)
def test_the_layout_does_not_change_the_gradient(tmp_path, models, layout, activations, distills):
    teachers = models[1:] if distills else ()
    settings = [f"run.dir={tmp_path}", f"model.pretrained={models[0]}", "data.seq_len=32", "train.micro_batch=2"]
    settings += ["rl.engine.urls=http://127.0.0.1:1", "rl.engine.replay_experts=true", f"rl.answers={ANSWERS}"]
    settings += [f"rl.log_ratio_penalty={PENALTY}", f"rl.temperature={TEMPERATURE}", "rl.prompts=7"]
    settings += [f"memory.activations={activations}", *(f"parallel.{each}" for each in layout.split())]
    if teachers:
        settings += ["distill.teachers=[{{path: {}}}, {{path: {}, domain: other}}]".format(*teachers)]
        settings += [f"distill.max_advantage={MAX_ADVANTAGE}"]
    config = load_config("tiny-rl", [*settings, "model.num_hidden_layers=4", "model.attn_res_block_size=2"])
    check_layout(config)
    by_rank, log_probs = zip(*on_ranks(world_size(config), _steps, config), strict=True)

    for prompts, results in zip(PROMPTS_BY_STEP.values(), zip(*by_rank, strict=True), strict=True):
        metrics, gradients = zip(*results, strict=True)
        expected_metrics, expected_gradients = _expected(models[0], teachers, prompts)
        assert all(each == metrics[0] for each in metrics)
        assert {name: metrics[0][name] for name in expected_metrics} == pytest.approx(expected_metrics, abs=1e-5)
        found = assemble(gradients)
        assert beyond({name: found[name] for name in expected_gradients}, expected_gradients, 1e-4) == {}
    model = load_model(models[0])
    expected = torch.cat([_log_probs(model, text) for text in TEXTS]).tolist()
    assert all(np.concatenate(each).tolist() == pytest.approx(expected, abs=1e-4) for each in log_probs)


def _documents(config):
    """Returns each packed document's tokens with their experts in layer 1, and whether it has a target."""
    mesh = Mesh(config.parallel, torch.device("cpu"))
    packed = pack(*_groups(config, mesh, 2), [0, 0], config, mesh, 1)
    batch = packed.batch
    unreplayed = torch.full((batch.ids.size, config.model.num_experts_per_token), -7)
    tokens = np.column_stack([batch.ids.ravel(), packed.replay.overrides(0)[1](unreplayed)])
    edges = np.flatnonzero(batch.starts)[1:]
    pairs = zip(np.split(tokens, edges), np.split(batch.targets.ravel(), edges), strict=True)
    return [(document, (targets >= 0).any()) for document, targets in pairs]


def test_padding_repeats_the_experts_of_a_rollout_and_none_of_its_images():
    settings = ["model.preset=tiny-vision", "rl.engine.urls=http://127.0.0.1:1", "rl.engine.replay_experts=true"]
    config = load_config("tiny-rl", [*settings, "data.seq_len=96"])
    (documents,) = on_ranks(1, _documents, config)
    real = [document.tobytes() for document, has_targets in documents if has_targets]
    padding = [document for document, has_targets in documents if not has_targets]
    assert all(any(each.startswith(document.tobytes()) for each in real) for document in padding)
    assert (np.concatenate(padding)[:, 1:] >= 0).any()
    assert config.model.media_placeholder_token_id not in np.concatenate(padding)[:, 0]
