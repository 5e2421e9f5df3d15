"""where the large gaps between a token's log-probability in sampling and in training come from: MODEL=a tiny-sft run"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import k3train
from benchmarks.measure import k3, report
from k3train.config import Config
from k3train.model.moe import Experts, Router
from k3train.posttrain.rl.decoder import Decoder
from k3train.posttrain.rl.objective import PolicyObjective
from tests.support.policies import new_rl_module
from tests.support.ranks import on_ranks

_STEPS = int(os.environ.get("STEPS", 60))
_LARGE_GAP = 1e-3


@dataclass
class StepGaps:
    tokens: int = 0
    gap: float = 0.0
    replayed_gap: float = 0.0  # With the experts that sampling chose, and with its roundings to MXFP8.
    other_experts: int = 0  # The choices that the replay had to change.
    other_roundings: int = 0


def _prefixes(tokens: Iterable[int]) -> Iterator[int]:
    """A hash of each prefix, by which a token is known in both passes."""
    return itertools.islice(itertools.accumulate(tokens, lambda key, token: hash((key, token)), initial=0), 1, None)


class Replay:
    """Records each discrete decision of sampling, and runs each training pass once more with those."""

    def __init__(self, module: Any) -> None:
        self.step = StepGaps()
        self._module = module
        self._recorded: dict[tuple[Any, ...], torch.Tensor] = {}
        self._keys: list[int] = []  # Of the tokens of the pass that is under way.
        self._ids = torch.empty(0)  # The experts that the last router chose for those.
        self._mode = "off"
        self._run = Decoder.run
        self._choose = Router.choose
        self._as_input = Experts.as_input
        self._forward_backward = module.model.forward_backward

    def run(self, decoder: Decoder, chunks: Any) -> Any:
        self._mode = "record"
        self._keys = []
        for rollout, ids in chunks.items():
            start = decoder._slots[rollout].length
            self._keys += list(_prefixes(rollout.tokens))[start : start + len(ids)]
        return self._run(decoder, chunks)

    def choose(self, router: Router, scores: torch.Tensor) -> torch.Tensor:
        own = self._choose(router, scores)
        self._ids = self._as_sampled(own, [(router, key) for key in self._keys])
        self.step.other_experts += int((own.sort().values != self._ids.sort().values).any(1).sum())
        return self._ids

    def as_input(self, experts: Experts, x: torch.Tensor) -> torch.Tensor:
        """Its rows are the tokens, or else each token's copies in the order of their experts."""
        own = self._as_input(experts, x)
        if not experts.quantized or self._mode == "off":
            return own
        if len(x) == len(self._keys):
            keys: list[tuple[Any, ...]] = [(experts, key) for key in self._keys]
        else:
            chosen, order = self._ids.flatten().sort(stable=True)
            tokens = (order // self._ids.shape[1]).tolist()
            keys = [(experts, self._keys[token], expert) for token, expert in zip(tokens, chosen.tolist(), strict=True)]
        sampled = self._as_sampled(own.detach(), keys)
        self.step.other_roundings += int((sampled != own).sum())
        return own + (sampled - own).detach()

    def _as_sampled(self, rows: torch.Tensor, keys: list[tuple[Any, ...]]) -> torch.Tensor:
        if self._mode == "record":
            self._recorded.update(zip(keys, rows.clone(), strict=True))
        if self._mode != "replay":
            return rows
        return torch.stack([self._recorded.get(key, row) for key, row in zip(keys, rows, strict=True)])

    def forward_backward(self, batch: Any, _: int, objective: PolicyObjective) -> torch.Tensor:
        self._keys = []
        for ids in np.split(batch.ids.ravel(), np.flatnonzero(batch.starts)[1:]):
            self._keys += _prefixes(ids.tolist())
        self._mode = "replay"
        replayed = PolicyObjective(self._module.config, objective._packed, None, torch.device("cpu"))
        self._forward_backward(batch, len(batch.ids), replayed)
        self.step.replayed_gap = float(replayed.largest_gap)
        self._mode = "off"
        self._recorded.clear()
        return self._forward_backward(batch, len(batch.ids), objective)


def _steps(config: Config) -> list[StepGaps]:
    module = new_rl_module(config)
    replay = Replay(module)
    module.model.forward_backward = replay.forward_backward
    steps = []
    with (
        mock.patch.object(Decoder, "run", lambda decoder, chunks: replay.run(decoder, chunks)),
        mock.patch.object(Router, "choose", lambda router, scores: replay.choose(router, scores)),
        mock.patch.object(Experts, "as_input", lambda experts, x: replay.as_input(experts, x)),
    ):
        for _ in range(_STEPS):
            replay.step = StepGaps()
            line = module.train_step()
            steps.append(replace(replay.step, tokens=line["tokens"], gap=line["log_prob_gap"]))
    module.close()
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
        (steps,) = on_ranks(1, _steps, config, seconds=3600)
        report(f"train.qat={qat}", f"{sum(step.tokens for step in steps):,} sampled tokens in {len(steps)} steps")
        largest = max(step.gap for step in steps), max(step.replayed_gap for step in steps)
        report("  the largest gap; with sampling's experts and roundings", "{:.1e}; {:.1e}".format(*largest))
        for step in steps:
            if step.gap > _LARGE_GAP:
                figure = f"{step.gap:.1e}; {step.replayed_gap:.1e}; {step.other_roundings}; {step.other_experts}"
                report("  a large gap; replayed; other roundings; other experts", figure)
