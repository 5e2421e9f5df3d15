"""Identifies the data that a run validates on, so that a change of it can be reported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from k3train.checkpoint.store.fingerprints import saved_fingerprints
from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.config.phases import phase_at
from k3train.data.state import SourceWeight
from k3train.data.validation import NamedSet, named_sets, source_sequences
from k3train.errors import some


def saved_held_out(state: dict[str, Any]) -> tuple[SourceWeight, ...]:
    """Returns the training datasets whose last part a checkpoint's run holds out for validation.

    If the checkpoint does not list them, they are those of its last data mixture.
    """
    return tuple(SourceWeight(**share) for share in state.get("held_out") or state["data"][-1]["shares"])


def saved_validation_set(state: dict[str, Any], fingerprints: Mapping[str, str]) -> ValidationSet:
    """Returns what a checkpoint's run validated on. `fingerprints` serve for the paths that the checkpoint lacks."""
    fingerprints = {**fingerprints, **saved_fingerprints(state)}
    names = state.get("held_out_names", {})
    return ValidationSet.at(from_dict(state["config"]), state["step"], saved_held_out(state), fingerprints, names)


@dataclass(frozen=True)
class ValidationSet:
    """All that decides the sequences on which ``val_loss`` and each ``val_loss/NAME`` are measured."""

    datasets: tuple[tuple[str, float | None], ...]  # Each dataset's fingerprint, and its weight in the mixture.
    is_held_out: bool  # Whether these are the held-out ends of training datasets, rather than ``data.validation``.
    seq_len: int
    sequences: int
    paths: tuple[str, ...] = field(compare=False)  # For messages only.
    named: dict[str, NamedSet]
    source_sequences: int | None

    @classmethod
    def at(
        cls,
        config: Config,
        step: int,
        held_out: Sequence[SourceWeight],
        fingerprints: Mapping[str, str],
        earlier_names: Mapping[str, str],
    ) -> ValidationSet:
        """Returns the validation set at `step`: ``data.validation``, or else the ends of the datasets in `held_out`."""
        counted = config.data.counted_validation
        # Beside any weight, even one of 0, a missing one is 1. A dataset alone has the whole mixture with any weight.
        default = 1.0 if any(source.weight is not None for source in config.data.validation) else None
        weights = [source.weight or default for source in counted] if len(counted) != 1 else [None]
        datasets = list(zip((fingerprints.get(source.path, source.path) for source in counted), weights, strict=True))
        return cls(
            datasets=tuple(datasets or ((share.dataset, share.weight) for share in held_out)),
            is_held_out=not counted,
            seq_len=phase_at(config, step).seq_len,
            sequences=config.train.eval_sequences,
            paths=tuple([source.path for source in counted] or [share.path for share in held_out]),
            named=named_sets(config, fingerprints, held_out, earlier_names),
            source_sequences=source_sequences(config, config.train.eval_sequences),
        )

    @property
    def names(self) -> dict[str, str]:
        """The name of each dataset, by its fingerprint."""
        return {named.dataset: name for name, named in self.named.items()}

    def changes_from(self, earlier: ValidationSet) -> dict[str, str]:
        """Describes, by metric, how this set differs from `earlier`. It has none whose values can still be compared."""
        if change := self._mixture_change(earlier):
            return {"val_loss": change}
        if not (self.sequences and earlier.sequences and self.source_sequences and earlier.source_sequences):
            return {}
        if self.source_sequences != earlier.source_sequences:
            return {"each val_loss/NAME": f"{self.source_sequences} sequences, not {earlier.source_sequences}"}
        changes = {}
        for name, now in self.named.items():
            before = earlier.named.get(name, now)
            if now != before:
                texts = (_describe([each.path], each.is_held_out) for each in (now, before))
                changes[f"val_loss/{name}"] = _other_data(*texts)
        return changes

    def _mixture_change(self, earlier: ValidationSet) -> str | None:
        changes = []
        if (self.datasets, self.is_held_out) != (earlier.datasets, earlier.is_held_out):
            changes.append(_other_data(*(_describe(each.paths, each.is_held_out) for each in (self, earlier))))
        if self.seq_len != earlier.seq_len:
            changes.append(f"sequences of {self.seq_len} tokens, not {earlier.seq_len}")
        if self.sequences and earlier.sequences and self.sequences != earlier.sequences:
            changes.append(f"{self.sequences} sequences, not {earlier.sequences}")
        return "; ".join(changes) if changes and (self.sequences or earlier.sequences) else None


def _describe(paths: Sequence[str], is_held_out: bool) -> str:
    return f"the held-out end of {some(paths)}" if is_held_out else some(paths)


def _other_data(now: str, before: str) -> str:
    return f"other data in {now}" if now == before else f"{now}, not {before}"
