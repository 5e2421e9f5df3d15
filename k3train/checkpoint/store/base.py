"""Describes and finds the *base* of a LoRA run: the frozen weights, which its checkpoints name and do not hold.

Two checks tell whether a folder has the base. The *fingerprint* reads a few kilobytes, so a login node can refuse a
start. The *checksums* cover every value, and are compared whenever the base is loaded.
"""

from __future__ import annotations

import glob
import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

import xxhash

from k3train.checkpoint.store.tiers import FOLDER_NAME, MANIFEST, Checkpoint, DamagedCheckpoint, newest_run_state
from k3train.config import Config
from k3train.config.lora import LoraConfig
from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir
from k3train.storage import LocalPath, StoragePath, locate
from k3train.storage.records import RecordFormat

_FORMAT = RecordFormat(version=1)
_STATE_KEY = "base"
_SAMPLED_FILES = 8
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Base:
    """What a checkpoint records of its base."""

    path: str | None  # A Hugging Face folder or a checkpoint's folder. None if the base is drawn from `seed`.
    fingerprint: str | None
    seed: int
    initializer_range: float
    dtype: Literal["float32", "bfloat16"]  # What the run rounds it to.
    packed: bool  # Whether the run has its routed experts in MXFP4.
    checksums: dict[str, int]  # Of each tensor, as the run holds it.

    def as_state(self) -> dict[str, Any]:
        """Returns its part of a checkpoint's state."""
        return {_STATE_KEY: _FORMAT.with_header(asdict(self))}

    def find(self, *named: str | None, run_dir: str = "RUN") -> str | None:
        """Returns where the base is now: at one of the `named` paths, or where it was. One from the seed is nowhere.

        Raises `InputError` if it is gone or has changed. `run_dir` is for the advice.
        """
        if self.path is None:
            return None
        for path in filter(None, (*named, self.path)):
            for place in _places(path):
                if fingerprint_of(place) == self.fingerprint:
                    return place
        raise self.error("is not there" if fingerprint_of(self.path) is None else "has changed", run_dir)

    def error(self, problem: str, run_dir: str = "RUN") -> InputError:
        """Returns the error for a base with a `problem`."""
        if self.path is None:
            return InputError(
                f"the adapters' base, which is drawn from run.seed={self.seed}, {problem}. Use the versions of "
                "k3train and NumPy that trained them."
            )
        return InputError(
            f"the checkpoint holds only LoRA's adapters, and their base {self.path} {problem}. Put the base that they "
            f"were trained on back there, or a link to it. Or name its new place: k3 resume {shlex.quote(run_dir)} "
            "model.pretrained=PATH, or k3 checkpoint export --base PATH."
        )


def base_of(state: dict[str, Any]) -> Base | None:
    """Returns the base that a checkpoint's `state` names, or None if the checkpoint holds a whole model."""
    if _STATE_KEY not in state:
        return None
    place = f"the record of the base in the checkpoint of step {state['step']}"
    _FORMAT.check(state[_STATE_KEY], place)
    return _FORMAT.validate(state[_STATE_KEY], Base, place)


def lora_of(state: dict[str, Any]) -> LoraConfig | None:
    """Returns the settings of the adapters that a checkpoint holds, as `Config.lora` does."""
    base = base_of(state)
    if base is None:
        return None
    return LoraConfig.model_validate(state["config"]["train"]["lora"] | {"packed_base": base.packed})


def find_base(checkpoint: Checkpoint, state: dict[str, Any], named: str | None = None) -> str | None:
    """Does `Base.find` for a checkpoint. It also looks where its run's config says, which a resume may have changed."""
    base = base_of(state)
    assert base
    run = RunDir(checkpoint.folder.parent.parent.path)
    saved = None
    with suppress(InputError, OSError):
        saved = run.saved_config() if isinstance(checkpoint.folder, LocalPath) else None
    return base.find(named, saved.model.pretrained if saved else None, run_dir=str(run) if saved else "RUN")


def base_path(config: Config) -> str | None:
    """Returns the folder that a LoRA run's next start would load its base from, or None if that is the seed.

    That is not ``model.pretrained`` if the run continues the adapters of another.
    """
    pretrained = config.model.pretrained
    if base := base_of(newest_run_state(RunDir(config.run.dir)) or {}):
        return base.find(pretrained, run_dir=config.run.dir)
    if found := adapters_at(pretrained):
        return find_base(*found)
    return pretrained


def adapters_at(path: str | None) -> tuple[Checkpoint, dict[str, Any]] | None:
    """Returns the checkpoint in the folder `path` with its state, if that can be read and holds adapters."""
    if path and (match := FOLDER_NAME.fullmatch(locate(path).name)):
        checkpoint = Checkpoint(locate(path), int(match[1]))
        with suppress(DamagedCheckpoint, OSError):
            if _STATE_KEY in (state := checkpoint.state()):
                return checkpoint, state
    return None


def fingerprint_of(path: str) -> str | None:
    """Returns the fingerprint of the Hugging Face folder or the checkpoint at `path`, or None if there is neither."""
    folder = locate(path)
    if (folder / "config.json").is_file():
        return _fingerprint_of_folder(folder)
    if (folder / MANIFEST).is_file():  # Its checksums cover every byte.
        files = (folder / MANIFEST).read_json().get("files")
        return xxhash.xxh3_64_hexdigest(json.dumps(files, sort_keys=True).encode())
    return None


def _fingerprint_of_folder(folder: StoragePath) -> str:
    """Hashes the names and sizes of the weights' files, and some bytes from the middle and the end of a few."""
    sizes = sorted(
        (name, size) for name, size in folder.walk() if name.startswith("model") and name.endswith(".safetensors")
    )
    digest = xxhash.xxh3_64(json.dumps(sizes).encode())
    for name, size in sizes[:: len(sizes) // _SAMPLED_FILES + 1]:
        for start in (size // 2, max(size - _SAMPLE_BYTES, 0)) if size else ():
            digest.update((folder / name).read_range(start, _SAMPLE_BYTES))
    return digest.hexdigest()


def _places(path: str) -> Iterator[str]:
    """Yields `path` and, for a checkpoint, the places to which a rollback of its run may have moved it."""
    yield path
    folder = locate(path)
    if isinstance(folder, LocalPath) and FOLDER_NAME.fullmatch(folder.name):
        yield from sorted(glob.glob(f"{glob.escape(folder.parent.parent.path)}/rolled-back-*/{folder.name}"))
