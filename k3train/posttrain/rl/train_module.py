"""The train module of reinforcement learning (RL) and of on-policy distillation."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from k3train.checkpoint.coordination import read_once
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.fingerprints import changed_paths, check_same_data
from k3train.config import Config
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.manifest import ChatStyle, TokenizerInfo
from k3train.data.sources import current_fingerprints
from k3train.errors import K3Error
from k3train.orchestrator.lm_module import batch_totals
from k3train.orchestrator.pretrained_source import inherited_order
from k3train.orchestrator.train_module import TrainModule
from k3train.parallel.comm_timer import waits
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.dump import RolloutDump
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.finished_groups import FinishedGroups, first_of_any_rank
from k3train.posttrain.rl.holders import open_environments
from k3train.posttrain.rl.metrics import first_fault, samples, step_metrics
from k3train.posttrain.rl.objective import PolicyObjective
from k3train.posttrain.rl.open_sampler import open_sampler
from k3train.posttrain.rl.packing import hash_terms, pack
from k3train.posttrain.rl.prompt_sampler import PromptSampler
from k3train.posttrain.rl.reference_lengths import ReferenceLengths
from k3train.posttrain.rl.rewards import Rewards, has_learning_signal, judge_groups, rewards_of, start_judge
from k3train.posttrain.rl.rollout import Rollout
from k3train.posttrain.rl.rollout_buffer import ROLLOUT_TABLE, RolloutBuffer
from k3train.posttrain.rl.sampler import Sampler
from k3train.posttrain.rl.teachers import Teachers
from k3train.posttrain.rl.transcript import Transcript
from k3train.posttrain.rl.update_metrics import update_metrics
from k3train.posttrain.rl.validation import validation_metrics
from k3train.rundir.events import EnvironmentFailed, Event, JudgeBiased, NoAdvantage, RolloutsRestarted, VerdictsLost
from k3train.rundir.model_stats import interval
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import SkippedBatches
from k3train.rundir.samples import write_samples
from k3train.storage.timeouts import in_background

_MOST_FAILED_ROUNDS = 5  # The attempt fails after this many rounds of sampling in a row without any reward.
# The judge is reported as biased if the answer in one position, first or second, wins `_BIASED_SHARE` of at least
# `_MATCHES_FOR_BIAS` matches. A fair judge does that about once in a million times.
_MATCHES_FOR_BIAS = 64
_BIASED_SHARE = 0.8
_LAST_WRITE_SECONDS = 2.0  # How long `close` waits for sample rollouts that are still being written.


class RLTrainModule(TrainModule):
    """In each step, samples rollouts until enough are finished, rewards those, and trains on them.

    A rollout is one sampled answer to a prompt. Those that are not finished stay in the buffer, and go on in the next
    step (partial rollouts). A step samples in several *rounds* if the rewards of the first give nothing to learn from.
    """

    _transcript: Transcript
    _sampler: Sampler

    def __init__(self, config: Config, mesh: Mesh, reporter: RankReporter) -> None:
        super().__init__(config, mesh)
        self._reporter = reporter
        self._references = ReferenceLengths(config)
        self._pool, sizes = open_environments(config, mesh)
        self.fingerprints = current_fingerprints(config)
        self._prompt_sampler = PromptSampler(config, sizes)
        self.buffer = RolloutBuffer(config, mesh, self._prompt_sampler)
        self.checkpoint_shards[ROLLOUT_TABLE] = self.buffer.table
        self._judge = start_judge(config)
        on_teacher_load = functools.partial(self._set_deadline, slow=True)
        self._teachers = Teachers(config, mesh, on_teacher_load) if config.distill.teachers else None
        self._skipped_batches: dict[int, int] = {}  # How many batches a rollback skips before each step.
        self._first_step = 1
        self._position_counts = Counter[str]()  # The judge's counts since the last test for a position bias.
        self._has_chatted = False  # Whether any prompt has been in the chat format.
        self._sample_writes: list[Future[None]] = []
        self._dump = RolloutDump(config, mesh, reporter)
        self._open_sampler = ExitStack()
        self._begun_ahead: list[Rollout] | None = None  # The next round's rollouts, if they ran beside the last update.

    def _open_data(self, reader: CheckpointReader | None) -> None:
        config = self.config
        self._first_step = self.step + 1
        if reader:
            check_same_data(config, reader.state, self.fingerprints)
            self._transcript = Transcript.resumed(config, reader.state, reader.checkpoint.model_files)
        else:
            self._transcript = Transcript.at_first(config)
        self._open_sampler.close()
        self._begun_ahead = None
        episodes = EpisodeRunner(config, self._pool, self._transcript)
        self._sampler = open_sampler(
            self.model, episodes, self._reporter, self._heartbeat, lambda: self.step, lambda: self.pause_profiler()
        )
        self._open_sampler.callback(self._sampler.close)
        if reader is None:
            self.buffer.begin(read_once(lambda: inherited_order(config)))
        elif restarted := self.buffer.restore(reader, new_data=bool(changed_paths(reader.state, self.fingerprints))):
            prompts, reason = restarted
            self._record(RolloutsRestarted(step=self.step + 1, prompts=prompts, reason=reason))

    def _data_state(self) -> dict[str, Any]:
        of_sampler: dict[str, Any] = self._sampler.state_dict()  # First, since it pauses the rollouts.
        return of_sampler | {"rl": self.buffer.state_dict()}

    def skip_batches(self, skips: Sequence[SkippedBatches]) -> None:
        self._skipped_batches = {}
        for step, count in skips:
            self._skipped_batches[step] = self._skipped_batches.get(step, 0) + count

    def close(self) -> None:
        wait(self._sample_writes, _LAST_WRITE_SECONDS)
        self._dump.close()
        self._open_sampler.close()
        if self._pool:
            self._pool.close()
        if self._judge:
            self._judge.close()

    def tokenizer_info(self) -> TokenizerInfo:
        """Returns the tokenizer, with the chat style that the model has after this run's prompts."""
        style = self._transcript.style
        thinks = [bool(task.effort) for task in self.config.rl.tasks if task.weight]
        if style is None and self._has_chatted:
            # The model thinks by default if at least half of the trained tasks have a thinking effort.
            style = ChatStyle(DEFAULT_WORDING, thinking=2 * sum(thinks) >= len(thinks), can_think=False)
        if style and any(thinks):
            style = replace(style, can_think=True)
        return replace(self._transcript.tokenizer.info, chat=style)

    def tokenizer_files(self) -> dict[str, bytes]:
        return self._transcript.tokenizer.files

    def loss_regime(self) -> None:
        """Returns None, which tells the spike detector that this loss says nothing of the run's health."""
        return None

    def validation_is_due(self) -> bool:
        """Returns whether to validate now. It also does after step 1, so that the reward's curve has a baseline."""
        return super().validation_is_due() or (self.step == 1 and self.config.train.eval_sequences > 0)

    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        dump = functools.partial(self._dump.add_validation, self.step)
        return validation_metrics(
            self.config, self.mesh, self._sampler, self._prompt_sampler, self.on_validation_progress, dump
        )

    def _heartbeat(self) -> None:
        self._set_deadline("the rollouts", extra_seconds=self._sampler.patience)

    def _set_deadline(self, activity: str, *, slow: bool = False, extra_seconds: float = 0) -> None:
        """Sets the hang deadline for `activity`. A `slow` one, and any in the first step, gets the start's timeout."""
        seconds = self.config.resilience.hang_timeout(warming_up=slow or self.step + 1 == self._first_step)
        self._reporter.set_deadline("main", f"{activity} of step {self.step + 1}", seconds + extra_seconds)

    def _record(self, event: Event) -> None:
        if self.mesh.world.rank == 0:
            self._reporter.record(event)

    def forward_backward(self) -> dict[str, Any]:
        config = self.config
        step = self.step + 1
        start_time = time.perf_counter()
        if skipped := self._skipped_batches.get(step):
            # A round begins at most rl.prompts prompts. So this skips every prompt of the steps that were rolled back,
            # unless whole rounds of them had failed.
            self._sampler.forget(self.buffer.drop())
            self._begun_ahead = None
            for _ in range(skipped * config.rl.prompts * config.rl.max_rounds):
                self._prompt_sampler.next()
        # All of this block counts as `data_seconds`, so its collectives are not counted again as waits.
        with waits.ignored():
            rounds, counts = self._sample_rounds(step)
            finished, rewards = rounds[-1]
            if config.rl.engine.max_staleness and step < config.train.steps:
                self._begun_ahead = self._begin_round()
                self._sampler.run_on(self._begun_ahead)
            rollout_seconds = time.perf_counter() - start_time
            self._write_samples(finished, rewards, step)
            teacher_of = config.distill.teacher_of
            teacher_indices = [
                teacher_of(config.rl.tasks[prompt_ref.task].domain, prompt_ref.effort) or 0
                for prompt_ref in finished.prompt_refs
            ]
            packed = pack(finished, rewards, teacher_indices, config, self.mesh, step)
            teacher_log_probs = self._teachers.log_probs(packed) if self._teachers else None
        self.data_seconds = time.perf_counter() - start_time
        self._set_deadline("the update")
        objective = PolicyObjective(config, packed, teacher_log_probs, self.mesh.device)
        with self.model.quantized(config.train.qat):
            sums = self.model.forward_backward(packed.batch, packed.micro_batch, objective)
        self.own_megaflops = batch_totals(packed.batch, config).megaflops
        hashes = hash_terms(finished, rewards)
        metrics = update_metrics(config, self.mesh, hashes, packed, objective, sums, counts.pop("generated_tokens"))
        self.has_gradient = has_learning_signal(rewards, config)
        metrics |= self._sampler.take_metrics()
        return metrics | step_metrics(rounds, config) | counts | {"rollout_seconds": rollout_seconds}

    def _sample_rounds(self, step: int) -> tuple[list[tuple[FinishedGroups, Rewards]], dict[str, int]]:
        """Samples until some answer has an advantage, or ``rl.max_rounds`` rounds have given rewards without one.

        It returns the rounds, the last of which has rewards, and counts for the metrics. ``generated_tokens`` is this
        rank's own count, and ``paused`` and ``failed`` are totals over all ranks.
        """
        rounds: list[tuple[FinishedGroups, Rewards]] = []
        counts = Counter[str]()
        rewarded = 0
        failures = 0
        while rewarded < self.config.rl.max_rounds:
            finished, rewards, reason = self._sample_round(step, counts)
            rounds.append((finished, rewards))
            counts.update(self._dump.add_round(step, len(rounds), finished, rewards))
            if has_learning_signal(rewards, self.config):
                return rounds, dict(counts)
            if rewards.known.any():
                rewarded += 1
                failures = 0
                continue
            failures += 1
            if failures == _MOST_FAILED_ROUNDS:
                raise K3Error(f"no answer got a reward in {failures} rounds of sampling for step {step}: {reason}")
        groups = sum(int(rewards.known.any(1).sum()) for _, rewards in rounds)
        self._record(NoAdvantage(step=step, count=groups, reason=None))
        return rounds, dict(counts)

    def _begin_round(self) -> list[Rollout]:
        """Begins new prompts, and returns all of this rank's open rollouts."""
        self.buffer.admit()
        return [rollout for rollout in self.buffer.rollouts if rollout.is_open]

    def _sample_round(self, step: int, counts: Counter[str]) -> tuple[FinishedGroups, Rewards, str]:
        """Samples until enough prompts are finished, and returns them, their rewards, and why any reward is missing."""
        config = self.config
        mesh = self.mesh
        buffer = self.buffer
        under_way = self._begin_round() if self._begun_ahead is None else self._begun_ahead
        self._begun_ahead = None
        counts["generated_tokens"] += self._sampler.sample(under_way, functools.partial(buffer.should_pause, step))
        prompt_refs, own, counts["paused"] = buffer.take_finished()
        finished = FinishedGroups(mesh, prompt_refs, config.rl.answers, own, self._references.of)
        judged = judge_groups(finished, config, mesh, self._judge, self._references, self._sampler.heartbeat)
        reason = "the judge had no two answers to compare"
        failed = int((~finished.done).sum())
        counts["failed"] += failed
        if failed:
            fault = first_fault(mesh, config, own)
            self._record(EnvironmentFailed(step=step, count=failed, domain=fault["domain"], reason=fault["reason"]))
            reason = f"in the domain {fault['domain']}, {fault['reason']}"
        if judged.counts["lost"]:
            lost = first_of_any_rank(mesh, judged.reason)
            self._record(VerdictsLost(step=step, count=judged.counts["lost"], reason=lost))
            reason = f"the judge failed: {lost}"
        self._check_judge_bias(step, judged.counts)
        self._has_chatted = self._has_chatted or bool(finished.is_chat.any())
        return finished, rewards_of(finished, config, judged), reason

    def _check_judge_bias(self, step: int, counts: Counter[str]) -> None:
        """Reports a judge that goes by the order of the answers, which its test before the job may have missed."""
        self._position_counts += counts
        decided = self._position_counts["decided"]
        if decided >= _MATCHES_FOR_BIAS:
            share = self._position_counts["first_won"] / decided
            if max(share, 1 - share) >= _BIASED_SHARE:
                reason = f"the {'first' if share > 0.5 else 'second'} answer won {max(share, 1 - share):.0%}"
                self._record(JudgeBiased(step=step, count=decided, reason=reason))
            self._position_counts.clear()

    def _write_samples(self, finished: FinishedGroups, rewards: Rewards, step: int) -> None:
        """Writes a few rollouts of some steps in the background. On a slow file system they are dropped."""
        steps = self.config.train.steps
        if self.config.rl.samples and (step in (1, steps) or step % interval(steps) == 0):
            kept = samples(finished, rewards, self.config, self.mesh, step)
            self._sample_writes = [write for write in self._sample_writes if not write.done()]
            if kept and len(self._sample_writes) < 2:
                reporter = self._reporter
                self._sample_writes.append(
                    in_background(lambda: write_samples(reporter.run, step, reporter.attempt, kept))
                )
