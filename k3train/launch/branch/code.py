"""Gives a branch on Slurm the copy of the code with which its parent made the next step."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import yaml

from k3train.config import Config
from k3train.config.serialize import as_public_yaml
from k3train.errors import InputError
from k3train.launch.branch.point import BranchPoint
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.monitoring.provenance import PACKAGE, code_digest, code_name, read_origin, source_commit
from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder, read_attempt
from k3train.storage import locate
from k3train.storage.records import UNREADABLE


def inherit_code(point: BranchPoint, run: RunDir, config: Config) -> bool:
    """Copies the parent's snapshot into the branch, whose jobs then run it. Returns whether the parent has one."""
    snapshot = _parents_snapshot(point)
    if snapshot is None:
        return False
    is_too_old = not (snapshot.folder / PACKAGE.name / "rundir" / "parent.py").is_file()
    if is_too_old and any(step > point.step for step, _ in point.history.skipped_batches()):
        raise InputError(
            f"the parent's own k3train ({snapshot}) cannot make a branch skip the batches that the parent's rollbacks "
            "have skipped. To go on with this k3train, which can, add --new-code."
        )
    try:
        shutil.copytree(snapshot.folder, run.path / "code" / snapshot.folder.name, symlinks=True)
    except shutil.Error as error:
        raise InputError(
            f"the parent's code cannot be copied: {error.args[0][0][2]}. To run yours instead, add --new-code."
        ) from None
    if snapshot.k3train_digest() != code_digest():
        _save_for_parents_release(point, run, config)
    return True


def warn_of_other_code(point: BranchPoint, warn: Callable[[str], None]) -> None:
    """Warns if this k3train, which the branch will run, is not the one that the parent ran."""
    origin = read_origin(point.run, point.attempt) if point.run and point.attempt else point.state.get("made_by", {})
    if origin.get("code") not in (None, code_digest()):
        theirs = code_name(origin["code"], origin.get("commit"))
        warn(f"the branch runs this k3train ({code_name(code_digest(), source_commit())}), not the parent's ({theirs})")


def _parents_snapshot(point: BranchPoint) -> CodeSnapshot | None:
    if point.run is None:
        return None
    if point.attempt is None:
        return CodeSnapshot.of_last_job(point.run)
    with suppress(*UNREADABLE):
        job = read_attempt(point.run, point.attempt).job
        return CodeSnapshot.of_job(point.run, job) if job else None
    return None


def _save_for_parents_release(point: BranchPoint, run: RunDir, config: Config) -> None:
    """Saves the config without the keys that the parent's k3train lacks and would refuse, unless they were changed."""
    known = point.state["config"]
    if point.run and point.attempt:
        with suppress(*UNREADABLE):
            known = locate(attempt_folder(point.run, point.attempt) / "config.json").read_json()
    elif point.run:  # The snapshot is that of the parent's last job, which reads this file.
        known = yaml.safe_load(point.run.config_file.read_bytes())
    values, parents = (yaml.safe_load(as_public_yaml(each)) for each in (config, point.config))
    text = yaml.safe_dump(_without_new_keys(values, parents, known), sort_keys=False, allow_unicode=True, width=120)
    locate(run.config_file).write_bytes(text.encode())


def _without_new_keys(value: Any, parents: Any, known: Any) -> Any:
    """Returns `value` without the keys that `known` lacks, where they are null or as in the `parents` config."""
    if isinstance(value, list) and value and isinstance(known, list) and known and parents:
        return [_without_new_keys(item, parents[0], known[0]) for item in value]
    if not (isinstance(value, dict) and isinstance(known, dict) and isinstance(parents, dict)):
        return value
    return {
        key: _without_new_keys(item, parents.get(key), known.get(key))
        for key, item in value.items()
        if key in known or item not in (None, parents.get(key))
    }
