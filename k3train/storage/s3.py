"""Objects in S3. boto3 takes credentials, region and endpoint from its usual environment."""

from __future__ import annotations

import io
import queue
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from k3train.storage.base import Stamp, StoragePath
from k3train.storage.s3_client import request
from k3train.storage.timeouts import in_background

_READ_AHEAD_BYTES = 8 << 20
_BODY_TRIES = 3  # For a download that breaks off partway.
_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4
_DELETES_AT_ONCE = 1000  # S3's limit for one request.


def _multipart_config() -> Any:
    """Returns boto3's settings for multipart uploads, with a bound on the parts held in memory."""
    from boto3.s3.transfer import TransferConfig

    # The arguments are the size from which an upload goes in parts, the number of threads, and the size of a part.
    settings = TransferConfig(_PART_BYTES, _PARTS_AT_ONCE, _PART_BYTES, preferred_transfer_client="classic")
    settings.max_in_memory_upload_chunks = _PARTS_AT_ONCE
    return settings


class S3Path(StoragePath):
    """An ``s3://bucket/key`` URL. A folder is a prefix of keys."""

    @property
    def _bucket(self) -> str:
        return self.path.removeprefix("s3://").partition("/")[0]

    @property
    def _key(self) -> str:
        return self.path.removeprefix("s3://").partition("/")[2]

    def _call(self, method: str, **arguments: Any) -> Any:
        """Calls one method of the S3 client on this path's bucket."""
        return request(lambda client: getattr(client, method)(Bucket=self._bucket, **arguments), self.path)

    def is_file(self) -> bool:
        if self.path.count("/") < 3:  # A bucket, with no key.
            return False
        try:
            self.size()
        except FileNotFoundError:
            return False
        return True

    def size(self) -> int:
        return self._call("head_object", Key=self._key)["ContentLength"]

    def read_stamped(self, start: int, length: int) -> tuple[bytes, Stamp | None]:
        try:
            return self._get(Range=f"bytes={start}-{start + length - 1}") if length else (b"", None)
        except EOFError:  # The range begins past the end of the object.
            return b"", None

    def read_bytes(self) -> bytes:
        return self._get()[0]

    def _get(self, **options: str) -> tuple[bytes, Stamp]:
        """Returns the object's bytes and stamp. `options` are further arguments of ``get_object``."""
        from botocore.exceptions import BotoCoreError

        def get(client: Any) -> tuple[bytes, Stamp]:
            # boto3 retries a request, but not a body that breaks off.
            tries_left = _BODY_TRIES
            while True:
                response = client.get_object(Bucket=self._bucket, Key=self._key, **options)
                try:
                    return response["Body"].read(), Stamp(response["ETag"], response["LastModified"].timestamp())
                except BotoCoreError:
                    tries_left -= 1
                    if not tries_left:
                        raise

        return request(get, self.path, bulk="Range" in options)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_RangedStream(self), _READ_AHEAD_BYTES)

    def write_bytes(self, data: bytes | memoryview) -> None:
        self._call("put_object", Key=self._key, Body=bytes(data))

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Opens a stream whose parts are uploaded as they are written, so no local disk is needed."""

        def upload(source: _Pipe) -> None:
            def send(client: Any) -> None:
                client.upload_fileobj(source, self._bucket, self._key, Config=_multipart_config())

            request(send, self.path, bulk=True, repeatable=False)

        pipe = _Pipe(upload)
        try:
            yield pipe  # type: ignore[misc]
        except BaseException:
            pipe.abort()
            raise
        pipe.finish()

    def copy_from(self, path: str, on_progress: Callable[[], None]) -> None:
        """Uploads a local file in parts, several at once. An upload that fails is aborted."""

        def send(client: Any) -> None:
            client.upload_file(
                path, self._bucket, self._key, Callback=lambda _: on_progress(), Config=_multipart_config()
            )

        request(send, self.path, bulk=True)

    def check_writable(self) -> None:
        probe = self / f".probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"k3train")
        probe.remove()

    def drop_partial_writes(self) -> None:
        """Aborts unfinished multipart uploads, which are billed but appear in no listing.

        Without the permission to list them, they are left.
        """

        def abort_all(client: Any) -> None:
            pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket, Prefix=f"{self._key}/")
            for upload in (upload for page in pages for upload in page.get("Uploads", [])):
                client.abort_multipart_upload(Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"])

        with suppress(PermissionError, FileNotFoundError):
            request(abort_all, self.path)

    def _list(self, **options: str) -> Iterator[tuple[str, int]]:
        """Yields the relative name and size of each object under this prefix, and of each sub-prefix with size 0."""
        prefix = f"{self._key}/" if self._key else ""
        while True:
            page = self._call("list_objects_v2", Prefix=prefix, **options)
            for entry in page.get("Contents", []):
                if not entry["Key"].endswith("/"):
                    yield entry["Key"].removeprefix(prefix), entry["Size"]
            for entry in page.get("CommonPrefixes", []):
                yield entry["Prefix"].removeprefix(prefix).rstrip("/"), 0
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def walk(self) -> Iterator[tuple[str, int]]:
        return self._list()

    def names(self) -> list[str]:
        return sorted(name for name, _ in self._list(Delimiter="/"))

    def remove_tree(self) -> None:
        files = [self / name for name, _ in self.walk()]
        for start in range(0, len(files), _DELETES_AT_ONCE):
            self._remove_all(files[start : start + _DELETES_AT_ONCE])
        self.drop_partial_writes()

    def _remove_all(self, files: list[S3Path]) -> None:
        """Deletes objects in one request, or one by one if that fails.

        Some stores refuse bulk deletes, or want a checksum with them that boto3 no longer sends.
        """
        with suppress(OSError):
            response = self._call("delete_objects", Delete={"Objects": [{"Key": file._key} for file in files]})
            if not response.get("Errors"):
                return
        for file in files:
            with suppress(FileNotFoundError):
                file.remove()

    def remove(self) -> None:
        self._call("delete_object", Key=self._key)


class _Pipe:
    """An in-memory pipe: one thread writes to it, and `consume` reads from it in another."""

    def __init__(self, consume: Callable[[_Pipe], None]) -> None:
        self._blocks: queue.Queue[bytes | OSError] = queue.Queue(1)  # An empty block is the end.
        self._unread = bytearray()
        self._has_ended = False
        self._consumer = in_background(lambda: consume(self))

    def write(self, data: bytes | memoryview) -> int:
        if block := bytes(data):
            self._put(block)
        return len(block)

    def finish(self) -> None:
        """Ends the stream, waits for the consumer, and raises the consumer's error if it has one."""
        self._put(b"")
        self._consumer.result()

    def abort(self) -> None:
        """Makes the consumer's next read fail, and waits for it to end."""
        with suppress(OSError):
            self._put(OSError("the writer has failed"))
            self._consumer.result()

    def _put(self, block: bytes | OSError) -> None:
        """Queues a block, unless the consumer has ended. If it ended in an error, that is raised."""
        while not self._consumer.done():
            with suppress(queue.Full):
                return self._blocks.put(block, timeout=0.1)
        self._consumer.result()

    def read(self, size: int = sys.maxsize) -> bytes:
        while len(self._unread) < size and not self._has_ended:
            block = self._blocks.get()
            if isinstance(block, OSError):
                raise block
            self._unread += block
            self._has_ended = not block
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data


class _RangedStream(io.RawIOBase):
    """A seekable raw stream over an S3 object. Each read is one ranged GET."""

    def __init__(self, path: S3Path) -> None:
        self._path = path
        self._size = path.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._path.read_range(self._position, max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
