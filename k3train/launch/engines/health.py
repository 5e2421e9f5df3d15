"""Decides from a server's answers whether it has started, and whether it hangs."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from k3train.config.engine import EngineConfig
from k3train.posttrain.engines.client import EngineClient, EngineError
from k3train.posttrain.engines.protocol import ReplicaStatus

_POLL_SECONDS = 1.0
_UNAUTHORIZED = 401
_ENGINE_DEAD = 503


class Unhealthy(Exception):
    """The server has to be started again. The message is worded to follow its name."""

    def __init__(self, reason: str, *, is_in_log: bool = False) -> None:
        super().__init__(reason)
        self.is_in_log = is_in_log  # Whether the last error in the server's log is likely to be the cause.


class _Poll:
    """One route, which is asked again a moment after each answer."""

    def __init__(self, client: EngineClient, url: str, path: str, clock: Callable[[], float]) -> None:
        self._ask = lambda: client.call(url, "GET", path)
        self._clock = clock
        self._pending: Future[Any] | None = None
        self._due = 0.0

    def take(self) -> Future[Any] | None:
        """Returns the call that has ended since the last time, if any."""
        if self._pending is None and self._clock() >= self._due:
            self._pending = self._ask()
        if self._pending is None or not self._pending.done():
            return None
        ended = self._pending
        self._pending = None
        self._due = self._clock() + _POLL_SECONDS
        return ended


class HealthWatch:
    """Watches the server at `url`. `client` has its key, and `stranger` has none.

    An update of the weights pauses the server and occupies its core, perhaps for minutes. So it gets
    ``rl.engine.wait_seconds`` for that, as for its start. Its HTTP process answers meanwhile.
    """

    def __init__(
        self, settings: EngineConfig, url: str, client: EngineClient, stranger: EngineClient, clock: Callable[[], float]
    ) -> None:
        self.settings = settings
        self.is_up = False
        self._clock = clock
        self._health = _Poll(stranger, url, "/health", clock)
        self._without_key = _Poll(stranger, url, "/is_paused", clock)
        self._paused = _Poll(client, url, "/is_paused", clock)
        self._metrics = _Poll(client, url, "/metrics", clock)
        self._started_at = clock()
        self._answered_at: float | None = None
        self._running_at = clock()  # When its core last said that it is not paused.
        self._progress: float | None = None
        self._progressed_at = clock()

    def check(self) -> None:
        """Takes the answers that have come, without waiting. Raises `Unhealthy`."""
        now = self._clock()
        if health := self._health.take():
            error = health.exception()
            if error is None:
                self._answered_at = now
            elif self.is_up and isinstance(error, EngineError) and error.status == _ENGINE_DEAD:
                raise Unhealthy("has lost its core", is_in_log=True)
        if not self.is_up:
            self._check_start(now)
            return
        if now - (self._answered_at or 0) > self.settings.timeout_seconds + _POLL_SECONDS:
            raise Unhealthy(f"has not answered for rl.engine.timeout_seconds={self.settings.timeout_seconds:g}")
        self._check_progress(now)

    def _check_start(self, now: float) -> None:
        if self._answered_at is not None and (call := self._without_key.take()):
            error = call.exception()
            status = error.status if isinstance(error, EngineError) else 200
            if status == _UNAUTHORIZED:
                self.is_up = True
                self._answered_at = self._running_at = self._progressed_at = now
                return
            if status is not None:
                raise Unhealthy("obeys callers without its key. rl.engine.command has to pass on all its arguments")
        if now - self._started_at > self.settings.wait_seconds:
            raise Unhealthy(f"has not started in rl.engine.wait_seconds={self.settings.wait_seconds:g}")

    def _check_progress(self, now: float) -> None:
        paused = self._paused.take()
        if paused and not paused.exception() and paused.result() == {"is_paused": False}:
            if now - self._running_at > self.settings.timeout_seconds / 2 + _POLL_SECONDS:  # An update has just ended.
                self._progressed_at = now
            self._running_at = now
        metrics = self._metrics.take()
        if metrics:
            status = ReplicaStatus.parse("", "" if metrics.exception() else str(metrics.result()))
            if not status.requests or status.progress is None or status.progress != self._progress:
                self._progressed_at = now
            self._progress = status.progress
        if self._running_at - self._progressed_at > self.settings.timeout_seconds + _POLL_SECONDS:
            raise Unhealthy(f"has requests, and made no token in {self.settings.timeout_seconds:g} s")
        if now - self._running_at > self.settings.wait_seconds:
            raise Unhealthy(f"has been paused or stuck for rl.engine.wait_seconds={self.settings.wait_seconds:g}")
