"""Objects in S3. boto3 takes credentials, region and endpoint from its usual environment."""

from __future__ import annotations

import functools
import io
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from k3train.storage.base import Location, Stamp

_READ_AHEAD = 8 << 20
_BODY_TRIES = 3
_PART_BYTES, _PARTS_AT_ONCE = 16 << 20, 4
_DELETES_AT_ONCE = 1000


@functools.cache
def _client(pid: int) -> Any:
    """One client a process: connections must not cross a fork."""
    import boto3
    from botocore.config import Config

    settings = Config(
        connect_timeout=10,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 4},
        max_pool_connections=32,
    )
    return boto3.session.Session().client("s3", config=settings)


class S3Location(Location):
    @contextmanager
    def _request(self) -> Iterator[tuple[Any, str, str]]:
        """The client, bucket and key, with boto3's errors turned into those of a file system."""
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        bucket, _, key = self.path.removeprefix("s3://").partition("/")
        try:
            yield _client(os.getpid()), bucket, key
        except ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            kind = {403: PermissionError, 404: FileNotFoundError, 416: EOFError}.get(status, OSError)
            raise kind(f"{self}: {error}") from None
        except (BotoCoreError, Boto3Error) as error:
            raise OSError(f"{self}: {error}") from None

    def is_file(self) -> bool:
        if self.path.count("/") < 3:
            return False
        try:
            self.size()
        except FileNotFoundError:
            return False
        return True

    def size(self) -> int:
        with self._request() as (client, bucket, key):
            return client.head_object(Bucket=bucket, Key=key)["ContentLength"]

    def read_stamped(self, start: int, length: int) -> tuple[bytes, Stamp | None]:
        try:
            return self._get(Range=f"bytes={start}-{start + length - 1}") if length else (b"", None)
        except EOFError:
            return b"", None

    def read_bytes(self) -> bytes:
        return self._get()[0]

    def _get(self, **options: str) -> tuple[bytes, Stamp]:
        from botocore.exceptions import BotoCoreError

        tries_left = _BODY_TRIES
        with self._request() as (client, bucket, key):
            # boto3 retries a request, but not a body that breaks off.
            while True:
                answer = client.get_object(Bucket=bucket, Key=key, **options)
                try:
                    return answer["Body"].read(), Stamp(answer["ETag"], answer["LastModified"].timestamp())
                except BotoCoreError:
                    tries_left -= 1
                    if not tries_left:
                        raise

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_RangedStream(self), _READ_AHEAD)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as stream:
            yield stream
            stream.seek(0)
            with self._request() as (client, bucket, key):
                client.upload_fileobj(stream, bucket, key)

    def copy_from(self, path: str, deadline: float) -> None:
        """In parts, several at once. An upload that fails or runs out of time is aborted."""
        from boto3.s3.transfer import TransferConfig

        def check_time(_: int) -> None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self}: the upload ran out of time")

        settings = TransferConfig(_PART_BYTES, _PARTS_AT_ONCE, _PART_BYTES, preferred_transfer_client="classic")
        with self._request() as (client, bucket, key):
            client.upload_file(path, bucket, key, Callback=check_time, Config=settings)

    def drop_partial_writes(self) -> None:
        """Unfinished uploads are billed and appear in no listing. Without the right to list them, they are left."""
        with suppress(PermissionError, FileNotFoundError), self._request() as (client, bucket, key):
            for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=f"{key}/"):
                for upload in page.get("Uploads", []):
                    client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    def _list(self, **options: str) -> Iterator[tuple[str, int]]:
        with self._request() as (client, bucket, key):
            prefix = f"{key}/" if key else ""
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, **options):
                for entry in page.get("Contents", []):
                    if not entry["Key"].endswith("/"):
                        yield entry["Key"].removeprefix(prefix), entry["Size"]
                for entry in page.get("CommonPrefixes", []):
                    yield entry["Prefix"].removeprefix(prefix).rstrip("/"), 0

    def walk(self) -> Iterator[tuple[str, int]]:
        return self._list()

    def names(self) -> list[str]:
        return sorted(name for name, _ in self._list(Delimiter="/"))

    def remove_tree(self) -> None:
        names = [name for name, _ in self.walk()]
        with self._request() as (client, bucket, key):
            for start in range(0, len(names), _DELETES_AT_ONCE):
                objects = [{"Key": f"{key}/{name}".lstrip("/")} for name in names[start : start + _DELETES_AT_ONCE]]
                for error in client.delete_objects(Bucket=bucket, Delete={"Objects": objects}).get("Errors", []):
                    raise OSError(f"s3://{bucket}/{error['Key']} cannot be deleted: {error.get('Message')}")
        self.drop_partial_writes()

    def remove(self) -> None:
        with self._request() as (client, bucket, key):
            client.delete_object(Bucket=bucket, Key=key)


class _RangedStream(io.RawIOBase):
    def __init__(self, location: S3Location) -> None:
        self._location = location
        self._size = location.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._location.read_range(self._position, max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
