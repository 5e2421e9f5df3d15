"""``k3train_export.json``: which run, step, data and code made the weights of an export."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from pydantic import Field

from k3train.checkpoint.store.fingerprints import saved_fingerprints
from k3train.checkpoint.store.tiers import UNFINISHED_EXPORT, Checkpoint
from k3train.config import Config
from k3train.errors import InputError
from k3train.rundir.rollbacks import RollbackHistory
from k3train.storage import StoragePath
from k3train.storage.records import Count, RecordFormat

RECORD_FILE = "k3train_export.json"
_FORMAT = RecordFormat(version=1, name="k3train-export")


@dataclass(frozen=True)
class TrainedOn:
    """A dataset, or a file of RL problems, that the run had trained on by the exported step."""

    path: str
    fingerprint: str


@dataclass(frozen=True)
class ExportRecord:
    """The content of the file. What the checkpoint does not know is None, and earlier releases lack the defaults."""

    run: str
    run_dir: str
    run_id: Annotated[str, Field(pattern=r"^[\w-]+$")] | None
    step: Count
    tokens_seen: Count
    commit: str | None
    code: str | None
    pretrained: str | None
    weights: str
    datasets: list[TrainedOn] = field(default_factory=list)
    experiment: str | None = None  # The run's ``mlflow.experiment``.
    rollbacks: Count = 0  # How many the run had made when it made the step.
    base: str | None = None  # The folder of LoRA's base.
    merge_errors: dict[str, float] = field(default_factory=dict)  # `Merge.errors`, if adapters were merged.

    @classmethod
    def of(cls, checkpoint: Checkpoint, state: dict[str, Any], config: Config, weights: str) -> ExportRecord:
        """Describes a checkpoint with its `state` and `config`, whose `weights` are exported in that format."""
        made_by = state.get("made_by", {})
        return cls(
            run=config.run.name,
            run_dir=config.run.dir,
            run_id=made_by.get("run_id"),
            step=state["step"],
            tokens_seen=state["tokens_seen"],
            commit=made_by.get("commit"),
            code=made_by.get("code"),
            pretrained=config.model.pretrained,
            weights=weights,
            datasets=_trained_on(state, config),
            experiment=config.mlflow.experiment,
            rollbacks=_rollbacks_before(checkpoint),
        )

    @classmethod
    def read(cls, folder: StoragePath) -> ExportRecord:
        """Reads the record of a finished export. Raises `InputError` if the folder is none."""
        if (folder / UNFINISHED_EXPORT).is_file():
            raise InputError(f"the export {folder} is unfinished. Give its k3 checkpoint export again.")
        if not (folder / RECORD_FILE).is_file():
            raise InputError(f"{folder} has no {RECORD_FILE}. Name a folder that k3 checkpoint export has written.")
        return _FORMAT.read_as(folder / RECORD_FILE, cls)

    def write(self, folder: StoragePath) -> None:
        _FORMAT.write(folder / RECORD_FILE, asdict(self))


def _trained_on(state: dict[str, Any], config: Config) -> list[TrainedOn]:
    """Returns the data of all phases so far, with that of the run behind ``model.pretrained``, oldest first."""
    fingerprints = saved_fingerprints(state)
    # A mixture has the folder from which a dataset was first read. The config's own name for it is better.
    named = {fingerprint: path for path, fingerprint in fingerprints.items()}
    sources = (source for mixture in state.get("data", []) for source in mixture["shares"])
    paths = {source["dataset"]: named.get(source["dataset"], source["path"]) for source in sources}
    paths |= {fingerprints[task.path]: task.path for task in config.rl.tasks if task.path and task.path in fingerprints}
    return [TrainedOn(path, fingerprint) for fingerprint, path in paths.items()]


def _rollbacks_before(checkpoint: Checkpoint) -> int:
    tier = checkpoint.folder.parent
    with suppress(InputError, ValueError):  # A damaged history must not stop an export.
        history = RollbackHistory.read(tier.parent)
        if tier.name.startswith("rolled-back-"):
            history = history.before(int(tier.name.rpartition("-")[2]))
        return history.course_of(checkpoint.step)
    return 0
