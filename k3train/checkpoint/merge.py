"""Merges LoRA's adapters into their base for an export, and measures what the export's rounding does to them."""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch import Tensor

from k3train.checkpoint.weights import AdaptedWeights
from k3train.kernels.reference.quantize import E2M1, round_to_mx

_WARN_ABOVE = 0.1
_MXFP4 = "MXFP4"


class Merge:
    """Reads W + scale·B·A for an export in `dtype`, whose routed experts may be `packed` in MXFP4.

    The adapters' *update* is scale·B·A. Rounding drops what is small beside W, and enlarges some of the rest.
    """

    def __init__(self, weights: AdaptedWeights, dtype: torch.dtype, *, packed: bool) -> None:
        self._weights = weights
        self._dtype = dtype
        self._packed = packed
        # Sums of squares, by the name of the format.
        self._updates: defaultdict[str, float] = defaultdict(float)
        self._errors: defaultdict[str, float] = defaultdict(float)

    def read_rows(self, name: str, rows: slice) -> Tensor:
        """Returns some rows of a merged tensor, in float32."""
        base = self._weights.base_rows(name, rows)
        if name not in self._weights.adapted:
            return base.data
        update = torch.zeros_like(base.data)
        self._weights.add_update(name, base.holding(update))
        merged = base.data + update
        if self._packed and merged.ndim == 3:
            format_name = _MXFP4
            stored = round_to_mx(merged, E2M1) - round_to_mx(base.data, E2M1)
        else:
            format_name = str(self._dtype).removeprefix("torch.")
            stored = merged.to(self._dtype).float() - base.data.to(self._dtype).float()
        self._updates[format_name] += update.square().sum().item()
        self._errors[format_name] += (stored - update).square().sum().item()
        return merged

    @property
    def errors(self) -> dict[str, float]:
        """For each format, the norm of the update's error over that of the update. Without the update it would be 1."""
        return {name: math.sqrt(self._errors[name] / size) for name, size in self._updates.items() if size > 0}

    def warnings(self) -> list[str]:
        """Returns a warning for each format that has changed the update by much."""
        return [
            f"rounding to {name} has changed the adapters' update{' of the routed experts' if name == _MXFP4 else ''} "
            f"by {error:.0%} of its size; to leave it out would be 100%. Compare k3 eval of the export with that of "
            "the run. --format peft loses nothing"
            for name, error in self.errors.items()
            if error > _WARN_ABOVE
        ]
