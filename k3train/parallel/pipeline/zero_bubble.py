"""Splits the backward pass for the zero-bubble schedule: input gradients come first, and weight gradients later.

The matmuls' backward passes (`k3train.parallel.matmuls`) queue here the calls that compute their weights' gradients.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

# For each module, the calls that add its deferred weight gradients.
DeferredWork = dict[nn.Module, list[Callable[[], None]]]


class DeferredWeights:
    """The queue of a pipeline stage's deferred weight gradients."""

    def __init__(self) -> None:
        self._queue: DeferredWork = {}

    def add(self, module: nn.Module, work: Callable[[], None]) -> None:
        self._queue.setdefault(module, []).append(work)

    def take(self) -> DeferredWork:
        """Returns and forgets the work that backward passes have queued since the last call."""
        queue = self._queue
        self._queue = {}
        return queue
