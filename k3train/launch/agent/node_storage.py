"""Makes, shares and deletes a run's folder in a node's ``checkpoint.local_dir``."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from k3train.checkpoint.store import retention
from k3train.checkpoint.store.tiers import Tier
from k3train.config import Config
from k3train.errors import InputError
from k3train.rundir import RunDir, group
from k3train.storage import sharing

_TMP_MODE = 0o1777  # Writable by all, with the sticky bit, as /tmp is.


def make_for_all_users(folder: Path) -> None:
    """Makes a folder in /dev/shm or /tmp writable by all, like its parent, so the node's next user can use it."""
    with suppress(FileExistsError, FileNotFoundError):
        if stat.S_IMODE(folder.parent.stat().st_mode) == _TMP_MODE:
            folder.mkdir()
            folder.chmod(_TMP_MODE)


def follow_group(config: Config) -> None:
    """Opens what this node's ranks write to ``run.group``, so that a colleague's job can go on from it and delete it.

    The group's id is the run directory's, since a container may not know its name. The preflight reports any error.
    """
    run = RunDir(config.run.dir)
    gid = sharing.shared_gid(run.path) if config.run.group else None
    if gid is None:
        return
    sharing.allow_group(run.path)
    if config.checkpoint.local_dir:
        with suppress(OSError, InputError):
            folder = Path(Tier.on_this_node(run, config.checkpoint.local_dir).root.path)
            make_for_all_users(folder.parent)
            group.make_parents(folder, gid)
            folder.mkdir(exist_ok=True)
            sharing.share(folder, gid)
            sharing.allow_group(folder)


def delete_local_shards(config: Config, name: str) -> None:
    """Deletes the run's folder in ``checkpoint.local_dir``, which in /dev/shm would take the next job's memory.

    The supervisor gives its `name`, because the run directory may be gone by now. For the same reason a failure goes to
    the node's log.
    """
    folder = Path(os.path.expandvars(config.checkpoint.local_dir or ""), name)
    if error := retention.remove_folder(folder):
        print(f"warning: {retention.describe_failure(folder, error)}", file=sys.stderr, flush=True)
