"""The prompts that are begun and not yet trained on. Every rank knows them all, and holds some of their rollouts.

In a checkpoint the rollouts are the rows of one table of bytes, which any layout can read as it reads a weight.
"""

from __future__ import annotations

import heapq
import math
from typing import Any

import numpy as np
import torch

from k3train.checkpoint.reader import CheckpointReader
from k3train.config import Config
from k3train.errors import InputError
from k3train.model.shard import TensorShard
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.prompt_sampler import PromptRef, PromptSampler
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase

TABLE = "rl/rollouts"
VERSION = 1


class RolloutBuffer:
    """All ranks call every method together."""

    def __init__(self, config: Config, mesh: Mesh, syllabus: PromptSampler) -> None:
        self._settings = config.rl
        self._mesh = mesh
        self._syllabus = syllabus
        ranks = mesh.dp
        rows, width = shape = config.rl.table_shape(config.data.seq_len)
        edges = np.arange(ranks.size + 1) * rows // ranks.size
        self._room = np.diff(edges).tolist()
        own = torch.zeros(self._room[ranks.rank], width, dtype=torch.uint8)
        self.table = TensorShard(own, shape, (int(edges[ranks.rank]), 0))
        self.draws: list[PromptRef] = []
        self.rollouts: list[Rollout] = []
        self._again: list[PromptRef] = []  # Begun once, and to begin anew before any other.

    def admit(self) -> None:
        """Beside the paused rollouts, begins as many prompts as make up N·K, on the ranks that have the fewest."""
        settings = self._settings
        ranks = self._mesh.dp
        own = [sum(rollout.is_open for rollout in self.rollouts), len(self.rollouts)]
        under_way, held = ranks.stack(torch.tensor(own, device=self._mesh.device)).T.tolist()
        by_rollouts = settings.prompts - math.ceil(sum(under_way) / settings.answers)
        count = min(by_rollouts, settings.backlog * settings.prompts - len(self.draws))
        new = [self._again.pop(0) if self._again else self._syllabus.next() for _ in range(count)]
        self.draws += new

        shares = [0] * ranks.size
        queue = sorted((load, rank) for rank, load in enumerate(under_way) if held[rank] < self._room[rank])
        for _ in range(len(new) * settings.answers):
            load, rank = heapq.heappop(queue)
            shares[rank] += 1
            if held[rank] + shares[rank] < self._room[rank]:
                heapq.heappush(queue, (load + 1, rank))
        # Neighbours go to one rank, which then reads their prompt once.
        first = sum(shares[: ranks.rank])
        places = (divmod(index, settings.answers) for index in range(first, first + shares[ranks.rank]))
        self.rollouts += [Rollout(new[prompt], answer) for prompt, answer in places]

    def is_enough(self, done: int, still_open: int) -> bool:
        """Whether to pause: the set share of this step's rollouts is done, and some prompt can be trained on."""
        if done < self._settings.pause_share * (done + still_open) - 1e-9:
            return False
        open_answers, good_answers = self._counts()
        return bool(((open_answers == 0) & (good_answers > 0)).any())

    def _counts(self) -> np.ndarray:
        place = {draw.serial: index for index, draw in enumerate(self.draws)}
        counts = np.zeros((2, len(place)), np.int64)
        for rollout in self.rollouts:
            if rollout.phase is not RolloutPhase.FAILED:
                counts[int(rollout.phase is RolloutPhase.DONE), place[rollout.draw.serial]] += 1
        return self._mesh.dp.all_reduce(torch.from_numpy(counts).to(self._mesh.device)).cpu().numpy()

    def take_finished(self) -> tuple[list[PromptRef], list[Rollout], int]:
        """The prompts with no open rollout, this rank's rollouts of those, and the count of all that are paused."""
        open_answers = self._counts()[0]
        finished = [draw for draw, count in zip(self.draws, open_answers, strict=True) if not count]
        leaving = {draw.serial for draw in finished}
        taken = [rollout for rollout in self.rollouts if rollout.draw.serial in leaving]
        self.draws = [draw for draw in self.draws if draw.serial not in leaving]
        self.rollouts = [rollout for rollout in self.rollouts if rollout.draw.serial not in leaving]
        return finished, taken, int(open_answers.sum())

    def drop(self) -> list[Rollout]:
        dropped = self.rollouts
        self.draws = []
        self.rollouts = []
        self._again = []
        return dropped

    def capture(self) -> dict[str, Any]:
        """Brings `table` up to date, and gives the rest."""
        table = self.table.data.zero_().numpy()
        for row, rollout in zip(table, self.rollouts, strict=False):
            if len(data := rollout.to_bytes()) > len(row):  # Only messages that hardly deflate can do that.
                data = Rollout(rollout.draw, rollout.answer).to_bytes()
            row[: len(data)] = np.frombuffer(data, np.uint8)
        return {
            "version": VERSION,
            "order": self._syllabus.state(),
            "tasks": self._syllabus.identities,
            "answers": self._settings.answers,
            "begun": list(self.draws),
            "again": list(self._again),
        }

    def begin(self, order: dict[str, Any] | None) -> None:
        """Begins with no rollouts, at that state of the syllabus or else at its start."""
        self.drop()
        self._syllabus.restore(order)

    def restore(self, reader: CheckpointReader, *, new_data: bool) -> tuple[int, str] | None:
        """If the rollouts do not fit the present settings or problems, gives how many prompts lose theirs, and why."""
        state = reader.state["rl"]
        self.begin(state["order"])
        if state["version"] != VERSION:
            raise InputError(f"{reader.checkpoint.folder} has rollouts of a newer format. Upgrade k3train.")
        begun, again = ([PromptRef(*draw) for draw in state[key]] for key in ("begun", "again"))
        before = state["tasks"]
        now = self._syllabus.identities
        same_shape = tuple(reader.index.tensors[TABLE]["shape"]) == self.table.shape
        same_tasks = before == now and not new_data and all(map(self._syllabus.could_draw, (*begun, *again)))
        if same_tasks and same_shape and state["answers"] == self._settings.answers:
            reader.fill({TABLE: self.table})
            self.draws = begun
            self._again = again
            self.rollouts = [Rollout.from_bytes(row.tobytes()) for row in self.table.data.numpy() if row[0]]
            return None
        self._again = [new for draw in (*begun, *again) if (new := self._syllabus.anew(draw, before[draw.task]))]
        sizes = "data.seq_len, or rl.prompts, answers, backlog or snapshot_kb"
        return (len(begun), f"{sizes if same_tasks else 'rl.tasks'} has changed") if begun else None
