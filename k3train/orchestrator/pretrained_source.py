"""Describes the weights that a run starts from or distills from. This module does not import torch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from k3train.checkpoint.store.base import find_base, lora_of
from k3train.checkpoint.store.holds import held_path
from k3train.checkpoint.store.pretrained import checkpoint_at, damaged_checkpoint_error, model_of, state_of
from k3train.checkpoint.store.resume_checks import adapter_changes
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config, ModelConfig, hf_config
from k3train.config.loader import from_dict
from k3train.config.lora import LoraConfig
from k3train.config.phases import phase_at
from k3train.data.chat.system_prompts import style_in_folder, style_of_run
from k3train.data.manifest import ChatStyle, TokenizerInfo
from k3train.data.state import DataState
from k3train.errors import InputError, some
from k3train.storage import StoragePath, locate


@dataclass(frozen=True)
class PretrainedSource:
    """A Hugging Face folder or another run's checkpoint, with what is known of the model in it."""

    path: str  # For a run, the folder of one checkpoint.
    model: ModelConfig
    files: StoragePath  # The folder with the tokenizer, and whatever else an export has beside its weights.
    style: ChatStyle | None
    dtype: str
    qat: bool = False  # Whether it was trained with quantization. A Hugging Face folder does not say.
    checkpoint: Checkpoint | None = None
    trained_with: TokenizerInfo | None = None  # The tokenizer that a checkpoint records.
    lora: LoraConfig | None = None  # The settings of the adapters, if that is what a checkpoint holds.

    @classmethod
    def of_hf_folder(cls, folder: StoragePath) -> PretrainedSource:
        """Describes a Hugging Face folder."""
        model = hf_config.read_config(folder)
        is_bfloat16 = (folder / "config.json").read_json().get("dtype") == "bfloat16"
        return cls(str(folder), model, folder, style_in_folder(folder), "bfloat16" if is_bfloat16 else "float32")

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> PretrainedSource:
        """Describes a run's checkpoint."""
        state = state_of(checkpoint)
        files = checkpoint.model_files
        config = from_dict(state["config"])
        tokenizer = TokenizerInfo.from_json(state["tokenizer"])
        style = style_of_run(tokenizer.chat, files)
        qat = phase_at(config, checkpoint.step).qat
        dtype = config.train.dtype
        lora = lora_of(state)
        return cls(str(checkpoint.folder), model_of(state), files, style, dtype, qat, checkpoint, tokenizer, lora)

    def with_its_adapters(self, config: Config) -> Config:
        """Returns a config whose model has these adapters, if any, so that it computes as they were trained."""
        if self.lora is None:
            return config
        return config.replace(train={"lora": self.lora, "freeze": (), "unfreeze": (), "fp8_matmuls": False})

    def check_continues_adapters(self, config: Config) -> None:
        """Refuses a config under LoRA that cannot go on training this source's adapters."""
        assert self.lora and config.lora
        adds_mtp = config.model.num_nextn_predict_layers > self.model.num_nextn_predict_layers
        changed = adapter_changes(self.model, self.lora, config.lora)
        if adds_mtp or (config.model.vision and not self.model.vision):
            changed = f"it adds {'an MTP layer' if adds_mtp else 'a vision tower'}"
        if changed:
            raise InputError(
                f"model.pretrained={self.path} has LoRA's adapters, which this run would continue, and the config "
                f"changes them: {changed}. Give the same settings, or start from a merged k3 checkpoint export."
            )

    def with_draft(self) -> tuple[ModelConfig, int]:
        """Returns the model's config with any draft layer, and the number of tokens that the draft was tuned for."""
        if self.checkpoint is None:
            return hf_config.with_draft(self.files, self.model)
        return self.model, from_dict(state_of(self.checkpoint)["config"]).draft_tokens_at(self.checkpoint.step)

    def tokenizer_name(self) -> str | None:
        """Returns the argument for `load_tokenizer`, or None if the tokenizer is unknown."""
        if {"tokenizer.json", "tiktoken.model"} & set(self.files.names()):
            return str(self.files)
        return "bytes" if self.trained_with and self.trained_with.name == "bytes" else None

    def check_files(self) -> None:
        """Refuses missing or truncated files. It reads only names and sizes, so it is quick on a login node."""
        if self.checkpoint:
            if faulty := self.checkpoint.faulty_files():
                raise damaged_checkpoint_error(self.checkpoint, f"it lacks all or part of {some(faulty)}")
            if self.lora:
                find_base(self.checkpoint, state_of(self.checkpoint))
        elif missing := sorted(set(hf_config.weight_files(self.files).values()) - set(self.files.names())):
            raise InputError(f"{self.path} lacks {some(missing)}, which its index lists")


def read_pretrained(path: str) -> PretrainedSource:
    """Describes `path`: a run directory, its ``checkpoint.remote``, one checkpoint, or a Hugging Face folder."""
    checkpoint = checkpoint_at(path)
    return PretrainedSource.of_checkpoint(checkpoint) if checkpoint else PretrainedSource.of_hf_folder(locate(path))


def read_held_pretrained(config: Config, path: str) -> PretrainedSource:
    """Describes the run's ``model.pretrained`` or a teacher, even if a rollback of the source run has moved it."""
    return read_pretrained(held_path(config, path))


def _parent_state(config: Config) -> dict[str, Any]:
    """Returns the state of the checkpoint that ``model.pretrained`` names. A Hugging Face folder has none."""
    checkpoint = checkpoint_at(held_path(config, config.model.pretrained)) if config.model.pretrained else None
    return state_of(checkpoint) if checkpoint else {}


def inherited_data_state(config: Config) -> DataState:
    """Returns where a new run begins in each dataset: after what the run behind ``model.pretrained`` has read."""
    state = _parent_state(config)
    return DataState.from_json(state.get("data", []), state.get("gaps", ())).inherited_at(state.get("step", 0))


def inherited_order(config: Config) -> dict[str, Any] | None:
    """Returns where a new run begins in RL's prompts, if the run behind ``model.pretrained`` has drawn any."""
    return _parent_state(config).get("rl", {}).get("order")


def merge_warnings(config: Config) -> list[str]:
    """Warns a new run without LoRA if ``train.qat`` rounds the merged adapters of ``model.pretrained``."""
    source = None if config.lora or not phase_at(config, 1).qat else pretrained_if_readable(config)
    if not (source and source.lora):
        return []
    return [
        f"the adapters of {source.path} are merged, and train.qat then rounds most of their update of the experts "
        f"away. To continue them as they are, set train.lora.rank={source.lora.rank}"
    ]


def pretrained_if_readable(config: Config) -> PretrainedSource | None:
    """Describes ``model.pretrained`` if it can still be read. A run with a checkpoint can do without it."""
    with suppress(InputError, OSError):
        return read_held_pretrained(config, config.model.pretrained) if config.model.pretrained else None
    return None
