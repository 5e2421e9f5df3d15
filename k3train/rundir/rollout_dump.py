"""``rollouts/``: every finished RL rollout as one line of JSON, if ``rl.dump_rollouts`` is set.

A folder holds ten steps, and in it each rank of each attempt appends to a file of its own. Each line carries the
format's version, so that files can be joined and filtered. docs/rollouts.md lists the fields.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from k3train.errors import InputError
from k3train.rundir.journal import Entry
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate, sharing
from k3train.storage.records import RecordFormat

FORMAT = RecordFormat(version=1)
_FOLDER = "rollouts"
_STEPS_IN_A_FOLDER = 10
_FOLDER_NAME = re.compile(r"steps-(\d+)-(\d+)")
_LINE_COUNTS = ("dump_lines", "val_dump_lines")  # The metrics that say how many lines a step has.


def dump_file(run: RunDir, step: int, attempt: int, rank: int) -> Path:
    """Returns the file to which a rank appends its rollouts of `step`."""
    first = step - (step - 1) % _STEPS_IN_A_FOLDER
    folder = f"steps-{first:08d}-{first + _STEPS_IN_A_FOLDER - 1:08d}"
    return run.path / _FOLDER / folder / f"attempt-{attempt:04d}-rank-{rank:05d}.jsonl"


def append_lines(run: RunDir, file: Path, lines: Iterable[bytes]) -> None:
    """Appends all of `lines`, or else raises and leaves the file as it was."""
    run.check_mounted()
    sharing.make_folders(str(file.parent))
    file.touch()
    sharing.inherit(str(file))
    size = file.stat().st_size
    try:
        with file.open("ab") as stream:
            stream.writelines(lines)
    except Exception:
        with suppress(OSError):
            os.truncate(file, size)
        raise


class _Place(NamedTuple):
    """Where a rollout is in the dump. Places sort in the order in which rollouts are read."""

    step: int
    attempt: int
    is_validation: bool
    group: int  # Without its sign.
    answer: int
    branch: int
    file: Path
    offset: int


def read_dump(
    run: RunDir, warn: Callable[[str], None], *, step: int | None = None, all_attempts: bool = False
) -> Iterator[dict[str, Any]]:
    """Yields the dumped rollouts of `step`, or of all steps, each with its ``status``. The order is that of any layout.

    Only those with the status ``kept`` come, unless `all_attempts` is set. `warn` is told of lines that are damaged
    or missing.
    """
    history = RollbackHistory.of(run)
    kept = _kept_records(run, history)
    expected = {
        number: count
        for number, record in kept.items()
        if step in (None, number) and (count := sum(record.get(name) or 0 for name in _LINE_COUNTS))
    }
    folders = _folders(run, step)
    if not folders and not expected:
        which = "" if step is None else f" of step {step}"
        raise InputError(f"{run} has no dump of the rollouts{which}. A step writes one under rl.dump_rollouts=true.")
    found = Counter[int]()
    for folder in folders:
        for place in sorted(place for file in folder.glob("*.jsonl") for place in _places(file, step, warn)):
            status = _status(place, kept, history)
            found[place.step] += status == "kept"
            if all_attempts or status == "kept":
                with place.file.open("rb") as stream:
                    stream.seek(place.offset)
                    yield {"status": status} | orjson.loads(stream.readline())
    if missing := {number: count - found[number] for number, count in expected.items() if count > found[number]}:
        steps = f"step {min(missing)}" if len(missing) == 1 else f"steps {min(missing)} to {max(missing)}"
        warn(
            f"the dump lacks {sum(missing.values()):,} of the rollouts of {steps}. They were removed or lost, or are "
            "not written yet"
        )


def _kept_records(run: RunDir, history: RollbackHistory) -> dict[int, Entry]:
    """Returns, for each step that belongs to the run, the attempt that ran it last and its numbers of lines."""
    records: dict[int, Entry] = {}
    for record in filter(history.contains, run.metrics.entries()):
        while records and next(reversed(records)) >= record["step"]:
            records.popitem()
        records[record["step"]] = {name: record.get(name) for name in ("attempt", *_LINE_COUNTS)}
    return records


def _folders(run: RunDir, step: int | None) -> list[Path]:
    """Returns the dump's folders in order, or only the one that holds `step`."""
    matches = filter(None, map(_FOLDER_NAME.fullmatch, locate(run.path / _FOLDER).names()))
    return [
        run.path / _FOLDER / match[0] for match in matches if step is None or int(match[1]) <= step <= int(match[2])
    ]


def _places(file: Path, step: int | None, warn: Callable[[str], None]) -> Iterator[_Place]:
    """Yields the place of each of a file's rollouts of `step`, or of all steps."""
    offset = 0
    with file.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            place = _place_of(line, file, offset)
            offset += len(line)
            if place is None:
                warn(f"line {number} of {file} is unfinished or damaged, and is left out")
            elif step in (None, place.step):
                yield place


def _place_of(line: bytes, file: Path, offset: int) -> _Place | None:
    """Returns None if the line is damaged. Raises `InputError` if a later k3train wrote it."""
    try:
        record = orjson.loads(line)
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    FORMAT.check_not_newer(record, file)
    numbers = [record.get(name) for name in ("step", "attempt", "group", "answer", "branch")]
    if not all(type(number) is int for number in numbers):
        return None
    is_validation = record.get("split") == "validation"
    order = (record["step"], record["attempt"], is_validation, abs(record["group"]), record["answer"])
    return _Place(*order, record["branch"], file, offset)


def _status(place: _Place, kept: dict[int, Entry], history: RollbackHistory) -> str:
    """Says what became of the step in which a rollout ended."""
    if not history.contains({"step": place.step, "branch": place.branch}):
        return "rolled_back"
    last_attempt = kept[place.step]["attempt"] if place.step in kept else 0
    if place.attempt == last_attempt:
        return "kept"
    return "replaced" if place.attempt < last_attempt else "unfinished"
