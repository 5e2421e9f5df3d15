"""Formats numbers, durations and metrics records for people, and makes untrusted text safe to show."""

from __future__ import annotations

import re

from k3train.config import Config
from k3train.config.secrets import redact
from k3train.monitoring.primary_metric import has_rollouts, reward_text, secondary_metric_phrases, validation_phrases
from k3train.rundir.journal import Entry

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escapes control characters other than tab and newline, so that text from logs or data cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def escape_unprintable(text: str, keep: str = "") -> str:
    """Escapes each unprintable character that is not in `keep`, including those that reverse the text's direction."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def one_line(text: object, limit: int = 600) -> str:
    """Returns untrusted text as one printable line without URL credentials, cut to about `limit` characters."""
    line = redact(" ".join(str(text).split()))
    if len(line) > limit:
        line = line[: limit - 3] + "..."
    return escape_unprintable(line)


def abridged(text: str, limit: int = 600) -> str:
    """Cuts the middle out of a text that is longer than `limit`."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} more characters] {text[-(limit // 2) :]}"


def amount(value: float, unit: str = "") -> str:
    """Formats a quantity to three digits: "1.5B" for a count, and "1.5 GB" with a `unit`."""
    for prefix in ("", "k", "M", "G" if unit else "B", "T", "P"):
        if value < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{value:.3g}{' ' if unit else ''}{prefix}{unit}"


def duration(seconds: float) -> str:
    """Formats a duration roughly: "45 s", "12 min" or "3.5 h"."""
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def precise_duration(seconds: float) -> str:
    """Formats a duration with one decimal and its sign, for tables whose rows should add up."""
    if abs(seconds) < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if abs(seconds) < 7200 else f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    """Formats a loss or a norm. The metrics log has None for one that was not finite."""
    return "not finite" if value is None else f"{value:.4f}"


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def batches(first: int, last: int) -> str:
    """Names the batches of a range of steps: "the batches of steps 3 to 5"."""
    return f"the {'batch' if first == last else 'batches'} of {step_range(first, last)}"


def layout_text(config: Config) -> str:
    """Formats the parallel layout: "dp=2 tp=1 cp=1 pp=1 ep=2"."""
    parallel = config.parallel
    return f"dp={parallel.dp or 1} tp={parallel.tp} cp={parallel.cp} pp={parallel.pp} ep={parallel.ep}"


def primary_metric_text(metrics: Entry, key: str) -> str:
    """Formats the loss or the reward, whichever `key` is, with its name."""
    value = metrics.get(key)
    return f"{key} {reward_text(value) if key == 'reward' else number(value)}"


def step_summary(record: Entry) -> str:
    """Formats a step's main metrics and its speed, for the progress bar."""
    parts = [
        primary_metric_text(record, "reward" if has_rollouts(record) else "loss"),
        *secondary_metric_phrases(record),
    ]
    if record.get("tokens_per_second") is not None:
        parts.append(f"{amount(record['tokens_per_second'])} tokens/s")
    if record.get("mfu") is not None:
        parts.append(f"MFU {record['mfu']:.1%}")
    return "  ".join(parts)


def step_line(record: Entry, total_steps: int) -> str:
    """Formats a step as a line for the log and the terminal."""
    parts = [f"step {record['step']}/{total_steps}", step_summary(record)]
    if "grad_norm" in record:
        parts.append(f"grad norm {number(record['grad_norm'])}")
    if record.get("lr") is not None:
        parts.append(f"lr {record['lr']:.2e}")
    if record.get("expert_load") is not None:
        parts.append(f"busiest expert {record['expert_load']:.2f}x")
    if "val_loss" in record:
        parts.append(f"validation loss {number(record['val_loss'])}")
    return "  ".join(parts + validation_phrases(record))


_DAY_SECONDS = 86400


def long_duration(seconds: float) -> str:
    """Formats a time as `duration` does, but in days if it is more than two."""
    if seconds <= 2 * _DAY_SECONDS:
        return duration(seconds)
    decimals = 1 if seconds < 1e6 else 0
    return f"{seconds / _DAY_SECONDS:,.{decimals}f} days"


def significant_duration(seconds: float) -> str:
    """Formats a time as `long_duration` does, but with three significant digits below 1,000 seconds."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 999.5:
        return f"{seconds:.3g} s"
    return long_duration(seconds)
