"""Tells a file's format by its name or its first bytes, and refuses the formats that k3train does not read."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass

from k3train.data.prepare.files.compression import COMPRESSED_NAME, READ_ERRORS, decompressed
from k3train.errors import InputError
from k3train.storage import StoragePath

# The kind of file that each ending stands for. `readers` has a reader for each kind.
KINDS = {
    **dict.fromkeys(("jsonl", "ndjson", "json", "jsonlines"), "jsonl"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
    **dict.fromkeys(("csv", "tsv"), "delimited"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("tar", "tgz"), "tar"),
    **dict.fromkeys(("bin", "idx"), "megatron"),
}
# A regular expression for the first bytes of each kind, after any decompression.
_SIGNATURES = {
    "parquet": rb"PAR1",
    # An Arrow file, or an Arrow stream.
    "arrow": rb"ARROW1\0\0|\xff\xff\xff\xff",
    "tar": rb".{257}ustar",
    # The start of an object, alone or in an array: in UTF-8 with or without a byte order mark, or in UTF-16 LE.
    "jsonl": rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"|\xff\xfe(\s\0)*(\[\0(\s\0)*)?\{\0(\s\0)*"',
}
_CONVERT = "Convert it to JSON Lines or Parquet"
_UNPACK = "Unpack it, and name what it holds"


@dataclass(frozen=True)
class _UnsupportedFormat:
    """A format that is recognized only to tell the user how to convert it."""

    name: str
    endings: str  # Separated by spaces.
    signature: bytes | None  # A regular expression for the first bytes.
    fix: str = _CONVERT


_UNSUPPORTED_FORMATS = (
    _UnsupportedFormat(
        "a WARC archive", "warc wet wat", rb"WARC/\d\.\d+\r?\n", "Extract its texts, with warcio or datatrove"
    ),
    _UnsupportedFormat("a spreadsheet", "xlsx xlsm xls ods numbers", None, "Save it as CSV in UTF-8"),
    _UnsupportedFormat("a word processor's document", "docx doc odt rtf", rb"\{\\rtf1", "Save it as text in UTF-8"),
    _UnsupportedFormat("an Office document", "pptx ppt", rb"\xd0\xcf\x11\xe0", "Save it as text or as CSV, in UTF-8"),
    _UnsupportedFormat("a PDF", "pdf", rb"%PDF-\d", "Extract its text"),
    _UnsupportedFormat("an EPUB book", "epub", None, "Extract its text"),
    _UnsupportedFormat("a ZIP archive", "zip", rb"PK\x03\x04", _UNPACK),
    _UnsupportedFormat("a 7z archive", "7z", rb"7z\xbc\xaf", _UNPACK),
    _UnsupportedFormat("a RAR archive", "rar", rb"Rar!\x1a", _UNPACK),
    _UnsupportedFormat("compressed with LZ4", "lz4", rb"\x04\x22\x4d\x18", _UNPACK),
    _UnsupportedFormat("compressed with Brotli", "br", None, _UNPACK),
    _UnsupportedFormat("an Avro file", "avro", rb"Obj\x01"),
    _UnsupportedFormat("an ORC file", "orc", None),
    _UnsupportedFormat("an SQLite database", "sqlite sqlite3", rb"SQLite format 3\0"),
    _UnsupportedFormat("a TFRecord file", "tfrecord tfrecords", None),
    _UnsupportedFormat("an HDF5 file", "h5 hdf5", rb"\x89HDF"),
    _UnsupportedFormat("a NumPy array", "npy npz", rb"\x93NUMPY"),
    _UnsupportedFormat("a pickle", "pkl pickle pt", None),
    _UnsupportedFormat("a MosaicML shard", "mds", None),
    _UnsupportedFormat(
        "an image", "png jpg jpeg webp gif", None, 'Name it in a record: {"text": "...", "image": "FILE"}'
    ),
    _UnsupportedFormat(
        "a video", "mp4 webm mkv mov avi", None, 'Name it in a record: {"text": "...", "video": "FILE"}'
    ),
    _UnsupportedFormat(
        "a Git LFS pointer",
        "",
        rb"version https://git-lfs\.github\.com/spec/",
        "Fetch the file itself, with git lfs pull",
    ),
)


def _ending(name: str) -> str | None:
    """Returns a file name's ending in lower case, after any ending of compression is removed."""
    _, dot, ending = COMPRESSED_NAME.sub("", name.rpartition("/")[2]).rpartition(".")
    return ending.lower() if dot else None


def kind_by_name(name: str) -> str | None:
    return KINDS.get(_ending(name) or "")


def kind_by_content(file: StoragePath) -> str | None:
    head = _head(file)
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def _head(file: StoragePath) -> bytes:
    with file.open() as stream, suppress(*READ_ERRORS):  # The file's reader will report the error.
        return decompressed(stream).read(512)
    return b""


def check_name(file: StoragePath) -> None:
    """Refuses a file whose ending is that of a format that is not read."""
    for unsupported in _UNSUPPORTED_FORMATS:
        if _ending(file.name) in unsupported.endings.split():
            raise _refusal(file, unsupported)


def check_content(file: StoragePath) -> None:
    """Refuses a file that begins like a format that is not read, whatever its name."""
    head = _head(file)
    for unsupported in _UNSUPPORTED_FORMATS:
        if unsupported.signature and re.match(unsupported.signature, head):
            raise _refusal(file, unsupported)


def _refusal(file: StoragePath, unsupported: _UnsupportedFormat) -> InputError:
    return InputError(f"{file} is {unsupported.name}, which k3train does not read. {unsupported.fix}.")
