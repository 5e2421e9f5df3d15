"""Decides when offloaded activations leave the device, and when their copies back begin.

Both go by sublayers. The newest sublayers of the forward passes stay on the device while they are copied out, and the
sublayers that the backward passes will reach next are copied in. Either window reaches from one pass into the next. A
forward pass makes activations faster than PCIe can take them, so with a window as deep as a pipeline stage its copies
can go on through the backward pass that follows.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Protocol


class Leaving(Protocol):
    def leave_device(self) -> None:
        """Makes the device wait for the copy to the host, and then frees the device's memory."""


class Needed(Protocol):
    def prefetch(self) -> None:
        """Starts the copy to the device, unless it has begun."""


class Sublayer:
    """The offloaded storages of one sublayer of one forward pass. It holds them weakly, since autograd owns them."""

    def __init__(self, window: OffloadWindow, previous: Sublayer | None) -> None:
        self._window = window
        self._previous = previous
        self._leaving: list[weakref.ref[Leaving]] = []
        self._needed: list[weakref.ref[Needed]] = []
        self.is_empty = True
        self._backward_began = False

    def add_leaving(self, storage: Leaving) -> None:
        """Adds a storage whose copy to the host this sublayer began."""
        self._leaving.append(weakref.ref(storage))

    def add_needed(self, storage: Needed) -> None:
        """Adds a storage that this sublayer's backward pass needs."""
        self._needed.append(weakref.ref(storage))
        self.is_empty = False

    def leave_device(self) -> None:
        while self._leaving:
            if storage := self._leaving.pop()():
                storage.leave_device()

    def prefetch(self) -> None:
        while self._needed:
            if storage := self._needed.pop()():
                storage.prefetch()

    def with_earlier(self) -> Iterator[Sublayer]:
        """Yields this sublayer and those before it in its pass, newest first, but for an empty one."""
        sublayer: Sublayer | None = self
        while sublayer is not None:
            if not sublayer.is_empty:
                yield sublayer
            sublayer = sublayer._previous

    def begin_backward(self) -> None:
        """Moves the window of prefetches to this sublayer, the first time that one of its tensors is needed."""
        if not self._backward_began:
            self._backward_began = True
            self._window.prefetch_from(self)


class OffloadWindow:
    """One rank's windows, each `depth` sublayers deep. `newest` is the sublayer that a forward pass began last."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self.newest = Sublayer(self, None)
        self._on_device: deque[Sublayer] = deque([self.newest])
        self._following: Sublayer | None = None  # The last sublayer of the pass whose backward pass comes next.

    def begin_forward(self) -> Sublayer:
        """Begins a forward pass, and returns its first sublayer."""
        if self.newest.is_empty:
            self._on_device.pop()
        return self._begin(None)

    def next_sublayer(self) -> Sublayer:
        """Begins a sublayer of the forward pass. One that has offloaded nothing goes on instead, and does not count."""
        return self.newest if self.newest.is_empty else self._begin(self.newest)

    def _begin(self, previous: Sublayer | None) -> Sublayer:
        while len(self._on_device) >= self._depth:
            self._on_device.popleft().leave_device()
        self.newest = Sublayer(self, previous)
        self._on_device.append(self.newest)
        return self.newest

    def begin_backward(self, last: Sublayer, following: Sublayer | None) -> None:
        """Begins the backward pass that starts at `last`. The one after it, if known, will start at `following`."""
        self._following = following
        last.begin_backward()

    def prefetch_from(self, sublayer: Sublayer) -> None:
        """Starts the copies for `sublayer` and for those that the backward passes reach next."""
        later_pass = self._following.with_earlier() if self._following else ()
        for each in itertools.islice(itertools.chain(sublayer.with_earlier(), later_pass), self._depth):
            each.prefetch()
