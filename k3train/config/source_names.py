"""Names the datasets of a config, for metrics such as ``val_loss/NAME`` and for reports. It reads no file."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable

from k3train.config.data import LONGEST_NAME, DataSource
from k3train.config.fields import BUILTIN_PREFIX
from k3train.config.phases import phases_of
from k3train.config.schema import Config
from k3train.errors import InputError


def _sources(config: Config) -> list[DataSource]:
    return [*(source for phase in phases_of(config) for source in phase.sources), *config.data.validation]


def source_names(config: Config) -> dict[str, str]:
    """Returns the name of each dataset of every training phase and of ``data.validation``, by its path in the config.

    No two paths get one name, once `check_names` has passed.
    """
    sources = _sources(config)
    given = {source.path: source.name for source in sources if source.name}
    paths = list(dict.fromkeys(source.path for source in sources))
    names = given | folder_names([path for path in paths if path not in given], taken=set(given.values()))
    return {path: names[path] for path in paths}


def folder_names(paths: Iterable[str], taken: Collection[str] = ()) -> dict[str, str]:
    """Returns a name for each path that differs from the others and from those `taken`.

    It is the folder's name, after as many of its parents' as tell it apart: ``web-train`` and ``code-train``.
    """
    parts = {path: _name_parts(path) for path in paths}
    depths = dict.fromkeys(parts, 1)
    while True:
        names = {path: "-".join(parts[path][-depth:])[-LONGEST_NAME:].lstrip(".-") for path, depth in depths.items()}
        counts = Counter([*taken, *names.values()])
        clashing = [path for path, name in names.items() if counts[name] > 1]
        extendable = [path for path in clashing if depths[path] < len(parts[path])]
        if not extendable:
            # These differ only in characters that a name cannot have.
            return names | {path: f"{parts[path][-1][:80]}-{zlib.crc32(ascii(path).encode()):08x}" for path in clashing}
        for path in extendable:
            depths[path] += 1


def _name_parts(path: str) -> list[str]:
    """Returns a path's folders, with an underscore for each character that a metric's name cannot have."""
    if path.startswith(BUILTIN_PREFIX):
        path = "builtin/" + path.removeprefix(BUILTIN_PREFIX)
    folders = [folder for folder in path.removeprefix("s3://").split("/") if folder] or ["_"]
    return [re.sub(r"^[.-]|[^\w.-]", "_", folder[:LONGEST_NAME]) for folder in folders]


def check_names(config: Config) -> None:
    """Refuses a name that the config gives to two datasets, and two names for one."""
    path_of: dict[str, str] = {}
    name_of: dict[str, str] = {}
    for source in _sources(config):
        if source.name is None:
            continue
        if (other := path_of.setdefault(source.name, source.path)) != source.path:
            raise InputError(f"{other} and {source.path} both have name: {source.name}. Give each a name of its own.")
        if (other := name_of.setdefault(source.path, source.name)) != source.name:
            raise InputError(f"{source.path} has two names, {other} and {source.name}. Keep one.")
