"""Detects data that has changed under its path since a checkpoint, by comparing fingerprints of its contents.

``accepted-data.json`` lists the changes that a person has accepted with ``k3 resume --new-data``.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from k3train.config import Config
from k3train.config.fields import BUILTIN_PREFIX
from k3train.config.loader import from_dict
from k3train.config.phases import phase_at
from k3train.errors import InputError, some
from k3train.rundir.lease import latest_number
from k3train.rundir.parent import read_parent
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import RecordFormat

FILE = "accepted-data.json"
_FORMAT = RecordFormat(version=1, if_damaged="Delete it.")


def saved_fingerprints(state: dict[str, Any]) -> dict[str, str]:
    """Returns the fingerprint of each dataset or RL problem file in a checkpoint's `state`, by its config path."""
    if "fingerprints" in state:
        return state["fingerprints"]
    # The first release stored fingerprints only in the loader's state, which has an entry for each mixture.
    # A mixture's "shares" are its sources, and a source's "dataset" is the fingerprint.
    mixtures = state.get("data", [])
    found = {source["path"]: source["dataset"] for mixture in mixtures for source in mixture["shares"]}
    if mixtures:
        # A stored source has the folder from which it was first read. For a moved or built-in dataset that is not the
        # config's path, so the last mixture's sources are also matched to the config's by their position.
        phase = phase_at(from_dict(state["config"]), state["step"])
        configured = [source for source in phase.sources if source.weight != 0]
        stored = mixtures[-1]["shares"]
        if len(configured) == len(stored):
            found = {source.path: entry["dataset"] for source, entry in zip(configured, stored, strict=True)} | found
    return found


def changed_paths(state: dict[str, Any], fingerprints: Mapping[str, str]) -> list[str]:
    """Returns the paths in `fingerprints` that held other data when the checkpoint was saved."""
    saved = saved_fingerprints(state)
    return [path for path, fingerprint in fingerprints.items() if saved.get(path, fingerprint) != fingerprint]


def check_same_data(config: Config, state: dict[str, Any], fingerprints: Mapping[str, str]) -> None:
    """Refuses data that has changed under its path since the checkpoint, unless a person has accepted it."""
    changed = changed_paths(state, fingerprints)
    if not changed:
        return
    run = RunDir(config.run.dir)
    accepted = _accepted(run)
    refused = [path for path in changed if accepted.get(path) != fingerprints[path]]
    if not refused:
        return
    saved = saved_fingerprints(state)
    listed = some(f"{path} (fingerprint {saved[path][:8]} -> {fingerprints[path][:8]})" for path in refused)
    advice = "Put the earlier data back, or name the place that it has moved to."
    for path in refused:
        if path.startswith(BUILTIN_PREFIX):
            sources = (source for mixture in state.get("data", []) for source in mixture["shares"])
            folder = next((source["path"] for source in sources if source["dataset"] == saved[path]), None)
            advice += f" {path} depends on the version of Python."
            if folder:
                advice += f" The run read it from {folder}."
    again = f"k3 resume {shlex.quote(config.run.dir)} --new-data"
    if not run.config_file.is_file():
        again = "give k3 resume --new-data"
    elif read_parent(run) and not latest_number(run):
        again = "add --new-data"
    raise InputError(
        f"the data has changed under its path since the checkpoint of step {state['step']}: {listed}. {advice} "
        f"To go on with the new data: {again}"
    )


def _accepted(run: RunDir) -> dict[str, str]:
    """Returns the fingerprint that a person has accepted for each path."""
    folder = locate(run.path)
    if FILE not in folder.names():  # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        return {}
    file = folder / FILE
    return _FORMAT.validate(_FORMAT.read(file).get("fingerprints"), dict[str, str], file)


@contextmanager
def accepting(run: RunDir, fingerprints: Mapping[str, str], *, keep: bool) -> Iterator[None]:
    """Records this data as accepted for every later start.

    The record is undone when the block ends if it raises `InputError`, or if `keep` is false.
    """
    run.check_usable()
    file = locate(run.path) / FILE
    earlier = _accepted(run)
    _FORMAT.write(file, {"fingerprints": earlier | dict(fingerprints)})
    try:
        yield
    except InputError:
        keep = False
        raise
    finally:
        if not keep and earlier:
            _FORMAT.write(file, {"fingerprints": earlier})
        elif not keep:
            file.remove()
