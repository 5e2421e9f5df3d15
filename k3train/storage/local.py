"""Files on a local or a shared file system."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from k3train.storage import sharing
from k3train.storage.base import Stamp, StoragePath


class LocalPath(StoragePath):
    """A path on a mounted file system. `create` writes a temporary file, syncs it and renames it."""

    def __fspath__(self) -> str:
        return self.path

    def is_file(self) -> bool:
        """Returns whether the file exists. Unlike `os.path.isfile`, it raises if the file system fails."""
        try:
            return stat.S_ISREG(os.stat(self.path).st_mode)
        except ValueError:
            return False
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                return False
            raise

    def size(self) -> int:
        return os.path.getsize(self.path)

    def read_stamped(self, start: int, length: int) -> tuple[bytes, Stamp]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            data = os.pread(descriptor, length, start)
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        return data, Stamp(f"{status.st_ino}-{status.st_size}", status.st_mtime)

    def read_into(self, start: int, buffer: memoryview) -> int:
        with open(self.path, "rb") as stream:
            stream.seek(start)
            return stream.readinto(buffer)

    def open(self) -> IO[bytes]:
        return open(self.path, "rb")

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        folder = self.parent.path
        sharing.make_folders(folder)
        temporary = f"{folder}/.{self.name}.{uuid.uuid4().hex[:8]}.tmp"
        try:
            with open(temporary, "wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            sharing.inherit(temporary)
            os.replace(temporary, self.path)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        sync_folder(folder)

    def walk(self) -> Iterator[tuple[str, int]]:
        for folder, _, names in os.walk(self.path, followlinks=True):
            for name in names:
                path = os.path.join(folder, name)
                try:
                    size = os.path.getsize(path)
                except FileNotFoundError:
                    if not os.path.islink(path):
                        continue  # It was deleted just now.
                    size = 0  # A broken link is listed, so that reading it is an error.
                yield os.path.relpath(path, self.path), size

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def remove_tree(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def check_writable(self) -> None:
        nearest = self
        while not os.path.lexists(nearest):
            nearest = nearest.parent
        if os.path.isdir(nearest) and not os.access(nearest, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), nearest.path)

    def drop_partial_writes(self) -> None:
        for name in self.names():
            if name.startswith(".") and name.endswith(".tmp"):
                (self / name).remove()

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path)


def sync_folder(folder: str) -> None:
    """Syncs a folder, so that a rename in it survives a power cut.

    Errors are ignored: some network file systems refuse the call, and do not need it.
    """
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
