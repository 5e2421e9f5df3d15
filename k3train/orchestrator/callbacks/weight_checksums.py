"""Looks for weights that hardware has changed: a rank's own between two updates, and one copy among its replicas."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from k3train.errors import some
from k3train.orchestrator.callbacks.checksums import Checksums, digest
from k3train.parallel.parallelize import ParallelModel
from k3train.parallel.sharding import cuts_of
from k3train.rundir.events import Divergence
from k3train.rundir.reporter import RankReporter

# All weights of a kind have their copies on the same ranks.
_KINDS = _BIASES, _EXPERTS, _CUT, _WHOLE = "router biases", "experts", "tensor-parallel weights", "weights"


def _by_kind(model: ParallelModel) -> tuple[dict[str, dict[str, Tensor]], dict[str, int]]:
    """This rank's tensors, and for each kind a number that is the same on exactly the ranks with the same values."""
    mesh = model.mesh
    tensors: dict[str, dict[str, Tensor]] = {kind: {} for kind in _KINDS}
    tensors[_BIASES] = {name: piece.data for name, piece in model.biases.items()}
    places = dict.fromkeys(_KINDS, 0)
    for name, piece in model.weights.items():
        cuts = cut, shard = cuts_of(name, piece.shape, mesh)
        kind = _EXPERTS if cut.axis == "ep" else _CUT if cut.parts > 1 else _WHOLE
        tensors[kind][name] = piece.data
        first, second = (int(mesh.places[each.axis][mesh.stage.rank]) % each.parts for each in cuts)
        places[kind] = first * shard.parts + second
    return tensors, {kind: mesh.pp.rank * mesh.stage.size + place for kind, place in places.items()}


class WeightChecksumCallback:
    """All ranks call it together. `nodes` names each rank's on rank 0."""

    def __init__(
        self, model: ParallelModel, link: RankReporter, nodes: Sequence[str], report: Callable[[Divergence], None]
    ) -> None:
        self._on_finding = report
        self._config = model.config
        self._mesh = model.mesh
        self._link = link
        self._nodes = nodes
        tensors, self._holders = _by_kind(model)
        self._checksums = [Checksums(tensors[kind], model.mesh.device) for kind in _KINDS]
        self._guards = model.config.resilience.guard_weights
        self._after_update = self._take() if self._guards else []
        self._before_update: list[Tensor] = []
        self.changed_at: int | None = None  # The first step in which this rank found its own weights changed.
        self._reported: set[tuple[int, int]] = set()

    def _take(self) -> list[Tensor]:
        return [checksums.take() for checksums in self._checksums]

    def before_update(self) -> None:
        self._before_update = self._take() if self._guards else []

    def after_step(self, step: int) -> None:
        """The step has ended by waiting for the device, so reading from it here holds nothing up."""
        if self._before_update and self.changed_at is None:
            self._check_own(step)
        every = self._config.resilience.compare_every_steps
        compares = every and self._mesh.stage.size > 1 and (step % every == 0 or step == self._config.train.steps)
        self._after_update = self._take() if self._guards or compares else []
        if compares:
            self._compare(step)

    def _check_own(self, step: int) -> None:
        for checksums, then, now in zip(self._checksums, self._after_update, self._before_update, strict=True):
            if not torch.equal(then, now):
                self.changed_at = step
                rank = self._mesh.world.rank
                node = self._link.node
                name, first = checksums.place(int((then != now).nonzero()[0]))
                reason = f"rank {rank} on {node} found its part of {name} changed, near value {first}, with no update"
                self._on_finding(
                    Divergence(step=step, check="weights", rank=rank, node=node, tensor=name, reason=reason)
                )
                return

    def _compare(self, step: int) -> None:
        world = self._mesh.world
        kinds = len(_KINDS)
        table = torch.zeros(world.size, 1 + 2 * kinds, dtype=torch.long, device=self._mesh.device)
        table[world.rank, : 1 + kinds] = torch.tensor([self.changed_at is not None, *self._holders.values()])
        table[world.rank, 1 + kinds :] = torch.stack([digest(sums) for sums in self._after_update])
        world.all_reduce(table)
        if world.rank == 0:
            changed, *columns = table.T.tolist()
            for index in range(kinds):
                copies: dict[int, dict[int, int]] = defaultdict(dict)
                for rank, (holder, value) in enumerate(zip(columns[index], columns[kinds + index], strict=True)):
                    copies[holder][rank] = value
                differing = [key for key, values in copies.items() if len(set(values.values())) > 1]
                # A difference stays, and a fault that spoils all sets of copies needs no event for each.
                if news := [holder for holder in differing if (index, holder) not in self._reported]:
                    self._report(step, _KINDS[index], copies[news[0]], changed)
                    self._reported |= {(index, holder) for holder in news}

    def _report(self, step: int, kind: str, copies: dict[int, int], changed: Sequence[int]) -> None:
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
        self._on_finding(Divergence(step=step, check="replicas", rank=rank, node=node, ranks=odd, reason=reason))
