"""Which tokens of a row each rank has, and moving rows of features to the ranks that have their tokens.

Context parallelism cuts a row into 2·cp segments and gives rank r segments r and 2·cp − 1 − r. An early and a late
segment together have the same causal work on every rank. Sequence parallelism divides those tokens again by tp.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from k3train.parallel.all_to_all import start_exchange
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh


def segments_by_rank(ranks: int) -> list[int]:
    """The segments in the order that an all-gather gives them."""
    return [segment for rank in range(ranks) for segment in (rank, 2 * ranks - 1 - rank)]


class RowExchange:
    """Moves rows among `group`. All ranks pass the same four arrays: each row's rank and index, before and after."""

    def __init__(self, group: Group, device: torch.device, *places: np.ndarray) -> None:
        source, source_index, target, target_index = places
        leaving = source == group.rank
        arriving = target == group.rank
        self._group = group
        self._sizes = [
            np.bincount(ranks, minlength=group.size).tolist() for ranks in (target[leaving], source[arriving])
        ]
        self._take = torch.from_numpy(source_index[leaving][np.argsort(target[leaving], kind="stable")]).to(device)
        self._put = torch.from_numpy(target_index[arriving][np.argsort(source[arriving], kind="stable")]).to(device)

    def move(self, rows: Tensor, into: Tensor) -> Tensor:
        """`into` [B, T, d] with the rows that arrive in their places."""
        arrived = start_exchange(self._group, rows.index_select(0, self._take), *self._sizes)()
        return into.flatten(0, 1).index_copy(0, self._put, arrived).view_as(into)


class TokenLayout:
    def __init__(self, mesh: Mesh, rows: int, length: int) -> None:
        self.mesh = mesh
        self.rows = rows
        self.length = length
        positions = np.arange(length)
        if mesh.cp.size > 1:
            positions = positions.reshape(2 * mesh.cp.size, -1)[segments_by_rank(mesh.cp.size)].flatten()
        # The positions that a sublayer sees here, after its gather over tp.
        self.context = positions.reshape(mesh.cp.size, -1)[mesh.cp.rank]
        self.local_length = length // mesh.sequence.size
        self._holder, self._index = np.divmod(np.argsort(positions), self.local_length)
        self._shifts: dict[int, RowExchange] = {}

    def place(self, row: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For tokens of the micro-batch: their rank in the sequence group, and their index among its tokens."""
        return self._holder[column], row * self.local_length + self._index[column]

    def shifted(self, x: Tensor, by: int) -> Tensor:
        """At each position, `x` of the one `by` further on, wherever that is; zero beyond a row's ends."""
        if by not in self._shifts:
            row, column = np.divmod(np.arange(self.rows * (self.length - abs(by))), self.length - abs(by))
            places = *self.place(row, column + max(by, 0)), *self.place(row, column + max(-by, 0))
            self._shifts[by] = RowExchange(self.mesh.sequence, self.mesh.device, *places)
        return self._shifts[by].move(x.flatten(0, 1), torch.zeros_like(x))
