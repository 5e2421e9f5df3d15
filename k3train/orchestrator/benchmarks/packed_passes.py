"""Runs sequences of any lengths through the model in any layout, and reads the logits at some of their positions.

The sequences are packed as documents into one row for each data-parallel rank, and go through the same forward pass
as in training. All ranks have all sequences, and get all results.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from k3train.data.batch import Batch
from k3train.kernels.cpu import linear
from k3train.kernels.precision import widen
from k3train.kernels.reference.loss import LogitsChunk, VocabShard
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.parallel.stage import MicroBatch

_SHORTEST_SEGMENT = 16  # Of a rank's part of a row. Rows are padded to a multiple, so that they have few shapes.
_PASSES_PER_STAGE = 4  # Between two exchanges of results, each of which empties the pipeline.
VALUES = 2  # That are read for each query.
# Maps logits [n, vocabulary] and the n queries' `arguments` to their values [n, VALUES].
Readout = Callable[[Tensor, np.ndarray], Tensor]


@dataclass(frozen=True)
class Queries:
    """A sequence, and the positions at which its logits are read. Each query adds its values to one result."""

    ids: np.ndarray
    positions: np.ndarray
    arguments: np.ndarray  # What the readout gets for each position, such as its target.
    results: np.ndarray  # For each position, the index of its result.


Row = list[Queries]


def row_unit(mesh: Mesh) -> int:
    """Returns the number of tokens of which a row's length is a multiple."""
    return _SHORTEST_SEGMENT * mesh.sequence.size


def read_logits(
    model: ParallelModel, sequences: Sequence[Queries], results: int, readout: Readout, on_pass: Callable[[int], None]
) -> np.ndarray:
    """Returns the `results` [results, VALUES]. `on_pass` is called now and then with the number of tokens read."""
    mesh = model.mesh
    sums = torch.zeros(results, VALUES, dtype=torch.float64, device=mesh.device)
    passes = _pack(sequences, mesh.dp.size, model.config.benchmarks.batch_tokens)
    tokens = 0
    while group := list(itertools.islice(passes, _PASSES_PER_STAGE * mesh.pp.size)):
        batches = [_batch(rows, mesh) for rows in group]
        model.evaluate(batches, _Reader(iter([rows[mesh.dp.rank] for rows in group]), readout, sums))
        tokens += sum(len(sequence.ids) for rows in group for row in rows for sequence in row)
        on_pass(tokens)
    # Tensor-parallel ranks all read the same logits, so only the first one's count.
    return mesh.world.all_reduce(sums if mesh.tp.rank == 0 else sums.zero_()).cpu().numpy()


def _pack(sequences: Sequence[Queries], ranks: int, capacity: int) -> Iterator[list[Row]]:
    """Yields the rows of each pass. The longest sequences go first, each to the row that is emptiest."""
    waiting = sorted(sequences, key=lambda sequence: len(sequence.ids))
    while waiting:
        rows: list[Row] = [[] for _ in range(ranks)]
        fills = [(0, rank) for rank in range(ranks)]
        while waiting and (fills[0][0] == 0 or fills[0][0] + len(waiting[-1].ids) <= capacity):
            filled, rank = fills[0]
            rows[rank].append(waiting.pop())
            heapq.heapreplace(fills, (filled + len(rows[rank][-1].ids), rank))
        yield rows


def _batch(rows: list[Row], mesh: Mesh) -> Batch:
    """Returns this rank's row of a pass, padded to the length of the longest."""
    longest = max(sum(len(sequence.ids) for sequence in row) for row in rows)
    batch = Batch.empty(1, -(-longest // row_unit(mesh)) * row_unit(mesh))
    # Padding goes through the router too, where a single id would overload a few experts.
    batch.ids[0] = np.resize(rows[0][0].ids, batch.ids.shape[1])
    column = 0
    for sequence in rows[mesh.dp.rank]:
        batch.starts[0, column] = True
        batch.ids[0, column : column + len(sequence.ids)] = sequence.ids
        column += len(sequence.ids)
    batch.starts[0, column : column + 1] = True
    return batch


@dataclass(frozen=True)
class _Reader:
    """The objective that adds the queries' values to `sums`. `rows` has this rank's row of each pass, in order."""

    rows: Iterator[Row]
    readout: Readout
    sums: Tensor
    terms: int = 0

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        positions, arguments, results = _local_queries(next(self.rows), micro)

        def read(hidden: Tensor, head: Tensor, shard: VocabShard) -> tuple[Tensor, Tensor]:
            size = LogitsChunk.rows(model.config.vocab_size)
            for start in range(0, len(positions), size):
                chunk = slice(start, start + size)
                inputs = hidden[0, torch.from_numpy(positions[chunk]).to(hidden.device)]
                # [ranks, n, vocabulary / ranks] -> [n, vocabulary]
                logits = widen(shard.gather(linear(inputs, head)).transpose(0, 1).flatten(1))
                values = self.readout(logits, arguments[chunk]).double()
                self.sums.index_add_(0, torch.from_numpy(results[chunk]).to(hidden.device), values)
            return hidden.new_zeros(()), hidden.new_zeros(())

        return model.lm_head(model.readout(sources)[1], read)[0]


def _local_queries(row: Row, micro: MicroBatch) -> np.ndarray:
    """Returns [3, n]: the positions, arguments and results of the queries on this context-parallel rank's tokens."""
    starts = itertools.accumulate((len(sequence.ids) for sequence in row), initial=0)
    parts = [[start + each.positions, each.arguments, each.results] for start, each in zip(starts, row, strict=False)]
    queries = np.concatenate([np.empty((3, 0), np.int64), *parts], axis=1)
    local_index = np.full(micro.layout.length, -1)
    local_index[micro.layout.context] = np.arange(len(micro.layout.context))
    queries[0] = local_index[queries[0]]
    return np.ascontiguousarray(queries[:, queries[0] >= 0])
