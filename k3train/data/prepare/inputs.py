"""Turns files, folders and globs into an ordered list of files, each of a known kind."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from k3train.errors import InputError
from k3train.storage import LocalLocation, Location, locate

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_KINDS = {
    **dict.fromkeys(("jsonl", "ndjson", "json", "jsonlines"), "jsonl"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("tar", "tgz"), "tar"),
    **dict.fromkeys(("bin", "idx"), "megatron"),
}
# What lies beside a corpus without being part of it.
_NOT_CORPUS = re.compile(r"(^|/)(\.|__macosx/|(readme|licen[cs]e|dataset_infos?)(\.\w+)?$)", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    location: Location
    kind: str
    size: int

    def identity(self) -> list[object]:
        """Changes when the file does."""
        changed = os.stat(self.location).st_mtime_ns if isinstance(self.location, LocalLocation) else 0
        return [str(self.location), self.size, changed]


def _kind(name: str) -> str | None:
    return _KINDS.get(_COMPRESSED.sub("", name.lower()).rpartition(".")[2])


def find_inputs(arguments: Sequence[str], out: Location) -> tuple[list[Input], list[str]]:
    """The files in the order given, each once, and those that were passed over inside folders."""
    found: dict[str, Input] = {}
    passed_over: list[str] = []
    for argument in arguments:
        files = [file for place in _matches(argument) for file in _files(place, out, passed_over)]
        if not files:
            kinds = ", ".join(f".{suffix}" for suffix in _KINDS)
            raise InputError(f"{argument}: no such file, and no corpus file ({kinds}) in such a folder or pattern")
        for file in files:
            found.setdefault(str(file.location), file)
    return list(found.values()), passed_over


def _matches(argument: str) -> list[Location]:
    place = locate(argument)
    if not re.search(r"[*?[]", argument) or place.is_file() or place.names():
        return [place]
    if isinstance(place, LocalLocation):
        return [locate(path) for path in sorted(glob.glob(os.path.expanduser(argument), recursive=True))]
    folder = locate(re.split(r"[*?[]", argument)[0].rpartition("/")[0])
    pattern = argument.replace("**/", "*")
    return [folder / name for name, _ in sorted(folder.walk()) if fnmatch.fnmatchcase(str(folder / name), pattern)]


def _files(place: Location, out: Location, passed_over: list[str]) -> list[Input]:
    if place.is_file():
        return [_input(place, _kind(place.name) or "text", place.size())]
    if _sibling(place, "idx"):
        return [_input(place, "megatron", 0)]
    files = []
    for name, size in sorted(place.walk()):
        file, kind = place / name, _kind(name)
        if str(file).startswith(f"{out}/"):
            continue
        if kind is None or _NOT_CORPUS.search(name):
            passed_over.append(str(file))
        else:
            files.append(_input(file, kind, size))
    return files


def _sibling(prefix: Location, suffix: str) -> Location | None:
    return next((f for s in (suffix, suffix.upper()) if (f := locate(f"{prefix}.{s}")).is_file()), None)


def megatron_pair(place: Location) -> tuple[Location, Location]:
    """The ``.bin`` and ``.idx`` for either of them, or for their common prefix."""
    prefix = locate(re.sub(r"\.(bin|idx)$", "", str(place), flags=re.IGNORECASE))
    data, index = _sibling(prefix, "bin"), _sibling(prefix, "idx")
    if data is None or index is None:
        raise InputError(f"{prefix}.{'idx' if data else 'bin'} is missing: Megatron's .bin and .idx go together")
    return data, index


def _input(file: Location, kind: str, size: int) -> Input:
    if kind == "megatron":
        file = megatron_pair(file)[0]
        size = file.size()
    return Input(file, kind, size)


def share_of(inputs: Sequence[Input], index: int, count: int) -> list[Input]:
    """Neighbouring files of about equal total size, so that the shares in order are the corpus in order."""
    ends = list(itertools.accumulate(file.size + 1 for file in inputs))
    return [f for f, end in zip(inputs, ends, strict=True) if (2 * end - f.size - 1) * count // (2 * ends[-1]) == index]
