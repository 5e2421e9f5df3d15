"""``kernels.json``: the back end of each operator, and the trials that chose it. Checkpoints carry the choice too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from k3train.rundir.records import RecordFormat
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate

_FILE = "kernels.json"
_FORMAT = RecordFormat(version=1, name="k3train-kernels", if_damaged="Delete it, and the kernels are tried again.")


@dataclass(frozen=True)
class _RequiredFields:
    """What every ``kernels.json`` has. `read_kernels` validates these, and passes the other keys on unchecked."""

    device: str
    setting: str
    choice: dict[str, Any]
    checked_with: dict[str, Any]


def read_kernels(run: RunDir) -> dict[str, Any] | None:
    """Returns the run's record of kernel selection, or None if it has none yet."""
    file = locate(run.path / _FILE)
    if not file.is_file():
        return None
    record = _FORMAT.read(file)
    _FORMAT.validate(record, _RequiredFields, file)
    return record


def write_kernels(run: RunDir, record: dict[str, Any]) -> None:
    _FORMAT.write(locate(run.path / _FILE), record)


def provisional_operators(record: dict[str, Any]) -> list[str]:
    """The operators whose choice no fair trial stands behind, and which the next trials choose afresh.

    `record` is a ``kernels.json`` or a checkpoint's entry. Earlier releases did not list them, and took any error for a
    failed form. So there the trials have to tell; and a checkpoint has none, which leaves every PyTorch form in doubt.
    """
    if "provisional" in record:
        return record["provisional"]
    if "trials" not in record:
        return [operator for operator, backend in record["choice"].items() if backend == "torch"]
    return [
        operator
        for operator, backend in record["choice"].items()
        if _is_in_doubt(backend, [trial for trial in record["trials"] if trial["operator"] == operator])
    ]


def _is_in_doubt(chosen: str, trials: list[dict[str, Any]]) -> bool:
    """Later trials overwrote such an error and kept the choice. What is left then is PyTorch beside a faster form."""
    for trial in trials:
        problem = trial["problem"] or ""
        is_missing = "not installed" in problem and (trial["failed"] or trial["backend"] == "triton")
        if "it raised" in problem or is_missing:
            return True
    seconds = {trial["backend"]: trial["seconds"] for trial in trials if trial["seconds"] is not None}
    return chosen == "torch" and any(own < seconds.get("torch", 0) for own in seconds.values())
