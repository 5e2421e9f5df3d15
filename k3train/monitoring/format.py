"""Steps and quantities in words."""

from __future__ import annotations

import re

from k3train.monitoring.primary_metric import beside_headline, has_rollouts, of_validation, reward_words
from k3train.rundir.journal import Entry

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from logs or data must not steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def amount(value: float, unit: str = "") -> str:
    for prefix in ("", "k", "M", "G" if unit else "B", "T", "P"):
        if value < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{value:.3g}{' ' if unit else ''}{prefix}{unit}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def batches(first: int, last: int) -> str:
    return f"the {'batch' if first == last else 'batches'} of {step_range(first, last)}"


def headline_words(figures: Entry, name: str) -> str:
    return f"{name} {(reward_words if name == 'reward' else number)(figures.get(name))}"


def step_summary(line: Entry) -> str:
    first = headline_words(line, "reward" if has_rollouts(line) else "loss")
    parts = [first, *beside_headline(line)]
    if line.get("tokens_per_second") is not None:
        parts.append(f"{amount(line['tokens_per_second'])} tokens/s")
    if line.get("mfu") is not None:
        parts.append(f"MFU {line['mfu']:.1%}")
    return "  ".join(parts)


def step_line(line: Entry, steps: int) -> str:
    parts = [f"step {line['step']}/{steps}", step_summary(line)]
    if "grad_norm" in line:
        parts.append(f"grad norm {number(line['grad_norm'])}")
    if line.get("lr") is not None:
        parts.append(f"lr {line['lr']:.2e}")
    if line.get("expert_load") is not None:
        parts.append(f"busiest expert {line['expert_load']:.2f}x")
    if "val_loss" in line:
        parts.append(f"validation loss {number(line['val_loss'])}")
    return "  ".join(parts + of_validation(line))


def abridged(text: str, limit: int = 600) -> str:
    """A long text without its middle."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} more characters] {text[-(limit // 2) :]}"
