"""The changes of settings that ``k3 change`` has asked of a live or queued run, each a file in ``requests/``.

A change *waits* as ``change-ID.json``. The supervisor takes it by renaming it to ``changing-ID.json``, after which it
cannot be cancelled. It is then *on trial* until the ranks have made a step with it, and is undone if they cannot.
Applying a change twice does no harm, so a supervisor may be killed at any point.
"""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field, ValidationError

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.config.private_file import read_private, write_private
from k3train.config.serialize import as_dict, differences, markers_of
from k3train.errors import InputError
from k3train.rundir.events import ChangeFailed, ConfigChanged, Event
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath
from k3train.storage.records import UNREADABLE, Count, Moment, RecordFormat

_FORMAT = RecordFormat(version=1, name="k3train-change")
_WAITING = "change-"
_ON_TRIAL = "changing-"
_SUFFIX = ".json"


@dataclass(frozen=True)
class Change:
    """One call of ``k3 change``."""

    id: Annotated[str, Field(pattern=r"^[\w-]+$")]  # Ids sort in the order in which the changes apply.
    time: Moment
    user: str
    # By ``section.field``, or ``stages``. Each value is whole, and has markers in place of private values.
    old: dict[str, Any] = field(default_factory=dict)
    new: dict[str, Any] = field(default_factory=dict)
    latest_step: Count | None = None  # The ranks save for it at this step, if no save has come before.
    on_trial: bool = False
    damage: str | None = None  # Why its file cannot be read. It then changes nothing.


def settings_of(config: Config) -> dict[str, Any]:
    """Returns a config's values in the form in which a `Change` has them."""
    settings: dict[str, Any] = {}
    for name, section in as_dict(config).items():
        is_section = isinstance(section, dict)
        settings |= {f"{name}.{key}": value for key, value in section.items()} if is_section else {name: section}
    return settings


def differing_settings(old: Config, new: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the old and the new values of the settings in which two configs differ."""
    before = settings_of(old)
    after = {key: value for key, value in settings_of(new).items() if value != before[key]}
    return {key: before[key] for key in after}, after


def with_settings(config: Config, *layers: Mapping[str, Any]) -> Config:
    """Returns the config with each of `layers`, a change's old or new values, applied in turn."""
    values = config.model_dump(mode="json")
    try:
        for layer in layers:
            for key, value in layer.items():
                name, _, leaf = key.partition(".")
                values[name] = values[name] | {leaf: value} if leaf else value
        return from_dict(values | {"private": read_private(config.run.dir)})
    except ValidationError as error:  # Its own text would quote the values.
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".lstrip(": ")
    except (KeyError, TypeError):
        problem = "one names a section that this k3train does not have"
    raise InputError(f"the pending changes give no valid config: {problem}")


def differences_of(changes: Sequence[Change]) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each key that these changes alter, taken together."""
    old = {key: value for change in reversed(changes) for key, value in change.old.items()}
    new = {key: value for change in changes for key, value in change.new.items()}
    return {key: (before, after) for key, (before, after) in differences(old, new).items()}


def summary(change: Change) -> dict[str, Any]:
    """Returns a change as the commands' JSON has it."""
    facts = {"id": change.id, "time": change.time, "user": change.user}
    changes = {key: list(values) for key, values in differences_of([change]).items()}
    return facts | {"changes": changes, "latest_step": change.latest_step, "on_trial": change.on_trial}


def last_applied(recent: Iterable[Event]) -> dict[str, Any] | None:
    """Returns the newest change that ``k3 change`` has made and that has lasted. `recent` events are newest first."""
    failed: set[str] = set()
    for event in recent:
        if isinstance(event, ChangeFailed):
            failed.update(event.ids)
        elif isinstance(event, ConfigChanged) and event.ids and failed.isdisjoint(event.ids):
            changes = {key: list(values) for key, values in event.changes.items()}
            return {"time": event.time, "step": event.step, "users": event.users, "changes": changes}
    return None


def pending(run: RunDir) -> list[Change]:
    """Returns the changes that wait or are on trial, oldest first."""
    while True:
        names = [name for name in run.requests() if name.startswith((_WAITING, _ON_TRIAL)) and name.endswith(_SUFFIX)]
        found = [_read(run, name) for name in names]
        # One that is gone may have been renamed, and is then in the next listing.
        if not any(change.damage for change in found) or set(names) <= set(run.requests()):
            return sorted(found, key=lambda change: change.id)


def waiting_names(requests: Iterable[str]) -> list[str]:
    """Returns those of a run's requests that are changes which wait."""
    return [name for name in requests if name.startswith(_WAITING) and name.endswith(_SUFFIX)]


def planned_config(run: RunDir) -> Config:
    """Returns the run's saved config with its pending changes."""
    changes = pending(run)  # First, since the supervisor saves the config before it removes them.
    config = run.config()
    try:
        return with_settings(config, *(change.new for change in changes)) if changes else config
    except InputError as error:
        raise InputError(f"{error}. To drop them: k3 change {run} --cancel") from None


def add(run: RunDir, old: Config, new: Config, user: str, latest_step: int | None) -> Change:
    """Stores the difference of two configs as a change that waits. Private values go to this user's own file."""
    write_private(run.path, markers_of(old) | markers_of(new))
    before, after = differing_settings(old, new)
    # It follows all that are pending, also if this machine's clock is behind another's.
    numbers = [int(digits) for change in pending(run) if (digits := change.id.partition("-")[0]).isdecimal()]
    number = max(time.time_ns() // 1000, max(numbers, default=0) + 1)
    change = Change(
        id=f"{number:017d}-{uuid.uuid4().hex[:6]}",
        time=time.time(),
        user=user,
        old=before,
        new=after,
        latest_step=latest_step,
    )
    write(run, change)
    return change


def write(run: RunDir, change: Change) -> None:
    stored = {key: value for key, value in asdict(change).items() if key not in ("on_trial", "damage")}
    _FORMAT.write(_file(run, change), stored)


def begin_trial(run: RunDir, change: Change) -> Change | None:
    """Takes a change, so that it can no longer be cancelled. Returns None if it just has been."""
    taken = replace(change, on_trial=True)
    with suppress(FileNotFoundError):
        os.rename(_file(run, change).path, _file(run, taken).path)
        return taken
    return None


def remove(run: RunDir, change: Change) -> bool:
    """Deletes a change's file. Returns False if it is gone, as when the supervisor has just taken it."""
    with suppress(FileNotFoundError):
        os.unlink(_file(run, change).path)
        return True
    return False


def _file(run: RunDir, change: Change) -> StoragePath:
    return run.request_file(f"{_ON_TRIAL if change.on_trial else _WAITING}{change.id}{_SUFFIX}")


def _read(run: RunDir, name: str) -> Change:
    on_trial = name.startswith(_ON_TRIAL)
    change_id = name.removeprefix(_ON_TRIAL if on_trial else _WAITING).removesuffix(_SUFFIX)
    try:
        return replace(_FORMAT.read_as(run.request_file(name), Change), id=change_id, on_trial=on_trial)
    except UNREADABLE as error:
        return Change(change_id, 0.0, "someone", on_trial=on_trial, damage=str(error))
