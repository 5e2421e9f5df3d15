"""Which tokens of a sequence each rank holds, and the exchange of embeddings between those ranks.

Context parallelism uses the zigzag split: it divides a sequence into 2·cp segments and gives rank r segments r and
2·cp − 1 − r. With an early and a late segment each, all ranks have the same amount of causal attention. Sequence
parallelism then flattens each rank's tokens of the micro-batch, and divides them into tp contiguous parts.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from k3train.parallel.all_to_all import start_exchange
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh


def segments_by_rank(ranks: int) -> list[int]:
    """Returns the segments' numbers in the order that an all-gather gives them."""
    return [segment for rank in range(ranks) for segment in (rank, 2 * ranks - 1 - rank)]


class RowExchange:
    """A differentiable all-to-all that moves single rows (token vectors) among the ranks of `group`.

    Row i moves from index `source_index[i]` on rank `source[i]` to index `target_index[i]` on rank `target[i]`. All
    ranks pass the same four arrays.
    """

    def __init__(
        self,
        group: Group,
        device: torch.device,
        source: np.ndarray,
        source_index: np.ndarray,
        target: np.ndarray,
        target_index: np.ndarray,
    ) -> None:
        leaving = source == group.rank
        arriving = target == group.rank
        self._group = group
        self._send = np.bincount(target[leaving], minlength=group.size).tolist()
        self._receive = np.bincount(source[arriving], minlength=group.size).tolist()
        self._take = torch.from_numpy(source_index[leaving][np.argsort(target[leaving], kind="stable")]).to(device)
        self._put = torch.from_numpy(target_index[arriving][np.argsort(source[arriving], kind="stable")]).to(device)

    def move(self, rows: Tensor, into: Tensor) -> Tensor:
        """Sends from `rows` [n, d], and returns a copy of `into` [B, T, d] with the received rows in their places."""
        arrived = start_exchange(self._group, rows.index_select(0, self._take), self._send, self._receive)()
        return into.flatten(0, 1).index_copy(0, self._put, arrived).view_as(into)


class TokenLayout:
    """The division of a micro-batch of `rows` sequences of `length` tokens over the tp × cp ranks.

    `context` has the positions of this context-parallel rank, which a sublayer sees after its gather over tp. Between
    sublayers a rank holds `rows` × `local_length` tokens.
    """

    def __init__(self, mesh: Mesh, rows: int, length: int) -> None:
        self.mesh = mesh
        self.rows = rows
        self.length = length
        positions = np.arange(length)
        if mesh.cp.size > 1:
            positions = positions.reshape(2 * mesh.cp.size, -1)[segments_by_rank(mesh.cp.size)].flatten()
        self.context = positions.reshape(mesh.cp.size, -1)[mesh.cp.rank]
        self.local_length = length // mesh.sequence.size
        # For each position in a sequence: the context-parallel rank that has it, and its index there.
        self._holder, self._index = np.divmod(np.argsort(positions), len(self.context))
        self._shifts: dict[int, RowExchange] = {}

    def place(self, row: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for tokens of the micro-batch, their rank in the sequence group and their index on that rank."""
        tp_rank, index = np.divmod(row * len(self.context) + self._index[column], self.rows * self.local_length)
        return self._holder[column] * self.mesh.tp.size + tp_rank, index

    def shifted(self, x: Tensor, by: int) -> Tensor:
        """Returns `x` [B, local T, d] shifted across ranks: position t gets t + `by`, or zeros beyond the ends."""
        if by not in self._shifts:
            row, column = np.divmod(np.arange(self.rows * (self.length - abs(by))), self.length - abs(by))
            source = self.place(row, column + max(by, 0))
            target = self.place(row, column + max(-by, 0))
            self._shifts[by] = RowExchange(self.mesh.sequence, self.mesh.device, *source, *target)
        return self._shifts[by].move(x.flatten(0, 1), torch.zeros_like(x))
