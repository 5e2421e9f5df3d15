"""Keeps with the run what an export needs beside the weights, since its dataset or first folder may be deleted."""

from __future__ import annotations

import os

from k3train.config import Config
from k3train.data.dataset import Dataset
from k3train.data.manifest import TOKENIZER_FOLDER
from k3train.data.tokenizer import TOKENIZER_FILES
from k3train.rundir import RunDir
from k3train.rundir.checkpoints import Checkpoint
from k3train.storage import Location, locate

_BESIDE_WEIGHTS = (".py", ".jinja", "config.json", "LICENSE")


def keep_model_files(run: RunDir, config: Config, dataset: Dataset, resumed: Checkpoint | None) -> None:
    """Those that came with the checkpoint, if it is from another cluster."""
    if resumed and run.model_files.exists():
        return
    files = [resumed.model_files / name for name in resumed.model_files.names()] if resumed else []
    draft = locate(f"{run.model_files}.partial")
    for stale in (draft, locate(run.model_files)):
        stale.remove_tree()
    os.mkdir(draft.path)
    for file in files or _first_files(config, dataset):
        (draft / file.name).write_bytes(file.read_bytes())
    os.rename(draft.path, run.model_files)


def _first_files(config: Config, dataset: Dataset) -> list[Location]:
    """The pretrained folder's own files, and the dataset's tokenizer unless that folder has one."""
    files = []
    if config.model.pretrained:
        folder = locate(config.model.pretrained)
        files = [folder / n for n in folder.names() if TOKENIZER_FILES.fullmatch(n) or n.endswith(_BESIDE_WEIGHTS)]
    if not any(file.name in ("tokenizer.json", "tiktoken.model") for file in files):
        files += [dataset.folder / TOKENIZER_FOLDER / name for name in (dataset.folder / TOKENIZER_FOLDER).names()]
    return files
