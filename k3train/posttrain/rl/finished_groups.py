"""The groups whose rollouts have all ended, with a few numbers for each rollout that every rank knows.

A group is all the rollouts (sampled answers) of one prompt, and may be spread over several ranks. Each rank writes its
own rollouts' numbers into a table of zeros, and one all-reduce gives every rank the whole table.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from k3train.parallel.mesh import Mesh
from k3train.posttrain.environments.protocol import TOOL_ERROR, all_calls
from k3train.posttrain.rl.holders import total
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase

_MOST_PARTS = 64  # The number of named parts that get a table, and so a curve. They are the first by name.


def first_of_any_rank(mesh: Mesh, own: Any) -> Any:
    """Returns, on every rank, the JSON value `own` of the lowest rank that has one, or None."""
    ranks = mesh.world
    data = json.dumps(own).encode() if own else b""
    sizes = np.zeros(ranks.size, np.int64)
    sizes[ranks.rank] = len(data)
    sizes = total(mesh, sizes)
    if not sizes.any():
        return None
    sender = int(np.flatnonzero(sizes)[0])
    sent = bytearray(data) if sender == ranks.rank else bytearray(int(sizes[sender]))
    return json.loads(total(mesh, np.frombuffer(sent, np.uint8)).tobytes())


def _part_names(mesh: Mesh, rollouts: Sequence[Rollout]) -> list[str]:
    """Returns, on every rank, the first `_MOST_PARTS` names of parts that any rank's rollouts have."""
    own = {name for rollout in rollouts for name in rollout.parts}
    names: list[str] = []
    while True:
        with_own = sorted(own.union(names))[:_MOST_PARTS]
        longer = first_of_any_rank(mesh, with_own if with_own != names else None)
        if longer is None:
            return names
        names = longer


class _CallCounts(NamedTuple):
    total: int
    malformed: int
    refused: int  # Valid calls that their tool refused.


def _call_counts(rollout: Rollout) -> _CallCounts:
    """Counts a rollout's tool calls."""
    calls = 0
    malformed = 0
    refused = 0
    was_run = False
    for message in rollout.messages:
        if message["role"] == "assistant":
            calls += len(all_calls(message))
            malformed += len(message.get("invalid_tool_calls") or ())
            was_run = not message.get("invalid_tool_calls")
        elif was_run and message["role"] == "tool" and message["content"].startswith(TOOL_ERROR):
            refused += 1
    return _CallCounts(calls, malformed, refused)


class _RolloutFacts(NamedTuple):
    """The numbers of one rollout that all ranks learn. `FinishedGroups` explains them."""

    done: bool
    truncated: bool
    is_chat: bool
    tokens: int
    generated: int
    length: int
    calls: int
    malformed_calls: int
    tool_errors: int
    score: float
    reference: float
    parts: int

    @classmethod
    def of(cls, rollout: Rollout, reference: float | None) -> _RolloutFacts:
        calls = _call_counts(rollout)
        return cls(
            done=rollout.phase is RolloutPhase.DONE,
            truncated=rollout.truncated,
            is_chat=isinstance(rollout.prompt, list),
            tokens=len(rollout.tokens),
            generated=rollout.generated,
            length=rollout.length,
            calls=calls.total,
            malformed_calls=calls.malformed,
            tool_errors=calls.refused,
            score=np.nan if rollout.score is None else rollout.score,
            reference=np.nan if reference is None else reference,
            parts=len(rollout.parts),
        )


class FinishedGroups:
    """Shares the numbers of finished rollouts among all ranks, which construct it together.

    The rollouts themselves stay where they were sampled: `own` are this rank's. Each array is [prompts, answers], and
    is the same on every rank. `reference_of` gives a rollout's reference length.
    """

    def __init__(
        self,
        mesh: Mesh,
        prompt_refs: Sequence[PromptRef],
        answers: int,
        own: Sequence[Rollout],
        reference_of: Callable[[Rollout], float | None],
    ) -> None:
        self.prompt_refs = prompt_refs
        self.own = own
        self._prompts = {prompt_ref.serial: index for index, prompt_ref in enumerate(prompt_refs)}
        table = np.zeros((len(_RolloutFacts._fields), len(prompt_refs), answers))
        for rollout in own:
            table[:, *self.place(rollout)] = _RolloutFacts.of(rollout, reference_of(rollout))
        facts = dict(zip(_RolloutFacts._fields, total(mesh, table), strict=True))
        self.done = facts["done"].astype(bool)  # False if its environment failed.
        self.truncated = facts["truncated"].astype(bool)
        self.is_chat = facts["is_chat"].astype(bool)
        self.tokens = facts["tokens"].astype(np.int64)  # With the prompt and the environment's turns.
        self.generated = facts["generated"].astype(np.int64)
        self.length = facts["length"].astype(np.int64)  # The tokens that count against an effort budget.
        self.calls = facts["calls"].astype(np.int64)  # Tool calls.
        self.malformed_calls = facts["malformed_calls"].astype(np.int64)
        self.tool_errors = facts["tool_errors"].astype(np.int64)
        self.score = facts["score"]  # The verifier's, or NaN.
        self.reference = facts["reference"]  # The reference length, or NaN.
        self.part_counts = facts["parts"].astype(np.int64)
        # The values of each named part of the score, with NaN for a rollout that lacks it.
        self.parts = self._shared_parts(mesh) if self.part_counts.any() else {}

    def _shared_parts(self, mesh: Mesh) -> dict[str, np.ndarray]:
        names = _part_names(mesh, self.own)
        table = np.zeros((len(names), *self.done.shape))
        for rollout in self.own:
            table[:, *self.place(rollout)] = [rollout.parts.get(name, np.nan) for name in names]
        return dict(zip(names, total(mesh, table), strict=True))

    def place(self, rollout: Rollout) -> tuple[int, int]:
        """Returns a rollout's index in the arrays."""
        return self._prompts[rollout.prompt_ref.serial], rollout.answer
