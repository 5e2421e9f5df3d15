"""Words the estimates of a comparison, for the terminal and the plot. They come as ``k3 compare --json`` has them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def estimate_text(estimate: Mapping[str, Any], digits: int = 3) -> str:
    """Returns a value with its interval, as in "1.25 (1.1 to 1.42)"."""
    value, low, high = (estimate[key] for key in ("value", "low", "high"))
    interval = "unbounded" if low is None else f"{low:.{digits}g} to {high:.{digits}g}"
    return f"{value:.{digits}g} ({interval})"


def multiplier_text(multiplier: Mapping[str, Any]) -> str:
    """Returns a compute multiplier with the loss at which it holds."""
    return f"{estimate_text(multiplier)} at a loss of {multiplier['loss']:.4g}"


def law_text(fit: Mapping[str, Any], metric: str) -> str:
    """Returns a fit's formula, and the intervals of its parameters."""
    floor = fit["floor"]
    formula = f"{fit['scale']:.4g} * FLOPs^-{fit['exponent']['value']:.4g}"
    parts = [
        f"{metric} = {floor['value']:.4g} + {formula}" if floor and floor["value"] else f"{metric} = {formula}",
        f"exponent {estimate_text(fit['exponent'])}",
        f"floor {estimate_text(floor)}" if floor else "too few points to fit a floor",
        f"scatter {fit['scatter']:.2%}",
    ]
    return "; ".join(parts)
