"""Speculative sampling: which drafted tokens stand, so that the output has the model's own distribution.

A token x from the draft's q stands with probability min(1, p(x) / q(x)). The first that falls is replaced by a draw
from max(p − q, 0), and if none falls, the model adds one from p. At temperature 0 that is plain agreement.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from k3train.model.generation.sampling import Sampling, distributions, pick, uniform


class Proposal:
    """For rows with `settings` whose next tokens are at `positions`."""

    def __init__(self, settings: Sequence[Sampling], positions: Sequence[int]) -> None:
        self._drawing = [row for row, each in enumerate(settings) if each.temperature]
        self._settings = [settings[row] for row in self._drawing]
        self._positions = [positions[row] for row in self._drawing]
        self._tokens: list[Tensor] = []
        self._drawn_from: list[Tensor] = []

    @property
    def tokens(self) -> Tensor:
        """[rows, steps]"""
        return torch.stack(self._tokens, 1)

    def _uniform(self, step: int, use: str, device: torch.device) -> Tensor:
        return uniform(self._settings, [position + step for position in self._positions], device, use)

    def add(self, logits: Tensor) -> Tensor:
        """Chooses the next step's tokens by the draft's `logits` [rows, V]."""
        tokens = logits.argmax(-1)
        if self._drawing:
            self._drawn_from.append(q := distributions(logits[self._drawing], self._settings))
            tokens[self._drawing] = pick(q, self._uniform(len(self._tokens), " draft", logits.device))
        self._tokens.append(tokens)
        return tokens

    def verify(self, logits: Tensor) -> list[list[tuple[int, float]]]:
        """By the model's `logits` [rows, steps + 1, V]: each row's new tokens, with the model's log-probabilities."""
        log_probabilities = logits.float().log_softmax(-1)
        drafted = self.tokens
        tokens = log_probabilities.argmax(-1)
        stands = tokens[:, :-1] == drafted
        if rows := self._drawing:
            for step, q in enumerate(self._drawn_from):
                p = distributions(log_probabilities[rows, step], self._settings)
                x = drafted[rows, step, None]
                ratio = (p.gather(1, x) / q.gather(1, x))[:, 0]
                stands[rows, step] = stood = self._uniform(step, " accept", p.device) <= ratio
                rest = (p - q).clamp_(min=0)
                # Nothing is left where only rounding parts the two, or the draft is not finite.
                other = pick(rest.where(rest.sum(-1, keepdim=True) > 0, p), self._uniform(step, "", p.device))
                tokens[rows, step] = x[:, 0].where(stood, other)
            p = distributions(log_probabilities[rows, -1], self._settings)
            tokens[rows, -1] = pick(p, self._uniform(len(self._tokens), "", p.device))
        counts = stands.cumprod(1).sum(1) + 1
        chosen = log_probabilities.gather(2, tokens[..., None])[..., 0]
        by_row = zip(counts.tolist(), tokens.tolist(), chosen.tolist(), strict=True)
        return [list(zip(ids, values, strict=True))[:count] for count, ids, values in by_row]
