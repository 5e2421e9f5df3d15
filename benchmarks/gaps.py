"""where the large gaps between a token's log-probability in sampling and in training come from: MODEL=a tiny-sft run"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import k3train
from benchmarks.measure import k3, report
from k3train.config import Config
from k3train.model.moe import Router
from k3train.posttrain.rl.decoder import Decoder
from k3train.posttrain.rl.objective import PolicyObjective
from tests.support.policies import new_learner
from tests.support.ranks import on_ranks

_STEPS = int(os.environ.get("STEPS", 40))
_LARGE_GAP = 1e-3


@dataclass
class StepGaps:
    tokens: int
    gap: float
    replayed_gap: float  # With each token sent to the experts that sampling chose for it.
    margins: list[float]  # For each choice that differs: the lead of the last chosen expert over the next.


def _prefixes(tokens: Iterable[int]) -> Iterator[int]:
    """A hash of each prefix, by which a token is known in both passes."""
    return itertools.islice(itertools.accumulate(tokens, lambda key, token: hash((key, token)), initial=0), 1, None)


class RoutingReplay:
    """Records the experts that sampling chooses, and runs each training pass once more with those."""

    def __init__(self, learner: Any) -> None:
        self.step = StepGaps(0, 0, 0, [])
        self._learner = learner
        self._chosen: dict[tuple[Router, int | None], torch.Tensor] = {}
        self._keys: list[int | None] = []  # Of the rows of the pass that is under way.
        self._mode = "off"
        self._choose = Router.choose
        self._run = Decoder.run
        self._forward_backward = learner.model.forward_backward

    def run(self, decoder: Decoder, chunks: Any) -> Any:
        self._mode = "record"
        self._keys = []
        for rollout, ids in chunks.items():
            start = decoder._places[rollout].length
            self._keys += list(_prefixes(rollout.tokens))[start : start + len(ids)]
        return self._run(decoder, chunks)

    def choose(self, router: Router, scores: torch.Tensor) -> torch.Tensor:
        ids = self._choose(router, scores)
        for row, key in enumerate(self._keys if self._mode != "off" else ()):
            if self._mode == "record":
                self._chosen[router, key] = ids[row]
            elif (sampled := self._chosen.get((router, key))) is not None and {*sampled.tolist()} != {
                *ids[row].tolist()
            }:
                best = (scores[row] + router.e_score_correction_bias).sort(descending=True).values
                self.step.margins.append(float(best[router.chosen - 1] - best[router.chosen]))
                ids[row] = sampled
        return ids

    def forward_backward(self, batch: Any, micro_batch: int, objective: PolicyObjective) -> torch.Tensor:
        self._keys = []
        for ids in np.split(batch.ids.ravel(), np.flatnonzero(batch.starts)[1:]):
            self._keys += _prefixes(ids.tolist())
        self._mode = "replay"
        replayed = PolicyObjective(self._learner.config, objective._packed, None, torch.device("cpu"))
        self._forward_backward(batch, len(batch.ids), replayed)
        self.step.replayed_gap = float(replayed.largest_gap)
        self._mode = "off"
        self._chosen.clear()
        return self._forward_backward(batch, len(batch.ids), objective)


def _steps(config: Config) -> list[StepGaps]:
    learner = new_learner(config)
    replay = RoutingReplay(learner)
    learner.model.forward_backward = replay.forward_backward
    steps = []
    with (
        mock.patch.object(Decoder, "run", lambda decoder, chunks: replay.run(decoder, chunks)),
        mock.patch.object(Router, "choose", lambda router, scores: replay.choose(router, scores)),
    ):
        for _ in range(_STEPS):
            replay.step = StepGaps(0, 0, 0, [])
            line = learner.train_step()
            steps.append(StepGaps(line["tokens"], line["log_prob_gap"], replay.step.replayed_gap, replay.step.margins))
    learner.close()
    return steps


def main(folder: Path) -> None:
    model = os.environ.get("MODEL") or folder / "sft"
    if "MODEL" not in os.environ:
        k3("train", "tiny-sft", f"run.dir={model}")
    sizes = "rl.prompts=8", "rl.answers=4", "rl.max_new_tokens=80", "data.seq_len=256", "rl.pause_share=1"
    sizes += "rl.max_rounds=1", "rl.temperature=1.5", "optim.lr=1e-5", "memory.dispatch=keep"
    for qat in ("true", "false"):
        settings = (
            f"model.pretrained={model}",
            "rl.tasks=[builtin:riddles]",
            f"train.qat={qat}",
            f"run.dir={folder / qat}",
        )
        config = k3train.load_config(
            "tiny-rl", ["model.num_hidden_layers=8", "model.attn_res_block_size=3", *sizes, *settings]
        )
        (steps,) = on_ranks(1, _steps, config)
        report(f"train.qat={qat}", f"{sum(step.tokens for step in steps):,} sampled tokens in {len(steps)} steps")
        largest = max(step.gap for step in steps), max(step.replayed_gap for step in steps)
        report("  the largest gap; with sampling's routing", "{:.1e}; {:.1e}".format(*largest))
        for step in steps:
            if step.gap > _LARGE_GAP or step.margins:
                margins = ", ".join(f"{margin:.0e}" for margin in step.margins[:4])
                figure = f"{step.gap:.1e}; {step.replayed_gap:.1e}; {len(step.margins)}, by {margins or 'nothing'}"
                report("  a step's gap; replayed; its other choices of experts", figure)
