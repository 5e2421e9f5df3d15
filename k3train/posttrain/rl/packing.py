"""Packs a step's rollouts into rows, and deals the rows evenly to the ranks, wherever the rollouts were made."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from k3train.config import Config
from k3train.data.batch import NO_TARGET, Batch
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.exchange import send_rollouts
from k3train.posttrain.rl.finished_groups import FinishedGroups, summed
from k3train.posttrain.rl.rewards import Rewards, teaches

_FILLER_TOKENS = 4096


def best_fit(lengths: Sequence[int], seq_len: int) -> list[tuple[int, int]]:
    """A row and a column for each. From the longest on, each goes into the fullest row that has room."""
    places = [(0, 0)] * len(lengths)
    rooms = list[tuple[int, int]]()
    rows = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (at := bisect.bisect_left(rooms, (lengths[index], 0))) < len(rooms):
            room, row = rooms.pop(at)
        else:
            room = seq_len
            row = rows
            rows = rows + 1
        places[index] = row, seq_len - room
        bisect.insort(rooms, (room - lengths[index], row))
    return places


@dataclass(frozen=True)
class Packed:
    """A rank's rows. Each array is like ``batch.targets``, and says something of the token that is the target."""

    batch: Batch
    micro_batch: int
    parts: dict[int, range]  # The rows of each part. All ranks have the same.
    log_probs: np.ndarray  # Of the policy that made it.
    staleness: np.ndarray  # The updates since then.
    advantages: np.ndarray
    weights: np.ndarray  # One over its group's tokens and the number of groups; 0 unless the model made it.


def pack(
    harvest: FinishedGroups, rewards: Rewards, parts: Sequence[int], config: Config, mesh: Mesh, step: int
) -> Packed:
    """Prompts with different numbers in `parts` share no row."""
    ranks = mesh.dp
    seq_len = config.data.seq_len
    known = rewards.known
    places = dict[tuple[int, ...], tuple[int, int, int]]()
    spans = dict[int, range]()
    rows = 0
    for part in sorted(set(parts)):
        chosen = known & (np.array(parts) == part)[:, None]
        if fitted := best_fit((harvest.tokens[chosen] - 1).tolist(), seq_len):
            for answer, (row, column) in zip(np.argwhere(chosen).tolist(), fitted, strict=True):
                places[tuple(answer)] = row % ranks.size, rows + row // ranks.size, column
            spans[part] = range(rows, rows := rows + max(fitted)[0] // ranks.size + 1)
    micro_batches = -(-rows // config.train.micro_batch)
    micro_batch = -(-rows // micro_batches)

    shape = micro_batches * micro_batch, seq_len
    batch = Batch.empty(*shape)
    filled = np.zeros(shape[0], int)
    packed = Packed(batch, micro_batch, spans, *np.zeros((4, *shape), np.float32))
    advantages = rewards.advantages()
    group_tokens = (harvest.generated * known).sum(1)
    groups = np.count_nonzero(group_tokens)
    learns = teaches(rewards, config)
    trained = [rollout for rollout in harvest.own if known[harvest.place(rollout)]]
    for rollout in send_rollouts(mesh, ((places[harvest.place(rollout)][0], rollout) for rollout in trained)):
        _, row, column = places[place := harvest.place(rollout)]
        tokens = np.array(rollout.tokens)
        steps = np.array(rollout.steps)[1:]
        made = steps > 0
        box = (row, slice(column, column + len(steps)))
        batch.ids[box] = tokens[:-1]
        batch.targets[box] = np.where(made, tokens[1:], NO_TARGET)
        batch.starts[row, column] = True
        filled[row] = max(filled[row], column + len(steps))
        packed.log_probs[box] = rollout.log_probs[1:]
        packed.staleness[box] = (step - steps) * made
        packed.advantages[box] = advantages[place]
        packed.weights[box] = made / (group_tokens[place[0]] * groups) if learns else 0
    filler = _filler(harvest, known, mesh)
    for row, column in enumerate(filled):
        batch.ids[row, column:] = np.resize(filler, seq_len - column)
        batch.starts[row, column :: len(filler)] = True
    return packed


def _filler(harvest: FinishedGroups, known: np.ndarray, mesh: Mesh) -> np.ndarray:
    """Padding repeats the beginning of the longest rollout, as documents of their own.

    How much there is depends on the layout. So it must show QK-Clip no score that the rollouts do not have, and no
    rank may attend further in it than another does in those.
    """
    longest = np.unravel_index((harvest.tokens * known).argmax(), known.shape)
    filler = np.zeros(min(harvest.tokens[longest] - 1, _FILLER_TOKENS), np.int64)
    for rollout in (rollout for rollout in harvest.own if harvest.place(rollout) == longest):
        filler[:] = rollout.tokens[: len(filler)]
    return summed(mesh, filler)


def hash_terms(harvest: FinishedGroups, rewards: Rewards) -> list[int]:
    """Two sums. Added over all ranks, they identify what a step learns from, in any layout.

    A judge may answer otherwise in a replay, and an environment later. Neither must pass for a miscomputed step.
    """
    values = []
    for rollout in harvest.own:
        reward = str(rewards.values[harvest.place(rollout)].item() + 0.0).encode()
        content = b"".join([rollout.tokens, rollout.steps, reward])
        values.append(xxhash.xxh3_64_intdigest(content, seed=rollout.draw.serial << 16 ^ rollout.answer))
    return [sum(value >> 32 for value in values), sum(value & 0xFFFFFFFF for value in values)]
