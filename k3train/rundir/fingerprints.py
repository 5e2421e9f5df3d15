"""Which data a run has had under each path, and which other data a person has accepted in its place."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from k3train.config import Config
from k3train.config.fields import BUILTIN_PREFIX
from k3train.config.loader import from_dict
from k3train.config.phases import stage_at
from k3train.errors import InputError, some
from k3train.rundir.records import RecordFormat
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate

FILE = "accepted-data.json"
_FORMAT = RecordFormat(version=1, if_damaged="Delete it.")


def saved_fingerprints(state: dict[str, Any]) -> dict[str, str]:
    """The fingerprint of each dataset or file of problems in a checkpoint's config, by its path there."""
    if "fingerprints" in state:
        return state["fingerprints"]
    periods = state.get("data", [])
    found = {share["path"]: share["dataset"] for period in periods for share in period["shares"]}
    if periods:
        # A period has the folder in which it began, which is not the path of a moved or built-in dataset.
        sources = [one for one in stage_at(from_dict(state["config"]), state["step"]).sources if one.weight != 0]
        if len(sources) == len(shares := periods[-1]["shares"]):
            found = {source.path: share["dataset"] for source, share in zip(sources, shares, strict=True)} | found
    return found


def changed_paths(state: dict[str, Any], fingerprints: Mapping[str, str]) -> list[str]:
    """Those paths of `fingerprints` under which the checkpoint has had other data."""
    saved = saved_fingerprints(state)
    return [path for path, fingerprint in fingerprints.items() if saved.get(path, fingerprint) != fingerprint]


def check_same_data(config: Config, state: dict[str, Any], fingerprints: Mapping[str, str]) -> None:
    """Refuses data that has changed under its path since the checkpoint, unless a person has accepted it."""
    if not (changed := changed_paths(state, fingerprints)):
        return
    accepted = _accepted(RunDir(config.run.dir))
    if not (refused := [path for path in changed if accepted.get(path) != fingerprints[path]]):
        return
    saved = saved_fingerprints(state)
    listed = some(f"{path} (fingerprint {saved[path][:8]} -> {fingerprints[path][:8]})" for path in refused)
    advice = "Put the earlier data back, or name the place that it has moved to."
    for path in refused:
        if path.startswith(BUILTIN_PREFIX):
            shares = (share for period in state.get("data", []) for share in period["shares"])
            folder = next((share["path"] for share in shares if share["dataset"] == saved[path]), None)
            advice += f" {path} depends on the version of Python."
            advice += f" The run read it from {folder}." if folder else ""
    again = f"k3 resume {shlex.quote(config.run.dir)} --new-data"
    if not RunDir(config.run.dir).config_file.is_file():
        again = "give k3 resume --new-data"
    raise InputError(
        f"the data has changed under its path since the checkpoint of step {state['step']}: {listed}. {advice} "
        f"To go on with the new data: {again}"
    )


def _accepted(run: RunDir) -> dict[str, str]:
    folder = locate(run.path)
    if FILE not in folder.names():  # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        return {}
    file = folder / FILE
    return _FORMAT.validate(_FORMAT.read(file).get("fingerprints"), dict[str, str], file)


@contextmanager
def accepting(run: RunDir, fingerprints: Mapping[str, str], *, keep: bool) -> Iterator[None]:
    """Accepts exactly this data for every later start. That is undone if the block is refused, or unless `keep`."""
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
