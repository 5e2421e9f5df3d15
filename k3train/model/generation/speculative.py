"""Speculative sampling: accepts or rejects drafted tokens so that the output has the model's own distribution.

A token x from the draft's distribution q is accepted with probability min(1, p(x) / q(x)), where p is the model's. The
first rejected token is replaced by a draw from max(p − q, 0). If none is rejected, the model adds one more from p. At
temperature 0, a token is accepted if the model would have chosen it too.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from k3train.model.generation.sampling import Sampling, distributions, pick, uniform


class Proposal:
    """The drafted tokens of a batch of rows with these `settings`, whose next tokens are at `positions`."""

    def __init__(self, settings: Sequence[Sampling], positions: Sequence[int]) -> None:
        self._sampled_rows = [row for row, each in enumerate(settings) if each.temperature]  # The others are greedy.
        self._settings = [settings[row] for row in self._sampled_rows]
        self._positions = [positions[row] for row in self._sampled_rows]
        self._tokens: list[Tensor] = []
        self._draft_distributions: list[Tensor] = []

    @property
    def tokens(self) -> Tensor:
        """The drafted tokens, [rows, steps]."""
        return torch.stack(self._tokens, 1)

    def _uniform(self, step: int, use: str, device: torch.device) -> Tensor:
        return uniform(self._settings, [position + step for position in self._positions], device, use)

    def add(self, logits: Tensor) -> Tensor:
        """Drafts and returns one more token for each row, from the draft's `logits` [rows, V]."""
        tokens = logits.argmax(-1)
        if self._sampled_rows:
            q = distributions(logits[self._sampled_rows], self._settings)
            self._draft_distributions.append(q)
            tokens[self._sampled_rows] = pick(q, self._uniform(len(self._tokens), " draft", logits.device))
        self._tokens.append(tokens)
        return tokens

    def verify(self, logits: Tensor) -> list[list[tuple[int, float]]]:
        """Returns each row's new (token, log-probability) pairs, by the model's `logits` [rows, steps + 1, V]."""
        log_probabilities = logits.float().log_softmax(-1)
        drafted = self.tokens
        tokens = log_probabilities.argmax(-1)
        accepted = tokens[:, :-1] == drafted
        rows = self._sampled_rows
        if rows:
            for step, q in enumerate(self._draft_distributions):
                p = distributions(log_probabilities[rows, step], self._settings)
                x = drafted[rows, step, None]
                ratio = (p.gather(1, x) / q.gather(1, x))[:, 0]
                is_accepted = self._uniform(step, " accept", p.device) <= ratio
                accepted[rows, step] = is_accepted
                residual = (p - q).clamp_(min=0)
                # The residual is empty where p and q differ only by rounding, or q is not finite. p is used there.
                replacement = pick(
                    residual.where(residual.sum(-1, keepdim=True) > 0, p), self._uniform(step, "", p.device)
                )
                tokens[rows, step] = x[:, 0].where(is_accepted, replacement)
            p = distributions(log_probabilities[rows, -1], self._settings)
            tokens[rows, -1] = pick(p, self._uniform(len(self._tokens), "", p.device))
        # Each row keeps its tokens before the first rejection, and one more from the model.
        counts = accepted.cumprod(1).sum(1) + 1
        chosen = log_probabilities.gather(2, tokens[..., None])[..., 0]
        by_row = zip(counts.tolist(), tokens.tolist(), chosen.tolist(), strict=True)
        return [list(zip(ids, values, strict=True))[:count] for count, ids, values in by_row]
