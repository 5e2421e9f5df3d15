"""One step of a small K3 under each layout that the ranks allow, against the same step in one process."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from k3train.config import Config
from k3train.config.parallel_checks import check_layout, fit_to_ranks
from k3train.errors import InputError
from k3train.model.moe import Router
from k3train.model.shard import TensorShard
from k3train.orchestrator.cluster_check.group import CheckGroup
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel.mesh import Mesh
from k3train.rundir.cluster_check import Finding

# Of a tensor's largest value. Rounding stays far below it, and a fault of a layout far above.
TOLERANCE = 1e-3
_SEEDS = 3


@dataclass(frozen=True)
class _Step:
    values: dict[str, TensorShard]
    routing: dict[str, list[int]]


def _layouts(config: Config, ranks: int) -> Iterator[tuple[str, Config]]:
    degree = math.gcd(ranks, 4)
    experts = math.gcd(ranks, config.model.num_experts)
    on_host = {"optimizer": "host", "gradients": "host"}
    wanted: list[tuple[dict[str, Any], dict[str, str]]] = [
        ({}, {}),
        ({"tp": degree}, {}),
        ({"cp": degree}, {}),
        ({"pp": 2}, {}),
        ({"ep": experts, "balanced_experts": True}, {}),
        ({"pp": 2, "virtual_stages": 2, "schedule": "zero_bubble", "sharding": "zero3"}, {}),
        ({"replicas": 2}, on_host),
        ({"tp": 2, "cp": 2, "pp": 2, "ep": 4}, {}),
    ]
    for parallel, memory in wanted:
        try:
            check_layout(laid_out := fit_to_ranks(config.replace(parallel=parallel, memory=memory), ranks, "the job"))
        except InputError:
            continue
        settings = {"dp": laid_out.parallel.dp} | parallel | memory
        yield " ".join(f"{key}={str(value).lower()}" for key, value in settings.items()), laid_out


def _step(config: Config, seed: int, device: torch.device) -> _Step:
    trainer = LMTrainModule(config.replace(run={"seed": seed}), Mesh(config.parallel, device))
    model = trainer.model
    trainer.start()
    values = {"the loss": TensorShard.whole(torch.tensor([trainer.forward_backward()["loss"]]))}
    for name, gradient in model.gradients().items():
        values[f"the gradient of {name}"] = model.weights[name].holding(gradient.to("cpu", copy=True))
    loads = {name: router.tally.load for name, router in model.modules(Router) if router.tally}
    routing = {name: model.mesh.stage.all_reduce(load.clone()).tolist() for name, load in loads.items()}
    trainer.optimizer.step(config.optim.lr)
    # AdamW needs no other rank, and its first step turns a gradient's rounding into a whole step.
    for name in trainer.optimizer.muon.momentum:
        values[f"the updated {name}"] = model.weights[name].holding(model.weights[name].data.cpu())
    trainer.close()
    return _Step(values, routing)


def _errors(pieces: Mapping[str, TensorShard], wholes: Mapping[str, TensorShard]) -> Iterator[tuple[float, str]]:
    for name, piece in pieces.items():
        if name in wholes and (overlap := wholes[name].overlap(piece.offset, piece.data.shape)):
            error = (piece.data - overlap[0]).abs().max() / wholes[name].data.abs().max().clamp(min=1e-30)
            yield error.nan_to_num(nan=math.inf).item(), name


def _check(team: CheckGroup, name: str, config: Config, reference: Callable[[int], _Step]) -> Finding:
    """Rounding can send a token that is all but tied to another expert. Then another seed decides."""
    for seed in range(_SEEDS):
        expected = reference(seed)
        with team.together(f"the check of the layout {name}"):
            seen = _step(config, seed, team.device)
        rerouted = any(load != expected.routing[layer] for layer, load in seen.routing.items())
        ranks = team.share([*max(_errors(seen.values, expected.values)), team.me, rerouted])
        error, what, who, _ = max(ranks)
        if error <= TOLERANCE:
            return Finding("layout", name, "passed", "loss, gradients and update are one process's", error=error)
        if not any(rank[-1] for rank in ranks):
            break
    detail = f"{what} differs from one process's, at {who}"
    return Finding("layout", name, "failed", detail, error=error if math.isfinite(error) else None)


def check_layouts(team: CheckGroup) -> None:
    config = team.config.replace(train={"dtype": "float32"}, parallel={"dp": None})

    @functools.cache
    def reference(seed: int) -> _Step:
        with team.alone("a step in one process"):
            return _step(config.replace(train={"micro_batch": config.train.global_batch}), seed, team.device)

    for name, laid_out in _layouts(config, team.size):
        team.report(_check(team, name, laid_out, reference))
