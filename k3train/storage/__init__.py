"""Files on a local disk or in S3, behind one small interface."""

from __future__ import annotations

import os
from contextlib import suppress

from k3train.storage.base import Readable, Refused, Stamp, StoragePath
from k3train.storage.local import LocalPath
from k3train.storage.s3 import S3Path

__all__ = ["LocalPath", "Readable", "Refused", "Stamp", "StoragePath", "is_visible", "locate"]


def locate(path: str | os.PathLike[str] | StoragePath) -> StoragePath:
    """Returns the `StoragePath` for a local path, which is made absolute, or for an ``s3://`` URL."""
    if isinstance(path, StoragePath):
        return path
    text = os.fspath(path)
    if text.startswith("s3://"):
        return S3Path(text.rstrip("/"))
    return LocalPath(os.path.abspath(os.path.expanduser(text)))


def is_visible(path: str) -> bool:
    """Returns whether this machine sees a file or a non-empty folder at `path`.

    An empty folder does not count, since that is what a lost mount leaves behind.
    """
    with suppress(OSError):
        return locate(path).is_file() or bool(locate(path).names())
    return False
