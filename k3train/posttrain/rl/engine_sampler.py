"""Samples rollouts on a serving engine.

In each *tick* of the loop, every holder of rollouts moves them on as far as it can without waiting. The ranks then add
up what they have and want, and rank 0 answers with its dispatcher's orders.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from k3train.errors import K3Error
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.engines.addresses import engine_key, engine_urls
from k3train.posttrain.engines.client import EngineClient
from k3train.posttrain.engines.dispatcher import Demand, Dispatcher, Grant
from k3train.posttrain.rl.engine_requests import EngineRequests, Policy
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.holders import from_rank_zero, total
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.posttrain.rl.sampler import Sampler, ShouldPause
from k3train.posttrain.rl.weight_sender import WeightSender
from k3train.rundir.events import EngineBack, EngineDown
from k3train.rundir.reporter import RankReporter

_TICK_SECONDS = 0.02
_BACKGROUND_TICK_SECONDS = 0.05  # The thread shares the interpreter with the training step.


class _Totals(NamedTuple):
    """The state of all ranks' rollouts in one tick."""

    done: int
    still_open: int
    loads: dict[str, int]  # The rollouts on each replica.
    failures: dict[str, int]  # The requests to each replica that have failed since the last tick.
    demands: list[Demand]


class _Orders(NamedTuple):
    """What rank 0 tells all ranks in one tick."""

    urls: list[str]  # All replicas, in the order in which the next tick counts them.
    serving: list[str]  # Those that are up and have the current weights.
    outdated: list[str]  # Those that are to get the current weights now.
    grants: list[Grant]
    cache_use: float
    outage: str | None


class EngineSampler(Sampler):
    """Has the replicas of ``rl.engine`` sample, and keeps their weights those of `model`."""

    def __init__(
        self,
        model: ParallelModel,
        episodes: EpisodeRunner,
        updates: Callable[[], int],
        heartbeat: Callable[[], None],
        reporter: RankReporter,
    ) -> None:
        config = model.config
        super().__init__(config, model.mesh, episodes, updates, heartbeat)
        self._settings = config.rl.engine
        self._reporter = reporter
        self._client = EngineClient(engine_key(config), self._settings.timeout_seconds)
        self._requests = EngineRequests(config, self._client, episodes)
        self._sender = WeightSender(model, self._client, reporter, self.heartbeat)
        self._dispatcher = None
        if model.mesh.world.rank == 0:
            self._dispatcher = Dispatcher(self._settings, self._client, lambda: engine_urls(config), self._record)
        # Another attempt, or another run, has other weights after as many steps.
        self._label = from_rank_zero(model.mesh, secrets.token_hex(4))
        self._policy = Policy("", 0, None, config.rl.temperature)
        self._orders = _Orders([], [], [], [], 0.0, None)
        self._thread = ThreadPoolExecutor(1, "sampling")
        self._background: Future[None] | None = None
        self._stop_background = threading.Event()
        self._generated_in_background = 0
        self._metrics = dict.fromkeys(("engine_cache_use", "engine_failed_requests", "engine_update_seconds"), 0.0)

    def sample(
        self, rollouts: Sequence[Rollout], should_pause: ShouldPause | None = None, temperature: float | None = None
    ) -> int:
        self._end_background()
        self._heartbeat()
        self._sender.prepare(self._episodes.tokenizer_info)
        version = self._version()
        if version != self._policy.version:
            self.pause()
        temperature = self._config.rl.temperature if temperature is None else temperature
        keeps_experts = self._settings.replay_experts and should_pause is not None  # An evaluation never pauses.
        self._policy = Policy(version, self._updates() + 1, self._policy.model, temperature, keeps_experts)
        if self._dispatcher:
            self._dispatcher.begin()
        while True:
            self._requests.advance(rollouts, self._policy)
            totals = self._add_up(rollouts)
            if not totals.still_open or (should_pause and should_pause(totals.done, totals.still_open)):
                break
            self._follow_orders(rollouts, totals)
            self.heartbeat()
            time.sleep(_TICK_SECONDS)
        if not self._settings.max_staleness:
            self._requests.abort(self.heartbeat)
        generated = self._requests.generated
        self._requests.generated = 0
        if should_pause:  # The tokens from the background are training's, even if a validation has come between.
            generated += self._generated_in_background
            self._generated_in_background = 0
        return generated

    def _version(self) -> str:
        """Returns the label under which the replicas get the model's present weights."""
        return f"step-{self._updates()}-{self._label}"

    def _add_up(self, rollouts: Sequence[Rollout]) -> _Totals:
        """Sums the state of the rollouts over all ranks, in one all-reduce."""
        urls = self._orders.urls
        ranks = self._mesh.dp
        requests = self._requests
        demands = np.zeros((ranks.size, 2), np.int64)
        if unplaced := requests.unplaced(rollouts):
            demands[ranks.rank] = len(unplaced), unplaced[0].prompt_ref.serial
        loads = requests.loads()
        own = [
            sum(rollout.phase is RolloutPhase.DONE for rollout in rollouts),
            sum(rollout.is_open for rollout in rollouts),
            requests.failures.total(),
            *(loads[url] for url in urls),
            *(requests.failures[url] for url in urls),
        ]
        requests.failures.clear()
        sums = total(self._mesh, np.concatenate([np.array(own, np.int64), demands.ravel()]))
        done, still_open, failed, *by_replica = sums[: len(own)].tolist()
        self._metrics["engine_failed_requests"] += failed
        demands = sums[len(own) :].reshape(-1, 2)
        return _Totals(
            done=done,
            still_open=still_open,
            loads=dict(zip(urls, by_replica[: len(urls)], strict=True)),
            failures=dict(zip(urls, by_replica[len(urls) :], strict=True)),
            demands=[Demand(rank, *demands[rank].tolist()) for rank in np.flatnonzero(demands[:, 0]).tolist()],
        )

    def _decide(self, dispatcher: Dispatcher, totals: _Totals, in_background: bool) -> _Orders:
        version = self._policy.version
        for url, count in totals.failures.items():
            if count:
                dispatcher.note_failures(url)
        dispatcher.watch(eagerly=bool(totals.demands))
        serving = dispatcher.serving(version)
        outdated = dispatcher.outdated(version)
        grants = [] if outdated else dispatcher.deal(serving, totals.loads, totals.demands, at_once=in_background)
        outage = None if outdated or in_background else dispatcher.outage()
        return _Orders(dispatcher.urls, serving, outdated, grants, dispatcher.cache_use, outage)

    def _follow_orders(self, rollouts: Sequence[Rollout], totals: _Totals, *, in_background: bool = False) -> None:
        """Gets rank 0's orders, and carries them out. With `in_background`, they are the last until `sample`."""
        decided = self._decide(self._dispatcher, totals, in_background) if self._dispatcher else None
        self._orders = orders = _Orders(*from_rank_zero(self._mesh, decided))
        if orders.outage:
            raise K3Error(orders.outage)
        self._metrics["engine_cache_use"] = max(self._metrics["engine_cache_use"], orders.cache_use)
        self._requests.keep_to(set(orders.serving))
        own_rank = self._mesh.dp.rank
        granted = [url for rank, url, count in orders.grants if rank == own_rank for _ in range(count)]
        self._requests.place(rollouts, granted)
        if orders.outdated:
            self._update(orders.outdated)

    def _update(self, urls: list[str]) -> None:
        """Gives the current weights to replicas, on which no rank has a rollout."""
        start_time = time.perf_counter()
        failures = self._sender.send(urls, self._policy.version)
        self._policy = self._policy._replace(model=self._sender.model_name)
        if self._dispatcher:
            self._dispatcher.note_update(urls, self._policy.version, failures)
        self._metrics["engine_update_seconds"] += time.perf_counter() - start_time

    def _record(self, url: str, fault: str | None) -> None:
        step = self._policy.step
        self._reporter.record(EngineDown(step=step, url=url, reason=fault) if fault else EngineBack(step=step, url=url))

    def run_on(self, rollouts: Sequence[Rollout]) -> None:
        # If the last background had sampled enough, `sample` has returned before the replicas got its weights.
        while True:
            self._follow_orders(rollouts, self._add_up(rollouts), in_background=True)
            if not self._orders.outdated:
                break
        if rollouts:
            self._stop_background.clear()
            self._background = self._thread.submit(self._tick_alone, rollouts)

    def _tick_alone(self, rollouts: Sequence[Rollout]) -> None:
        """Moves the rollouts on without the other ranks. Each that ends leaves its replica to one that waits."""
        while True:
            self._requests.place(rollouts, self._requests.advance(rollouts, self._policy))
            if self._stop_background.wait(_BACKGROUND_TICK_SECONDS):
                return

    def _end_background(self) -> None:
        background = self._background
        self._background = None
        self._stop_background.set()
        if background:
            background.result()

    def pause(self) -> None:
        self._pause(self.heartbeat)

    def _pause(self, heartbeat: Callable[[], None]) -> None:
        self._end_background()
        self._requests.abort(heartbeat)
        self._generated_in_background += self._requests.generated
        self._requests.generated = 0

    def state_dict(self) -> dict[str, str]:
        self._pause(lambda: None)  # A heartbeat would replace the longer deadline of the save.
        # By this label, ``k3 generate`` knows a replica that has the checkpoint's weights.
        return {"engine_version": self._version()}

    def take_metrics(self) -> dict[str, float]:
        metrics = self._metrics | {"engine_replicas": len(self._orders.serving)} | self._sender.take_metrics()
        self._metrics = dict.fromkeys(self._metrics, 0.0)
        return metrics

    def close(self) -> None:
        self._stop_background.set()
        self._thread.shutdown()
        self._sender.close()
        self._client.close()
