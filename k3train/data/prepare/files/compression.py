"""Decompresses a stream by the format that its first bytes show: gzip, xz, bzip2 or zstd."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import sys
import zlib
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# What reading a damaged or truncated file can raise.
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, UnicodeError)
COMPRESSED_NAME = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_LONGEST_ZSTD_WINDOW = 31  # The log2 of the largest window that is accepted, which zstd --long=31 writes.


def decompressed(stream: IO[bytes]) -> Any:
    """Returns a stream of the decompressed bytes, or `stream` itself if it is not compressed. It must be seekable."""
    magic = stream.read(10)
    stream.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(stream)
    # A text could begin with "BZh", so the magic number of bzip2's first block is checked too.
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return bz2.BZ2File(stream)
    # These are the magic numbers of a zstd frame, and of the skippable frame with which pzstd begins a file.
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _LONGEST_ZSTD_WINDOW}
        return zstd.ZstdFile(stream, options=options)
    return stream
