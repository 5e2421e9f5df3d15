"""From logits to tokens. A draw depends on the sequence's seed and position alone, and so not on its batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from k3train.errors import InputError


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int
    stop_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        ranges = {
            "max_new_tokens": (isinstance(self.max_new_tokens, int) and self.max_new_tokens >= 0, "a count"),
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_k": (self.top_k is None or (isinstance(self.top_k, int) and self.top_k > 0), "a count above 0"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
        }
        for name, (within, wanted) in ranges.items():
            if not within:
                raise InputError(f"{name}={getattr(self, name)} must be {wanted}")


def choose_tokens(logits: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For `logits` [rows, V]: the tokens, and the model's own log-probabilities of them, before any setting."""
    log_probabilities = logits.float().log_softmax(-1)
    tokens = log_probabilities.argmax(-1)
    for setting, rows in _alike(settings).items():
        draws = uniform([settings[row] for row in rows], [positions[row] for row in rows], logits.device)
        tokens[rows] = pick(_weights(log_probabilities[rows], *setting), draws)
    return tokens, log_probabilities.gather(1, tokens[:, None])[:, 0]


def distributions(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """[rows, V]: what `choose_tokens` draws from, for settings that all have a temperature."""
    found = torch.empty_like(logits, dtype=torch.float32)
    for setting, rows in _alike(settings).items():
        weights = _weights(logits[rows].float(), *setting)
        found[rows] = weights.div_(weights.sum(-1, keepdim=True)).float()
    return found


def uniform(settings: Sequence[Sampling], positions: Sequence[int], device: torch.device, use: str = "") -> Tensor:
    """It lies in (0, 1], so a token without weight is never drawn. Each `use` has draws of its own."""
    keys = (f"{each.seed} {position}{use}" for each, position in zip(settings, positions, strict=True))
    draws = [xxhash.xxh3_64_intdigest(key.encode()) >> 11 for key in keys]
    return (torch.tensor(draws, dtype=torch.float64, device=device) + 1) / 2**53


def pick(weights: Tensor, draws: Tensor) -> Tensor:
    ends = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(ends, draws[:, None] * ends[:, -1:])[:, 0].clamp_(max=ends.shape[1] - 1)


def _alike(settings: Sequence[Sampling]) -> dict[tuple[float, int | None, float], list[int]]:
    alike: dict[tuple[float, int | None, float], list[int]] = {}
    for row, each in enumerate(settings):
        if each.temperature:
            alike.setdefault((each.temperature, each.top_k, each.top_p), []).append(row)
    return alike


def _weights(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    weights = (logits - logits.amax(-1, keepdim=True)).double().div_(temperature).exp_()
    if top_k or top_p < 1:
        best, order = weights.sort(descending=True, stable=True)
        if top_k:
            best[:, top_k:] = 0
        best *= best.cumsum(-1) - best < top_p * best.sum(-1, keepdim=True)
        weights.scatter_(1, order, best)
    return weights
