"""``rollbacks.json``: each rollback begins a branch, and the list says which steps and batches are still the run's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Annotated

from pydantic import Field

from k3train.errors import InputError
from k3train.rundir.journal import Entry
from k3train.rundir.lease import latest_attempt
from k3train.rundir.metrics_records import step_line_of
from k3train.rundir.records import Count, Moment, RecordFormat
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate

_FORMAT = RecordFormat(
    version=1,
    name="k3train-rollbacks",
    if_damaged="It says which checkpoints and batches are the run's. Restore it: a run directory and its "
    "checkpoint.remote each have a copy.",
)
_REQUEST_FORMAT = RecordFormat(version=1, name="k3train-rollbacks")
FILE = "rollbacks.json"
REQUEST = "rollback"
Gap = tuple[int, int]  # Before this step, so many batches are passed over.
Pair = Annotated[list[Count], Field(min_length=2, max_length=2)]


@dataclass(frozen=True)
class Rollback:
    id: str
    time: Moment
    to: Count
    skip: Pair | None  # The first and the last, by their steps on the branch that is left.
    automatic: bool
    reason: str
    in_remote: bool  # Whether only ``checkpoint.remote`` had that checkpoint.
    # The rest is filled in when it is carried out.
    from_step: int = 0
    gaps: list[Pair] = field(default_factory=list)  # Those of earlier rollbacks too.
    line: Entry = field(default_factory=dict)  # The journal's, for step `to`.
    settled: bool = False  # Whether the old branch's checkpoints are out of the way.


@dataclass(frozen=True)
class RollbackHistory:
    rollbacks: tuple[Rollback, ...] = ()

    @classmethod
    def of(cls, run: RunDir) -> RollbackHistory:
        # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        folder = locate(run.path)
        return cls.read(folder) if FILE in folder.names() else cls()

    @classmethod
    def read(cls, folder: StoragePath) -> RollbackHistory:
        """`folder` is a run directory or a ``checkpoint.remote``."""
        file = folder / FILE
        if not file.is_file():
            return cls()
        return cls(tuple(_FORMAT.validate(_FORMAT.read(file).get("rollbacks"), list[Rollback], file)))

    def write(self, folder: StoragePath) -> None:
        entries = [asdict(rollback) for rollback in self.rollbacks]
        _FORMAT.write(folder / FILE, {"rollbacks": entries})

    @property
    def branch(self) -> int:
        return len(self.rollbacks)

    def gaps(self, branch: int | None = None) -> list[Gap]:
        """By default, of the newest branch."""
        made = self.rollbacks[:branch]
        return [(step, count) for step, count in made[-1].gaps] if made else []

    def branch_of(self, step: int) -> int:
        """The branch that made, or will make, the run's `step`."""
        return max((number for number, rollback in enumerate(self.rollbacks, 1) if rollback.to < step), default=0)

    def has(self, line: Entry) -> bool:
        """Whether no rollback has undone this line of the journal."""
        return all(line["step"] <= rollback.to for rollback in self.rollbacks[line.get("branch", 0) :])

    def repeats(self, line: Entry) -> bool:
        """Whether the newest branch has the same batches as this line's, up to its step."""
        return all(not later.skip or line["step"] < later.skip[0] for later in self.rollbacks[line.get("branch", 0) :])

    def hides(self, step: int) -> bool:
        """Whether a checkpoint of `step` is one that a rollback has yet to move away."""
        return any(not rollback.settled and step > rollback.to for rollback in self.rollbacks)


def last_line(run: RunDir) -> Entry:
    """That of the step where the run stands, or an empty one. It reads one line of the journal.

    If the list of rollbacks cannot be read, it is the journal's last.
    """
    line = next(run.metrics.backward(), {})
    with suppress(InputError):
        lineage = RollbackHistory.of(run)
        if line.get("branch", 0) < lineage.branch:
            rollback = lineage.rollbacks[-1]
            return step_line_of(rollback.line) or ({"step": rollback.to} if rollback.line else {})
    return line


def ask_for(run: RunDir, rollback: Rollback, holder: str | None = None) -> None:
    """With a `holder` of the lease, only that process may begin the rollback. Without one, any later start does."""
    run.request(REQUEST, **_REQUEST_FORMAT.with_header({"rollback": asdict(rollback), "holder": holder}))


def asked_for(run: RunDir) -> Rollback | None:
    """The rollback that is to be done. Raises `InputError` for a request that is damaged or has lapsed."""
    if not run.requested(REQUEST) or (request := _request(run)) is None:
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
    rollback: Rollback
    holder: str | None = "unknown"  # A request that does not say may be what a crashed command has left.

    def has_lapsed(self, run: RunDir) -> bool:
        if self.holder is None or self.rollback.automatic:
            return False
        attempt = latest_attempt(run)
        if attempt is None or attempt.holder != self.holder:
            return True
        return attempt.state not in ("running", "restarted") or attempt.process_exists() is False


def _request(run: RunDir) -> _Request | None:
    try:
        return _REQUEST_FORMAT.read_as(run.request_file(REQUEST), _Request)
    except FileNotFoundError:
        return None


def requested_rollback(run: RunDir) -> Rollback | None:
    """The rollback that the request names, even if that has lapsed. A damaged request names none."""
    with suppress(InputError):
        return request.rollback if (request := _request(run)) else None
    return None


def awaited_steps(run: RunDir) -> list[int]:
    """The checkpoint that a rollback may be about to go back to, which must not be pruned."""
    return [rollback.to] if (rollback := requested_rollback(run)) else []


def with_skip(gaps: Sequence[Gap], first: int, last: int, changes: Collection[int]) -> list[Gap]:
    """The gaps once the batches that steps `first` to `last` have under `gaps` are passed over too.

    `changes` are the steps at which other data settings begin. Those stay where they are, so what closes up behind a
    gap is only the rest of its own stretch.
    """
    starts = [first, *sorted(step for step in changes if first < step <= last)]
    for start in starts:
        end = min((step for step in changes if step > start), default=None)
        count = (last + 1 if end is None else min(last + 1, end)) - start
        moved = {start: count}
        for step, size in gaps:
            place = max(start, step - count) if step >= start and (end is None or step < end) else step
            moved[place] = moved.get(place, 0) + size
        gaps = sorted(moved.items())
    return list(gaps)
