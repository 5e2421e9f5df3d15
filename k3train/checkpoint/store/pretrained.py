"""Settings that name another run. The config's own loader knows no run directory, so this one is the public one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.catalog import Catalog, folder_checkpoint
from k3train.checkpoint.store.tiers import FOLDER_NAME, Checkpoint, DamagedCheckpoint, newest_run_state
from k3train.config import Config, ModelConfig, hf_config, loader
from k3train.config.yaml_reader import Setting
from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate


def load_config(source: str | os.PathLike[str], overrides: Iterable[str | Setting] = ()) -> Config:
    """Reads a built-in recipe or a YAML file, applies ``key=value`` overrides in order, and checks the result.

    Raises `ValueError` with the key and its place if a setting is unknown, repeated or out of range.
    """
    config = loader.load_config(source, overrides, sizes_of)
    return _pinned(config, _own_config(config.run.dir) if config.model.pretrained or config.distill.teachers else None)


def load_without_run(source: str, overrides: Iterable[str]) -> Config:
    """For a command that trains nothing, so that whatever is in ``run.dir`` has no say."""
    return _pinned(loader.load_config(source, overrides, lambda path, _: _sizes_at(path)), None)


def load_run_config(run: RunDir, overrides: Iterable[str]) -> Config:
    """Loads a run's saved config and applies overrides, which may name other runs."""
    if not overrides:
        return run.config()
    run.check_config_file()
    return _pinned(loader.load_saved(run.config_file, overrides, sizes_of), _own_config(str(run.path)))


def checkpoint_at(path: str) -> Checkpoint | None:
    """A run's newest, or the one whose folder `path` is. A folder in the released layout has none."""
    folder = locate(path)
    if (folder / "config.json").is_file():
        return None
    if checkpoint := folder_checkpoint(path):
        return checkpoint
    if FOLDER_NAME.fullmatch(folder.name):
        raise InputError(
            f"the checkpoint {folder} {'has no manifest' if folder.names() else 'is not there'}. If its run has pruned "
            "it, name one that k3 checkpoint list shows, and keep that with k3 checkpoint pin."
        )
    if not {"run.json", "owner.json"} & set(folder.names()):
        found = "has no config.json and no checkpoint" if folder.names() else "has no config.json, nor anything else"
        raise InputError(f"{folder} {found}. Name a run, one of its checkpoints, or a model in the released layout.")
    return Catalog(path, lambda _: None).nearest(None)


def state_of(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        return checkpoint.state()
    except DamagedCheckpoint as error:
        raise unusable(checkpoint, error) from None


def unusable(checkpoint: Checkpoint, damage: object) -> InputError:
    """No older one is taken in its place, as a resume would: those are other weights than the user asked for."""
    return InputError(
        f"the checkpoint {checkpoint.folder} is damaged: {damage}. Name the folder of one that k3 checkpoint verify "
        "finds whole."
    )


def model_of(state: dict[str, Any]) -> ModelConfig:
    """The model of a checkpoint's state, without special ids that mean nothing under the run's tokenizer.

    K3 ends a message with the id after its [EOS].
    """
    model = state["config"]["model"]
    eos_id = state["tokenizer"]["eos_id"]
    if not model["pretrained"] and model["eos_token_id"] not in (eos_id, eos_id + 1):
        model = model | {"bos_token_id": None, "eos_token_id": eos_id, "pad_token_id": None}
    return ModelConfig.model_validate(model | {"preset": None, "pretrained": None})


def lies_in(path: str, folder: str) -> bool:
    inner, outer = (text if text.startswith("s3://") else os.path.realpath(text) for text in (path, folder))
    return f"{inner}/".startswith(f"{outer}/")


def _own_config(run_dir: str) -> Config | None:
    """That of the run's newest checkpoint. A run that has only made steps has its saved one."""
    run = RunDir(run_dir)
    if state := newest_run_state(run):
        return loader.from_dict(state["config"])
    return run.saved_config() if run.metrics.size() else None


def sizes_of(path: str, run_dir: str) -> ModelConfig:
    """Of ``model.pretrained``. A run that has a checkpoint knows them without it."""
    path = str(locate(path))
    run_dir = str(locate(run_dir))
    if (own := _own_config(run_dir)) and own.model.pretrained and _was(path, own.model.pretrained):
        return own.model
    if lies_in(path, run_dir) and not (locate(path) / "config.json").is_file():
        raise InputError(
            f"a run cannot start from itself: model.pretrained={path}, and run.dir={run_dir}. Give the new run a "
            "run.dir of its own, or go on with k3 resume."
        )
    return _sizes_at(path)


def _sizes_at(path: str) -> ModelConfig:
    if (locate(path) / "config.json").is_file():
        return hf_config.read_config(locate(path))
    try:
        checkpoint = checkpoint_at(path)
        assert checkpoint
        return model_of(state_of(checkpoint))
    except InputError as error:
        raise InputError(f"model.pretrained: {error}") from None


def _was(path: str, pinned: str) -> bool:
    return path in (pinned, str(locate(pinned).parent.parent))


def _pinned(config: Config, own: Config | None) -> Config:
    """With a checkpoint's folder in place of each run, which may train on. A run keeps those that it began with."""

    def pin(path: str, earlier: Iterable[str | None]) -> str:
        if kept := next((pinned for pinned in earlier if pinned and _was(path, pinned)), None):
            return kept
        # A recipe can be read and planned before what it names is there. The checks before a start refuse it.
        with suppress(InputError):
            if not FOLDER_NAME.fullmatch(locate(path).name) and (checkpoint := checkpoint_at(path)):
                return str(checkpoint.folder)
        return path

    taught = [teacher.path for teacher in own.distill.teachers] if own else []
    teachers = tuple(t.model_copy(update={"path": pin(t.path, taught)}) for t in config.distill.teachers)
    first = config.model.pretrained and pin(config.model.pretrained, [own.model.pretrained] if own else [])
    return config.replace(model={"pretrained": first}, distill={"teachers": teachers})
