"""``rollbacks.json``: the run's rollback history, and the request for another rollback.

Each rollback begins a new *course* of the run, numbered from 1. Stored records have that number under the key
``branch``, which has nothing to do with ``k3 branch``. The history says which steps still belong to the run, and which
batches it skips. `k3train.checkpoint.store.rollback` carries a rollback out.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated

from pydantic import Field

from k3train.errors import InputError
from k3train.rundir.journal import Entry
from k3train.rundir.lease import latest_attempt
from k3train.rundir.metrics_records import sanitize_metrics
from k3train.rundir.parent import read_parent
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate
from k3train.storage.records import Count, Moment, RecordFormat

_FORMAT = RecordFormat(
    version=1,
    name="k3train-rollbacks",
    if_damaged="It says which checkpoints and batches are the run's. Restore it: a run directory and its "
    "checkpoint.remote each have a copy.",
)
_REQUEST_FORMAT = RecordFormat(version=1, name="k3train-rollbacks")
FILE = "rollbacks.json"
REQUEST = "rollback"
SkippedBatches = tuple[int, int]  # Skipped batches, as (step, count): `count` batches are skipped before `step`.
Pair = Annotated[list[Count], Field(min_length=2, max_length=2)]  # Two numbers, as a JSON list.


@dataclass(frozen=True)
class Rollback:
    """One rollback, either requested or carried out."""

    id: str
    time: Moment
    to: Count  # The step of the checkpoint to go back to.
    skip: Pair | None  # The first and last batch to skip, by their steps on the abandoned course.
    automatic: bool  # Whether the trainer asked for it, and not a person.
    reason: str
    in_remote: bool  # Whether only ``checkpoint.remote`` had that checkpoint.
    # The rest is filled in when it is carried out.
    from_step: int = 0  # The step that the abandoned course had reached.
    gaps: list[Pair] = field(default_factory=list)  # All `SkippedBatches`, those of earlier rollbacks included.
    line: Entry = field(default_factory=dict)  # The metrics record of step `to`.
    settled: bool = False  # Whether the abandoned course's checkpoints have been moved away.


@dataclass(frozen=True)
class RollbackHistory:
    """A run's rollbacks, oldest first. Rollback N begins course N; the run began on course 0."""

    rollbacks: tuple[Rollback, ...] = ()
    inherited: tuple[SkippedBatches, ...] = ()  # What the parent skipped, in a run that ``k3 branch`` has made.

    @classmethod
    def of(cls, run: RunDir) -> RollbackHistory:
        """Reads the history of a run directory."""
        # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        folder = locate(run.path)
        return cls.read(folder) if FILE in folder.names() else cls()

    @classmethod
    def read(cls, folder: StoragePath) -> RollbackHistory:
        """Reads the history in `folder`, which is a run directory or a ``checkpoint.remote``."""
        file = folder / FILE
        if not file.is_file():
            return cls()
        stored = _FORMAT.read(file)
        rollbacks = _FORMAT.validate(stored.get("rollbacks"), list[Rollback], file)
        inherited = _FORMAT.validate(stored.get("inherited", []), list[Pair], file)
        return cls(tuple(rollbacks), tuple((step, count) for step, count in inherited))

    def write(self, folder: StoragePath) -> None:
        entries = [asdict(rollback) for rollback in self.rollbacks]
        _FORMAT.write(folder / FILE, {"rollbacks": entries} | ({"inherited": self.inherited} if self.inherited else {}))

    @property
    def is_empty(self) -> bool:
        return not (self.rollbacks or self.inherited)

    def before(self, number: int) -> RollbackHistory:
        """Returns the history as it was before rollback `number`, counted from 1."""
        return replace(self, rollbacks=self.rollbacks[: number - 1])

    @property
    def course(self) -> int:
        """The number of the current course."""
        return len(self.rollbacks)

    def skipped_batches(self, course: int | None = None) -> list[SkippedBatches]:
        """Returns the batches that the course numbered `course` skips, by default the current one."""
        made = self.rollbacks[:course]
        return [(step, count) for step, count in made[-1].gaps] if made else list(self.inherited)

    def course_of(self, step: int) -> int:
        """Returns the course that made, or will make, the run's `step`."""
        return max((number for number, rollback in enumerate(self.rollbacks, 1) if rollback.to < step), default=0)

    def contains(self, record: Entry) -> bool:
        """Returns whether the step of a metrics record still belongs to the run: no later rollback has undone it."""
        return all(record["step"] <= rollback.to for rollback in self.rollbacks[record.get("branch", 0) :])

    def repeats(self, record: Entry) -> bool:
        """Returns whether the current course trains on the same batches as a metrics record's did, up to its step."""
        return all(
            not later.skip or record["step"] < later.skip[0] for later in self.rollbacks[record.get("branch", 0) :]
        )

    def hides(self, step: int) -> bool:
        """Returns whether a checkpoint of `step` is of an abandoned course, and has yet to be moved away."""
        return any(not rollback.settled and step > rollback.to for rollback in self.rollbacks)


def current_metrics_record(run: RunDir) -> Entry:
    """Returns the metrics record of the step where the run stands, or {} if there is none.

    Just after a rollback, that is the record of the rollback's target. If the rollback history cannot be read, it is
    the last record of the metrics log. A branch stands at its parent's step until it has made one. It reads only one
    line of the log.
    """
    record = next(run.metrics.backward(), {})
    with suppress(InputError):
        history = RollbackHistory.of(run)
        if record.get("branch", 0) < history.course:
            rollback = history.rollbacks[-1]
            return sanitize_metrics(rollback.line) or ({"step": rollback.to} if rollback.line else {})
    if not record and (parent := read_parent(run)):
        return {"step": parent.step}
    return record


def request_rollback(run: RunDir, rollback: Rollback, holder: str | None = None) -> None:
    """Requests a rollback.

    `holder` is the `Attempt.holder` id of the process that holds the run's lease. If it is given, only that process may
    begin the rollback. Otherwise any later start does.
    """
    run.request(REQUEST, **_REQUEST_FORMAT.with_header({"rollback": asdict(rollback), "holder": holder}))


def pending_rollback(run: RunDir) -> Rollback | None:
    """Returns the requested rollback, if any. Raises `InputError` if the request is damaged or has lapsed."""
    request = _read_request(run) if run.requested(REQUEST) else None
    if request is None:
        return None
    rollback = request.rollback
    if request.has_lapsed(run) and all(made.id != rollback.id for made in RollbackHistory.of(run).rollbacks):
        raise InputError(
            f"a k3 rollback to step {rollback.to} was cut short before it had begun, and is called off. "
            "Run it again if it is still wanted."
        )
    return rollback


@dataclass(frozen=True)
class _Request:
    """The content of the request file."""

    rollback: Rollback
    holder: str | None = "unknown"  # A request without the key may be left over from a crashed command.

    def has_lapsed(self, run: RunDir) -> bool:
        """Returns whether the only process that may begin the rollback has ended or lost the lease."""
        if self.holder is None or self.rollback.automatic:
            return False
        attempt = latest_attempt(run)
        if attempt is None or attempt.holder != self.holder:
            return True
        return attempt.state not in ("running", "restarted") or attempt.process_exists() is False


def _read_request(run: RunDir) -> _Request | None:
    try:
        return _REQUEST_FORMAT.read_as(run.request_file(REQUEST), _Request)
    except FileNotFoundError:
        return None


def requested_rollback(run: RunDir) -> Rollback | None:
    """Returns the requested rollback even if the request has lapsed, or None if there is none or it is damaged."""
    with suppress(InputError):
        if request := _read_request(run):
            return request.rollback
    return None


def awaited_steps(run: RunDir) -> list[int]:
    """Returns the target step of a requested rollback, as a list of one or none. It must not be pruned."""
    rollback = requested_rollback(run)
    return [rollback.to] if rollback else []


def add_skipped_batches(
    gaps: Sequence[SkippedBatches], first: int, last: int, boundaries: Collection[int]
) -> list[SkippedBatches]:
    """Returns `gaps` extended to skip the batches that steps `first` to `last` now train on.

    For example, skipping steps 101 to 110 adds the gap (101, 10). Every later batch is then trained on 10 steps sooner,
    so an existing gap (200, 5) becomes (190, 5).

    `boundaries` are the steps at which other data settings begin. They stay where they are, so a skip shifts only the
    batches before the next boundary. A range that crosses a boundary becomes one gap on each side.
    """
    starts = [first, *sorted(step for step in boundaries if first < step <= last)]
    for start in starts:
        end = min((step for step in boundaries if step > start), default=None)
        count = (last + 1 if end is None else min(last + 1, end)) - start
        moved = {start: count}
        for step, size in gaps:
            moves_up = step >= start and (end is None or step < end)
            place = max(start, step - count) if moves_up else step
            moved[place] = moved.get(place, 0) + size
        gaps = sorted(moved.items())
    return list(gaps)
