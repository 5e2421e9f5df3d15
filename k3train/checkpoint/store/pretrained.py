"""Loads configs whose ``model.pretrained`` or teachers name another run, and resolves those to checkpoints.

`k3train.config.loader` knows nothing of run directories, so the public `load_config` is the one here.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.base import adapters_at, lora_of
from k3train.checkpoint.store.catalog import Catalog, folder_checkpoint
from k3train.checkpoint.store.tiers import FOLDER_NAME, Checkpoint, DamagedCheckpoint, newest_run_state
from k3train.config import Config, ModelConfig, hf_config, loader
from k3train.config.units import derived_steps
from k3train.config.yaml_reader import Setting
from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate


def load_config(source: str | os.PathLike[str], overrides: Iterable[str | Setting] = ()) -> Config:
    """Reads a built-in recipe or a YAML file, applies ``key=value`` overrides in order, and checks the result.

    Raises `ValueError` with the key and its place if a setting is unknown, repeated or out of range.
    """
    return _load(source, overrides, needs_data=True)


def load_to_show(source: str, overrides: Iterable[str]) -> Config:
    """Like `load_config`, but the config may lack ``data.sources``."""
    return _load(source, overrides, needs_data=False)


def _load(source: str | os.PathLike[str], overrides: Iterable[str | Setting], *, needs_data: bool) -> Config:
    config = loader.load_config(source, overrides, sizes_of, find_state=_newest_state, needs_data=needs_data)
    names_other_runs = config.model.pretrained or config.distill.teachers
    return resolve_runs(config, _own_config(config.run.dir) if names_other_runs else None)


def load_without_run(source: str, overrides: Iterable[str]) -> Config:
    """Like `load_config`, but ignores whatever is in ``run.dir``. It is for commands that train nothing."""
    return resolve_runs(loader.load_config(source, overrides, lambda path, _: _sizes_at(path)), None)


def load_run_config(run: RunDir, overrides: Iterable[str]) -> Config:
    """Loads a run's saved config and applies overrides, which may name other runs."""
    if not overrides and not derived_steps(saved := run.config()):
        return saved
    run.check_config_file()
    config = loader.load_saved(run.config_file, overrides, sizes_of, find_state=_newest_state)
    return resolve_runs(config, _own_config(str(run.path))) if overrides else config


def override_run_config(config: Config, overrides: Iterable[str]) -> Config:
    """Like `load_run_config`, for a config of the run that is not saved yet."""
    changed = loader.with_overrides(config, overrides, sizes=sizes_of, find_state=_newest_state)
    return resolve_runs(changed, _own_config(config.run.dir))


def _newest_state(run_dir: str) -> dict[str, Any] | None:
    return newest_run_state(RunDir(run_dir))


def checkpoint_at(path: str) -> Checkpoint | None:
    """Returns the checkpoint that `path` names: a run's newest, or the one in that folder.

    Returns None for a model in the Hugging Face format, and raises `InputError` for anything else.
    """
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
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{folder} is an adapter in PEFT's layout. Name the run that made it, or a merged export.")
    # run.json marks a run directory, and owner.json a run's remote folder.
    if not {"run.json", "owner.json"} & set(folder.names()):
        found = "has no config.json and no checkpoint" if folder.names() else "has no config.json, nor anything else"
        raise InputError(f"{folder} {found}. Name a run, one of its checkpoints, or a model in the released layout.")
    return Catalog(path, lambda _: None).nearest(None)


def state_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the state of a checkpoint that the user has named. Damage raises `InputError`."""
    try:
        return checkpoint.state()
    except DamagedCheckpoint as error:
        raise damaged_checkpoint_error(checkpoint, error) from None


def damaged_checkpoint_error(checkpoint: Checkpoint, damage: object) -> InputError:
    """Returns the error for a damaged checkpoint that the user has named.

    Unlike a resume, this does not fall back on an older one: those are other weights than the user asked for.
    """
    return InputError(
        f"the checkpoint {checkpoint.folder} is damaged: {damage}. Name the folder of one that k3 checkpoint verify "
        "finds whole."
    )


def model_of(state: dict[str, Any]) -> ModelConfig:
    """Returns the model config in a checkpoint's state, with special token ids that fit the run's tokenizer.

    If a model that was trained from scratch has an EOS id that does not fit, it gets the tokenizer's, and no BOS or
    padding id. An EOS id that is one above the tokenizer's fits too, since K3 ends a message with the id after its
    [EOS].
    """
    model = state["config"]["model"]
    eos_id = state["tokenizer"]["eos_id"]
    if not model["pretrained"] and model["eos_token_id"] not in (eos_id, eos_id + 1):
        model = model | {"bos_token_id": None, "eos_token_id": eos_id, "pad_token_id": None}
    return ModelConfig.model_validate(model | {"preset": None, "pretrained": None})


def is_inside(path: str, folder: str) -> bool:
    """Returns whether `path` is `folder` or is inside it, after following symbolic links."""
    inner, outer = (text if text.startswith("s3://") else os.path.realpath(text) for text in (path, folder))
    return f"{inner}/".startswith(f"{outer}/")


def _own_config(run_dir: str) -> Config | None:
    """Returns the config that a run has trained with: its newest checkpoint's or, without one, its saved one."""
    run = RunDir(run_dir)
    if state := newest_run_state(run):
        return loader.from_dict(state["config"])
    return run.saved_config() if run.metrics.size() else None


def sizes_of(path: str, run_dir: str) -> ModelConfig:
    """Returns the model config of ``model.pretrained=path``.

    If the run in `run_dir` began from `path`, its own config has the answer, so `path` need not exist any more.
    """
    path = str(locate(path))
    run_dir = str(locate(run_dir))
    own = _own_config(run_dir)
    if own and own.model.pretrained and _names_checkpoint(path, own.model.pretrained):
        return own.model
    if is_inside(path, run_dir) and not (locate(path) / "config.json").is_file():
        raise InputError(
            f"a run cannot start from itself: model.pretrained={path}, and run.dir={run_dir}. Give the new run a "
            "run.dir of its own, or go on with k3 resume."
        )
    return _sizes_at(path)


def _sizes_at(path: str) -> ModelConfig:
    """Reads the model config from a Hugging Face folder or a checkpoint."""
    if (locate(path) / "config.json").is_file():
        return hf_config.read_config(locate(path))
    try:
        checkpoint = checkpoint_at(path)
        assert checkpoint
        return model_of(state_of(checkpoint))
    except InputError as error:
        raise InputError(f"model.pretrained: {error}") from None


def _names_checkpoint(path: str, resolved: str) -> bool:
    """Returns whether `path` is the checkpoint folder `resolved`, or the run that it is in."""
    return path in (resolved, str(locate(resolved).parent.parent))


def resolve_runs(config: Config, own: Config | None) -> Config:
    """Replaces each run that `config` names by the folder of that run's newest checkpoint.

    The named run may train on, and the weights must not change with it. `own` is the config that this run has already
    trained with, if any. Where that has a checkpoint of the named run, the same one is kept.
    """

    def resolve(path: str, earlier: Iterable[str | None]) -> str:
        if kept := next((resolved for resolved in earlier if resolved and _names_checkpoint(path, resolved)), None):
            return kept
        # A recipe can be read and planned before what it names is there. Validation refuses it at a start.
        with suppress(InputError):
            is_resolved = FOLDER_NAME.fullmatch(locate(path).name)
            checkpoint = None if is_resolved else checkpoint_at(path)
            if checkpoint:
                return str(checkpoint.folder)
        return path

    own_teachers = [teacher.path for teacher in own.distill.teachers] if own else []
    teachers = tuple(
        teacher.model_copy(update={"path": resolve(teacher.path, own_teachers)}) for teacher in config.distill.teachers
    )
    pretrained = config.model.pretrained and resolve(config.model.pretrained, [own.model.pretrained] if own else [])
    return _with_base_of_adapters(config.replace(model={"pretrained": pretrained}, distill={"teachers": teachers}), own)


def _with_base_of_adapters(config: Config, own: Config | None) -> Config:
    """Fills in ``train.lora.packed_base``, if the run continues adapters: its `own`, or those of another run."""
    if not config.lora or config.train.lora.packed_base is not None or not config.model.pretrained:
        return config
    found = None if own else adapters_at(config.model.pretrained)
    earlier = lora_of(found[1]) if found else own and own.lora
    if not earlier or earlier.packed_base == config.lora.packed_base:
        return config
    return config.replace(train={"lora": config.train.lora.model_copy(update={"packed_base": earlier.packed_base})})
