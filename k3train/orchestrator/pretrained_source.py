"""Weights that a run starts or learns from: a released folder, or another run's checkpoint. It needs no torch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from k3train.checkpoint.store.holds import held_path
from k3train.checkpoint.store.pretrained import checkpoint_at, model_of, state_of, unusable
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config, ModelConfig, hf_config
from k3train.config.loader import from_dict
from k3train.config.phases import stage_at
from k3train.data.chat.system_prompts import style_beside, style_of_run
from k3train.data.manifest import ChatStyle, TokenizerInfo
from k3train.data.state import DataState
from k3train.errors import InputError, some
from k3train.storage import StoragePath, locate


@dataclass(frozen=True)
class PretrainedSource:
    path: str  # For a run, the folder of one checkpoint.
    model: ModelConfig
    files: StoragePath  # The tokenizer's, and whatever else an export has beside its weights.
    style: ChatStyle | None
    dtype: str
    qat: bool = False  # A released folder does not say.
    checkpoint: Checkpoint | None = None
    trained_with: TokenizerInfo | None = None

    @classmethod
    def of_release(cls, folder: StoragePath) -> PretrainedSource:
        model = hf_config.read_config(folder)
        narrow = (folder / "config.json").read_json().get("dtype") == "bfloat16"
        return cls(str(folder), model, folder, style_beside(folder), "bfloat16" if narrow else "float32")

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> PretrainedSource:
        state = state_of(checkpoint)
        files = checkpoint.model_files
        config = from_dict(state["config"])
        tokenizer = TokenizerInfo.from_json(state["tokenizer"])
        style = style_of_run(tokenizer.chat, files)
        qat = stage_at(config, checkpoint.step).qat
        return cls(
            str(checkpoint.folder), model_of(state), files, style, config.train.dtype, qat, checkpoint, tokenizer
        )

    def with_draft(self) -> tuple[ModelConfig, int]:
        """The model with any draft, and the steps for which that was tuned."""
        if self.checkpoint is None:
            return hf_config.with_draft(self.files, self.model)
        return self.model, from_dict(state_of(self.checkpoint)["config"]).drafts_at(self.checkpoint.step)

    def tokenizer_name(self) -> str | None:
        """What `load_tokenizer` takes."""
        if {"tokenizer.json", "tiktoken.model"} & set(self.files.names()):
            return str(self.files)
        return "bytes" if self.trained_with and self.trained_with.name == "bytes" else None

    def check_files(self) -> None:
        """By their names or sizes, for a login node. Whoever reads a checkpoint checks its bytes."""
        if self.checkpoint:
            if faulty := self.checkpoint.faulty_files():
                raise unusable(self.checkpoint, f"it lacks all or part of {some(faulty)}")
        elif missing := sorted(set(hf_config.weight_files(self.files).values()) - set(self.files.names())):
            raise InputError(f"{self.path} lacks {some(missing)}, which its index lists")


def read_origin(path: str) -> PretrainedSource:
    """`path` is a run directory, its ``checkpoint.remote``, the folder of one checkpoint, or a released folder."""
    checkpoint = checkpoint_at(path)
    return PretrainedSource.of_checkpoint(checkpoint) if checkpoint else PretrainedSource.of_release(locate(path))


def read_held_origin(config: Config, path: str) -> PretrainedSource:
    """The run's ``model.pretrained`` or one of its teachers, even if a rollback of its own run has moved it."""
    return read_origin(held_path(config, path))


def _parent_state(config: Config) -> dict[str, Any]:
    """The state of the checkpoint that ``model.pretrained`` names. Released weights have none."""
    checkpoint = checkpoint_at(held_path(config, config.model.pretrained)) if config.model.pretrained else None
    return state_of(checkpoint) if checkpoint else {}


def inherited_history(config: Config) -> DataState:
    """Where a new run begins in each dataset: after what the run of its first weights has read."""
    state = _parent_state(config)
    return DataState.from_json(state.get("data", []), state.get("gaps", ())).handed_down(state.get("step", 0))


def inherited_order(config: Config) -> dict[str, Any] | None:
    """Where a new run begins in the order of RL's prompts, if the run of its first weights has drawn any."""
    return _parent_state(config).get("rl", {}).get("order")


def origin_if_there(config: Config) -> PretrainedSource | None:
    """That of ``model.pretrained``, which a run that has a checkpoint of its own can do without."""
    with suppress(InputError, OSError):
        return read_held_origin(config, config.model.pretrained) if config.model.pretrained else None
    return None
