"""The messages between the supervisor, the node agents and their ranks, and the tasks that ranks can be started for.

On the wire each message is one line of JSON: its fields, and its class's name under ``type``. A job's usual exchange:

    agent                       supervisor
    Hello               ->
                        <-      Setup
    NodeReady           ->                      (after the preflight, and after every check or halt)
                        <-      StartRanks
    EventReport ...     ->
    FaultReport         ->
                        <-      HaltRanks       (then NodeReady and StartRanks again)
    RanksDone           ->
                        <-      Shutdown
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Self

from k3train.launch.common.faults import Fault
from k3train.launch.common.stacks import Stack
from k3train.rundir.events import Event, from_entry

_CLASSES: dict[str, type[RpcMessage]] = {}


class RpcMessage:
    """The base of all messages. Subclasses are dataclasses whose fields JSON can hold."""

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Builds the message from its parsed JSON. A message that holds other dataclasses overrides this."""
        return cls(**fields)


def encode(message: RpcMessage) -> bytes:
    """Returns the message as one line of JSON."""
    return json.dumps(message, default=_as_fields).encode() + b"\n"


def decode(line: bytes) -> RpcMessage:
    """Parses a line that `encode` wrote. Raises `ValueError` for anything else."""
    try:
        return _from_tagged(json.loads(line))
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a message: {error!r}") from None


def _as_fields(record: object) -> dict[str, Any]:
    if isinstance(record, RpcMessage):
        return {"type": type(record).__name__, **vars(record)}
    return vars(record)


def _from_tagged(fields: dict[str, Any]) -> RpcMessage:
    return _CLASSES[fields.pop("type")].from_fields(fields)


# Tasks. They are sent inside `StartRanks`.


class Task(RpcMessage):
    """What the ranks are started for."""


@dataclass(frozen=True)
class Train(Task):
    """Train the run, from its newest checkpoint."""


@dataclass(frozen=True)
class CheckCluster(Task):
    """Run the checks of ``k3 doctor --cluster``."""


@dataclass(frozen=True)
class Evaluate(Task):
    """Compute the validation loss of a checkpoint, or of ``model.pretrained`` if `folder` is None."""

    folder: str | None = None
    step: int | None = None
    sequences: int | None = None  # Overrides the config's number of validation sequences.


@dataclass(frozen=True)
class SampleRollouts(Task):
    """Sample answers to the problems of ``rl.tasks``, without training."""

    answers: int  # For each problem.
    limit: int | None  # The most problems to answer.
    # The indices in ``rl.tasks`` of the tasks that the model was not trained on. All of their problems are answered,
    # and of the other tasks only the held-out ones. With None, all problems are answered.
    new: list[int] | None
    done: int = 0  # Problems that an earlier, interrupted command has answered.


@dataclass(frozen=True)
class RunBenchmarks(Task):
    """Score ``model.pretrained`` on ``benchmarks.tasks``."""

    samples: str | None = None  # A file for each document's prompts and answers.


# From an agent to the supervisor.


@dataclass(frozen=True)
class Hello(RpcMessage):
    """The first message on every connection to the supervisor."""

    name: str
    pid: int
    is_reconnect: bool  # Whether this process has lost an earlier connection.


@dataclass(frozen=True)
class Heartbeat(RpcMessage):
    """Sent every second in which nothing else is."""


@dataclass(frozen=True)
class NodeReady(RpcMessage):
    """The node runs no ranks, and waits for a start or a check."""

    host: str  # With `port`, where it would serve the ranks' store if it got rank 0.
    port: int
    route: list[str]  # The switches above it, from the top down.
    passed_check: bool = False  # The result of the check that it has just run, if any.


@dataclass(frozen=True)
class RanksDone(RpcMessage):
    """All ranks of the node have exited by themselves, with this status."""

    status: int


@dataclass(frozen=True)
class NodeStacks(RpcMessage):
    """The answer to `DumpStacks`."""

    serial: int
    stacks: list[Stack]
    progress: dict[int, dict[str, Any]]  # By rank: the fields of `RankCollectives.progress`, and its GPU's state.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        stacks = [Stack(**stack) for stack in fields["stacks"]]
        progress = {int(rank): own for rank, own in fields["progress"].items()}
        return cls(fields["serial"], stacks, progress)


@dataclass(frozen=True)
class StopSignal(RpcMessage):
    """A process of the job has had a stop signal. An agent reports it, and the supervisor passes it to all agents."""

    number: int


# From the supervisor to an agent.


@dataclass(frozen=True)
class Setup(RpcMessage):
    """The answer to `Hello`. It is sent again, between two attempts, when the config has changed."""

    config: dict[str, Any]
    ranks: int  # How many this agent runs.
    private: bool  # Whether the whole job is on one machine.
    requeues: bool  # Whether k3train submitted the job, so that a stop signal is followed by another start.


@dataclass(frozen=True)
class StartRanks(RpcMessage):
    """Fork the ranks for one attempt."""

    task: Task
    attempt: int
    logs: str  # The attempt's log folder.
    host: str  # With `port`, the address of the ranks' store.
    port: int
    slot: int  # This node's position among the working nodes, which gives its ranks' numbers.
    slots: int  # The number of working nodes.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        fields["task"] = _from_tagged(fields["task"])
        return cls(**fields)


@dataclass(frozen=True)
class HaltRanks(RpcMessage):
    """Kill the ranks, and report as `NodeReady` again."""

    rerun_preflight: bool


@dataclass(frozen=True)
class SaveAndExit(RpcMessage):
    """Have the ranks save and exit, as for a stop signal. The job goes on, with a spare in some node's place."""


@dataclass(frozen=True)
class DumpStacks(RpcMessage):
    """Collect the stacks of the node's ranks."""

    serial: int  # Identifies the request, so that a late answer to an earlier one is ignored.
    folder: str | None  # Where the ranks save their flight recorders. It is given only after a hang.


@dataclass(frozen=True)
class CheckStorage(RpcMessage):
    """Report which of these paths the node does not see."""

    paths: list[str]


@dataclass(frozen=True)
class CheckLink(RpcMessage):
    """Run an all-reduce with one other node."""

    slot: int  # 0 or 1: this node's position in the pair.
    host: str  # With `port`, the address of the pair's store.
    port: int


@dataclass(frozen=True)
class Shutdown(RpcMessage):
    """Exit with `status`, because the job is over or no longer uses this node."""

    status: int
    local_folder: str | None = None  # The run's folder in ``checkpoint.local_dir``, if it is to be deleted.


@dataclass(frozen=True)
class RunDirMissing(RpcMessage):
    """Tells `slurm.supervisor_monitor` that the batch host, where the supervisor runs, has lost the run directory."""


@dataclass(frozen=True)
class EngineAddresses(RpcMessage):
    """Where the job's own engines serve now, or None for a replica that is not up. An agent passes it to its ranks."""

    urls: list[str | None]


# Between the supervisor and an engine agent, which also gets `Setup` and `Shutdown`.


@dataclass(frozen=True)
class EnginePorts(RpcMessage):
    """The node's address, and the free ports that its server would open as the first node of its replica."""

    host: str
    http_port: int
    master_port: int  # For the process group of a replica that spans nodes.
    rpc_port: int  # For its data-parallel ranks.

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.http_port}" if ":" in self.host else f"http://{self.host}:{self.http_port}"


@dataclass(frozen=True)
class StartEngine(RpcMessage):
    """Start this node's server. `head` is the replica's first node."""

    head: EnginePorts
    node_rank: int
    node_gpus: int  # The GPUs of a node that the replica fills, or 0.
    devices: str  # Its CUDA_VISIBLE_DEVICES, if it shares the machine.
    log: str

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        fields["head"] = _from_tagged(fields["head"])
        return cls(**fields)


@dataclass(frozen=True)
class EngineUp(RpcMessage):
    """The replica's server answers, and refuses callers without its key."""


@dataclass(frozen=True)
class EngineFault(RpcMessage):
    """The node's server has ended, or hangs. `reason` is worded to follow the replica's name."""

    reason: str


# From a rank, through its agent, to the supervisor.


@dataclass(frozen=True)
class FaultReport(RpcMessage):
    """A rank or a node has failed."""

    fault: Fault

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(Fault(**fields["fault"]))


@dataclass(frozen=True)
class EventReport(RpcMessage):
    """An event for the run's event log."""

    entry: dict[str, Any]

    def event(self) -> Event | None:
        return from_entry(self.entry)


@dataclass(frozen=True)
class MissingPaths(RpcMessage):
    """The answer to `CheckStorage`."""

    paths: list[str]


# Between a rank and its agent.


@dataclass(frozen=True)
class LogText(RpcMessage):
    """Text for the node's log, which keeps one copy of what several ranks say."""

    text: str


@dataclass(frozen=True)
class SetDeadline(RpcMessage):
    """Sets a thread's deadline: unless it sends another within `seconds`, it counts as hung in `activity`.

    With `seconds` None, the deadline is cleared.
    """

    thread: str
    activity: str
    seconds: float | None


@dataclass(frozen=True)
class DumpRankStack(RpcMessage):
    """Asks a rank for a `RankStack`, a `RankGpuState`, a `RankCollectives` and a `DumpDone`, in that order."""

    serial: int
    folder: str | None
    hang_timeout_seconds: float


@dataclass(frozen=True)
class DumpPart(RpcMessage):
    """One part of a rank's answer to `DumpRankStack`."""

    serial: int


@dataclass(frozen=True)
class RankStack(DumpPart):
    """The Python stacks of a rank's threads."""

    text: str
    waits: bool  # Whether the main thread is in a call that waits for other ranks.
    has_gpu: bool


@dataclass(frozen=True)
class RankGpuState(DumpPart):
    """Whether a rank's GPU is busy, waits for others or is stuck."""

    state: str  # A `GpuState`.
    error: str | None = None


@dataclass(frozen=True)
class RankCollectives(DumpPart):
    """How far a rank has come in the collectives of each process group."""

    # ``begun``: the number of the last collective begun in each group. ``open``: the oldest unfinished one, or None.
    progress: dict[str, Any]


@dataclass(frozen=True)
class DumpDone(DumpPart):
    """The rank has sent all parts that it can."""


# Made within the supervisor, and never sent.


@dataclass(frozen=True)
class Disconnected(RpcMessage):
    """An agent's connection has closed."""

    is_cut: bool  # Whether the network ended it, so that the agent may still be alive.


@dataclass(frozen=True)
class NodeCutOff(RpcMessage):
    """A node has fallen silent, and is given time to come back."""

    reason: str
