"""The files beside an export's weights, which tell a serving engine how to tokenize, prompt and stop."""

from __future__ import annotations

import json
import math
from contextlib import suppress
from typing import Any

from k3train.config import ModelConfig
from k3train.data.chat.jinja import TEMPLATE_FILE, chat_template, merges_across_pieces
from k3train.data.chat.system_prompts import STYLE_FILE, style_bytes, style_of_run
from k3train.data.dataset import PATCH, PATCHES_PER_TOKEN
from k3train.data.manifest import TokenizerInfo
from k3train.data.sources import BYTES
from k3train.data.tokenizer import END_OF_MESSAGE, Tokenizer, load_tokenizer
from k3train.errors import InputError
from k3train.storage import StoragePath

_GENERATION_FILE = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
# vLLM reads this file even for text alone. The values are those by which k3train prepares images and videos.
# The limits are repeated here, since importing the decoders would load Pillow and FFmpeg. A test compares the two.
_PREPROCESSOR_FILE = "preprocessor_config.json"
_PREPROCESSING = {
    "patch_size": PATCH,
    "merge_kernel_size": math.isqrt(PATCHES_PER_TOKEN),
    "in_patch_limit": 65536,
    "patch_limit_on_one_side": 512,
    "fixed_output_tokens": None,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "sample_fps": 8.0,
    "temporal_merge_kernel_size": 4,
    "in_patch_limit_each_frame": 16384,
    "timestamp_mode": "hh:mm:ss.fff",
}


class ServingFiles:
    """Prepares an export's files other than its weights.

    `trained_with` describes the tokenizer and chat style of the run's data. `model_files` is the run's folder of
    tokenizer and config files.

    `files` maps names to contents, with the chat template and stop tokens that the run was trained on. `model` has the
    matching end-of-sequence id. `first_config` is what ``config.json`` keeps from the model that the run began with,
    plus settings for engines. `warnings` say what an engine will not be able to do.
    """

    def __init__(self, model: ModelConfig, trained_with: TokenizerInfo, model_files: StoragePath) -> None:
        self.files = {name: (model_files / name).read_bytes() for name in model_files.names()}
        self.first_config = self._read_json("config.json")
        self.files.pop("config.json", None)
        self.first_config.pop("language_model_only", None)
        if model.vision is None:  # SGLang would otherwise build a vision tower, and not notice that it has no weights.
            self.first_config["language_model_only"] = True
        self.warnings: list[str] = []
        self.model = model
        tokenizer = _load_run_tokenizer(trained_with, model_files)
        stop_ids = [model.eos_token_id, trained_with.eos_id]
        # Only a model that was tuned on conversations has a chat style. It ends its turn with END_OF_MESSAGE.
        if style := style_of_run(trained_with.chat, model_files):
            self.files[STYLE_FILE] = style_bytes(style)
            if tokenizer and END_OF_MESSAGE in tokenizer.special:
                self.model = model.model_copy(update={"eos_token_id": tokenizer.special[END_OF_MESSAGE]})
                stop_ids = [self.model.eos_token_id, trained_with.eos_id]
                self._replace_template(chat_template(style, tokenizer))
                if "tokenizer.json" in self.files and merges_across_pieces(style, tokenizer):
                    self.warnings.append(
                        f"the tokenizer {trained_with.name} merges the pieces of K3's tags, so {TEMPLATE_FILE} gives "
                        "other ids than the model was trained on. Send an engine the ids that k3 generate --json shows"
                    )
            else:
                self.warnings.append(
                    f"{model_files} lacks the run's tokenizer, so the export has no chat template or stop id"
                )
        if "tiktoken.model" in self.files and not any(name.endswith(".py") for name in self.files):
            self.warnings.append(
                "other engines need the release's tokenizer files beside tiktoken.model. Copy them there"
            )
        known = [token for token in dict.fromkeys(stop_ids) if token is not None and token < model.vocab_size]
        self._write_json(_GENERATION_FILE, self._read_json(_GENERATION_FILE) | {"eos_token_id": known or None})
        if _PREPROCESSOR_FILE not in self.files:
            self._write_json(_PREPROCESSOR_FILE, {"media_proc_cfg": _PREPROCESSING})

    def _replace_template(self, template: str) -> None:
        """Installs the run's chat template, and removes any that came with the tokenizer, which is another model's."""
        self.files.pop("chat_template.json", None)
        self.files[TEMPLATE_FILE] = template.encode()
        config = self._read_json(_TOKENIZER_CONFIG)
        if "chat_template" in config:
            del config["chat_template"]
            self._write_json(_TOKENIZER_CONFIG, config)

    def _read_json(self, name: str) -> dict[str, Any]:
        """Returns the JSON object in one of `files`, or {} if there is no such file."""
        try:
            return dict(json.loads(self.files.get(name, b"{}")))
        except (ValueError, TypeError) as error:
            raise InputError(f"the run's copy of {name} is not a JSON object: {error}") from None

    def _write_json(self, name: str, value: dict[str, Any]) -> None:
        self.files[name] = json.dumps(value, indent=1).encode() + b"\n"


def _load_run_tokenizer(trained_with: TokenizerInfo, model_files: StoragePath) -> Tokenizer | None:
    """Returns the tokenizer that the run was trained with, or None if `model_files` does not have it."""
    with suppress(InputError):
        is_bytes = trained_with.fingerprint == BYTES.fingerprint and not model_files.names()
        return load_tokenizer("bytes" if is_bytes else str(model_files), stored=trained_with)
    return None
