"""Copies into the run directory the files that an export needs beside the weights, such as the tokenizer.

The dataset or the pretrained folder that they come from may be deleted before the export.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config
from k3train.data.chat.system_prompts import STYLE_FILE, style_bytes
from k3train.data.tokenizer import TOKENIZER_FILES
from k3train.orchestrator.pretrained_source import read_held_pretrained
from k3train.rundir import RunDir
from k3train.storage import locate

_BESIDE_WEIGHTS = (".py", ".jinja", "config.json", "LICENSE")  # Endings of the names of files to copy.


def copy_model_files(
    run: RunDir, config: Config, tokenizer: Callable[[], dict[str, bytes]], resumed: Checkpoint | None
) -> None:
    """Fills the run's folder of model files, unless a resumed run has it already.

    A run that resumes on another cluster takes the files that came with its checkpoint.
    """
    if resumed and run.model_files.exists():
        return
    files = {}
    if resumed:
        files = {name: (resumed.model_files / name).read_bytes() for name in resumed.model_files.names()}
    partial = locate(f"{run.model_files}.partial")
    for stale in (partial, locate(run.model_files)):
        stale.remove_tree()
    os.mkdir(partial.path)
    for name, content in (files or _first_files(config, tokenizer)).items():
        (partial / name).write_bytes(content)
    os.rename(partial.path, run.model_files)


def _first_files(config: Config, tokenizer: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    """Returns the files and chat style of ``model.pretrained``, and the run's `tokenizer` if those include none."""
    files = {}
    if config.model.pretrained:
        source = read_held_pretrained(config, config.model.pretrained)
        folder = source.files
        names = [name for name in folder.names() if TOKENIZER_FILES.fullmatch(name) or name.endswith(_BESIDE_WEIGHTS)]
        files = {name: (folder / name).read_bytes() for name in names}
        if source.style:
            files[STYLE_FILE] = style_bytes(source.style)
    return files if files.keys() & {"tokenizer.json", "tiktoken.model"} else files | tokenizer()
