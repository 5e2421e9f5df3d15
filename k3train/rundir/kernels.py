"""``kernels.json``: which backend, such as Triton or PyTorch, runs each operator. Checkpoints carry the choice too.

The file also has the *trials* behind the choice, in which each backend was checked and timed on this run's sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import RecordFormat

_FILE = "kernels.json"
_FORMAT = RecordFormat(version=1, name="k3train-kernels", if_damaged="Delete it, and the kernels are tried again.")


@dataclass(frozen=True)
class _RequiredFields:
    """What every ``kernels.json`` has. `read_kernels` validates these, and passes the other keys on unchecked."""

    device: str  # The kinds of device for which the choice holds.
    setting: str  # The value of ``kernels.backend`` for which it holds.
    choice: dict[str, Any]  # The backend of each operator.
    checked_with: dict[str, Any]  # The library versions and sizes of the trials. If they change, the trials are re-run.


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
    """Returns the operators whose backend was not chosen by a fair trial, so that the next trials choose afresh.

    `record` is a ``kernels.json`` or a checkpoint's entry. The first release did not list these operators, and counted
    any error as a failure of the backend. For its records the answer is inferred from the trials. Its checkpoints have
    no trials, so every operator on the PyTorch backend counts.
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
    """Returns whether an operator's trials show that an error or a missing library may have decided its backend.

    In the first release, later trials could overwrite the record of such an error, and yet keep the choice. The only
    sign then is that PyTorch was chosen although another backend is faster.
    """
    for trial in trials:
        problem = trial["problem"] or ""
        is_missing = "not installed" in problem and (trial["failed"] or trial["backend"] == "triton")
        if "it raised" in problem or is_missing:
            return True
    seconds = {trial["backend"]: trial["seconds"] for trial in trials if trial["seconds"] is not None}
    return chosen == "torch" and any(own < seconds.get("torch", 0) for own in seconds.values())
