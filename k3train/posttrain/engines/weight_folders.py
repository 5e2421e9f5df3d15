"""The folders on the shared file system through which a run's weights reach its engines.

Each version of the weights has a new folder, so no engine reads a file that is being written. A folder is complete once
it has its config file. The engines that the job starts also need a *start folder*, which outlives the versions.
"""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from k3train.checkpoint.store.base import base_path
from k3train.config import Config, hf_config
from k3train.config.lora_checks import has_mxfp4_experts
from k3train.errors import InputError
from k3train.storage import locate

_START_PREFIX = "start-"
_CONFIG_FILES = ("config.json", "adapter_config.json")


def served_format(config: Config) -> str:
    """Returns how the engines hold the model: ``mxfp4``, as released, or else in the dtype of training."""
    is_packed = config.train.qat or (config.lora and config.lora.packed_base)
    return "mxfp4" if is_packed else config.train.dtype


class WeightFolders:
    """Names and removes the folders of the run at `run`. They are all within `root`, which holds nothing else."""

    def __init__(self, config: Config, run: Path) -> None:
        self._config = config
        self.root = run / "engine-weights"
        if shared := config.rl.engine.weights_dir:
            self.root = Path(shared, f"{run.name}-{xxhash.xxh32_hexdigest(os.fsencode(run))}")
        self.own_start_folder = self.root / f"{_START_PREFIX}{served_format(config)}"

    def start_folder(self) -> Path | None:
        """Returns the folder on which the job's engines start, or None until the ranks have written it."""
        return self._servable_pretrained or (self.own_start_folder if _is_complete(self.own_start_folder) else None)

    @functools.cached_property
    def _servable_pretrained(self) -> Path | None:
        """Returns ``model.pretrained`` or LoRA's base, if that is a local export of this model as it is served."""
        model = self._config.model
        with suppress(InputError, OSError):
            path = base_path(self._config) if self._config.lora else model.pretrained
            if not (path and os.path.isfile(os.path.join(path, "config.json"))):
                return None
            folder = locate(path)
            dtype = (folder / "config.json").read_json().get("dtype")
            stored_format = "mxfp4" if has_mxfp4_experts(path) else dtype
            stored, wanted = (
                hf_config.config_json(each.without_mtp, "", mxfp4=False, origin={})
                for each in (hf_config.read_config(folder), model)
            )
            if stored_format == served_format(self._config) and stored == wanted:
                return Path(os.path.abspath(path))
        return None

    def versions(self) -> list[Path]:
        """Returns the folders of all versions, complete or not."""
        return [self.root / name for name in locate(self.root).names() if not name.startswith(_START_PREFIX)]

    def newest_version(self) -> Path | None:
        """Returns the complete folder that was written last, which an engine may still be reading."""
        return max(filter(_is_complete, self.versions()), key=os.path.getmtime, default=None)

    def remove(self, folders: Iterable[Path]) -> None:
        """Removes what it can of `folders`. What is left goes with the next version."""
        for folder in folders:
            for name in _CONFIG_FILES:
                with suppress(OSError):
                    (folder / name).unlink()
            shutil.rmtree(folder, ignore_errors=True)

    def remove_versions(self) -> None:
        self.remove(self.versions())
        with suppress(OSError):  # It may still hold a start folder.
            self.root.rmdir()

    def remove_all(self) -> None:
        """Removes the start folder too. No engine of the job may be running."""
        with suppress(OSError):
            self.remove(list(self.root.iterdir()))
            self.root.rmdir()


def _is_complete(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIG_FILES)
