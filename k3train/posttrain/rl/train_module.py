"""A step of RL or of distillation: sample until the pause, reward the finished prompts, and train on those."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import torch

from k3train.checkpoint.coordination import read_once
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.fingerprints import changed_paths, check_same_data
from k3train.config import Config
from k3train.data.batch import batch_hash
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.manifest import ChatStyle, TokenizerInfo
from k3train.data.sources import current_fingerprints
from k3train.errors import K3Error
from k3train.orchestrator.lm_module import batch_totals
from k3train.orchestrator.pretrained_source import inherited_order
from k3train.orchestrator.train_module import TrainModule
from k3train.parallel.comm_timer import waits
from k3train.parallel.mesh import Mesh
from k3train.posttrain.environments.pool import EnvironmentPool
from k3train.posttrain.rl.engine import RolloutEngine
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.metrics import figures, first_fault, first_said, samples
from k3train.posttrain.rl.objective import PolicyObjective
from k3train.posttrain.rl.packing import Packed, hash_terms, pack
from k3train.posttrain.rl.prompt_sampler import PromptSampler
from k3train.posttrain.rl.reference_lengths import ReferenceLengths
from k3train.posttrain.rl.rewards import Rewards, judge_for, judge_harvest, rewards_of, teaches
from k3train.posttrain.rl.rollout_buffer import TABLE, RolloutBuffer
from k3train.posttrain.rl.teachers import Teachers
from k3train.posttrain.rl.transcript import Transcript
from k3train.posttrain.rl.validation import held_out_figures
from k3train.rundir.events import EnvironmentFailed, Event, JudgeBiased, NoAdvantage, RolloutsRestarted, VerdictsLost
from k3train.rundir.model_stats import interval
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import SkippedBatches
from k3train.rundir.samples import write_samples
from k3train.storage.timeouts import in_background

_MOST_FAILED_ROUNDS = 5  # Of sampling in a row, none of which gave a reward, before the attempt fails.
# A fair judge gives one position this share of so many decided matches about once in a million times.
_MATCHES_FOR_BIAS = 64
_BIASED_SHARE = 0.8
_LAST_WRITE_SECONDS = 2.0


class RLTrainModule(TrainModule):
    _transcript: Transcript
    _sampler: RolloutEngine

    def __init__(self, config: Config, mesh: Mesh, link: RankReporter) -> None:
        super().__init__(config, mesh)
        self._link = link
        self._references = ReferenceLengths(config)
        self._pool = EnvironmentPool(config.rl.tasks, config.rl.workers, config.rl.call_timeout_seconds)
        self.fingerprints = current_fingerprints(config)
        self._syllabus = PromptSampler(config, self._pool.sizes)
        self.backlog = RolloutBuffer(config, mesh, self._syllabus)
        self.checkpoint_shards[TABLE] = self.backlog.table
        self._judge = judge_for(config)
        reading = functools.partial(self._expect, slow=True)
        self._teachers = Teachers(config, mesh, reading) if config.distill.teachers else None
        self._gaps: dict[int, int] = {}
        self._first_step = 1
        self._positions = Counter[str]()  # The judge's counts since they were last looked at.
        self._has_chatted = False  # Whether any prompt has been in the chat format.
        self._writing: list[Future[None]] = []

    def _open_data(self, reader: CheckpointReader | None) -> None:
        config = self.config
        self._first_step = self.step + 1
        if reader:
            check_same_data(config, reader.state, self.fingerprints)
            self._transcript = Transcript.resumed(config, reader.state, reader.checkpoint.model_files)
        else:
            self._transcript = Transcript.at_first(config)
        self._sampler = RolloutEngine(
            self.model, self._pool, self._transcript, self._beat, lambda: self.pause_profiler()
        )
        if reader is None:
            self.backlog.begin(read_once(lambda: inherited_order(config)))
        elif restarted := self.backlog.restore(reader, new_data=bool(changed_paths(reader.state, self.fingerprints))):
            self._record(RolloutsRestarted(step=self.step + 1, prompts=restarted[0], reason=restarted[1]))

    def _data_state(self) -> dict[str, Any]:
        return {"rl": self.backlog.capture()}

    def skip_batches(self, skips: Sequence[SkippedBatches]) -> None:
        self._gaps = {}
        for step, count in skips:
            self._gaps[step] = self._gaps.get(step, 0) + count

    def close(self) -> None:
        wait(self._writing, _LAST_WRITE_SECONDS)
        self._pool.close()
        if self._judge:
            self._judge.close()

    def tokenizer_info(self) -> TokenizerInfo:
        """The tokenizer, with the chat style that the model has after this run's prompts."""
        style = self._transcript.style
        thinks = [bool(task.effort) for task in self.config.rl.tasks if task.weight]
        if style is None and self._has_chatted:
            style = ChatStyle(DEFAULT_WORDING, thinking=2 * sum(thinks) >= len(thinks), can_think=False)
        if style and any(thinks):
            style = replace(style, can_think=True)
        return replace(self._transcript.tokenizer.info, chat=style)

    def tokenizer_files(self) -> dict[str, bytes]:
        return self._transcript.tokenizer.files

    def loss_regime(self) -> None:
        return None

    def validation_is_due(self) -> bool:
        """Also after step 1, so that the curve has its baseline."""
        return super().validation_is_due() or (self.step == 1 and self.config.train.eval_sequences > 0)

    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        return held_out_figures(self.config, self.mesh, self._sampler, self._syllabus, self.config.train.eval_sequences)

    def _beat(self) -> None:
        self._expect("the rollouts", more=self._sampler.patience)

    def _expect(self, activity: str, *, slow: bool = False, more: float = 0) -> None:
        allowed = self.config.resilience
        slow = slow or self.step + 1 == self._first_step
        seconds = max(allowed.hang_timeout_seconds, slow * allowed.start_timeout_seconds)
        self._link.set_deadline("main", f"{activity} of step {self.step + 1}", seconds + more)

    def _record(self, event: Event) -> None:
        if self.mesh.world.rank == 0:
            self._link.record(event)

    def forward_backward(self) -> dict[str, Any]:
        config = self.config
        step = self.step + 1
        began = time.perf_counter()
        if skipped := self._gaps.get(step):
            # A round begins N prompts at most. So none of the undone steps' comes again, unless whole rounds failed.
            self._sampler.episodes.forget(self.backlog.drop())
            for _ in range(skipped * config.rl.prompts * config.rl.max_rounds):
                self._syllabus.next()
        with waits.ignored():
            rounds, counts = self._collect(step)
            harvest, rewards = rounds[-1]
            rollout_seconds = time.perf_counter() - began
            self._keep_samples(harvest, rewards, step)
            teacher_of = config.distill.teacher_of
            parts = [teacher_of(config.rl.tasks[draw.task].domain, draw.effort) or 0 for draw in harvest.draws]
            packed = pack(harvest, rewards, parts, config, self.mesh, step)
            taught = self._teachers.log_probs(packed) if self._teachers else None
        self.data_seconds = time.perf_counter() - began
        self._expect("the update")
        objective = PolicyObjective(config, packed, taught, self.mesh.device)
        with self.model.quantized(config.train.qat):
            sums = self.model.forward_backward(packed.batch, packed.micro_batch, objective)
        line = self._measure(hash_terms(harvest, rewards), packed, objective, sums, counts.pop("generated_tokens"))
        self.has_gradient = teaches(rewards, config)
        return line | figures(rounds, config) | counts | {"rollout_seconds": rollout_seconds}

    def _collect(self, step: int) -> tuple[list[tuple[FinishedGroups, Rewards]], dict[str, int]]:
        """Samples until some answer has an advantage, or ``rl.max_rounds`` rounds have given rewards without one.

        The last of the rounds has rewards. Of the counts, only the generated tokens are this rank's alone.
        """
        rounds: list[tuple[FinishedGroups, Rewards]] = []
        counts = Counter[str]()
        rewarded = failures = 0
        while rewarded < self.config.rl.max_rounds:
            harvest, rewards, reason = self._sample_round(step, counts)
            rounds.append((harvest, rewards))
            if teaches(rewards, self.config):
                return rounds, dict(counts)
            if rewards.known.any():
                rewarded += 1
                failures = 0
            elif (failures := failures + 1) == _MOST_FAILED_ROUNDS:
                raise K3Error(f"no answer got a reward in {failures} rounds of sampling for step {step}: {reason}")
        groups = sum(int(rewards.known.any(1).sum()) for _, rewards in rounds)
        self._record(NoAdvantage(step=step, count=groups, reason=None))
        return rounds, dict(counts)

    def _sample_round(self, step: int, counts: Counter[str]) -> tuple[FinishedGroups, Rewards, str]:
        """Samples until the pause and rewards the finished prompts. It also gives the likeliest cause of no reward."""
        config = self.config
        mesh = self.mesh
        backlog = self.backlog
        backlog.admit()
        under_way = [rollout for rollout in backlog.rollouts if rollout.is_open]
        counts["generated_tokens"] += self._sampler.sample(under_way, step, backlog.is_enough)
        draws, own, counts["paused"] = backlog.take_finished()
        harvest = FinishedGroups(mesh, draws, config.rl.answers, own, self._references.of)
        judged = judge_harvest(harvest, config, mesh, self._judge, self._references, self._sampler.beat)
        reason = "the judge had no two answers to compare"
        failed = int((~harvest.done).sum())
        counts["failed"] += failed
        if failed:
            fault = first_fault(mesh, config, own)
            self._record(EnvironmentFailed(step=step, count=failed, domain=fault["domain"], reason=fault["reason"]))
            reason = f"in the domain {fault['domain']}, {fault['reason']}"
        if judged.counts["lost"]:
            lost = first_said(mesh, judged.reason)
            self._record(VerdictsLost(step=step, count=judged.counts["lost"], reason=lost))
            reason = f"the judge failed: {lost}"
        self._watch_positions(step, judged.counts)
        self._has_chatted = self._has_chatted or bool(harvest.is_chat.any())
        return harvest, rewards_of(harvest, config, judged), reason

    def _watch_positions(self, step: int, counts: Counter[str]) -> None:
        """Tells of a judge that goes by the answers' order. The probe before the queue may not have reached it."""
        self._positions += counts
        decided = self._positions["decided"]
        if decided >= _MATCHES_FOR_BIAS:
            share = self._positions["first_won"] / decided
            if max(share, 1 - share) >= _BIASED_SHARE:
                reason = f"the {'first' if share > 0.5 else 'second'} answer won {max(share, 1 - share):.0%}"
                self._record(JudgeBiased(step=step, count=decided, reason=reason))
            self._positions.clear()

    def _measure(
        self, hashes: list[int], packed: Packed, objective: PolicyObjective, sums: torch.Tensor, generated: int
    ) -> dict[str, Any]:
        ranks = self.mesh.dp
        totals = batch_totals(packed.batch, self.config)
        self.own_megaflops = totals.megaflops
        own: list[float] = [totals.targets[0], self.own_megaflops, generated, *hashes]
        own += [float(values.sum(dtype="float64")) for values in (packed.staleness, packed.log_probs)]
        every = ranks.all_reduce(torch.cat([sums, sums.new_tensor(own)])).tolist()
        loss, clipped, behind, tokens, megaflops, generated, high, low, staleness, log_probs = every
        gap = objective.largest_gap
        largest_gap, stalest = ranks.all_max(torch.stack([gap, gap.new_tensor(packed.staleness.max())])).tolist()
        line = {"loss": loss, "tokens": int(tokens), "batch_hash": batch_hash(int(high), int(low))}
        line |= {"flops": megaflops * 1e6, "positions": tokens, "generated_tokens": int(generated)}
        line |= {"staleness": staleness / tokens, "max_staleness": int(stalest), "clipped": clipped / tokens}
        line |= {"entropy": -log_probs / tokens, "log_prob_gap": largest_gap}
        return line | ({"teacher_gap": behind / tokens} if self._teachers else {})

    def _keep_samples(self, harvest: FinishedGroups, rewards: Rewards, step: int) -> None:
        """A file system that is slow or full costs the samples, and no step."""
        steps = self.config.train.steps
        if self.config.rl.samples and (step in (1, steps) or step % interval(steps) == 0):
            kept = samples(harvest, rewards, self.config, self.mesh, step)
            self._writing = [write for write in self._writing if not write.done()]
            if kept and len(self._writing) < 2:
                link = self._link
                self._writing.append(in_background(lambda: write_samples(link.run, step, link.attempt, kept)))
