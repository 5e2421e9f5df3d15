"""Gets one verdict, with retries, and stops asking an endpoint that is down until it answers again."""

from __future__ import annotations

import asyncio
import random
import time
from dataclasses import dataclass

from k3train.config.judge import JudgeConfig
from k3train.posttrain.environments.protocol import Message
from k3train.posttrain.judge.endpoint import GREETING, Endpoint, RequestFailed
from k3train.posttrain.judge.prompt import JudgePrompt, Turns
from k3train.posttrain.judge.verdict import Malformed, Verdict, read_verdict

_LONGEST_PAUSE = 60.0


@dataclass(frozen=True)
class JudgeResult:
    verdict: Verdict | None
    retried: int
    reason: str | None = None  # Why there is no verdict.
    is_malformed: bool = False  # Whether the last reply came, and was none.


class JudgeClient:
    def __init__(self, settings: JudgeConfig) -> None:
        self._settings = settings.resolved()
        self._endpoint = Endpoint(settings)
        self._seats = asyncio.Semaphore(settings.concurrency)
        self._checking = asyncio.Lock()
        self._random = random.Random()  # Not the process's own, which a checkpoint holds.
        self._answered = self._not_before = float("-inf")
        self._down: str | None = None
        self._watch: asyncio.Task[None] | None = None

    async def rule(self, task: Turns, a: Turns, b: Turns) -> JudgeResult:
        """A match keeps its seat while it waits to retry, so a struggling server gets fewer requests."""
        async with self._seats:
            if self._down:
                return JudgeResult(None, 0, self._down)
            question = JudgePrompt.about(task, a, b, self._settings.instructions)
            fault = None
            began = time.monotonic()
            for tries in range(self._settings.retries + 1):
                try:
                    return JudgeResult(read_verdict(await self._ask(question.messages(fault)), question.code), tries)
                except Malformed as error:
                    fault = str(error)
                    reason = f"a malformed verdict: {error}"
                    is_malformed = True
                except RequestFailed as error:
                    reason = str(error)
                    is_malformed = False
                    if not error.passing or tries == self._settings.retries:
                        break
                    await asyncio.sleep(self._pause(tries))
                if self._down:
                    break
            await self._check(began)
            return JudgeResult(None, tries, reason, is_malformed)

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        await self._endpoint.close()

    async def _ask(self, messages: list[Message]) -> str:
        while (wait := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        try:
            reply = await self._endpoint.complete(messages, self._settings.timeout_seconds)
        except Malformed:
            self._answered = time.monotonic()
            raise
        except RequestFailed as error:
            if error.pause:  # It holds for every request.
                pause = min(error.pause, self._settings.timeout_seconds)
                self._not_before = max(self._not_before, time.monotonic() + pause)
            if error.of_this_request:
                self._answered = time.monotonic()
            raise
        self._answered = time.monotonic()
        return reply

    def _pause(self, tries: int) -> float:
        """From 2 s at the usual timeout, doubling. Spread, since thousands of ranks meet a fault at one moment."""
        first = min(self._settings.timeout_seconds / 60, 2.0)
        return min(first * 2 ** min(tries, 20), _LONGEST_PAUSE) * self._random.uniform(0.5, 1.5)

    async def _check(self, since: float) -> None:
        """If nothing has been answered since then, a greeting tells one hard match from an endpoint that is down."""
        if self._answered >= since:
            return
        async with self._checking:
            if not self._down and self._answered < since:
                self._down = await self._greet()
                if self._down:
                    self._watch = asyncio.create_task(self._await_return())

    async def _greet(self) -> str | None:
        began = time.monotonic()
        try:
            await self._ask(GREETING)
        except (Malformed, RequestFailed) as error:
            if self._answered < began:
                return f"the endpoint is down, and is not asked until it answers again: {error}"
        return None

    async def _await_return(self) -> None:
        tries = 0
        while self._down:
            await asyncio.sleep(self._pause(min(tries, 4)))
            self._down = await self._greet()
            tries = tries + 1
