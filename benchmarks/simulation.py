"""Simulates a job's time through seeded failures, step by step, for the benchmark ``goodput``.

Only the restart policy is real code.
"""

from __future__ import annotations

import math
import random
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from k3train import load_config
from k3train.config.flops import parameters, token_flops
from k3train.launch.common.faults import Fault, Symptom
from k3train.launch.slurm.client import SlurmJobStatus
from k3train.launch.supervisor.restart_policy import JobSnapshot, PastFailure, RestartAction, decide

DAY = 86400.0
_GPUS_A_NODE = 8
_RECIPE = load_config("k3-pretrain", ["data.sources=[unread]"])
_META = "measured by Meta on 16,384 H100s: The Llama 3 Herd of Models, table 5"
_SETTING = "assumed: as in k3-pretrain"


def _input(value: object, source: str) -> Any:
    """Returns a dataclass field with this default, and with where the number comes from."""
    return field(default=value, metadata={"source": source})


@dataclass(frozen=True)
class Inputs:
    """The numbers that the simulation rests on, each marked as measured or assumed."""

    gpus: int
    spare_nodes: int
    days: float = _input(30, "assumed")
    failures_per_gpu_day: float = _input(419 / 54 / 16384, f"{_META}; assumed to be independent")
    kinds: tuple[tuple[str, int], ...] = _input(
        (("gpu", 268), ("software", 56), ("host", 46), ("network", 42), ("hang", 7)), f"{_META}; grouped by us"
    )
    notice_error_seconds: float = _input(
        1, "assumed: a GPU or software fault raises; benchmarks/control.py has the rest"
    )
    notice_host_seconds: float = _input(60, "assumed: a host falls silent, and gets its whole timeout")
    notice_hang_seconds: float = _input(_RECIPE.resilience.hang_timeout_seconds, f"{_SETTING}; network faults hang too")
    mfu: float = _input(0.3, "assumed, of an H100's 989 TFLOP/s, with k3-pretrain's batch at both sizes")
    state_bytes: float = _input(8 * parameters(_RECIPE.model).total, "measured: benchmarks/manifest.py")
    gpu_to_host_bytes_per_second: float = _input(20e9, "assumed, for each GPU")
    stall_over_plain_copy: float = _input(1.13, "measured on a CPU: benchmarks/saving.py")
    local_bytes_per_second: float = _input(5e9, "assumed, for each node, which writes its own shards and its peer's")
    shared_bytes_per_second: float = _input(100e9, "assumed, for the whole job, to write and to read")
    local_every_steps: int = _input(_RECIPE.checkpoint.local_every_steps, f"{_SETTING}, with checkpoint.local_dir set")
    shared_every_seconds: float = _input(60 * (_RECIPE.checkpoint.every_minutes or 0), _SETTING)
    warm_start_seconds: float = _input(120, "assumed: preflight, NCCL and a slow first step")
    cold_start_seconds: float = _input(300, "assumed: the same, after srun and loading torch")
    queue_seconds: float = _input(600, "assumed; the job comes back with all its spares, and no local copy")
    time_limit_seconds: float = _input(DAY, _SETTING)
    warning_seconds: float = _input(_RECIPE.slurm.warning_seconds, _SETTING)
    person_seconds: float = _input(7200, "assumed: until someone resumes a run that has given up")
    max_restarts: int = _input(_RECIPE.resilience.max_restarts_without_progress, _SETTING)

    @property
    def nodes(self) -> int:
        return self.gpus // _GPUS_A_NODE

    @property
    def step_seconds(self) -> float:
        length = _RECIPE.data.seq_len
        flops = _RECIPE.train.global_batch * length * token_flops(_RECIPE.model, length / 2)
        return flops / (self.mfu * 989e12 * self.gpus)

    @property
    def stall_seconds(self) -> float:
        return self.stall_over_plain_copy * self.state_bytes / self.gpus / self.gpu_to_host_bytes_per_second

    @property
    def local_seconds(self) -> float:
        """The time to write one node-local copy of a checkpoint."""
        return self.state_bytes / self.nodes / self.local_bytes_per_second

    @property
    def shared_seconds(self) -> float:
        return self.state_bytes / self.shared_bytes_per_second


class Failure(NamedTuple):
    time: float
    kind: str
    place: int  # Of the node, among those that train.


def draw_failures(inputs: Inputs, seed: int) -> list[Failure]:
    """Returns the failures of the whole run, as a Poisson process."""
    generator = random.Random(seed)
    failures = []
    kinds, weights = zip(*inputs.kinds, strict=True)
    rate = inputs.failures_per_gpu_day * inputs.gpus / DAY
    now = generator.expovariate(rate)
    while now < inputs.days * DAY:
        failures.append(Failure(now, generator.choices(kinds, weights)[0], generator.randrange(inputs.nodes)))
        now += generator.expovariate(rate)
    return failures


def _faults_of(failure: Failure, node: str) -> list[Fault]:
    """Returns the faults that the supervisor would see for a failure, with the network error of another node."""
    own = {
        "gpu": [(Symptom.RAISED, "raised RuntimeError: CUDA error: uncorrectable ECC error encountered")],
        "software": [(Symptom.RAISED, "raised RuntimeError: a bug")],
        "host": [(Symptom.LOST, "has not been heard from"), (Symptom.DEAD, "has not been heard from")],
        "network": [(Symptom.KILLED, "was aborted by NCCL's watchdog")],
        "hang": [(Symptom.FROZEN, "does not answer")],
    }[failure.kind]
    bystander = Fault(Symptom.RAISED, "raised DistBackendError: NCCL error", "another", time=failure.time + 1)
    return [*(Fault(seen, message, node, time=failure.time) for seen, message in own), bystander]


class _FailureStruck(Exception):
    pass


class _TimeIsUp(Exception):
    pass


class PlainRequeue:
    """The baseline: it saves at Young's optimal interval while all ranks wait, and requeues after any failure.

    It notices a failure as fast as k3train does, is warned of its time limit, and never needs a person.
    """

    def __init__(self, inputs: Inputs, failures: Sequence[Failure]) -> None:
        self.inputs = inputs
        self._failures = deque(failures)
        self._step_seconds = inputs.step_seconds
        self.seconds: dict[str, float] = dict.fromkeys(
            ("kept", "lost steps", "saves", "noticing", "starts", "queue"), 0.0
        )
        self.actions = Counter[str]()
        self.now = 0.0
        self._job_began = 0.0
        self._saved_at = 0.0
        self.step = 0
        self._shared_step = 0  # That of the newest checkpoint on the shared file system.
        self._start_seconds = inputs.cold_start_seconds
        between = math.sqrt(2 * inputs.shared_seconds * DAY / (inputs.failures_per_gpu_day * inputs.gpus))
        self.every_steps = max(1, round(between / self._step_seconds))

    def run(self) -> PlainRequeue:
        inputs = self.inputs
        try:
            while True:
                try:
                    self._spend("starts", self._start_seconds)
                    while self.now < self._job_began + inputs.time_limit_seconds - inputs.warning_seconds:
                        self._spend("lost steps", self._step_seconds)
                        self._move_to(self.step + 1)
                        self._after_step()
                    self._blocking_save()
                    self._at_time_limit()
                except _FailureStruck:
                    self._recover(self._notice())
        except _TimeIsUp:
            return self

    @property
    def goodput(self) -> float:
        return self.seconds["kept"] / self.now

    def _spend(self, cause: str, seconds: float, *, exposed: bool = True) -> None:
        """Advances the clock, and books the time under `cause`. If `exposed`, a failure cuts that short."""
        horizon = self.inputs.days * DAY
        failure = self._failures[0].time if exposed and self._failures else math.inf
        end = min(self.now + seconds, failure, horizon)
        self.seconds[cause] += end - self.now
        self.now = end
        if end in (horizon, failure):
            raise _TimeIsUp if end == horizon else _FailureStruck

    def _move_to(self, step: int) -> None:
        """Sets the current step. A step's time counts as lost until it ends, and again if a restart undoes it."""
        moved = (step - self.step) * self._step_seconds
        self.step = step
        self.seconds["kept"] += moved
        self.seconds["lost steps"] -= moved

    def _take_due_failures(self) -> list[Failure]:
        due = sum(failure.time <= self.now for failure in self._failures)
        return [self._failures.popleft() for _ in range(due)]

    def _notice(self) -> list[Failure]:
        """Spends the time that it takes to notice the next failure. Returns that, and any that came meanwhile."""
        inputs = self.inputs
        kind = self._failures[0].kind
        hang = inputs.notice_hang_seconds
        waits = {"host": inputs.notice_host_seconds, "network": hang, "hang": hang}
        self._spend("noticing", waits.get(kind, inputs.notice_error_seconds), exposed=False)
        return self._take_due_failures()

    def _blocking_save(self) -> None:
        if self._shared_step != self.step:
            self._spend("saves", self.inputs.shared_seconds)
            self._shared_step = self.step
            self._saved_at = self.now

    def _requeue(self, wait: float = 0.0) -> None:
        """Goes through the queue, and back to the last shared checkpoint. Failures meanwhile do not hit the job."""
        inputs = self.inputs
        self._move_to(self._shared_step)
        self._spend("queue", wait + inputs.queue_seconds, exposed=False)
        self._take_due_failures()
        self._job_began = self.now
        self._saved_at = self.now
        self._start_seconds = inputs.cold_start_seconds + (inputs.shared_seconds if self.step else 0)

    def _after_step(self) -> None:
        if self.step - self._shared_step >= self.every_steps:
            self._blocking_save()

    def _at_time_limit(self) -> None:
        self._requeue()

    def _recover(self, failures: list[Failure]) -> None:
        self.actions[RestartAction.REQUEUE] += 1
        self._requeue()


class K3Train(PlainRequeue):
    """k3train: saves run beside the steps and count once committed, and `decide` says what follows each failure."""

    def __init__(self, inputs: Inputs, failures: Sequence[Failure]) -> None:
        super().__init__(inputs, failures)
        self._stall = inputs.stall_seconds
        self._local_seconds = inputs.local_seconds
        self._local_step = 0
        self._spares = inputs.spare_nodes
        self._past = list[PastFailure]()
        self._writing: dict[str, tuple[float, int]] = {}  # By tier: when it commits, and its step.
        self._local_is_owed = False
        self._replaced = Counter[int]()

    def _commit(self, now: float) -> None:
        done = {tier: self._writing.pop(tier)[1] for tier, (end, _) in list(self._writing.items()) if end <= now}
        self._local_step = done.get("local", self._local_step)
        self._shared_step = done.get("shared", self._shared_step)

    def _after_step(self) -> None:
        """Starts the saves that are due. One that falls due while the last is being written is put off."""
        inputs = self.inputs
        self._commit(self.now)
        self._local_is_owed = self._local_is_owed or self.step % inputs.local_every_steps == 0
        shared = self.now - self._saved_at >= inputs.shared_every_seconds and "shared" not in self._writing
        if (shared or self._local_is_owed) and "local" not in self._writing:
            self._spend("saves", self._stall)
            self._local_is_owed = False
            end = self.now + 2 * self._local_seconds
            self._writing["local"] = end, self.step
            if shared:
                self._writing["shared"] = (end + inputs.shared_seconds, self.step)
                self._saved_at = self.now

    def _blocking_save(self) -> None:
        """Waits for the saves under way, and then saves while all ranks wait."""
        self._spend("saves", max([self.now, *(end for end, _ in self._writing.values())]) - self.now)
        self._commit(math.inf)
        super()._blocking_save()

    def _requeue(self, wait: float = 0.0) -> None:
        self._local_step = 0
        self._spares = self.inputs.spare_nodes
        super()._requeue(wait)

    def _snapshot(self, **facts: Any) -> JobSnapshot:
        inputs = self.inputs
        newest = max(self._local_step, self._shared_step)
        nodes = inputs.nodes + inputs.spare_nodes
        return JobSnapshot(inputs.max_restarts, self.step, newest, nodes, self._spares, SlurmJobStatus.RUNNING, **facts)

    def _at_time_limit(self) -> None:
        assert decide([], self._past, self._snapshot(signal="SIGUSR2")).action == RestartAction.REQUEUE
        self._requeue()

    def _recover(self, failures: list[Failure]) -> None:
        inputs = self.inputs
        names = {f"node{f.place}-{self._replaced[f.place]}": f.place for f in failures}
        self._commit(failures[0].time)
        self._saved_at = -math.inf if "shared" in self._writing else self._saved_at  # It is still owed.
        self._writing.clear()
        dead = {failure.place for failure in failures if failure.kind == "host"}
        self._spares -= len(dead)
        now = self._snapshot(viable=0 not in dead)  # The first node is the batch host.
        faults = [fault for f in failures for fault in _faults_of(f, f"node{f.place}-{self._replaced[f.place]}")]
        decision = decide(faults, self._past, now)
        self.actions[decision.action] += 1
        if decision.counts:
            self._past.append(decision.as_past_failure(now))
        gone = {names[str(fault.node)] for fault in decision.exclude}
        self._replaced.update(gone)
        self._spares -= len(gone - dead)
        if decision.action == RestartAction.RESTART:
            if any((place + inputs.nodes // 2) % inputs.nodes in gone for place in gone):  # Both copies.
                self._local_step = 0
            self._move_to(max(self._local_step, self._shared_step))
            loading = self._local_seconds if self._local_step >= self._shared_step else inputs.shared_seconds
            self._start_seconds = decision.backoff + inputs.warm_start_seconds + (loading if self.step else 0)
        elif decision.action == RestartAction.REQUEUE:
            self._requeue()
        else:
            self._past = []
            self._requeue(inputs.person_seconds)
