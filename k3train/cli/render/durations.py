"""Extends `monitoring.format.duration` to days and to fractions of a second."""

from __future__ import annotations

from k3train.monitoring.format import duration

_DAY_SECONDS = 86400


def long_duration(seconds: float) -> str:
    """Formats a time as `duration` does, but in days if it is more than two."""
    if seconds <= 2 * _DAY_SECONDS:
        return duration(seconds)
    decimals = 1 if seconds < 1e6 else 0
    return f"{seconds / _DAY_SECONDS:,.{decimals}f} days"


def precise_duration(seconds: float) -> str:
    """Formats a time as `long_duration` does, but with three significant digits below 1,000 seconds."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 999.5:
        return f"{seconds:.3g} s"
    return long_duration(seconds)
