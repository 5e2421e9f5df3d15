"""Formats GPU-hours, costs and the table of sources, for ``k3 plan``, ``k3 status`` and ``k3 report``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from k3train.monitoring.format import amount, one_line

Source = Mapping[str, Any]  # An item of ``sources`` in those commands' JSON.
UNKNOWN = "?"
UNKNOWN_NOTE = f"{UNKNOWN} needs a dataset that was not read."


def figure(value: float) -> str:
    """Formats GPU-hours, days, epochs or a cost: whole from 100 on, and otherwise to three digits."""
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 1e-4 or not value else f"{value:.1e}"


def gpu_hours_text(gpu_hours: float, cost: float | None) -> str:
    """Formats GPU-hours, with their cost if it is known."""
    return f"{figure(gpu_hours)} GPU-hours" + ("" if cost is None else f", costing {figure(cost)}")


def tokens_text(tokens: float | None) -> str:
    return UNKNOWN if tokens is None else amount(tokens)


def epochs_text(epochs: float | None) -> str:
    return UNKNOWN if epochs is None else figure(epochs)


def source_rows(sources: Sequence[Source]) -> list[list[str]]:
    """Returns a header and a row for each source. A column that would tell nothing is left out."""
    columns = {"size": ("dataset_tokens", tokens_text), "tokens": ("tokens", tokens_text)}
    optional: dict[str, tuple[str, Callable[[float | None], str]]] = {"epochs": ("epochs", epochs_text)}
    if any(source.get("skipped_tokens") for source in sources):
        optional["skipped"] = ("skipped_tokens", tokens_text)
    if any(source.get("tokens_at_end", source["tokens"]) != source["tokens"] for source in sources):
        optional["tokens at end"] = ("tokens_at_end", tokens_text)
        optional["epochs at end"] = ("epochs_at_end", epochs_text)
    shown = columns | optional
    rows = [[one_line(source["name"]), *(text(source[key]) for key, text in shown.values())] for source in sources]
    return [["source", *shown], *rows]


def has_unknowns(rows: Sequence[Sequence[str]]) -> bool:
    return any(UNKNOWN in row[1:] for row in rows)
