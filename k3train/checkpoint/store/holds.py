"""Keeps a checkpoint from being pruned while another run needs to read it.

A run may read other runs' checkpoints: the one that it starts from (``model.pretrained``), and its teachers for
distillation. The reading run puts a *hold* on each: a file in the checkpoint's ``holds/`` folder, named after the
reading run's id. The run that owns the checkpoint does not prune it while any hold is there. Throughout this module,
`config` is the reading run's.
"""

from __future__ import annotations

import socket
from contextlib import suppress
from pathlib import Path

from k3train.checkpoint.store.tiers import FOLDER_NAME, HOLDS, MANIFEST, MILESTONE, PIN, Checkpoint, Tier
from k3train.config import Config
from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir
from k3train.storage import LocalPath, StoragePath, locate
from k3train.storage.records import RecordFormat

_FORMAT = RecordFormat(version=1)


def checkpoints_needed(config: Config) -> list[str]:
    """Returns the paths of the other runs' checkpoints that this run would read at its next start.

    Teachers are read at every start. ``model.pretrained`` is read only until this run has a checkpoint of its own on
    the shared file system. Paths that are not ``step-N`` folders, such as Hugging Face models, are left out.
    """
    paths = [teacher.path for teacher in config.distill.teachers]
    if config.model.pretrained and Tier.shared(RunDir(config.run.dir)).newest_step() is None:
        paths.append(config.model.pretrained)
    return [path for path in paths if FOLDER_NAME.fullmatch(locate(path).name)]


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
    for path in named - set(checkpoints_needed(config)):
        release_hold(config, path)


def release_hold(config: Config, path: str) -> None:
    """Ends the run's hold on a checkpoint, if it has one. A hold that cannot be removed only costs space."""
    with suppress(OSError):
        if FOLDER_NAME.fullmatch(locate(path).name):
            _hold_file(config, path).remove()


def holders(checkpoint: Checkpoint) -> list[str]:
    """Returns the directories of the runs that hold a checkpoint."""
    folder = checkpoint.folder / HOLDS
    found = []
    for name in folder.names():
        with suppress(FileNotFoundError, InputError):
            found.append(str((folder / name).read_json().get("dir")))
    return found


def end_holds(checkpoint: Checkpoint) -> None:
    """Ends all holds on a checkpoint. It is for when the runs that made them have been given up."""
    (checkpoint.folder / HOLDS).remove_tree()


def _named_checkpoints(config: Config) -> list[str]:
    return [*filter(None, [config.model.pretrained]), *(teacher.path for teacher in config.distill.teachers)]


def _hold_name(run: RunDir) -> str:
    return f"{HOLDS}/{run.identity().id}.json"


def _hold_file(config: Config, path: str) -> StoragePath:
    return locate(held_path(config, path)) / _hold_name(RunDir(config.run.dir))
