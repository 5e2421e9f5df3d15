"""Checks one step of a small K3, in each parallel layout that fits the ranks, against the same step in one process."""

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

# The largest error allowed, relative to a tensor's largest value. Rounding errors are far smaller, and those of a
# faulty parallel layout are far larger.
TOLERANCE = 1e-3
_SEEDS = 3


@dataclass(frozen=True)
class _Step:
    """A step's loss, gradients and updated weights by name, and each router's count of tokens for each expert."""

    values: dict[str, TensorShard]
    routing: dict[str, list[int]]


def _layouts(config: Config, ranks: int) -> Iterator[tuple[str, Config]]:
    """Yields the name and the config of each layout that fits `ranks`."""
    degree = math.gcd(ranks, 4)
    experts = math.gcd(ranks, config.model.num_experts)
    on_host = {"optimizer": "host", "gradients": "host"}
    # Each entry has the changes to the config's ``parallel`` section, and those to its ``memory`` section.
    wanted: list[tuple[dict[str, Any], dict[str, str]]] = [
        ({}, {}),
        ({"tp": degree}, {}),
        ({"cp": degree}, {}),
        ({"pp": 2}, {}),
        ({"ep": experts, "balanced_experts": True}, {}),
        ({"pp": 2, "virtual_stages": 2, "schedule": "zero_bubble", "sharding": "zero3"}, {}),
        ({"pp": 2, "ep": math.gcd(ranks // 2, experts), "schedule": "overlapped"}, {"activations": "offload"}),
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
    """Runs one step from the weights of `seed`."""
    module = LMTrainModule(config.replace(run={"seed": seed}), Mesh(config.parallel, device))
    model = module.model
    module.start()
    values = {"the loss": TensorShard.whole(torch.tensor([module.forward_backward()["loss"]]))}
    for name, gradient in model.gradients().items():
        values[f"the gradient of {name}"] = model.weights[name].holding(gradient.to("cpu", copy=True))
    loads = {name: router.stats.load for name, router in model.modules(Router) if router.stats}
    routing = {name: model.mesh.stage.all_reduce(load.clone()).tolist() for name, load in loads.items()}
    module.optimizer.step(config.optim.lr)
    # Only the weights that Muon updates are compared. AdamW's update involves no other rank, and its first step moves
    # by the gradient's sign, which would turn a rounding error near zero into a whole step.
    for name in module.optimizer.muon.momentum:
        values[f"the updated {name}"] = model.weights[name].holding(model.weights[name].data.cpu())
    module.close()
    return _Step(values, routing)


def _errors(shards: Mapping[str, TensorShard], references: Mapping[str, TensorShard]) -> Iterator[tuple[float, str]]:
    """Yields each shard's largest error, relative to the whole tensor's largest value, with its name."""
    for name, shard in shards.items():
        if name in references and (overlap := references[name].overlap(shard.offset, shard.data.shape)):
            error = (shard.data - overlap[0]).abs().max() / references[name].data.abs().max().clamp(min=1e-30)
            yield error.nan_to_num(nan=math.inf).item(), name


def _check(group: CheckGroup, name: str, config: Config, reference: Callable[[int], _Step]) -> Finding:
    """Compares one layout with the reference.

    Rounding can send a token to another expert where two are nearly tied. Then the check is repeated with another seed.
    """
    for seed in range(_SEEDS):
        expected = reference(seed)
        with group.together(f"the check of the layout {name}"):
            seen = _step(config, seed, group.device)
        rerouted = any(load != expected.routing[layer] for layer, load in seen.routing.items())
        own_error, own_what = max(_errors(seen.values, expected.values))
        error, what, who = max(group.share([own_error, own_what, group.me]))
        if error <= TOLERANCE:
            return Finding("layout", name, "passed", "loss, gradients and update are one process's", error=error)
        if not any(group.share(rerouted)):
            break
    detail = f"{what} differs from one process's, at {who}"
    return Finding("layout", name, "failed", detail, error=error if math.isfinite(error) else None)


def check_layouts(group: CheckGroup) -> None:
    """Checks and reports every layout."""
    config = group.config.replace(train={"dtype": "float32"}, parallel={"dp": None})

    @functools.cache
    def reference(seed: int) -> _Step:
        with group.alone("a step in one process"):
            return _step(config.replace(train={"micro_batch": config.train.global_batch}), seed, group.device)

    for name, laid_out in _layouts(config, group.size):
        group.report(_check(group, name, laid_out, reference))
