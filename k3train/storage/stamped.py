"""Reads that also tell which version of the file they came from, at no further request."""

from __future__ import annotations

import os
from typing import NamedTuple

from k3train.storage.base import Location
from k3train.storage.s3 import _BODY_TRIES, S3Location


class Stamp(NamedTuple):
    """It changes whenever a file is written or replaced."""

    identity: str
    modified: float  # Seconds since 1970, by the storage's clock.


def read_stamped(file: Location, start: int, length: int) -> tuple[bytes, Stamp | None]:
    """What `Location.read_range` gives, and the file's stamp. A read past the end may have none."""
    if isinstance(file, S3Location):
        try:
            return _read_object(file, f"bytes={start}-{start + length - 1}")
        except EOFError:
            return b"", None
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, length, start)
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return data, Stamp(f"{status.st_ino}-{status.st_size}", status.st_mtime)


def _read_object(file: S3Location, byte_range: str) -> tuple[bytes, Stamp]:
    from botocore.exceptions import BotoCoreError

    tries_left = _BODY_TRIES
    with file._request() as (client, bucket, key):
        while True:
            answer = client.get_object(Bucket=bucket, Key=key, Range=byte_range)
            try:
                return answer["Body"].read(), Stamp(answer["ETag"], answer["LastModified"].timestamp())
            except BotoCoreError:
                tries_left -= 1
                if not tries_left:
                    raise
