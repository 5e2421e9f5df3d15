"""Keeps with the run what an export needs beside the weights, since its dataset or first folder may be deleted."""

from __future__ import annotations

import os
from collections.abc import Callable

from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config
from k3train.data.chat.system_prompts import STYLE_FILE, style_bytes
from k3train.data.tokenizer import TOKENIZER_FILES
from k3train.orchestrator.pretrained_source import read_held_origin
from k3train.rundir import RunDir
from k3train.storage import locate

_BESIDE_WEIGHTS = (".py", ".jinja", "config.json", "LICENSE")


def keep_model_files(
    run: RunDir, config: Config, tokenizer: Callable[[], dict[str, bytes]], resumed: Checkpoint | None
) -> None:
    """Those that came with the checkpoint, if it is from another cluster."""
    if resumed and run.model_files.exists():
        return
    files = {name: (resumed.model_files / name).read_bytes() for name in resumed.model_files.names()} if resumed else {}
    draft = locate(f"{run.model_files}.partial")
    for stale in (draft, locate(run.model_files)):
        stale.remove_tree()
    os.mkdir(draft.path)
    for name, content in (files or _first_files(config, tokenizer)).items():
        (draft / name).write_bytes(content)
    os.rename(draft.path, run.model_files)


def _first_files(config: Config, tokenizer: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    """The files and the chat style of ``model.pretrained``, and those of the run's `tokenizer` unless that has one."""
    files = {}
    if config.model.pretrained:
        origin = read_held_origin(config, config.model.pretrained)
        folder = origin.files
        names = [name for name in folder.names() if TOKENIZER_FILES.fullmatch(name) or name.endswith(_BESIDE_WEIGHTS)]
        files = {name: (folder / name).read_bytes() for name in names}
        files |= {STYLE_FILE: style_bytes(origin.style)} if origin.style else {}
    return files if files.keys() & {"tokenizer.json", "tiktoken.model"} else files | tokenizer()
