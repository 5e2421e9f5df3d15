"""Scores the answers to one prompt by a tournament of pairwise matches.

In a match, the judge model compares two answers, shown as A and B. An answer's score is its mean over its matches, with
1 for a win and 0.5 for a tie. A match is *lost* if it gets no verdict, and then counts for neither answer.
"""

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
from k3train.posttrain.judge.prompt import Turns, visible_turns
from k3train.posttrain.judge.verdict import Verdict


@dataclass(frozen=True)
class Entry:
    """One answer in a tournament."""

    messages: list[Message]  # All turns after the prompt.
    length: int  # Generated tokens, with thinking.


@dataclass(frozen=True)
class Standings:
    """The result of a tournament."""

    scores: list[float | None]  # Each entry's mean points, or None if all of its matches got no verdict.
    verdicts: list[dict[str, Any]]  # With the entries `a` and `b`, the `rubric`, their `totals` and the `winner`.
    asked: int  # Matches that needed a verdict.
    retried: int  # Requests after the first of a match.
    lost: int  # Matches that got no verdict.
    reason: str | None  # Why the first of those got none.


def pairings(count: int, matches: int, seed: int) -> list[tuple[int, int]]:
    """Returns the matches (A, B) among `count` entries, in which each plays at most `matches` others.

    The entries stand in a shuffled ring. Each is A against the next few and B against the previous few, which cancels a
    bias for one position. A small ring gives a round robin.
    """
    ring = random.Random(seed).sample(range(count), count)
    reach = min(matches, count - 1) // 2  # How many neighbours each entry plays on either side.
    pairs = [(ring[at], ring[(at + distance) % count]) for distance in range(1, reach + 1) for at in range(count)]
    # With a match to spare, each entry of an even ring also plays the one opposite.
    if count % 2 == 0 and 2 * reach < matches:
        pairs += [(ring[at], ring[at + count // 2]) for at in range(count // 2)]
    return pairs


class Judge:
    """Runs tournaments on an event loop in a background thread."""

    def __init__(self, settings: JudgeConfig) -> None:
        self._settings = settings
        self._client = JudgeClient(settings)
        self._loop = asyncio.new_event_loop()
        self._close_lock = threading.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, name="judge", daemon=True)
        self._thread.start()

    def rank(
        self, prompt: str | list[Message], entries: Sequence[Entry], reference_length: float | None, seed: int
    ) -> Future[Standings]:
        """Starts a tournament among the answers to `prompt`, and returns at once. The future never raises."""
        with self._close_lock:
            if not self._loop.is_closed():
                work = self._play_safely(prompt, list(entries), reference_length, seed)
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        future: Future[Standings] = Future()
        future.set_result(self._all_lost(len(entries), "the judge was closed"))
        return future

    def close(self) -> None:
        """Stops without waiting for replies. The tournaments under way end with all their matches lost."""
        with self._close_lock:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    async def _cancel_all(self) -> None:
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    async def _play_safely(
        self, prompt: str | list[Message], entries: list[Entry], reference_length: float | None, seed: int
    ) -> Standings:
        """Runs `_play`, and turns a cancellation or an error into lost matches."""
        try:
            return await self._play(visible_turns(prompt), entries, reference_length, seed)
        except asyncio.CancelledError:
            return self._all_lost(len(entries), "the judge was closed")
        except Exception as error:  # Environments write some of the messages. A bad one must not stop the run.
            return self._all_lost(len(entries), f"the tournament failed: {type(error).__name__}: {error}"[:300])

    def _all_lost(self, count: int, reason: str) -> Standings:
        matches = len(pairings(count, self._settings.matches, 0))
        return Standings([None] * count, [], matches, 0, matches, reason)

    async def _play(self, task: Turns, entries: list[Entry], reference_length: float | None, seed: int) -> Standings:
        factor = self._settings.length_limit
        limit = factor * reference_length if factor and reference_length else float("inf")
        texts = [visible_turns(entry.messages) for entry in entries]
        # Each entry plays as the first entry with the same text, so that equal answers share their verdicts and their
        # score. An entry that is too long plays as None, which loses without a request.
        first_with_text: dict[Turns, int] = {}
        players = [
            first_with_text.setdefault(texts[index], index) if entry.length <= limit else None
            for index, entry in enumerate(entries)
        ]
        matches = [(players[a], players[b]) for a, b in pairings(len(entries), self._settings.matches, seed)]
        # Each pair of different players is judged once, in the order (A, B) of its first match.
        needed: dict[frozenset[int], tuple[int, int]] = {}
        for a, b in matches:
            if a is not None and b is not None and a != b:
                needed.setdefault(frozenset((a, b)), (a, b))
        results = await asyncio.gather(*(self._client.compare(task, texts[a], texts[b]) for a, b in needed.values()))
        pairs = zip(needed.values(), results, strict=True)
        verdicts = {frozenset(pair): _verdict_record(*pair, result.verdict) for pair, result in pairs if result.verdict}
        return Standings(
            scores=_scores(players, matches, verdicts),
            verdicts=list(verdicts.values()),
            asked=len(results),
            retried=sum(result.retried for result in results),
            lost=len(results) - len(verdicts),
            reason=next((result.reason for result in results if result.reason), None),
        )


def _scores(
    players: list[int | None],
    matches: list[tuple[int | None, int | None]],
    verdicts: dict[frozenset[int], dict[str, Any]],
) -> list[float | None]:
    """Returns each player's mean points: 1 for a win and 0.5 for a tie. A match without a verdict does not count."""
    points: dict[int | None, list[float]] = defaultdict(list)
    for a, b in matches:
        for player, rival in ((a, b), (b, a)):
            if player is None or rival is None or player == rival:
                points[player].append(1.0 if rival is None else 0.5)
            elif verdict := verdicts.get(frozenset((player, rival))):
                points[player].append(0.5 if verdict["winner"] is None else float(verdict["winner"] == player))
    # Answers over the length limit score 0, even against one another.
    points[None] = [0.0]
    return [sum(points[player]) / len(points[player]) if points[player] else None for player in players]


def _verdict_record(a: int, b: int, verdict: Verdict) -> dict[str, Any]:
    """Returns a verdict on the entries `a` and `b` as JSON, for the sample rollouts."""
    rows = zip(verdict.criteria, verdict.weights, *verdict.scores, strict=True)
    rubric = [dict(zip(("criterion", "weight", "a", "b"), row, strict=True)) for row in rows]
    first, second = verdict.totals
    winner = None
    if first != second:
        winner = a if first > second else b
    return {"a": a, "b": b, "rubric": rubric, "totals": [first, second], "winner": winner}
