"""Samples tokens from logits. A draw depends only on the sequence's seed and position, and so not on its batch."""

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
    """One sequence's settings. A temperature of 0 is greedy. Saved sequences store these fields."""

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
    """Samples a token for each row of `logits` [rows, V], at its position among its sequence's new tokens.

    Returns the tokens and the model's own log-probabilities of them, before temperature, top-k and top-p.
    """
    log_probabilities = logits.float().log_softmax(-1)
    tokens = log_probabilities.argmax(-1)
    for setting, rows in _rows_by_filter(settings).items():
        draws = uniform([settings[row] for row in rows], [positions[row] for row in rows], logits.device)
        tokens[rows] = pick(_filtered_weights(log_probabilities[rows], *setting), draws)
    return tokens, log_probabilities.gather(1, tokens[:, None])[:, 0]


def distributions(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Returns the probabilities [rows, V] that `choose_tokens` samples from. No temperature may be 0."""
    found = torch.empty_like(logits, dtype=torch.float32)
    for setting, rows in _rows_by_filter(settings).items():
        weights = _filtered_weights(logits[rows].float(), *setting)
        found[rows] = weights.div_(weights.sum(-1, keepdim=True)).float()
    return found


def uniform(settings: Sequence[Sampling], positions: Sequence[int], device: torch.device, use: str = "") -> Tensor:
    """Returns a random number for each row, from a hash of its seed, its position and `use`.

    `use` is a label that makes several draws at one position independent: speculative decoding has one to draft a token
    and another to accept it. The numbers lie in (0, 1], so a token of zero weight is never drawn.
    """
    keys = (f"{each.seed} {position}{use}" for each, position in zip(settings, positions, strict=True))
    # Keeps 53 of the hash's 64 bits, which is as many as a float64 holds exactly.
    draws = [xxhash.xxh3_64_intdigest(key.encode()) >> 11 for key in keys]
    return (torch.tensor(draws, dtype=torch.float64, device=device) + 1) / 2**53


def pick(weights: Tensor, draws: Tensor) -> Tensor:
    """Samples an index from each row of unnormalized `weights`, by inverting its cumulative sum at `draws`."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(ends, draws[:, None] * ends[:, -1:])[:, 0].clamp_(max=ends.shape[1] - 1)


def _rows_by_filter(settings: Sequence[Sampling]) -> dict[tuple[float, int | None, float], list[int]]:
    """Groups the rows that are not greedy by their temperature, top-k and top-p."""
    rows_by_filter: dict[tuple[float, int | None, float], list[int]] = {}
    for row, each in enumerate(settings):
        if each.temperature:
            rows_by_filter.setdefault((each.temperature, each.top_k, each.top_p), []).append(row)
    return rows_by_filter


def _filtered_weights(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """Returns unnormalized probabilities after temperature, top-k and top-p."""
    weights = (logits - logits.amax(-1, keepdim=True)).double().div_(temperature).exp_()
    if top_k or top_p < 1:
        best, order = weights.sort(descending=True, stable=True)
        if top_k:
            best[:, top_k:] = 0
        # Top-p: a token stays if the likelier tokens together have less than `top_p` of the weight that top-k left. So
        # the likeliest token always stays.
        best *= best.cumsum(-1) - best < top_p * best.sum(-1, keepdim=True)
        weights.scatter_(1, order, best)
    return weights
