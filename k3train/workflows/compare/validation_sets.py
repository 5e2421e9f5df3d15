"""Says whether the validation losses of several runs are measured on the same tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from k3train.config.data import DataSource
from k3train.config.phases import phase_at, phases_of
from k3train.config.source_names import source_names
from k3train.errors import some
from k3train.workflows.compare.results import RunResult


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
    sources = [each for each in config.data.counted_validation or phases_of(config)[0].sources if each.weight != 0]
    is_whole = bool(config.data.counted_validation)
    paths = {name: path for path, name in source_names(config).items()}
    if path := paths.get(metric.partition("/")[2]):  # One dataset's own sample depends on no other.
        sequences = config.train.eval_source_sequences or sequences
        sources = [DataSource(path=path)]
        is_whole = any(source.path == path for source in config.data.validation)
    datasets = [(fingerprints.get(source.path, source.path), source.weight if sources[1:] else 1) for source in sources]
    names = some(source.path + (f" (weight {source.weight:g})" if source.weight else "") for source in sources)
    holdout = None if is_whole else config.data.holdout
    text = names if holdout is None else f"the last {100 * holdout:g}% of {names}"
    aspects["the validation data"] = (datasets, holdout), text
    length = phase_at(config, result.validation.get("step", result.step)).seq_len
    aspects["the sequence length"] = length, str(length)
    aspects["the number of sequences"] = sequences, str(sequences)
    return aspects
