"""Converts between tokens and steps, for a run whose earlier steps may have had other batches than its config gives."""

from __future__ import annotations

import bisect
from collections import Counter
from typing import Any

from k3train.config.phases import segments_of, steps_by_segment
from k3train.config.schema import Config


def batches_until(running: Config, state: dict[str, Any] | None, step: int) -> dict[str, Any]:
    """Returns a state for `TokenCounts`, of a run that has gone on from its checkpoint to `step` under `running`."""
    saved_step = state["step"] if state else 0
    since = [
        {"first_step": max(each.first_step, saved_step + 1), "global_batch": each.global_batch, "seq_len": each.seq_len}
        for each, _ in steps_by_segment(running, saved_step, step)
    ]
    return {"step": max(step, saved_step), "data": [*(state or {}).get("data", ()), *since]}


class TokenCounts:
    """The tokens in a run's batches: up to the checkpoint with this `state` as they were, and then as configured.

    Batches that a rollback has skipped do not count. The config's last phase has no end here.
    """

    def __init__(self, config: Config, state: dict[str, Any] | None) -> None:
        # A phase at step 0 belongs to the run of model.pretrained.
        past = [phase for phase in (state or {}).get("data", ()) if phase["first_step"]]
        done = state["step"] if state and past else 0
        # The batch and the sequence length, from the step after each key on.
        shapes = {0: (0, 0)} | {phase["first_step"] - 1: (phase["global_batch"], phase["seq_len"]) for phase in past}
        shapes |= {max(each.first_step - 1, done): (each.global_batch, each.seq_len) for each in segments_of(config)}
        self._steps = list(shapes)
        self._seq_lens = [seq_len for _, seq_len in shapes.values()]
        self._sizes = [batch * seq_len for batch, seq_len in shapes.values()]
        self._tokens = [0]
        for step, next_step, size in zip(self._steps, self._steps[1:], self._sizes, strict=False):
            self._tokens.append(self._tokens[-1] + (next_step - step) * size)

    def until(self, step: int) -> int:
        """Returns the tokens in the steps up to and including `step`."""
        index = bisect.bisect_right(self._steps, step) - 1
        return self._tokens[index] + (step - self._steps[index]) * self._sizes[index]

    def by_seq_len(self, step: int) -> dict[int, int]:
        """Returns the tokens in the steps up to and including `step`, by the length of their sequences."""
        tokens: Counter[int] = Counter()
        for after, last, seq_len in zip(self._steps, [*self._steps[1:], step], self._seq_lens, strict=True):
            if after < step:
                tokens[seq_len] += self.until(min(last, step)) - self.until(after)
        return tokens

    def steps_for(self, tokens: int, after: int = 0) -> int:
        """Returns the fewest steps after step `after` that hold `tokens`."""
        total = self.until(after) + tokens
        index = bisect.bisect_right(self._tokens, total) - 1
        return self._steps[index] - (self._tokens[index] - total) // self._sizes[index] - after

    def last_steps_for(self, tokens: int, last_step: int) -> int:
        """Returns the fewest steps at the end of a run that hold `tokens`, or all of them if they hold less."""
        before = self.until(last_step) - tokens
        return last_step if before < 0 else last_step - (self.steps_for(before + 1) - 1)
