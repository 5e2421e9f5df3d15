"""Keeps a checkpoint from being pruned while another run needs to read it.

A run may read other runs' checkpoints: the one that it starts from (``model.pretrained``), and its teachers for
distillation. The reading run puts a *hold* on each: a file in the checkpoint's ``holds/`` folder, named after the
reading run's id. The run that owns the checkpoint does not prune it while any hold is there. Throughout this module,
`config` is the reading run's.

A LoRA run holds its base for good, since none of its checkpoints can be read without that.

A run also holds its own checkpoints until a side job has scored them on ``benchmarks.tasks``.
"""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from k3train.checkpoint.store.base import adapters_at, base_of, find_base
from k3train.checkpoint.store.tiers import (
    FOLDER_NAME,
    HOLDS,
    MANIFEST,
    MILESTONE,
    PIN,
    Checkpoint,
    Tier,
    newest_run_state,
)
from k3train.config import Config
from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir
from k3train.storage import LocalPath, StoragePath, locate
from k3train.storage.records import Count, Moment, RecordFormat

_FORMAT = RecordFormat(version=1)
BENCHMARKS = "benchmarks"  # The holder of a checkpoint that awaits its scores.
BENCHMARK_HOLD = f"{HOLDS}/{BENCHMARKS}.json"


@dataclass(frozen=True)
class BenchmarkHold:
    """The hold on a checkpoint that awaits its scores. It is also the request for them."""

    time: Moment
    earlier_tries: Count = 0  # The side jobs that the checkpoint had before this request.


def checkpoints_needed(config: Config) -> list[str]:
    """Returns the paths of the other runs' checkpoints that this run would read at its next start.

    Teachers and LoRA's base are read at every start. ``model.pretrained`` is read only until this run has a checkpoint
    of its own on the shared file system. Paths that are not ``step-N`` folders, such as Hugging Face models, are left
    out.
    """
    paths = [teacher.path for teacher in config.distill.teachers]
    if config.model.pretrained and Tier.shared(RunDir(config.run.dir)).newest_step() is None:
        paths.append(config.model.pretrained)
    if config.lora and (base := _base_to_hold(config)):
        paths.append(base)
    return [path for path in dict.fromkeys(paths) if FOLDER_NAME.fullmatch(locate(path).name)]


def _base_to_hold(config: Config) -> str | None:
    """Returns the path of LoRA's base. In any doubt that is ``model.pretrained``, so that its hold stays."""
    pretrained = config.model.pretrained
    state = newest_run_state(RunDir(config.run.dir))
    with suppress(InputError, OSError):
        if state and (base := base_of(state)):
            return base.find(pretrained)
        if pretrained and (found := adapters_at(held_path(config, pretrained))):
            return find_base(*found)
    return pretrained


def held_path(config: Config, path: str) -> str:
    """Returns the current location of the checkpoint that `config` names as `path`.

    If the run that owns the checkpoint has rolled back past it, it has moved into one of that run's ``rolled-back-N``
    folders. The reading run's hold moved with it, and identifies it there.
    """
    run = RunDir(config.run.dir)
    folder = locate(path)
    if isinstance(folder, LocalPath) and FOLDER_NAME.fullmatch(folder.name) and run.exists():
        for hold in Path(folder).parent.parent.glob(f"rolled-back-*/{folder.name}/{_hold_name(run)}"):
            return str(hold.parent.parent)
    return path


def hold(config: Config, path: str) -> str | None:
    """Puts the run's hold on a checkpoint. Returns a warning if that fails and the checkpoint may be pruned."""
    run = RunDir(config.run.dir)
    folder = locate(held_path(config, path))
    file = folder / _hold_name(run)
    try:
        if (folder / MANIFEST).is_file() and not file.is_file():
            _FORMAT.write(file, {"dir": str(run), "host": socket.gethostname()})
        if not (folder / MANIFEST).is_file():  # Checked again, since it may have been pruned in between.
            file.remove()
            raise InputError(f"the checkpoint {folder} is gone. Name one that k3 checkpoint list shows.")
    except OSError as error:
        with suppress(OSError):
            # A pinned or milestone checkpoint is never pruned, so it needs no hold.
            if {PIN, MILESTONE} & set(folder.names()):
                return None
        return (
            f"{folder} cannot be held for this run ({error.strerror or error}), so its own run may prune it. Have its "
            "owner pin it with k3 checkpoint pin."
        )
    return None


def update_holds(config: Config, earlier: Config | None) -> list[str]:
    """Holds what the run needs, and releases what it or its `earlier` config no longer needs. Returns any warnings."""
    warnings = [hold(config, path) for path in checkpoints_needed(config)]
    release_unneeded_holds(config, earlier)
    return [warning for warning in warnings if warning]


def release_unneeded_holds(config: Config, earlier: Config | None = None) -> None:
    """Ends the run's holds on the checkpoints that `config` or `earlier` names, if no start would read them again."""
    named = set(_named_checkpoints(config))
    if earlier:
        named.update(_named_checkpoints(earlier))
    needed = {os.path.realpath(held_path(config, path)) for path in checkpoints_needed(config)}
    for path in named:
        if os.path.realpath(held_path(config, path)) not in needed:
            release_hold(config, path)


def release_hold(config: Config, path: str) -> None:
    """Ends the run's hold on a checkpoint, if it has one. A hold that cannot be removed only costs space."""
    with suppress(OSError):
        if FOLDER_NAME.fullmatch(locate(path).name):
            _hold_file(config, path).remove()


def holders(checkpoint: Checkpoint) -> list[str]:
    """Returns the directories of the runs that hold a checkpoint, and `BENCHMARKS` if it awaits its scores."""
    folder = checkpoint.folder / HOLDS
    found = []
    for name in folder.names():
        with suppress(FileNotFoundError, InputError):
            found.append(str((folder / name).read_json().get("dir")))
    return found


def end_holds(checkpoint: Checkpoint) -> None:
    """Ends all holds on a checkpoint. It is for when the runs that made them have been given up."""
    (checkpoint.folder / HOLDS).remove_tree()


def hold_if_due_for_benchmarks(config: Config, checkpoint: Checkpoint) -> None:
    """Holds the run's own checkpoint if it is to be scored. It is called before the commit, so no pruning comes first.

    Like a milestone, the first checkpoint at or after each multiple of an interval is due. So is the last step's.
    """
    if not config.benchmarks.tasks:
        return
    step = checkpoint.step
    intervals = filter(None, (config.checkpoint.keep_every_steps, config.benchmarks.every_steps))
    with suppress(OSError, InputError):  # The save matters more.
        before = [other for other in Tier.shared(RunDir(config.run.dir)).folders() if other.step < step]
        previous = next((other.step for other in reversed(before) if other.is_committed()), 0)
        if step == config.train.steps or any(previous // every < step // every for every in intervals):
            hold_for_benchmarks(checkpoint)


def hold_for_benchmarks(checkpoint: Checkpoint, earlier_tries: int = 0) -> None:
    """Asks for a checkpoint's scores, and keeps it from being pruned until then."""
    hold = BenchmarkHold(time.time(), earlier_tries)
    _FORMAT.write(checkpoint.folder / BENCHMARK_HOLD, {"dir": BENCHMARKS, **asdict(hold)})


def benchmark_hold(checkpoint: Checkpoint) -> BenchmarkHold | None:
    """Returns the hold of a checkpoint that awaits its scores. A damaged one is as old as its file."""
    file = Path(checkpoint.folder.path, BENCHMARK_HOLD)
    try:
        # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        if file.name not in (checkpoint.folder / HOLDS).names():
            return None
        return _FORMAT.read_informational(locate(file), BenchmarkHold) or BenchmarkHold(file.stat().st_mtime)
    except FileNotFoundError:
        return None


def _named_checkpoints(config: Config) -> list[str]:
    return [*filter(None, [config.model.pretrained]), *(teacher.path for teacher in config.distill.teachers)]


def _hold_name(run: RunDir) -> str:
    return f"{HOLDS}/{run.identity().id}.json"


def _hold_file(config: Config, path: str) -> StoragePath:
    return locate(held_path(config, path)) / _hold_name(RunDir(config.run.dir))
