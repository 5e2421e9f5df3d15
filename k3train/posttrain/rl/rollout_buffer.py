"""Holds the prompts that are begun but not yet trained on, so that partial rollouts carry over between steps.

A rollout is one sampled answer, and is *open* until it ends. A prompt is trained on once none of its rollouts is open.
Every rank knows all the prompts, and each holder has some of their rollouts. In a checkpoint the rollouts are the rows
of one table of bytes, which any parallel layout can read as it reads a sharded weight.
"""

from __future__ import annotations

import heapq
import math
from typing import Any

import numpy as np
import torch

from k3train.checkpoint.reader import CheckpointReader
from k3train.config import Config
from k3train.model.shard import TensorShard
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.holders import is_holder, of_each_holder, total
from k3train.posttrain.rl.prompt_sampler import PromptRef, PromptSampler
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.storage.records import RecordFormat

ROLLOUT_TABLE = "rl/rollouts"  # The table's name among the tensors of a checkpoint.
_FORMAT = RecordFormat(version=1)


def _began_by(rollout: Rollout, step: int) -> bool:
    first = rollout.first_step
    return first is not None and first <= step


class RolloutBuffer:
    """The rollouts that are under way or wait for the rest of their group. All ranks call every method together."""

    def __init__(self, config: Config, mesh: Mesh, sampler: PromptSampler) -> None:
        self._settings = config.rl
        self._mesh = mesh
        self._sampler = sampler
        ranks = mesh.dp
        shape = config.rl.table_shape(config.data.seq_len)
        rows, width = shape
        edges = np.arange(ranks.size + 1) * rows // ranks.size
        self._capacity = np.diff(edges).tolist()  # How many rollouts each rank can hold.
        own = torch.zeros(self._capacity[ranks.rank] if is_holder(mesh) else 0, width, dtype=torch.uint8)
        self.table = TensorShard(own, shape, (int(edges[ranks.rank]), 0))
        self.prompt_refs: list[PromptRef] = []  # The prompts of all ranks.
        self.rollouts: list[Rollout] = []  # This rank's.
        self._requeued: list[PromptRef] = []  # Prompts that lost their rollouts at a resume. They go first.

    def admit(self) -> None:
        """Begins new prompts until ``rl.prompts`` × ``rl.answers`` rollouts are open, within ``rl.backlog``."""
        settings = self._settings
        ranks = self._mesh.dp
        own = [sum(rollout.is_open for rollout in self.rollouts), len(self.rollouts)]
        # For each rank: its open rollouts, and all that it holds, including those that have ended.
        under_way, held = of_each_holder(self._mesh, own).T.tolist()
        by_rollouts = settings.prompts - math.ceil(sum(under_way) / settings.answers)
        count = min(by_rollouts, settings.backlog * settings.prompts - len(self.prompt_refs))
        new = [self._requeued.pop(0) if self._requeued else self._sampler.next() for _ in range(count)]
        self.prompt_refs += new

        # Each new rollout goes to the rank with the fewest open ones, among those that have room.
        shares = [0] * ranks.size
        queue = sorted((load, rank) for rank, load in enumerate(under_way) if held[rank] < self._capacity[rank])
        for _ in range(len(new) * settings.answers):
            load, rank = heapq.heappop(queue)
            shares[rank] += 1
            if held[rank] + shares[rank] < self._capacity[rank]:
                heapq.heappush(queue, (load + 1, rank))
        # Each rank takes consecutive rollouts, so that the answers to one prompt mostly share a prefill.
        first = sum(shares[: ranks.rank])
        places = (divmod(index, settings.answers) for index in range(first, first + shares[ranks.rank]))
        if is_holder(self._mesh):
            self.rollouts += [Rollout(new[prompt], answer) for prompt, answer in places]

    def should_pause(self, step: int, done: int, still_open: int) -> bool:
        """Returns whether to pause: ``rl.pause_share`` of the rollouts are done, and some group can be trained on.

        No group may stay open whose tokens would be older than ``rl.engine.max_staleness`` in the step after `step`.
        """
        limit = self._settings.engine.max_staleness
        if limit == 0 or done < self._settings.pause_share * (done + still_open) - 1e-9:
            return False
        open_answers, done_answers, due_answers = self._counts(None if limit is None else step - limit)
        is_open = open_answers > 0
        return bool((~is_open & (done_answers > 0)).any() and not (is_open & (due_answers > 0)).any())

    def _counts(self, due_step: int | None = None) -> np.ndarray:
        """Returns [3, prompts]: each prompt's rollouts on all ranks that are open, done, and begun by `due_step`."""
        place = {prompt_ref.serial: index for index, prompt_ref in enumerate(self.prompt_refs)}
        counts = np.zeros((3, len(place)), np.int64)
        for rollout in self.rollouts:
            prompt = place[rollout.prompt_ref.serial]
            if rollout.is_open:
                counts[0, prompt] += 1
            elif rollout.phase is RolloutPhase.DONE:
                counts[1, prompt] += 1
            if due_step is not None and _began_by(rollout, due_step):
                counts[2, prompt] += 1
        return total(self._mesh, counts)

    def _restart_stale(self, step: int) -> int:
        """Restarts the rollouts that are too old to be trained on in `step`, and returns the number of their prompts.

        Only a resume with a lower ``rl.engine.max_staleness`` finds any.
        """
        limit = self._settings.engine.max_staleness
        if limit is None or not self.prompt_refs:
            return 0
        too_old = step - limit - 1
        prompts = int(np.count_nonzero(self._counts(too_old)[2]))
        self.rollouts = [
            Rollout(rollout.prompt_ref, rollout.answer) if _began_by(rollout, too_old) else rollout
            for rollout in self.rollouts
        ]
        return prompts

    def take_finished(self) -> tuple[list[PromptRef], list[Rollout], int]:
        """Removes the prompts that have no open rollout.

        Returns them, this rank's rollouts of them, and the number of rollouts that stay open on all ranks.
        """
        open_answers = self._counts()[0]
        finished = [prompt_ref for prompt_ref, count in zip(self.prompt_refs, open_answers, strict=True) if not count]
        leaving = {prompt_ref.serial for prompt_ref in finished}
        taken = [rollout for rollout in self.rollouts if rollout.prompt_ref.serial in leaving]
        self.prompt_refs = [prompt_ref for prompt_ref in self.prompt_refs if prompt_ref.serial not in leaving]
        self.rollouts = [rollout for rollout in self.rollouts if rollout.prompt_ref.serial not in leaving]
        return finished, taken, int(open_answers.sum())

    def drop(self) -> list[Rollout]:
        """Empties the buffer, and returns this rank's rollouts."""
        dropped = self.rollouts
        self.prompt_refs = []
        self.rollouts = []
        self._requeued = []
        return dropped

    def state_dict(self) -> dict[str, Any]:
        """Writes this rank's rollouts into `table`, and returns the rest of the state as JSON."""
        table = self.table.data.zero_().numpy()
        for row, rollout in zip(table, self.rollouts, strict=False):
            data = rollout.to_bytes()
            # A row has no room for images, nor for messages that hardly compress. Such a rollout restarts on a resume.
            if rollout.images or len(data) > len(row):
                data = Rollout(rollout.prompt_ref, rollout.answer).to_bytes()
            row[: len(data)] = np.frombuffer(data, np.uint8)
        state = {
            "order": self._sampler.state(),
            "tasks": self._sampler.identities,
            "answers": self._settings.answers,
            "begun": list(self.prompt_refs),
            "again": list(self._requeued),
        }
        return _FORMAT.with_header(state)

    def begin(self, order: dict[str, Any] | None) -> None:
        """Empties the buffer, and puts the prompt sampler in the state `order`, or with None at its beginning."""
        self.drop()
        self._sampler.restore(order)

    def restore(self, reader: CheckpointReader, *, new_data: bool) -> tuple[int, str] | None:
        """Loads the buffer from a checkpoint. `new_data` says that a task's file has changed.

        If the saved rollouts do not fit the current settings or problems, their prompts begin again. It then returns
        the number of those prompts and the reason, and otherwise None.
        """
        state = reader.state["rl"]
        _FORMAT.check(state, f"the RL state of {reader.checkpoint.folder}")
        self.begin(state["order"])
        begun = [PromptRef(*prompt_ref) for prompt_ref in state["begun"]]
        requeued = [PromptRef(*prompt_ref) for prompt_ref in state["again"]]
        saved_identities = state["tasks"]
        identities = self._sampler.identities
        same_shape = tuple(reader.index.tensors[ROLLOUT_TABLE]["shape"]) == self.table.shape
        same_tasks = (
            saved_identities == identities and not new_data and all(map(self._sampler.could_draw, (*begun, *requeued)))
        )
        if same_tasks and same_shape and state["answers"] == self._settings.answers:
            reader.fill({ROLLOUT_TABLE: self.table})
            self.prompt_refs = begun
            self._requeued = requeued
            # An unused row is all zeros, and a zlib stream never begins with 0.
            self.rollouts = [Rollout.from_bytes(row.tobytes()) for row in self.table.data.numpy() if row[0]]
            stale = self._restart_stale(reader.state["step"] + 1)
            return (stale, "they are older than rl.engine.max_staleness") if stale else None
        remapped = [
            self._sampler.remap(prompt_ref, saved_identities[prompt_ref.task]) for prompt_ref in (*begun, *requeued)
        ]
        self._requeued = [prompt_ref for prompt_ref in remapped if prompt_ref]
        sizes = "data.seq_len, or rl.prompts, answers, backlog or snapshot_kb"
        return (len(begun), f"{sizes if same_tasks else 'rl.tasks'} has changed") if begun else None
