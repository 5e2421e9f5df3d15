"""Puts the caches of Triton and torch.compile on the node, in a folder that other users cannot write in.

Triton's default is the home folder, in which thousands of ranks would write the same files over NFS. torch's is a
folder in /tmp with a name that anyone can take first. Both hold code that is loaded as it is found.
"""

from __future__ import annotations

import getpass
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH


def use_local_caches() -> list[Path]:
    """Sets each cache's variable, unless the user has, and returns the folders. Call it before importing torch."""
    wanted = {}
    if not (os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME")):
        wanted["TRITON_CACHE_DIR"] = "triton"
    if _is_torchs_default(os.environ.get("TORCHINDUCTOR_CACHE_DIR")):
        wanted["TORCHINDUCTOR_CACHE_DIR"] = "inductor"
    root = _private_folder() if wanted else None
    if root is None:
        return []
    for variable, name in wanted.items():
        os.environ[variable] = str(root / name)
    return [root / name for name in wanted.values()]


def clear_caches(folders: Iterable[Path]) -> None:
    """Deletes the caches. A damaged file would otherwise fail every later attempt on this node."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _is_torchs_default(folder: str | None) -> bool:
    """Whether `folder` is unset or torch's default.

    torch exports its default as it is imported, so a script that starts a run passes that on without the user's
    choosing it.
    """
    if not folder:
        return True
    with suppress(KeyError, OSError):
        return Path(folder) == Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return False


def _private_folder() -> Path | None:
    """Returns a folder of this user's alone, the same at each start if possible.

    Its name has the host's, which keeps nodes apart even where TMPDIR is shared.
    """
    name = f"k3train-{os.getuid()}-{socket.gethostname()}"
    places = (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm", os.path.expanduser("~"))
    for place in filter(None, places):
        with suppress(OSError):
            parent = Path(place).resolve()
            if _can_hold_code(parent):
                with suppress(FileExistsError):
                    (parent / name).mkdir(mode=0o700)
                if _is_private(parent / name):
                    return parent / name
    with suppress(OSError):
        return Path(tempfile.mkdtemp(prefix=f"{name}-"))
    return None


def _can_hold_code(parent: Path) -> bool:
    """Whether libraries can be loaded from it, and no other user can rename what is in it or above it."""
    if os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0):
        return False
    modes = (folder.stat().st_mode for folder in (parent, *parent.parents))
    return all(mode & stat.S_ISVTX or not mode & _OTHERS_MAY_WRITE for mode in modes)


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    is_own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
    return is_own and not found.st_mode & _OTHERS_MAY_WRITE and os.access(folder, os.W_OK)
