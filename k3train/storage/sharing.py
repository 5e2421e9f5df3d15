"""Shares a folder with a Unix group: what is in it now, and what is made in it later, whatever the maker's umask.

A *shared* folder belongs to the group, may be written by it, and is setgid, so that new files belong to the group too.
Its default ACL gives those files the group's permissions. Some file systems, such as NFSv4, have no POSIX ACLs. There
`inherit` gives the permissions to single files, and `allow_group` to all that a job makes.
"""

from __future__ import annotations

import os
import stat
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MARKER = ".shared"  # An empty file in the top folder. It tells this sharing from a setgid folder of the site's.
_SHARED_FOLDER = stat.S_ISGID | stat.S_IRWXG
# Linux's form of a POSIX ACL: a version, and then a tag, permissions and an id for each entry.
_ACCESS_ACL = "system.posix_acl_access"
_DEFAULT_ACL = "system.posix_acl_default"
_ACL_VERSION = struct.pack("<I", 2)
_ACL_ENTRY = struct.Struct("<HHI")
_OWNER = 1
_NAMED_USER = 2
_GROUP = 4
_NAMED_GROUP = 8
_MASK = 16
_OTHERS = 32
_NO_ID = 0xFFFFFFFF
_Acl = list[tuple[int, int, int]]
IsPrivate = Callable[[Path, os.stat_result], bool]


def shared_gid(folder: Path) -> int | None:
    """Returns the id of the group with which `share` has shared this very folder, or None."""
    with suppress(OSError):
        status = folder.stat()
        if status.st_mode & _SHARED_FOLDER == _SHARED_FOLDER and (folder / MARKER).exists():
            return status.st_gid
    return None


def share(folder: Path, gid: int, is_private: IsPrivate = lambda *_: False) -> list[Path]:
    """Shares a folder and all in it. Returns what this user may not change. Raises `OSError` for the folder itself."""
    grant(folder, gid)
    (folder / MARKER).touch()
    return grant_below(folder, gid, is_private)


def grant_below(folder: Path, gid: int, is_private: IsPrivate = lambda *_: False) -> list[Path]:
    """Calls `grant` on all that is in a folder, and returns the paths for which that failed. It follows no link."""
    return _change_below(folder, lambda path: grant(path, gid), is_private)


def unshare(folder: Path, is_private: IsPrivate) -> list[Path]:
    """Undoes `share`, so that the group may do what others may. Returns what this user may not change."""
    _revoke(folder)
    (folder / MARKER).unlink(missing_ok=True)
    return _change_below(folder, _revoke, is_private)


def grant(path: Path, gid: int, *, inheritable: bool = True) -> None:
    """Lets the group read and write one file or folder, and, if that is `inheritable`, what is made in it later."""
    status = path.stat()
    is_folder = stat.S_ISDIR(status.st_mode)
    allowed = 0o7 if is_folder else 0o6 | (status.st_mode >> 6 & 0o1)
    if not is_folder and status.st_nlink > 1:  # Its other name may be in a run that is not shared.
        allowed = 0o4
    passes_on = is_folder and inheritable
    wanted = allowed << 3 | (stat.S_ISGID if passes_on else 0)
    if status.st_gid != gid:
        os.chown(path, -1, gid)
    if acl := _read_acl(path, _ACCESS_ACL):  # With an ACL, the mode's group bits would widen its named entries.
        _write_acl(path, _ACCESS_ACL, acl, _with_group(acl, allowed))
        status = path.stat()
    if status.st_mode & wanted != wanted:
        os.chmod(path, stat.S_IMODE(status.st_mode) | wanted)
    if passes_on:
        earlier = _read_acl(path, _DEFAULT_ACL)
        others = status.st_mode & 0o5 & ~_umask()
        acl = earlier or [(_OWNER, 0o7, _NO_ID), (_GROUP, 0, _NO_ID), (_OTHERS, others, _NO_ID)]
        with suppress(OSError):  # The file system has no ACLs.
            _write_acl(path, _DEFAULT_ACL, earlier, _with_group(acl, 0o7))


def inherit(path: str) -> None:
    """Gives a new file or folder the group's permissions, if it lies in a shared folder and has not got them."""
    with suppress(OSError):
        if os.stat(path).st_mode & stat.S_IWGRP:
            return
        for folder in Path(path).parents:
            status = folder.stat()
            if status.st_mode & _SHARED_FOLDER != _SHARED_FOLDER:
                return
            if (folder / MARKER).exists():
                return grant(Path(path), status.st_gid)


def make_folders(folder: str) -> None:
    """Makes a folder and its missing parents, each of which `inherit`s."""
    if not os.path.isdir(folder):
        make_folders(os.path.dirname(os.path.abspath(folder)))
        os.makedirs(folder, exist_ok=True)
        inherit(folder)


def allow_group(folder: Path) -> None:
    """Takes the group out of this process's umask, if `folder` is shared and its file system has no ACLs."""
    if shared_gid(folder) is not None and not _read_acl(folder, _DEFAULT_ACL):
        os.umask(_umask() & ~stat.S_IRWXG)


@contextmanager
def restoring_umask() -> Iterator[None]:
    """Undoes any `allow_group` of the block, for a process that goes on to other work."""
    earlier = _umask()
    try:
        yield
    finally:
        os.umask(earlier)


def _umask() -> int:
    """Returns the umask. Setting it is the only portable way to read it, and other threads would notice that."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _change_below(folder: Path, change: Callable[[Path], None], is_private: IsPrivate) -> list[Path]:
    """Changes each folder before it lists it, so that a file which a live run makes meanwhile is not missed."""
    failed = []
    for path in folder.iterdir():
        try:
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                try:
                    change(path)
                except PermissionError:
                    failed.append(path)
                failed += _change_below(path, change, is_private)
            elif stat.S_ISREG(status.st_mode) and not is_private(path, status):
                change(path)
        except FileNotFoundError:
            continue
        except PermissionError:
            failed.append(path)
    return list(dict.fromkeys(failed))


def _revoke(path: Path) -> None:
    status = path.stat()
    others = status.st_mode & 0o5
    if acl := _read_acl(path, _DEFAULT_ACL):
        if any(tag in (_NAMED_USER, _NAMED_GROUP) for tag, _, _ in acl):  # The site's own entries stay.
            _write_acl(path, _DEFAULT_ACL, acl, _with_group(acl, others))
        elif sys.platform == "linux":
            os.removexattr(path, _DEFAULT_ACL)
    if acl := _read_acl(path, _ACCESS_ACL):
        _write_acl(path, _ACCESS_ACL, acl, _with_group(acl, others))
    else:
        os.chmod(path, stat.S_IMODE(status.st_mode) & ~_SHARED_FOLDER | others << 3)


def _with_group(acl: _Acl, allowed: int) -> _Acl:
    """Returns an ACL in which the owning group has these permissions, and everyone else what they had in effect."""
    mask = next((permissions for tag, permissions, _ in acl if tag == _MASK), 0o7)
    changed = []
    for tag, permissions, number in acl:
        in_effect = permissions & mask if tag in (_NAMED_USER, _NAMED_GROUP) else permissions
        changed.append((tag, {_GROUP: allowed, _MASK: mask | allowed}.get(tag, in_effect), number))
    return changed


def _read_acl(path: Path, name: str) -> _Acl:
    """Returns an ACL's entries, or none if the path or its file system has no ACL."""
    if sys.platform == "linux":
        with suppress(OSError):
            return list(_ACL_ENTRY.iter_unpack(os.getxattr(path, name)[len(_ACL_VERSION) :]))
    return []


def _write_acl(path: Path, name: str, earlier: _Acl, acl: _Acl) -> None:
    if sys.platform == "linux" and acl != earlier:
        os.setxattr(path, name, _ACL_VERSION + b"".join(_ACL_ENTRY.pack(*entry) for entry in acl))
