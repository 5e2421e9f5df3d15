"""pass@k: the probability that at least one of k answers to a problem passes.

From n answers of which c pass, 1 − C(n − c, k) / C(n, k) estimates it without bias.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from k3train.config.posttrain import RLConfig

_ROUNDING = 1e-9  # Parts such as 0.7, 0.2 and 0.1 may add up to just under 1.


def reported_ks(settings: RLConfig) -> list[int]:
    """Returns each k for which a validation reports pass@k. There is none unless a setting asks for it."""
    answers = settings.validation_answers
    if settings.pass_at:
        return sorted(set(settings.pass_at))
    if answers == 1 and settings.pass_score is None:
        return []
    return sorted({answers, *(1 << power for power in range(answers.bit_length()))})


def pass_at_k(scores: Sequence[float], settings: RLConfig) -> dict[int, float]:
    """Estimates one problem's pass@k from the scores of its answers, for each reported k that it has enough for."""
    needed = 1.0 if settings.pass_score is None else settings.pass_score
    answers = len(scores)
    wrong = sum(score < needed - _ROUNDING for score in scores)
    return {k: 1 - math.comb(wrong, k) / math.comb(answers, k) for k in reported_ks(settings) if k <= answers}
