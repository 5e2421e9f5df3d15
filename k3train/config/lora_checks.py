"""Refuses the settings that cannot go with LoRA, and a base that LoRA would have to round or could not train."""

from __future__ import annotations

from typing import TYPE_CHECKING

from k3train.config.architecture import MX_BLOCK_SIZE, ModelConfig
from k3train.config.lora_parameters import adapted_names
from k3train.errors import InputError
from k3train.storage import locate

if TYPE_CHECKING:
    from k3train.config.schema import Config

NOT_MXFP4 = "Leave train.lora.packed_base out to keep them as they are, or set train.qat=true to round them."


def check_lora(config: Config) -> None:
    """Raises `ValueError` if the config has LoRA, and a setting that cannot go with it."""
    lora = config.lora
    if lora is None:
        return
    train = config.train
    if train.freeze or train.unfreeze:
        raise ValueError(
            f"train.{'freeze' if train.freeze else 'unfreeze'} cannot go with train.lora, which freezes the whole "
            "base. Choose what is adapted with train.lora.targets."
        )
    if config.draft.tune:
        raise ValueError(
            "draft.tune=true cannot go with train.lora, which freezes the MTP layer. Tune the draft of a merged export."
        )
    if train.fp8_matmuls:
        raise ValueError("train.fp8_matmuls=true cannot go with train.lora. Leave one of them out.")
    adapted_names(config.model, lora)  # It raises if a target matches nothing.
    if lora.packed_base and config.model.width_unfit_for_mxfp4:
        raise ValueError(
            f"train.lora.packed_base=true needs {config.model.width_unfit_for_mxfp4} to be a multiple of "
            f"{MX_BLOCK_SIZE}"
        )
    if lora.packed_base and not config.model.pretrained and not config.always_has_qat:
        raise ValueError(f"train.lora.packed_base=true, but experts from the seed are not in MXFP4. {NOT_MXFP4}")


def lora_warnings(config: Config) -> list[str]:
    """Warns of adapters on random weights, which are good only for trying a layout."""
    if config.lora and not config.model.pretrained:
        return ["train.lora has no model.pretrained, so its frozen base is random"]
    return []


def check_base(config: Config, base: ModelConfig) -> None:
    """Raises `InputError` unless LoRA can use ``model.pretrained``, whose model is `base`, as it is."""
    lora = config.lora
    path = config.model.pretrained
    if lora is None or path is None:
        return
    if lora.packed_base and not config.always_has_qat and not has_mxfp4_experts(path):
        raise InputError(f"train.lora.packed_base=true, but the experts of {path} are not in MXFP4. {NOT_MXFP4}")
    lacking = {
        "an MTP layer": (config.model.num_nextn_predict_layers, base.num_nextn_predict_layers),
        "a vision tower": (config.model.vision, base.vision),
    }
    for part, (wanted, present) in lacking.items():
        if wanted and not present:
            raise InputError(
                f"the config adds {part} to model.pretrained={path}, and train.lora would leave it untrained. "
                "Leave it out, or add it in a run without LoRA."
            )


def has_mxfp4_experts(path: str) -> bool:
    """Returns whether `path` is a folder in the Hugging Face format whose ``config.json`` declares MXFP4."""
    file = locate(path) / "config.json"
    if not file.is_file():
        return False
    values = file.read_json()
    return any("mxfp4" in str(part.get("quantization_config")) for part in (values, values.get("text_config") or {}))
