"""How one replica of ``rl.engine`` is spread over its nodes and GPUs."""

from __future__ import annotations

from typing import NamedTuple

from k3train.config.schema import Config
from k3train.errors import InputError


class ReplicaLayout(NamedTuple):
    """A replica's nodes, and vLLM's degrees of tensor, pipeline and data parallelism.

    A stage's routed experts are spread over all of its tp × dp GPUs.
    """

    nodes: int
    tp: int
    pp: int
    dp: int

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp


def started_replicas(config: Config) -> int:
    """Returns how many replicas a job starts. Without ``rl.tasks`` nothing samples."""
    return config.rl.engine.replicas if config.rl.tasks else 0


def engine_nodes(config: Config) -> int:
    """Returns the nodes that a submitted job holds for its engines."""
    return started_replicas(config) * config.rl.engine.nodes


def replica_layout(config: Config, node_gpus: int) -> ReplicaLayout:
    """Returns the layout of a replica that fills nodes of `node_gpus` GPUs. Raises `InputError` if there is none.

    With 0, which is for CPUs and for one machine, it takes the fewest devices that its degrees allow.
    """
    settings = config.rl.engine
    model = config.model
    tp = settings.tp or node_gpus or 1
    size = tp * settings.pp
    node_gpus = node_gpus or -(-size // settings.nodes)
    if model.num_attention_heads % tp or model.kda_num_heads % tp:
        heads = (model.num_attention_heads, model.kda_num_heads)
        fitting = (str(n) for n in range(1, min(heads) + 1) if not (heads[0] % n or heads[1] % n))
        default = "" if settings.tp else ", a node's GPUs,"
        raise InputError(
            f"rl.engine.tp={tp}{default} does not divide the model's attention heads. These do: {', '.join(fitting)}."
        )
    if settings.pp > model.num_hidden_layers:
        raise InputError(f"rl.engine.pp={settings.pp} is more than the model's {model.num_hidden_layers} layers")
    if settings.replay_experts and settings.pp > 1:
        raise InputError("rl.engine.replay_experts needs rl.engine.pp=1: vLLM returns no experts from a pipeline")
    if settings.nodes * node_gpus % size or (size % node_gpus and node_gpus % size):
        raise InputError(
            f"rl.engine.tp={tp} * rl.engine.pp={settings.pp} does not fill a replica's rl.engine.nodes="
            f"{settings.nodes} of {node_gpus} GPUs. It must divide their GPUs, and be whole nodes or divide one."
        )
    return ReplicaLayout(settings.nodes, tp, settings.pp, settings.nodes * node_gpus // size)
