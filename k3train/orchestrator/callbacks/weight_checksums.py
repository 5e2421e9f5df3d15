"""Detects weights that faulty hardware has changed, by checksums."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from k3train.errors import some
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.orchestrator.callbacks.checksums import Checksums, digest
from k3train.orchestrator.callbacks.corruption import CorruptionReporter
from k3train.parallel.parallelize import ParallelModel
from k3train.parallel.sharding import placements_of
from k3train.rundir.events import Divergence

# Weights are grouped into kinds. All weights of a kind are replicated on the same ranks, so one digest covers them.
_BIASES = "router biases"
_EXPERTS = "experts"
_TENSOR_PARALLEL = "tensor-parallel weights"
_OTHERS = "weights"
_KINDS = _BIASES, _EXPERTS, _TENSOR_PARALLEL, _OTHERS


def _group_by_kind(model: ParallelModel) -> tuple[dict[str, dict[str, Tensor]], dict[str, int]]:
    """Returns this rank's tensors by kind, and a shard id for each kind.

    Two ranks have the same id exactly if they hold replicas of the same shard, which must then be equal bit for bit.
    """
    mesh = model.mesh
    tensors: dict[str, dict[str, Tensor]] = {kind: {} for kind in _KINDS}
    tensors[_BIASES] = {name: shard.data for name, shard in model.biases.items()}
    places = dict.fromkeys(_KINDS, 0)
    for name, shard in model.weights.items():
        split, fsdp_split = placements_of(model.specs[name], mesh)
        if split.axis == "ep":
            kind = _EXPERTS
        elif split.parts > 1:
            kind = _TENSOR_PARALLEL
        else:
            kind = _OTHERS
        tensors[kind][name] = shard.data
        # This rank's index among the weight's tensor- or expert-parallel parts, and among its FSDP shards.
        first, second = (int(mesh.places[each.axis][mesh.stage.rank]) % each.parts for each in (split, fsdp_split))
        places[kind] = first * fsdp_split.parts + second
    return tensors, {kind: mesh.pp.rank * mesh.stage.size + place for kind, place in places.items()}


class WeightChecksumCallback(Callback):
    """Detects silent corruption of the weights, by two checks.

    Each rank checks that its shards have not changed between one update and the next. Every few steps, rank 0 also
    checks that all copies of a shard are equal. On rank 0, `nodes` has the node of each rank.
    """

    def __init__(self, trainer: TrainerView, nodes: Sequence[str], corruption: CorruptionReporter) -> None:
        self._corruption = corruption
        self._mesh = trainer.mesh
        self._node = trainer.reporter.node
        self._nodes = nodes
        tensors, self._shard_ids = _group_by_kind(trainer.model)
        self._checksums = [Checksums(tensors[kind], trainer.device) for kind in _KINDS]
        self._checks_own_shards = trainer.config.resilience.guard_weights
        self._after_update: list[Tensor] = []
        self._before_update: list[Tensor] = []
        self.changed_at: int | None = None  # The first step in which this rank found its own weights changed.
        # The kinds and ids of the shards whose copies are known to differ.
        self._reported: set[tuple[str, int]] = set()

    def pre_train(self, trainer: TrainerView) -> None:
        if self._checks_own_shards:
            self._after_update = self._compute()

    def pre_optim_step(self, trainer: TrainerView) -> None:
        if self._checks_own_shards:
            self._before_update = self._compute()

    def post_optim_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        """Checks the weights. The optimizer step has waited for the device, so reading from it costs nothing here."""
        step = trainer.step
        if self._checks_own_shards and self.changed_at is None:
            self._check_own_shards(step)
        every = trainer.config.resilience.compare_every_steps
        is_due = bool(every and (step % every == 0 or step == trainer.config.train.steps))
        compares_copies = is_due and self._mesh.stage.size > 1
        if self._checks_own_shards or compares_copies:
            self._after_update = self._compute()
        if compares_copies:
            self._compare_copies(step)

    def _compute(self) -> list[Tensor]:
        return [checksums.take() for checksums in self._checksums]

    def _check_own_shards(self, step: int) -> None:
        """Reports the first tensor that changed between the previous update and this one."""
        for checksums, then, now in zip(self._checksums, self._after_update, self._before_update, strict=True):
            if not torch.equal(then, now):
                self.changed_at = step
                rank = self._mesh.world.rank
                node = self._node
                name, first = checksums.locate(int((then != now).nonzero()[0]))
                reason = f"rank {rank} on {node} found its part of {name} changed, near value {first}, with no update"
                self._corruption.report(
                    Divergence(step=step, check="weights", rank=rank, node=node, tensor=name, reason=reason)
                )
                return

    def _compare_copies(self, step: int) -> None:
        """Gathers each rank's digests, and has rank 0 report the shards whose copies differ."""
        world = self._mesh.world
        kinds = len(_KINDS)
        # A row for each rank: whether its own check has failed, then its shard id of each kind, then their digests.
        table = torch.zeros(world.size, 1 + 2 * kinds, dtype=torch.long, device=self._mesh.device)
        table[world.rank, : 1 + kinds] = torch.tensor([int(self.changed_at is not None), *self._shard_ids.values()])
        table[world.rank, 1 + kinds :] = torch.stack([digest(sums) for sums in self._after_update])
        world.all_reduce(table)
        if world.rank != 0:
            return
        changed, *columns = table.T.tolist()
        for kind, shard_ids, digests in zip(_KINDS, columns[:kinds], columns[kinds:], strict=True):
            copies: dict[int, dict[int, int]] = defaultdict(dict)  # Each rank's digest, by shard id.
            for rank, (shard_id, value) in enumerate(zip(shard_ids, digests, strict=True)):
                copies[shard_id][rank] = value
            differing = [shard_id for shard_id, values in copies.items() if len(set(values.values())) > 1]
            # A difference stays, so it is reported once. One event stands for all the shards of a kind.
            if new := [shard_id for shard_id in differing if (kind, shard_id) not in self._reported]:
                self._report(step, kind, copies[new[0]], changed)
                self._reported |= {(kind, shard_id) for shard_id in new}

    def _report(self, step: int, kind: str, copies: dict[int, int], changed: Sequence[int]) -> None:
        """Reports the suspect ranks among `copies`, which maps each rank that holds one shard to its digest.

        They are the ranks outside the majority. If there is no majority, they are those whose own check has failed,
        according to `changed`, or else all of them.
        """
        usual, votes = Counter(copies.values()).most_common(1)[0]
        if 2 * votes > len(copies):
            odd = [rank for rank, value in copies.items() if value != usual]
        else:
            odd = [rank for rank in copies if changed[rank]] or list(copies)
        rank = odd[0] if len(odd) == 1 else None
        nodes = {self._nodes[each] for each in odd}
        who = some(f"rank {each} on {self._nodes[each]}" for each in odd)
        if len(odd) < len(copies):
            reason = f"the {kind} of {who} differ from their other copies"
        else:
            reason = f"the copies of the {kind} differ between {who}, with no majority"
        node = nodes.pop() if len(nodes) == 1 else None
        self._corruption.report(Divergence(step=step, check="replicas", rank=rank, node=node, ranks=odd, reason=reason))
