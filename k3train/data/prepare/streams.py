"""A file's bytes without their compression, and as text."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from typing import IO, Any

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError)


def decompressed(stream: IO[bytes]) -> Any:
    """Goes by the first bytes, not by the name."""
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
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"), 1 << 20)
    return stream


def decoded(stream: Any) -> IO[str]:
    """UTF-8 or, with its mark, UTF-16; any line ending."""
    if stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.TextIOWrapper(stream, "utf-16")
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
