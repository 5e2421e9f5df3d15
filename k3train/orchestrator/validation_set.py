"""Identifies the data that a run validates on, so that a change of it can be reported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from k3train.config import Config
from k3train.config.phases import phase_at
from k3train.data.state import SourceWeight
from k3train.errors import some


def saved_held_out(state: dict[str, Any]) -> tuple[SourceWeight, ...]:
    """Returns the training datasets whose last part a checkpoint's run holds out for validation.

    If the checkpoint does not list them, they are those of its last data mixture.
    """
    return tuple(SourceWeight(**share) for share in state.get("held_out") or state["data"][-1]["shares"])


@dataclass(frozen=True)
class ValidationSet:
    """All that decides the sequences on which ``val_loss`` is measured."""

    datasets: tuple[tuple[str, float | None], ...]  # Each dataset's fingerprint, and its weight in the mixture.
    is_held_out: bool  # Whether these are the held-out ends of training datasets, rather than ``data.validation``.
    seq_len: int
    sequences: int
    paths: tuple[str, ...] = field(compare=False)  # For messages only.

    @classmethod
    def at(
        cls, config: Config, step: int, held_out: Sequence[SourceWeight], fingerprints: Mapping[str, str]
    ) -> ValidationSet:
        """Returns the validation set at `step`: ``data.validation``, or else the ends of the datasets in `held_out`."""
        named = config.data.validation
        datasets = [(fingerprints.get(source.path, source.path), source.weight) for source in named]
        return cls(
            datasets=tuple(datasets or ((share.dataset, share.weight) for share in held_out)),
            is_held_out=not named,
            seq_len=phase_at(config, step).seq_len,
            sequences=config.train.eval_sequences,
            paths=tuple([source.path for source in named] or [share.path for share in held_out]),
        )

    def change_from(self, earlier: ValidationSet) -> str | None:
        """Describes how this set differs from `earlier`, or returns None if losses on the two can be compared."""
        changes = []
        if (self.datasets, self.is_held_out) != (earlier.datasets, earlier.is_held_out):
            same_names = self._name() == earlier._name()
            changes.append(f"other data in {self._name()}" if same_names else f"{self._name()}, not {earlier._name()}")
        if self.seq_len != earlier.seq_len:
            changes.append(f"sequences of {self.seq_len} tokens, not {earlier.seq_len}")
        if self.sequences and earlier.sequences and self.sequences != earlier.sequences:
            changes.append(f"{self.sequences} sequences, not {earlier.sequences}")
        return "; ".join(changes) if changes and (self.sequences or earlier.sequences) else None

    def _name(self) -> str:
        return f"the held-out end of {some(self.paths)}" if self.is_held_out else some(self.paths)
