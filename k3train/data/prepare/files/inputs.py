"""Expands files, folders and globs into an ordered list of input files, each of a known kind."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from k3train.data.prepare.files.formats import KINDS, check_name, kind_by_content, kind_by_name
from k3train.errors import InputError, some
from k3train.storage import LocalPath, StoragePath, locate

# Paths that lie beside a corpus without being part of it: hidden files, macOS's archive metadata, READMEs, licences,
# Hugging Face's dataset_info, and lists of checksums such as SHA256SUMS.
_NOT_CORPUS = re.compile(
    r"(^|/)(\.|__macosx/|(readme|licen[cs]e|dataset_infos?|(md5|sha\d*|b[23]|check)sums?)(\.\w+)?$)", re.IGNORECASE
)
# The files by which Hugging Face's save_to_disk describes a dataset, and a set of splits.
_SAVED_STATE = "state.json"
_SAVED_SPLITS = "dataset_dict.json"


@dataclass(frozen=True)
class Input:
    """One file of the corpus."""

    location: StoragePath
    kind: str  # One of the values of `formats.KINDS`.
    size: int
    is_named: bool = True  # False if it was only found in a folder.

    def identity(self) -> list[object]:
        """Returns values that change when the file does: its path, its size and any local modification time."""
        changed = os.stat(self.location).st_mtime_ns if isinstance(self.location, LocalPath) else 0
        return [str(self.location), self.size, changed]


def find_inputs(arguments: Sequence[str], out: StoragePath) -> tuple[list[Input], list[str]]:
    """Returns the input files in the order given, each once, and the paths that were skipped as not corpus.

    Anything inside `out`, the dataset's own folder, is ignored.
    """
    found: dict[str, Input] = {}
    skipped: list[str] = []
    for argument in arguments:
        earlier = len(skipped)
        places = _matches(argument)
        # If the argument was a glob, its matches may include READMEs and the like. A named file is always taken.
        if places != [locate(argument)]:
            places = _corpus_among([place for place in places if place != out], skipped)
        files = [file for place in places for file in _files(place, out, skipped)]
        if not files:
            # If a skipped file is of a known but unsupported format, such as PDF, that is the more useful error.
            for name in skipped[earlier:]:
                check_name(locate(name))
            kinds = ", ".join(f".{suffix}" for suffix in KINDS)
            raise InputError(f"{argument}: no such file, and no corpus file ({kinds}) in such a folder or pattern")
        for file in files:
            found.setdefault(str(file.location), file)
    return list(found.values()), skipped


def named_input(file: StoragePath, unknown: str) -> Input:
    """Returns the `Input` for a file that the user has named.

    Its kind is told by its ending, or else by its content. If neither tells, `unknown` is the kind to assume.
    """
    check_name(file)
    return _input(file, kind_by_name(file.name) or kind_by_content(file) or unknown, file.size())


def saved_dataset(folder: StoragePath) -> list[Input] | None:
    """Returns the data files of a folder that Hugging Face's ``save_to_disk`` wrote, or None for another folder.

    The cache files that lie among them are left out.
    """
    if (folder / _SAVED_SPLITS).is_file():
        splits = [str(split) for split in (folder / _SAVED_SPLITS).read_json().get("splits", ())]
        if len(splits) != 1:
            example = folder / next(iter(splits), "train")
            raise InputError(f"{folder} has the splits {some(splits)}. Name those to read, as in {example}")
        return saved_dataset(folder / splits[0])
    if not ((folder / _SAVED_STATE).is_file() and (folder / "dataset_info.json").is_file()):
        return None
    try:
        files = [folder / entry["filename"] for entry in (folder / _SAVED_STATE).read_json()["_data_files"]]
    except (KeyError, TypeError):
        raise InputError(f"{folder / _SAVED_STATE} does not list its files under _data_files") from None
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"{folder} lacks {some(missing)}, which its {_SAVED_STATE} lists")
    return [Input(file, "arrow", file.size()) for file in files]


def _corpus_among(places: list[StoragePath], skipped: list[str]) -> list[StoragePath]:
    """Filters a pattern's matches, and adds what is not corpus to `skipped`.

    The files of a ``save_to_disk`` folder are replaced by that folder.
    """
    saved = _saved_folders(places)
    kept = []
    for place in places:
        if _NOT_CORPUS.search(place.name):
            skipped.append(str(place))
        else:
            kept.append(next((folder for folder in saved if _is_inside(place, folder)), place))
    return list(dict.fromkeys(kept))


def _saved_folders(files: Sequence[StoragePath]) -> list[StoragePath]:
    """Returns the ``save_to_disk`` folders whose metadata is among these files, the outer ones first."""
    folders = {file.parent for file in files if file.name in (_SAVED_STATE, _SAVED_SPLITS)}
    return sorted((folder for folder in folders if saved_dataset(folder) is not None), key=str)


def _is_inside(file: StoragePath, folder: StoragePath) -> bool:
    return str(file).startswith(f"{folder}/")


def _matches(argument: str) -> list[StoragePath]:
    """Expands a glob, local or on S3. A path that exists is taken as it is, whatever its characters."""
    place = locate(argument)
    if not re.search(r"[*?[]", argument) or place.is_file() or place.names():
        return [place]
    if isinstance(place, LocalPath):
        return [locate(path) for path in sorted(glob.glob(os.path.expanduser(argument), recursive=True))]
    # S3 has no globs, so everything under the folder before the first wildcard is listed and matched here.
    folder = locate(re.split(r"[*?[]", argument)[0].rpartition("/")[0])
    pattern = argument.replace("**/", "*")
    return [folder / name for name, _ in sorted(folder.walk()) if fnmatch.fnmatchcase(str(folder / name), pattern)]


def _files(place: StoragePath, out: StoragePath, skipped: list[str]) -> list[Input]:
    """Returns the inputs in a file, a Megatron prefix or a folder, and adds what is not corpus to `skipped`."""
    if place.is_file():
        return [named_input(place, "text")]
    if isinstance(place, LocalPath) and os.path.lexists(place) and not os.path.isdir(place):
        raise InputError(f"{place} is a pipe or a broken link, not a file that can be read again to resume")
    if _with_ending(place, "idx"):
        return [_input(place, "megatron", 0)]
    sizes = {name: size for name, size in sorted(place.walk()) if not _is_inside(place / name, out)}
    saved = _saved_folders([place / name for name in sizes])
    listed = {file.location: file for folder in saved for file in saved_dataset(folder) or ()}
    files = []
    for name, size in sizes.items():
        file = place / name
        kind = kind_by_name(name)
        if file in listed:
            files.append(listed[file])
        elif kind is None or _NOT_CORPUS.search(name) or any(_is_inside(file, folder) for folder in saved):
            skipped.append(str(file))
        else:
            files.append(replace(_input(file, kind, size), is_named=False))
    return files


def _with_ending(prefix: StoragePath, ending: str) -> StoragePath | None:
    """Returns the file ``PREFIX.ending`` or ``PREFIX.ENDING``, if one exists."""
    candidates = (locate(f"{prefix}.{spelling}") for spelling in (ending, ending.upper()))
    return next((file for file in candidates if file.is_file()), None)


def megatron_pair(place: StoragePath) -> tuple[StoragePath, StoragePath]:
    """Returns the ``.bin`` and the ``.idx`` file, given either of them or their common prefix."""
    prefix = locate(re.sub(r"\.(bin|idx)$", "", str(place), flags=re.IGNORECASE))
    data = _with_ending(prefix, "bin")
    index = _with_ending(prefix, "idx")
    if data is None or index is None:
        raise InputError(f"{prefix}.{'idx' if data else 'bin'} is missing: Megatron's .bin and .idx go together")
    return data, index


def _input(file: StoragePath, kind: str, size: int) -> Input:
    if kind == "megatron":
        file = megatron_pair(file)[0]
        size = file.size()
    return Input(file, kind, size)


def split_into_shares(inputs: Sequence[Input], count: int) -> list[list[Input]]:
    """Splits the files into `count` consecutive shares of about equal size, one for each job of ``--share``."""
    shares: list[list[Input]] = [[] for _ in range(count)]
    ends = list(itertools.accumulate(file.size + 1 for file in inputs))
    for file, end in zip(inputs, ends, strict=True):
        # With the files laid end to end, a file goes to the share in which its middle lies. Each counts one byte more,
        # so that empty files have a place, and positions are doubled to keep the middle an integer.
        shares[(2 * end - file.size - 1) * count // (2 * ends[-1])].append(file)
    return shares
