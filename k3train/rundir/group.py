"""``run.group``: shares a run's folders with a Unix group, and says what to do where a colleague is refused."""

from __future__ import annotations

import grp
import os
import pwd
import shlex
import stat
from contextlib import suppress
from pathlib import Path

from k3train.config import Config
from k3train.errors import InputError, some
from k3train.rundir import identity
from k3train.storage import sharing

USER_CODE = "user-code"  # The folder of a code snapshot that has the user's own files. No module can have this name.
_PRIVATE_PREFIXES = ("private-", ".private.", ".rendezvous-")  # Private values, and a job's token.


def checked_gid(config: Config) -> int | None:
    """Returns the id of ``run.group``. Raises `InputError` unless this user can share the run with that group."""
    name = config.run.group
    if name is None:
        return None
    own = sorted({os.getegid(), *os.getgroups()})
    advice = f"Yours are {some([_group_name(gid) for gid in own], 20)}."
    try:
        gid = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise InputError(f"run.group={name} is not a Unix group on this machine. {advice}") from None
    if gid >= 2**32 - 1:
        raise InputError(f"run.group={name} is too large for a group's id. {advice}")
    if gid not in own and os.geteuid() != 0:
        raise InputError(f"run.group={name} is not one of your groups. {advice} A new one counts from your next login.")
    return gid


def make_parents(folder: Path, gid: int) -> None:
    """Makes the missing folders above `folder`, so that the group can pass them, and write the default MLflow file."""
    for parent in reversed(folder.parents):
        if not parent.exists():
            parent.mkdir(exist_ok=True)
            sharing.grant(parent, gid, inheritable=False)


def apply_group(config: Config, *, again: bool = False) -> list[str]:
    """Makes the permissions of the run's folders follow ``run.group``, and returns warnings.

    The files are visited only if the group has changed, or with `again`.
    """
    gid = checked_gid(config)
    remote = config.checkpoint.remote
    run_dir = Path(config.run.dir)
    folders = [run_dir, *([Path(remote)] if remote and not remote.startswith("s3://") else [])]
    warnings = []
    for folder in folders:
        if folder != run_dir and not os.path.isdir(folder):  # An outage of the remote tier must not stop a start.
            continue
        try:
            is_applied = sharing.shared_gid(folder) == gid and not (again and gid is not None)
            failed, linked = ([], []) if is_applied else _change_group(folder, gid)
        except OSError as error:
            problem = f"run.group={config.run.group or 'null'} cannot be applied to {folder} ({error.strerror})"
            if folder == run_dir:
                raise InputError(f"{problem}. Only its owner, {owner_name(folder)}, can set another group.") from None
            warnings.append(problem)
            continue
        if failed:
            names = some([str(path) for path in failed], 3)
            warnings.append(f"run.group could not be applied to {names}: only a file's owner can change its group")
        if linked:
            names = some(sorted({str(path.parent) for path in linked}), 3)
            warnings.append(f"the files in {names} keep their group, since a branch or its parent has them too")
        if gid is not None:
            warnings += _closed_parents(folder, gid)
    sharing.allow_group(run_dir)
    return warnings


def _change_group(folder: Path, gid: int | None) -> tuple[list[Path], list[Path]]:
    """Shares a folder with a group, or with none. Returns the files that failed, and the linked ones that were left.

    A hard-linked file that is shared with another group stays so, since that group may need it in the other run.
    """
    linked = []

    def is_left(path: Path, status: os.stat_result) -> bool:
        if status.st_nlink > 1 and status.st_gid != gid and status.st_mode & stat.S_IWGRP:
            linked.append(path)
            return True
        return is_private(path, status)

    failed = sharing.unshare(folder, is_left) if gid is None else sharing.share(folder, gid, is_left)
    return failed, linked


def is_private(path: Path, status: os.stat_result) -> bool:
    """Whether a file stays its owner's alone: private values, a token, or a file of the user's that was so before."""
    is_closed = not status.st_mode & (stat.S_IRGRP | stat.S_IROTH)
    return path.name.startswith(_PRIVATE_PREFIXES) or (is_closed and USER_CODE in path.parts)


def group_may(path: Path, gid: int, permissions: int) -> bool:
    """Whether the mode of `path` gives the members of a group these permissions, such as ``os.W_OK``."""
    status = path.stat()
    return (status.st_mode >> 3 if status.st_gid == gid else status.st_mode) & permissions == permissions


def _closed_parents(folder: Path, gid: int) -> list[str]:
    """Warns of the folders above `folder` that the group cannot pass. They are not the run's, so they are left."""
    closed = [str(parent) for parent in folder.parents if not group_may(parent, gid, os.X_OK)]
    if not closed:
        return []
    name = _group_name(gid)
    paths = shlex.join(closed)
    return [f"the group {name} may not reach {folder}. To let it: chgrp {name} {paths} && chmod g+x {paths}"]


def advice_for_refusal(path: str | os.PathLike[str] | None) -> str:
    """Returns what to do, as a sentence after a space, if this user may not use `path` in a colleague's run."""
    if not isinstance(path, str | os.PathLike):
        return ""
    file = Path(os.path.abspath(path))
    visible = [each for each in (file, *file.parents) if os.path.exists(each)]
    nearest = visible[0]
    run = next((folder for folder in visible if os.path.exists(folder / identity.FILE)), None)
    is_closed = os.path.isdir(nearest) and not os.access(nearest, os.X_OK)
    if not (run or is_closed) or nearest.stat().st_uid == os.geteuid():
        return ""
    status = (run or nearest).stat()
    group = _group_name(status.st_gid)
    is_shared = status.st_mode & stat.S_IWGRP and (status.st_mode & stat.S_ISGID or not run)
    if is_shared and status.st_gid not in (os.getegid(), *os.getgroups()):
        return f" {run or nearest} is open to the group {group}, of which you are not a member."
    if run is None and file.name == identity.FILE:
        run = file.parent
    command = shlex.join(["k3", "change", str(run or "RUN"), f"run.group={group if is_shared else 'GROUP'}"])
    ask = "Ask" if run else f"You may not enter {nearest}. If it holds a colleague's run, ask"
    return f" {ask} its owner, {owner_name(nearest)}, to do this, or to share the run with a group of yours: {command}"


def owner_name(path: Path) -> str:
    """Returns the login name of a path's owner, or else the numeric id."""
    uid = path.stat().st_uid
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"


def _group_name(gid: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)
