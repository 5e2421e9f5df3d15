"""Finds the datasets that a config names, and checks that the model can train on them."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from k3train.config import Config
from k3train.config.fields import BUILTIN_PREFIX
from k3train.config.phases import key_of, stages_of
from k3train.data.chat.system_prompts import own_wording_warning, style_beside
from k3train.data.manifest import MANIFEST, VERSION, Manifest, TokenizerInfo
from k3train.errors import InputError, did_you_mean
from k3train.storage import StoragePath, locate

if TYPE_CHECKING:
    from k3train.orchestrator.pretrained_source import PretrainedSource

BYTES = TokenizerInfo("bytes", "bytes", vocab_size=256, eos_id=253, media_id=254)
# The built-in datasets, each with whether it has pictures. All use the byte tokenizer.
_BUILTIN = {"python-stdlib": False, "colours": True, "riddles": False, "sorting": False}
_BUILTIN_CHAT = ("riddles", "sorting")
_BUILD = """
import sys
from k3train.data.synthetic.builtin import build
from k3train.storage import locate
build(sys.argv[1], locate(sys.argv[2]))
"""


def _builtin_name(path: str) -> str | None:
    if not path.startswith(BUILTIN_PREFIX):
        return None
    name = path.removeprefix(BUILTIN_PREFIX)
    if name not in _BUILTIN:
        choices = [BUILTIN_PREFIX + known for known in _BUILTIN]
        raise InputError(f"{path} is not one of {', '.join(choices)}.{did_you_mean(path, choices)}")
    return name


def prepared(path: str) -> StoragePath:
    """The folder of a dataset. A built-in one is prepared on first use, in the user's cache."""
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
    folder = prepared(path)
    return folder, Manifest.read(folder)


def current_fingerprints(config: Config) -> dict[str, str]:
    """The fingerprint of each dataset that the run reads, or the checksum of each file of problems, by its path."""
    if not config.rl.tasks:
        return {path: find_dataset(path)[1].fingerprint for _, path in named_sources(config)}
    paths = {task.path for task in config.rl.tasks if task.path and not task.path.startswith(BUILTIN_PREFIX)}
    # A folder that save_to_disk wrote has its own fingerprint in its state.
    files = {path: locate(path) if locate(path).is_file() else locate(path) / "state.json" for path in sorted(paths)}
    return {path: file.checksum() for path, file in files.items() if file.is_file()}


def named_sources(config: Config) -> Iterator[tuple[str, str]]:
    """The config key and the path of each dataset that the run reads."""
    keys = {s.path: key_of(config, stage, "sources") for stage in stages_of(config) for s in stage.sources}
    keys = keys | {s.path: "data.validation" for s in config.data.validation if s.path not in keys}
    return ((key, path) for path, key in keys.items())


def check_sources(config: Config) -> TokenizerInfo:
    """Refuses a missing or damaged dataset, a blend of tokenizers, and ids or pictures that the model cannot take."""
    model = config.model
    tokenizers = dict[str, str]()
    for key, path in named_sources(config):
        try:
            if name := _builtin_name(path):
                tokenizer = BYTES
                pictures = _BUILTIN[name]
                largest = BYTES.vocab_size - 1
            else:
                manifest = Manifest.read(locate(path))
                manifest.check_shards(locate(path))
                tokenizer = manifest.tokenizer
                pictures = manifest.media > 0
                largest = manifest.max_token_id
        except (InputError, OSError) as error:
            raise InputError(f"{key}: {error}") from None
        if largest >= model.vocab_size:
            raise InputError(
                f"{key}: {path} holds token id {largest}, outside the vocabulary of "
                f"model.vocab_size={model.vocab_size}. "
                f"Its tokenizer, {tokenizer.name}, needs model.vocab_size={tokenizer.vocab_size} or more."
            )
        if pictures and model.vision is None:
            raise InputError(
                f"{key}: {path} holds pictures, but the model has no vision tower. Use a preset with one, such as "
                "tiny-vision or k3-vision, or prepare the dataset with --no-images."
            )
        if pictures and tokenizer.media_id != model.media_placeholder_token_id:
            raise InputError(
                f"{key}: {path} marks pictures with id {tokenizer.media_id}, but "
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


def data_warnings(config: Config, origin: PretrainedSource | None = None) -> list[dict[str, Any]]:
    """What a user should know about the run's conversations, each as the details of an event with its `reason`.

    `origin` is that of ``model.pretrained``, and is needed if that is a run.
    """
    warnings = list[dict[str, Any]]()
    wordings = list[tuple[str, dict[str, str], list[str]]]()
    for _, path in named_sources(config):
        if _builtin_name(path) not in (None, *_BUILTIN_CHAT):
            continue
        manifest = Manifest.read(folder := prepared(path))
        if not manifest.chat:
            continue
        from k3train.data.chat.length_filter import fits  # Only conversations cost a login node the import of numpy.

        for fit in fits(config, path, folder, manifest):
            counts = {name: getattr(fit, name) for name in ("use", "seq_len", "conversations", "too_long")}
            warnings.append({"dataset": path, "reason": fit.describe(path), **counts})
        if not manifest.tokenizer.chat:
            continue
        wording = manifest.tokenizer.chat.wording
        used = manifest.chat.options
        if others := [
            other for other, theirs, names in wordings if any(n in used and theirs[n] != wording[n] for n in names)
        ]:
            reason = f"{path} and {others[0]} word their option messages differently. Prepare both with one --wording"
            warnings.append({"dataset": path, "reason": reason})
        wordings.append((path, wording, used))
        if config.model.pretrained and (own := own_wording_warning(wording, used)):
            files = origin.files if origin else locate(config.model.pretrained)
            tuned = origin.style if origin else style_beside(files)
            # A run that began from the seed has no config.json, and has never seen the release's wording.
            if (files / "config.json").is_file() and not (tuned and tuned.wording == wording):
                warnings.append({"dataset": path, "reason": f"in {path}, {own}"})
    return warnings
