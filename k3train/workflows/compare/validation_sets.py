"""Says whether the validation losses of several runs are measured on the same tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from k3train.config.phases import phase_at, phases_of
from k3train.config.source_names import source_names
from k3train.errors import some
from k3train.workflows.compare.results import RunResult


class _Dataset(NamedTuple):
    """One dataset of a validation."""

    fingerprint: str
    path: str
    weight: float | None = None


def why_not_comparable(results: Sequence[RunResult], metric: str) -> str | None:
    """Describes the first way in which two runs measure `metric` differently, or returns None if none do.

    Datasets are known by their contents, so they may have moved. A run without a checkpoint has no record of those, and
    is taken to have read what the others found under the same path.
    """
    known = {path: fingerprint for result in results for path, fingerprint in result.fingerprints.items()}
    first_with: dict[str, tuple[RunResult, Any, str]] = {}
    for result in results:
        for aspect, (value, text) in _aspects(result, metric, known | result.fingerprints).items():
            first, first_value, first_text = first_with.setdefault(aspect, (result, value, text))
            if value != first_value:
                other = "other contents under that name" if text == first_text else text
                return f"{aspect} is {first_text} in {first.config.run.name}, and {other} in {result.config.run.name}"
    return None


def _aspects(result: RunResult, metric: str, fingerprints: dict[str, str]) -> dict[str, tuple[Any, str]]:
    """Returns each thing that decides the validation's tokens, as a value to compare and as a text to show."""
    config = result.config
    aspects: dict[str, tuple[Any, str]] = {}
    if result.tokenizer:
        aspects["the tokenizer"] = result.tokenizer["fingerprint"], result.tokenizer["name"]
    sequences = config.train.eval_sequences
    datasets = _mixture(result, fingerprints)
    is_whole = bool(config.data.counted_validation)
    if named := _by_name(result, fingerprints).get(metric.partition("/")[2]):  # Its sample depends on no other.
        sequences = config.train.eval_source_sequences or sequences
        datasets = [named]
        is_whole = any(source.path == named.path for source in config.data.validation)
    has_weights = len(datasets) > 1 and any(each.weight for each in datasets)
    names = some(each.path + (f" (weight {each.weight:g})" if has_weights and each.weight else "") for each in datasets)
    holdout = None if is_whole else config.data.holdout
    text = names if holdout is None else f"the last {100 * holdout:g}% of {names}"
    aspects["the validation data"] = ([each.fingerprint for each in datasets], holdout), text
    if has_weights:
        weights = [each.weight or 1 for each in datasets]
        aspects["the validation mixture"] = [round(weight / sum(weights), 6) for weight in weights], text
    elif is_whole and len(datasets) > 1:  # Held-out ends that mix by size have weights once there is a checkpoint.
        aspects["the validation mixture"] = None, f"{text}, by size"
    length = phase_at(config, result.validation.get("step", result.step)).seq_len
    aspects["the sequence length"] = length, str(length)
    aspects["the number of sequences"] = sequences, str(sequences)
    return aspects


def _mixture(result: RunResult, fingerprints: dict[str, str]) -> list[_Dataset]:
    """Returns the datasets of ``val_loss``. A run keeps its first held-out ends when its sources change."""
    config = result.config
    held_out = result.saved.get("held_out")
    if held_out and not config.data.counted_validation:
        return [_Dataset(each["dataset"], each["path"], each["weight"]) for each in held_out]
    sources = config.data.counted_validation or phases_of(config)[0].sources
    return [
        _Dataset(fingerprints.get(each.path, each.path), each.path, each.weight) for each in sources if each.weight != 0
    ]


def _by_name(result: RunResult, fingerprints: dict[str, str]) -> dict[str, _Dataset]:
    """Returns the dataset of each ``val_loss/NAME``, also those that have left the config and are still held out."""
    names = result.saved.get("held_out_names", {})
    kept = {names[each.fingerprint]: each for each in _mixture(result, fingerprints) if each.fingerprint in names}
    return kept | {
        name: _Dataset(fingerprints.get(path, path), path) for path, name in source_names(result.config).items()
    }
