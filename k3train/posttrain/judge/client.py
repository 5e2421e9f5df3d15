"""Gets a verdict on one pair of answers (a *match*) from the judge model, with retries and a circuit breaker."""

from __future__ import annotations

import asyncio
import random
import time
from dataclasses import dataclass

from k3train.backoff import Backoff
from k3train.config.judge import JudgeConfig
from k3train.posttrain.environments.protocol import Message
from k3train.posttrain.judge.endpoint import HEALTH_CHECK, Endpoint, RequestFailed
from k3train.posttrain.judge.prompt import JudgePrompt, Turns
from k3train.posttrain.judge.verdict import Malformed, Verdict, read_verdict

_LONGEST_BACKOFF_SECONDS = 60.0
_HEALTH_CHECK_DOUBLINGS = 4  # The backoff between health checks doubles at most this many times.


@dataclass(frozen=True)
class JudgeResult:
    """The outcome of one match: a verdict, or the reason why there is none."""

    verdict: Verdict | None
    retried: int  # Requests after the first.
    reason: str | None = None  # Why there is no verdict.
    is_malformed: bool = False  # Whether the last request got a reply, but no valid verdict.


class JudgeClient:
    """Asks the judge for verdicts, up to ``judge.concurrency`` at a time.

    Once the endpoint counts as down, matches fail at once without a request, until a health check in the background
    succeeds.
    """

    def __init__(self, settings: JudgeConfig) -> None:
        self._settings = settings.resolved()
        self._endpoint = Endpoint(settings)
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._health_lock = asyncio.Lock()
        # The first retry waits a sixtieth of the request timeout, and at most 2 s. The default timeout gives those 2 s.
        self._backoff = Backoff(min(self._settings.timeout_seconds / 60, 2.0), _LONGEST_BACKOFF_SECONDS)
        self._random = random.Random()  # For jitter. The global generator's state is part of a checkpoint.
        self._last_answered = float("-inf")  # When the endpoint last showed that it is up.
        self._not_before = float("-inf")  # Set by a Retry-After header.
        self._down_reason: str | None = None  # The reason, while the endpoint counts as down.
        self._recovery: asyncio.Task[None] | None = None

    async def compare(self, task: Turns, a: Turns, b: Turns) -> JudgeResult:
        """Asks which of two answers to `task` is better.

        A match still counts against ``judge.concurrency`` while it waits to retry, so that a struggling server gets
        fewer requests.
        """
        async with self._slots:
            if self._down_reason:
                return JudgeResult(None, 0, self._down_reason)
            prompt = JudgePrompt.for_match(task, a, b, self._settings.instructions)
            fault = None
            began = time.monotonic()
            for tries in range(self._settings.retries + 1):
                try:
                    reply = await self._ask(prompt.messages(fault))
                    # `prompt.code` is an id that no answer can know. The verdict must repeat it, so an answer cannot
                    # forge one.
                    return JudgeResult(read_verdict(reply, prompt.code), tries)
                except Malformed as error:
                    fault = str(error)
                    reason = f"a malformed verdict: {error}"
                    is_malformed = True
                except RequestFailed as error:
                    reason = str(error)
                    is_malformed = False
                    if not error.is_transient or tries == self._settings.retries:
                        break
                    await asyncio.sleep(self._jittered_delay(tries))
                if self._down_reason:
                    break
            await self._detect_outage(began)
            return JudgeResult(None, tries, reason, is_malformed)

    async def close(self) -> None:
        if self._recovery:
            self._recovery.cancel()
        await self._endpoint.close()

    async def _ask(self, messages: list[Message]) -> str:
        """Sends one request once any Retry-After has passed, and notes whether the endpoint showed that it is up."""
        while (wait := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        try:
            reply = await self._endpoint.complete(messages, self._settings.timeout_seconds)
        except Malformed:
            self._last_answered = time.monotonic()
            raise
        except RequestFailed as error:
            if error.retry_after:  # It applies to all of this client's requests.
                seconds = min(error.retry_after, self._settings.timeout_seconds)
                self._not_before = max(self._not_before, time.monotonic() + seconds)
            if error.is_request_specific:
                self._last_answered = time.monotonic()
            raise
        self._last_answered = time.monotonic()
        return reply

    def _jittered_delay(self, tries: int) -> float:
        """Returns the backoff before a retry. It has jitter, since thousands of ranks meet a fault at one moment."""
        return self._backoff.delay(tries) * self._random.uniform(0.5, 1.5)

    async def _detect_outage(self, since: float) -> None:
        """Marks the endpoint as down if it has answered nothing after the time `since`, and fails a health check too.

        The health check tells an outage from one match that the judge cannot handle.
        """
        if self._last_answered >= since:
            return
        async with self._health_lock:
            if not self._down_reason and self._last_answered < since:
                self._down_reason = await self._check_health()
                if self._down_reason:
                    self._recovery = asyncio.create_task(self._wait_for_recovery())

    async def _check_health(self) -> str | None:
        """Sends a trivial request. Returns why the endpoint counts as down, or None if it is up."""
        began = time.monotonic()
        try:
            await self._ask(HEALTH_CHECK)
        except (Malformed, RequestFailed) as error:
            if self._last_answered < began:
                return f"the endpoint is down, and is not asked until it answers again: {error}"
        return None

    async def _wait_for_recovery(self) -> None:
        tries = 0
        while self._down_reason:
            await asyncio.sleep(self._jittered_delay(min(tries, _HEALTH_CHECK_DOUBLINGS)))
            self._down_reason = await self._check_health()
            tries += 1
