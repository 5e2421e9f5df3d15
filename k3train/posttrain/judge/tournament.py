"""Ranks the answers to one prompt by matches of two."""

from __future__ import annotations

import asyncio
import random
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from k3train.config.judge import JudgeConfig
from k3train.posttrain.environments.protocol import Message
from k3train.posttrain.judge.client import JudgeClient
from k3train.posttrain.judge.prompt import Turns, visible
from k3train.posttrain.judge.verdict import Verdict


@dataclass(frozen=True)
class Entry:
    messages: list[Message]  # All turns after the prompt.
    length: int


@dataclass(frozen=True)
class Standings:
    scores: list[float | None]  # Each entry's share of its decided matches, or none if it has none.
    verdicts: list[dict[str, Any]]  # With the entries `a` and `b`, the `rubric`, their `totals` and the `winner`.
    asked: int  # Matches that needed a verdict.
    retried: int  # Requests after the first of a match.
    lost: int  # Matches that got none.
    reason: str | None  # Why the first of those did not.


def pairings(count: int, matches: int, seed: int) -> list[tuple[int, int]]:
    """In a shuffled ring, each is A against the next few and B against the last few. A small ring is a round robin."""
    ring = random.Random(seed).sample(range(count), count)
    reach = min(matches, count - 1) // 2
    pairs = [(ring[at], ring[(at + gap) % count]) for gap in range(1, reach + 1) for at in range(count)]
    if count % 2 == 0 and 2 * reach < matches:
        pairs += [(ring[at], ring[at + count // 2]) for at in range(count // 2)]
    return pairs


class Judge:
    """Its requests run in one thread of its own, beside the sampling."""

    def __init__(self, settings: JudgeConfig) -> None:
        self._settings = settings
        self._referee = JudgeClient(settings)
        self._loop = asyncio.new_event_loop()
        self._closing = threading.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, name="judge", daemon=True)
        self._thread.start()

    def rank(
        self, prompt: str | list[Message], entries: Sequence[Entry], reference_length: float | None, seed: int
    ) -> Future[Standings]:
        """Returns at once. The future never raises."""
        with self._closing:
            if not self._loop.is_closed():
                work = self._guarded(prompt, list(entries), reference_length, seed)
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        future: Future[Standings] = Future()
        future.set_result(self._abandoned(len(entries), "the judge was closed"))
        return future

    def close(self) -> None:
        """Waits for no reply. The tournaments under way end with their matches lost."""
        with self._closing:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._wind_up(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    async def _wind_up(self) -> None:
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await self._referee.close()

    async def _guarded(
        self, prompt: str | list[Message], entries: list[Entry], reference_length: float | None, seed: int
    ) -> Standings:
        try:
            return await self._play(visible(prompt), entries, reference_length, seed)
        except asyncio.CancelledError:
            return self._abandoned(len(entries), "the judge was closed")
        except Exception as error:  # Environments make some of the messages, and only training can stop training.
            return self._abandoned(len(entries), f"the tournament failed: {type(error).__name__}: {error}"[:300])

    def _abandoned(self, count: int, reason: str) -> Standings:
        matches = len(pairings(count, self._settings.matches, 0))
        return Standings([None] * count, [], matches, 0, matches, reason)

    async def _play(self, task: Turns, entries: list[Entry], reference_length: float | None, seed: int) -> Standings:
        factor = self._settings.length_limit
        firsts = dict[Turns, int]()
        limit = factor * reference_length if factor and reference_length else float("inf")
        texts = [visible(entry.messages) for entry in entries]
        # Equal answers play as the first of them, so they share their verdicts and their score. None is too long.
        players = [firsts.setdefault(texts[n], n) if entry.length <= limit else None for n, entry in enumerate(entries)]
        matches = [(players[a], players[b]) for a, b in pairings(len(entries), self._settings.matches, seed)]
        needed: dict[frozenset[int], tuple[int, int]] = {}
        for a, b in matches:
            if a is not None and b is not None and a != b:
                needed.setdefault(frozenset((a, b)), (a, b))
        rulings = await asyncio.gather(*(self._referee.rule(task, texts[a], texts[b]) for a, b in needed.values()))
        pairs = zip(needed.values(), rulings, strict=True)
        verdicts = {frozenset(pair): _record(*pair, ruling.verdict) for pair, ruling in pairs if ruling.verdict}
        points: dict[int | None, list[float]] = defaultdict(list)
        for a, b in matches:
            for player, rival in ((a, b), (b, a)):
                if player is None or rival is None or player == rival:
                    points[player].append(1.0 if rival is None else 0.5)
                elif verdict := verdicts.get(frozenset((player, rival))):
                    points[player].append(0.5 if verdict["winner"] is None else float(verdict["winner"] == player))
        points[None] = [0.0]
        return Standings(
            scores=[sum(points[player]) / len(points[player]) if points[player] else None for player in players],
            verdicts=list(verdicts.values()),
            asked=len(rulings),
            retried=sum(ruling.retried for ruling in rulings),
            lost=len(rulings) - len(verdicts),
            reason=next((ruling.reason for ruling in rulings if ruling.reason), None),
        )


def _record(a: int, b: int, verdict: Verdict) -> dict[str, Any]:
    rows = zip(verdict.criteria, verdict.weights, *verdict.scores, strict=True)
    rubric = [dict(zip(("criterion", "weight", "a", "b"), row, strict=True)) for row in rows]
    first, second = verdict.totals
    winner = None if first == second else a if first > second else b
    return {"a": a, "b": b, "rubric": rubric, "totals": [first, second], "winner": winner}
