"""A file's bytes without their compression, and as text."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, UnicodeError)
COMPRESSED_NAME = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_LONGEST_ZSTD_WINDOW = 31  # As a power of 2. That of zstd --long=31.


def decompressed(stream: IO[bytes]) -> Any:
    """The stream without any compression that its first bytes show."""
    magic = stream.read(10)
    stream.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(stream)
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return bz2.BZ2File(stream)
    # The second is zstd's skippable frame, with which pzstd begins.
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _LONGEST_ZSTD_WINDOW}
        return zstd.ZstdFile(stream, options=options)
    return stream


def decoded(stream: Any) -> IO[str]:
    """The text of a stream in UTF-8 or, with its mark, UTF-16, with any line ending."""
    if stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.TextIOWrapper(stream, "utf-16")
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
