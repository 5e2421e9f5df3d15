"""Packs a step's rollouts into rows of ``data.seq_len`` tokens, and deals the rows evenly to the replicas.

A *replica* is the tp × cp × pp ranks at one data-parallel index. They all get the same batch.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from k3train.config import Config
from k3train.data.batch import NO_TARGET, Batch, MediaSpan
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.exchange import replica_ranks, send
from k3train.posttrain.rl.expert_replay import ExpertReplay, PlacedExperts
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.holders import total
from k3train.posttrain.rl.rewards import Rewards, has_learning_signal
from k3train.posttrain.rl.rollout import Rollout

_MAX_PADDING_DOCUMENT = 4096


def best_fit(lengths: Sequence[int], seq_len: int) -> list[tuple[int, int]]:
    """Packs by best-fit decreasing, and returns each item's (row, column).

    From the longest on, each item goes into the fullest row that has room for it.
    """
    places = [(0, 0)] * len(lengths)
    rooms: list[tuple[int, int]] = []  # (free tokens, row), sorted.
    rows = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect.bisect_left(rooms, (lengths[index], 0))
        if at < len(rooms):
            room, row = rooms.pop(at)
        else:
            room = seq_len
            row = rows
            rows += 1
        places[index] = row, seq_len - room
        bisect.insort(rooms, (room - lengths[index], row))
    return places


@dataclass(frozen=True)
class PackedRollouts:
    """A replica's batch. Each array is [rows, seq_len], and describes the token that is the target there."""

    batch: Batch
    micro_batch: int
    # The rows of each part, the same on all ranks. A part is one teacher's rollouts, or without distillation all.
    parts: dict[int, range]
    log_probs: np.ndarray  # Under the policy that sampled it.
    staleness: np.ndarray  # The number of updates since it was sampled.
    advantages: np.ndarray
    weights: np.ndarray  # 1 / (its group's generated tokens · the number of groups), or 0 if it was not generated.
    replay: ExpertReplay | None = None


class _Destination(NamedTuple):
    """Where a rollout begins in the batch of some replica."""

    replica: int
    row: int
    column: int


def _assign_rows(
    groups: FinishedGroups, known: np.ndarray, parts: Sequence[int], seq_len: int, replicas: int
) -> tuple[dict[tuple[int, int], _Destination], dict[int, range]]:
    """Returns the destination of each (prompt, answer) in the mask `known`, and each part's rows in a batch."""
    destinations: dict[tuple[int, int], _Destination] = {}
    part_rows: dict[int, range] = {}
    first_row = 0
    for part in sorted(set(parts)):
        chosen = known & (np.array(parts) == part)[:, None]
        # A rollout's last token is only a target, so it takes no position.
        fitted = best_fit((groups.tokens[chosen] - 1).tolist(), seq_len)
        if not fitted:
            continue
        for (prompt, answer), (row, column) in zip(np.argwhere(chosen).tolist(), fitted, strict=True):
            destinations[prompt, answer] = _Destination(row % replicas, first_row + row // replicas, column)
        rows_per_replica = max(row for row, _ in fitted) // replicas + 1
        part_rows[part] = range(first_row, first_row + rows_per_replica)
        first_row += rows_per_replica
    return destinations, part_rows


def pack(
    groups: FinishedGroups, rewards: Rewards, parts: Sequence[int], config: Config, mesh: Mesh, step: int
) -> PackedRollouts:
    """Sends the rollouts that have a reward to their ranks, and returns this rank's batch. All ranks call it together.

    `parts` has a number for each prompt, and prompts with different numbers share no row. In distillation that is the
    index of the prompt's teacher, so that each teacher can run on whole rows.
    """
    seq_len = config.data.seq_len
    known = rewards.known
    destinations, part_rows = _assign_rows(groups, known, parts, seq_len, mesh.dp.size)
    rows = sum(map(len, part_rows.values()))
    # Uses the fewest micro-batches that hold the rows and suit the schedule, and makes them as small as that allows.
    micro_batches = config.parallel.runnable_micro_batches(math.ceil(rows / config.train.micro_batch))
    micro_batch = math.ceil(rows / micro_batches)

    shape = micro_batches * micro_batch, seq_len
    batch = Batch.empty(*shape)
    filled = np.zeros(shape[0], int)  # The columns in use in each row.
    packed = PackedRollouts(batch, micro_batch, part_rows, *np.zeros((4, *shape), np.float32))
    advantages = rewards.advantages()
    group_tokens = (groups.generated * known).sum(1)
    group_count = np.count_nonzero(group_tokens)
    learns = has_learning_signal(rewards, config)
    own = {rollout: destinations[groups.place(rollout)] for rollout in groups.own if known[groups.place(rollout)]}
    outgoing = ((replica_ranks(mesh, place.replica).ravel().tolist(), rollout) for rollout, place in own.items())
    for rollout in send(mesh, outgoing, Rollout.to_bytes, Rollout.from_bytes):
        prompt, answer = groups.place(rollout)
        row = destinations[prompt, answer].row
        column = destinations[prompt, answer].column
        tokens = np.array(rollout.tokens)
        steps = np.array(rollout.steps)[1:]
        is_generated = steps > 0
        span = (row, slice(column, column + len(steps)))
        batch.ids[span] = tokens[:-1]
        batch.targets[span] = np.where(is_generated, tokens[1:], NO_TARGET)
        batch.starts[row, column] = True
        filled[row] = max(filled[row], column + len(steps))
        packed.log_probs[span] = rollout.log_probs[1:]
        packed.staleness[span] = np.where(is_generated, step - steps, 0)
        packed.advantages[span] = advantages[prompt, answer]
        packed.weights[span] = is_generated / (group_tokens[prompt] * group_count) if learns else 0
    text_lengths = _text_lengths(groups, own, mesh)
    padding, repeated = _padding(groups, text_lengths, mesh)
    for row, column in enumerate(filled):
        batch.ids[row, column:] = np.resize(padding, seq_len - column)
        batch.starts[row, column :: len(padding)] = True

    # Images and experts take kilobytes for each token, so they travel one micro-batch at a time.
    by_micro_batch: list[dict[Rollout, _Destination]] = [{} for _ in range(micro_batches)]
    for rollout, place in own.items():
        by_micro_batch[place.row // micro_batch][rollout] = place
    if (text_lengths < groups.tokens - 1)[known].any():
        for rollouts in by_micro_batch:
            batch.media.extend(_send_images(rollouts, mesh))
    if not config.rl.engine.replay_experts:
        return packed
    replay = ExpertReplay(config, mesh, micro_batches, micro_batch, int((groups.tokens - 1)[known].sum()))
    for micro, rollouts in enumerate(by_micro_batch):
        placed = [
            PlacedExperts(rollout.experts, place.replica, place.row % micro_batch, place.column)
            for rollout, place in rollouts.items()
            if rollout.experts is not None
        ]
        replay.deliver(micro, placed)
    replay.deliver_padding(repeated.experts if repeated else None, len(padding), filled)
    return replace(packed, replay=replay)


def _send_images(rollouts: dict[Rollout, _Destination], mesh: Mesh) -> list[MediaSpan]:
    """Sends the rollouts' images to their replicas' first pipeline stage, and returns those for this rank."""
    outgoing = [
        (replica_ranks(mesh, replica)[0].tolist(), MediaSpan(item, row, column + position, 0, item.tokens))
        for rollout, (replica, row, column) in rollouts.items()
        for position, item in rollout.images
    ]
    return send(mesh, outgoing)


def _text_lengths(groups: FinishedGroups, own: Iterable[Rollout], mesh: Mesh) -> np.ndarray:
    """Returns [prompts, answers]: each trained rollout's positions before its first image, or all of them."""
    lengths = np.zeros_like(groups.tokens)
    for rollout in own:
        lengths[groups.place(rollout)] = rollout.images[0][0] if rollout.images else len(rollout.tokens) - 1
    return total(mesh, lengths)


def _padding(groups: FinishedGroups, text_lengths: np.ndarray, mesh: Mesh) -> tuple[np.ndarray, Rollout | None]:
    """Returns the document that is repeated to pad the rows, and the rollout that it begins, if this rank has that.

    It is the rollout with the longest text before any image.

    The amount of padding depends on the parallel layout, so it must have no effect on the run. QK-Clip rescales weights
    by the max attention logit, and a prefix of a real rollout has no logit that the rollouts do not already have. Nor
    does any rank attend over a longer span in it than some rank does in a rollout.
    """
    longest = np.unravel_index(text_lengths.argmax(), text_lengths.shape)
    padding = np.zeros(min(text_lengths[longest], _MAX_PADDING_DOCUMENT), np.int64)
    repeated = next((rollout for rollout in groups.own if groups.place(rollout) == longest), None)
    if repeated:
        padding[:] = repeated.tokens[: len(padding)]
    return total(mesh, padding), repeated


def hash_terms(groups: FinishedGroups, rewards: Rewards) -> list[int]:
    """Returns this rank's two terms of the batch hash. Summed over all ranks, they identify the batch in any layout.

    The hash covers the rewards and the step of each token. When a step is run again, a judge may give
    other verdicts, and an environment may answer later. That must show as another batch, and not as a miscomputed step.
    """
    values = []
    for rollout in groups.own:
        reward = str(rewards.values[groups.place(rollout)].item() + 0.0).encode()  # + 0.0 turns -0.0 into 0.0.
        content = b"".join([rollout.tokens, rollout.steps, reward])
        values.append(xxhash.xxh3_64_intdigest(content, seed=rollout.prompt_ref.serial << 16 ^ rollout.answer))
    # The high and low 32 bits are summed apart, so that the sums stay exact in a float64 all-reduce.
    return [sum(value >> 32 for value in values), sum(value & 0xFFFFFFFF for value in values)]
