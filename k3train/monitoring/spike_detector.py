"""Notices a loss that is far above the usual one. All follows from the losses so far, so a resume changes nothing."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import dataclass, field

from k3train.config.resilience import SPIKE_WINDOW

_FEWEST = 8
_RECENT = 8
_LEAST_RISE = 0.05  # Of the usual loss. A large batch has so little noise that a harmless ripple would stand out.
_SIGMA_PER_DIFFERENCE = math.sqrt(math.pi) / 2


@dataclass
class LossSpikeDetector:
    losses: list[float] = field(default_factory=list)  # The last that were not part of a spike.
    length: int = 0  # The steps of the spike that is under way.
    first_step: int = 0  # Of that spike.
    best: float | None = None  # The lowest median of a full window.
    earlier: float | None = None  # The usual loss under the settings before these.

    @property
    def usual(self) -> float:
        """The recent losses follow a falling curve, and the best window does not follow a rising one."""
        if not self.losses:
            assert self.earlier is not None
            return self.earlier
        level = min(statistics.median(self.losses[-_RECENT:]), statistics.median(self.losses))
        return level if self.best is None else min(level, self.best)

    @property
    def has_diverged(self) -> bool:
        """Whether the spike has lasted a whole window. Later steps are judged by the new level."""
        return self.length >= SPIKE_WINDOW

    def for_other_data(self) -> LossSpikeDetector:
        """A watch for steps whose losses cannot be compared with these."""
        return LossSpikeDetector(earlier=self.usual if self.losses else self.earlier)

    def add(self, step: int, loss: float, threshold: float, uniform_loss: float) -> None:
        """A spike lasts until the loss is half-way back. `uniform_loss` is that of a model that knows nothing."""
        if self.has_diverged:
            self.losses = []
            self.length = 0
            self.best = None
            self.earlier = None
        if self._is_high(loss, threshold, uniform_loss):
            if not self.length:
                self.first_step = step
            self.length += 1
            return
        self.losses = [*self.losses[1 - SPIKE_WINDOW :], loss]
        self.length = 0
        if len(self.losses) == SPIKE_WINDOW:
            level = statistics.median(self.losses)
            self.best = level if self.best is None else min(self.best, level)

    def _is_high(self, loss: float, threshold: float, uniform_loss: float) -> bool:
        if len(self.losses) >= _FEWEST:
            return loss - self.usual > self._allowed_rise(threshold) / (2 if self.length else 1)
        # Too few steps say nothing of the noise. Twice a guess's loss is a blow-up on any data.
        has_level = bool(self.losses) or self.earlier is not None
        return has_level and loss > 2 * max(self.usual, uniform_loss)

    def _allowed_rise(self, threshold: float) -> float:
        """Noise is measured from step to step, which a trend hardly touches. Few steps say little of it."""
        differences = [abs(b - a) for a, b in itertools.pairwise(self.losses)]
        noise = _SIGMA_PER_DIFFERENCE * statistics.fmean(differences) * (1 + 2 / len(differences))
        return max(threshold * noise, _LEAST_RISE * abs(self.usual))
