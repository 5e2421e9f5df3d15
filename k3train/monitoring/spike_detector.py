"""Detects loss spikes: losses far above the usual level, measured against the loss's own noise."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import dataclass, field

from k3train.config.resilience import SPIKE_WINDOW

_MIN_STEPS_FOR_NOISE = 8
_RECENT_STEPS = 8
# The smallest spike, as a share of the usual loss. A large batch has so little noise that a harmless rise would count.
_MIN_RELATIVE_RISE = 0.05
# For Gaussian noise, the ratio of the standard deviation to the mean absolute difference between two samples.
_SIGMA_PER_DIFFERENCE = math.sqrt(math.pi) / 2


@dataclass
class LossSpikeDetector:
    """Follows the loss step by step. A spike is under way while `length` is above 0.

    The fields are its whole state, and are saved in checkpoints under these names, so a resume changes no result.
    """

    losses: list[float] = field(default_factory=list)
    """The last `SPIKE_WINDOW` losses that were not part of a spike."""
    length: int = 0
    """The number of steps in the present spike."""
    first_step: int = 0
    """The step at which that spike began."""
    best: float | None = None
    """The lowest median that a full window has had."""
    earlier: float | None = None
    """The usual loss before the data or the quantization last changed."""

    @property
    def usual(self) -> float:
        """The level against which a loss is judged.

        It is the lowest of three medians: of the last few losses, of the whole window, and `best`. The first keeps up
        with a falling curve, and `best` keeps a slowly rising loss from becoming the norm.
        """
        if not self.losses:
            assert self.earlier is not None
            return self.earlier
        level = min(statistics.median(self.losses[-_RECENT_STEPS:]), statistics.median(self.losses))
        return level if self.best is None else min(level, self.best)

    @property
    def has_diverged(self) -> bool:
        """Whether the spike has lasted a whole window. Later steps are judged by the new level."""
        return self.length >= SPIKE_WINDOW

    def after_data_change(self) -> LossSpikeDetector:
        """Returns a new detector for steps whose losses cannot be compared with these, as after a change of data."""
        return LossSpikeDetector(earlier=self.usual if self.losses else self.earlier)

    def add(self, step: int, loss: float, threshold: float, uniform_loss: float) -> None:
        """Takes one step's loss.

        A spike begins when the loss is `threshold` standard deviations above the usual, and lasts until it is half-way
        back. `uniform_loss` is the loss of a uniform guess, log(vocab_size).
        """
        if self.has_diverged:
            self.losses = []
            self.length = 0
            self.best = None
            self.earlier = None
        if self._is_high(loss, threshold, uniform_loss):
            if self.length == 0:
                self.first_step = step
            self.length += 1
            return
        self.losses = [*self.losses, loss][-SPIKE_WINDOW:]
        self.length = 0
        if len(self.losses) == SPIKE_WINDOW:
            level = statistics.median(self.losses)
            self.best = level if self.best is None else min(self.best, level)

    def _is_high(self, loss: float, threshold: float, uniform_loss: float) -> bool:
        if len(self.losses) >= _MIN_STEPS_FOR_NOISE:
            return loss - self.usual > self._allowed_rise(threshold) / (2 if self.length else 1)
        # There are too few steps to estimate the noise. But twice the loss of a uniform guess is a spike on any data.
        has_level = bool(self.losses) or self.earlier is not None
        return has_level and loss > 2 * max(self.usual, uniform_loss)

    def _allowed_rise(self, threshold: float) -> float:
        """Returns how far above the usual a loss may be.

        The noise is estimated from the differences between consecutive steps, which a trend hardly affects. The
        estimate is widened while it rests on few steps.
        """
        differences = [abs(after - before) for before, after in itertools.pairwise(self.losses)]
        noise = _SIGMA_PER_DIFFERENCE * statistics.fmean(differences) * (1 + 2 / len(differences))
        return max(threshold * noise, _MIN_RELATIVE_RISE * abs(self.usual))
