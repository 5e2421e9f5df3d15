"""Finds the datasets that a config names, and checks that the model can train on them."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from k3train.config import Config
from k3train.config.fields import BUILTIN_PREFIX
from k3train.config.phases import key_of, phases_of
from k3train.config.source_names import check_names
from k3train.data.chat.system_prompts import default_wording_warning, style_in_folder
from k3train.data.manifest import BYTES, MANIFEST, VERSION, ChatStyle, Manifest, TokenizerInfo
from k3train.errors import InputError, did_you_mean
from k3train.storage import StoragePath, locate

# The built-in datasets, which `data.synthetic` makes. All use the byte tokenizer.
_BUILTIN = ("python-stdlib", "colours", "riddles", "sorting")
_BUILTIN_WITH_IMAGES = ("colours",)
_BUILTIN_CHAT = ("riddles", "sorting")
# The script that `_build` runs in another process.
_BUILD = """
import sys
from k3train.data.synthetic.builtin import build
from k3train.storage import locate
build(sys.argv[1], locate(sys.argv[2]))
"""


class PretrainedModel(Protocol):
    """What `data_warnings` needs to know of the model that a run starts from."""

    @property
    def files(self) -> StoragePath:
        """The folder with its tokenizer and, if it came from a Hugging Face folder, its ``config.json``."""

    @property
    def style(self) -> ChatStyle | None:
        """The chat style that it was tuned with, if any."""


class _UsedWording(NamedTuple):
    """A dataset's texts for the option messages, and the names of those that occur in it."""

    path: str
    wording: dict[str, str]
    used: list[str]

    def conflicts_with(self, other: _UsedWording) -> bool:
        return any(name in other.used and self.wording[name] != other.wording[name] for name in self.used)


def _builtin_name(path: str) -> str | None:
    """Returns NAME for the path ``builtin:NAME``, and None for any other path."""
    if not path.startswith(BUILTIN_PREFIX):
        return None
    name = path.removeprefix(BUILTIN_PREFIX)
    if name not in _BUILTIN:
        choices = [BUILTIN_PREFIX + known for known in _BUILTIN]
        raise InputError(f"{path} is not one of {', '.join(choices)}.{did_you_mean(path, choices)}")
    return name


def prepared(path: str) -> StoragePath:
    """Returns the folder of a dataset. A built-in one is prepared on first use, in the user's cache."""
    name = _builtin_name(path)
    if name is None:
        return locate(path)
    cache = locate(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "k3train"
    folder = cache / f"{name}-{platform.python_version()}-v{VERSION}"
    if not (folder / MANIFEST).is_file():
        _build(name, folder)
    return folder


def _build(name: str, folder: StoragePath) -> None:
    """Prepares a built-in dataset in another process, so that a command on a login node loads no array library."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-c", _BUILD, name, folder.path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise InputError(f"{BUILTIN_PREFIX}{name} cannot be made in {folder} ({reason}). Check XDG_CACHE_HOME.")


def find_dataset(path: str) -> tuple[StoragePath, Manifest]:
    """Returns the folder and the manifest of the dataset at a path of the config."""
    folder = prepared(path)
    return folder, Manifest.read(folder)


def current_fingerprints(config: Config) -> dict[str, str]:
    """Returns, by path, the fingerprint of each dataset of the run; for RL, the checksum of each problem file."""
    if not config.rl.tasks:
        return {path: find_dataset(path)[1].fingerprint for _, path in named_sources(config)}
    paths = {task.path for task in config.rl.tasks if task.path and not task.path.startswith(BUILTIN_PREFIX)}
    # A folder that save_to_disk wrote has its own fingerprint in its state.
    files = {path: locate(path) if locate(path).is_file() else locate(path) / "state.json" for path in sorted(paths)}
    return {path: file.checksum() for path, file in files.items() if file.is_file()}


def named_sources(config: Config) -> Iterator[tuple[str, str]]:
    """Yields the config key and the path of each dataset that the run reads."""
    keys = {s.path: key_of(config, phase, "sources") for phase in phases_of(config) for s in phase.sources}
    keys = keys | {s.path: "data.validation" for s in config.data.validation if s.path not in keys}
    return ((key, path) for path, key in keys.items())


def check_sources(config: Config) -> TokenizerInfo:
    """Checks that the model can train on the config's datasets, and returns their tokenizer.

    It refuses a missing or damaged dataset, a blend of tokenizers, ids or images that the model cannot take, and a
    source none of whose conversations fits the sequence length.
    """
    check_names(config)
    model = config.model
    tokenizers: dict[str, str] = {}
    for key, path in named_sources(config):
        try:
            if name := _builtin_name(path):
                tokenizer = BYTES
                has_images = name in _BUILTIN_WITH_IMAGES
                max_token_id = BYTES.vocab_size - 1
            else:
                manifest = Manifest.read(locate(path))
                manifest.check_shards(locate(path))
                tokenizer = manifest.tokenizer
                has_images = manifest.media > 0
                max_token_id = manifest.max_token_id
        except (InputError, OSError) as error:
            raise InputError(f"{key}: {error}") from None
        if max_token_id >= model.vocab_size:
            raise InputError(
                f"{key}: {path} holds token id {max_token_id}, outside the vocabulary of "
                f"model.vocab_size={model.vocab_size}. "
                f"Its tokenizer, {tokenizer.name}, needs model.vocab_size={tokenizer.vocab_size} or more."
            )
        if has_images and model.vision is None:
            raise InputError(
                f"{key}: {path} holds images, but the model has no vision tower. Use a preset with one, such as "
                "tiny-vision or k3-vision, or prepare the dataset with --no-images."
            )
        if has_images and tokenizer.media_id != model.media_placeholder_token_id:
            raise InputError(
                f"{key}: {path} marks images with id {tokenizer.media_id}, but "
                f"model.media_placeholder_token_id={model.media_placeholder_token_id}. Set it to {tokenizer.media_id}."
            )
        tokenizers.setdefault(tokenizer.fingerprint, f"{path} has {tokenizer.name} ({tokenizer.fingerprint[:8]})")
        if len(tokenizers) > 1:
            raise InputError(
                f"{key}: one run cannot blend different tokenizers: {', and '.join(tokenizers.values())}. "
                "Prepare every dataset with the same --tokenizer."
            )
    for warning in data_warnings(config):
        if warning.get("use") == "training" and warning["too_long"] == warning["conversations"]:
            raise InputError(f"{warning['reason']}. That leaves none: raise the length.")
    return tokenizer


def data_warnings(config: Config, pretrained: PretrainedModel | None = None) -> list[dict[str, Any]]:
    """Returns the warnings about the run's conversations, each as the details of an event, with its ``reason``.

    They tell of conversations that are too long, and of option messages (the system messages that declare tools, the
    thinking effort and the like) whose wording differs between two datasets or from the pretrained model's.
    `pretrained` is needed only if ``model.pretrained`` names a run.
    """
    warnings: list[dict[str, Any]] = []
    seen: list[_UsedWording] = []
    for _, path in named_sources(config):
        if _builtin_name(path) not in (None, *_BUILTIN_CHAT):
            continue
        folder, manifest = find_dataset(path)
        if not manifest.chat:
            continue
        # Imported late, so that a login node loads NumPy only for conversations.
        from k3train.data.chat.length_filter import too_long_warnings

        warnings += too_long_warnings(config, path, folder, manifest)
        if not manifest.tokenizer.chat:
            continue
        this = _UsedWording(path, manifest.tokenizer.chat.wording, manifest.chat.options)
        if others := [other.path for other in seen if other.conflicts_with(this)]:
            reason = f"{path} and {others[0]} word their option messages differently. Prepare both with one --wording"
            warnings.append({"dataset": path, "reason": reason})
        seen.append(this)
        default_wording = default_wording_warning(this.wording, this.used)
        if config.model.pretrained and default_wording:
            files = pretrained.files if pretrained else locate(config.model.pretrained)
            tuned = pretrained.style if pretrained else style_in_folder(files)
            # A run that began from random weights has no config.json, and has never seen Kimi K3's own wording.
            if (files / "config.json").is_file() and not (tuned and tuned.wording == this.wording):
                warnings.append({"dataset": path, "reason": f"in {path}, {default_wording}"})
    return warnings
