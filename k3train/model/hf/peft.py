"""Writes LoRA's adapters in PEFT's layout, under the names of the released model's modules.

A folder has ``adapter_config.json`` and ``adapter_model.safetensors``. Each routed expert has an adapter of its own.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from k3train.config import ModelConfig
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import adapted_names, adapter_specs
from k3train.config.parameters import ParameterSpec, parameter_specs
from k3train.model.hf.names import expert_name
from k3train.model.hf.writer import Fetch
from k3train.model.safetensors_io import TensorSpec, as_bytes, encode_header
from k3train.storage import StoragePath

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def peft_name(spec: ParameterSpec, expert: int = 0) -> str:
    """Returns PEFT's name for A or B of an adapter. In a stack, it is that of one `expert`."""
    return _PREFIX + (expert_name(spec, expert) if spec.is_expert_stack else spec.hf_name)


def adapter_config(model: ModelConfig, lora: LoraConfig, base: str | None) -> dict[str, Any]:
    """Returns the content of ``adapter_config.json``. `base` is the folder of the model that is adapted."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "target_modules": _target_modules(model, lora),
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": False,
        "use_rslora": False,
        "use_dora": False,
        "modules_to_save": None,
        "inference_mode": True,
    }


def _target_modules(model: ModelConfig, lora: LoraConfig) -> list[str] | str:
    """Selects just the adapted modules: by the ends of their names or, where those cannot, by a regular expression."""
    chosen = set(adapted_names(model, lora))
    modules = {
        name: (expert_name(spec, 0) if spec.is_expert_stack else spec.hf_name).removesuffix(".weight")
        for name, spec in parameter_specs(model).items()
    }
    adapted = [module for name, module in modules.items() if name in chosen]
    taken = {end for name, module in modules.items() if name not in chosen for end in _ends(module)}
    ends = [next((end for end in _ends(module) if end not in taken), None) for module in adapted]
    if all(ends):
        return sorted(set(filter(None, ends)))
    return "|".join(re.escape(module).replace(r"\.experts\.0\.", r"\.experts\.\d+\.") for module in adapted)


def _ends(module: str) -> Iterable[str]:
    """Yields the ends of a module's name, shortest first, as long as they have no layer's or expert's number."""
    parts = module.split(".")
    for first in reversed(range(len(parts))):
        if parts[first].isdigit():
            return
        yield ".".join(parts[first:])


class PeftLayout:
    """The adapters of `lora` as a folder for PEFT or a serving engine, in `dtype`. `base` is as in `adapter_config`."""

    def __init__(self, model: ModelConfig, lora: LoraConfig, dtype: torch.dtype, base: str | None) -> None:
        self.config = adapter_config(model, lora, base)
        self.dtype = dtype
        self._parameters = adapter_specs(model, lora)
        self.files = {WEIGHTS_FILE: list(self._parameters)}
        self.total_bytes = sum(TensorSpec(spec.shape, dtype).nbytes for spec in self._parameters.values())

    def specs(self, name: str) -> dict[str, TensorSpec]:
        """Returns the stored tensors that one of our tensors becomes. Their bytes, in this order, are its own."""
        spec = self._parameters[name]
        matrix = TensorSpec(spec.shape[-2:], self.dtype)
        return {peft_name(spec, expert): matrix for expert in range(spec.shape[0] if spec.is_expert_stack else 1)}

    def header(self) -> bytes:
        """Returns the bytes of the weights' file that precede the tensors. Those follow in the order of `files`."""
        return encode_header({key: spec for name in self._parameters for key, spec in self.specs(name).items()}, {})

    def write(self, folder: StoragePath, fetch: Fetch, progress: Callable[[int], None] = lambda _: None) -> None:
        """Writes both files, with one of our tensors in memory at a time.

        The config is removed first and written last, so an interrupted folder is never taken for an adapter.
        """
        if (folder / CONFIG_FILE).is_file():
            (folder / CONFIG_FILE).remove()
        written = 0
        with (folder / WEIGHTS_FILE).create() as stream:
            stream.write(self.header())
            for name, spec in self._parameters.items():
                written += stream.write(as_bytes(fetch(name, slice(0, spec.shape[0])).to(self.dtype)))
                progress(written)
        (folder / CONFIG_FILE).write_json(self.config)
