"""A run's newest validation of each dataset, parts of the reward and benchmark scores, as JSON values and as tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from k3train.monitoring.format import number, one_line
from k3train.rundir import RunDir
from k3train.rundir.scores import latest_scores

Values = Mapping[str, Mapping[str, Any]]  # The figures of each dataset or score, by its name.
_LONGEST_NAME = 60


def newest_benchmarks(run: RunDir) -> dict[str, dict[str, Any]]:
    """Returns the ``benchmarks`` of ``k3 status --json`` and ``k3 report --json``."""
    return {
        name: {"step": step, "value": score.value, "stderr": score.stderr}
        for name, (step, score) in latest_scores(run).items()
    }


def validation_rows(validation: Values) -> list[list[str]]:
    """Returns a header and a row for each dataset, or nothing without any."""
    rows = [
        [one_line(name, _LONGEST_NAME), str(each["step"]), number(each["loss"]), _optional(each["bits_per_byte"])]
        for name, each in validation.items()
    ]
    return [["dataset", "step", "loss", "bits per byte"], *rows] if rows else []


def benchmark_rows(benchmarks: Values) -> list[list[str]]:
    """Returns a header and a row for each score, or nothing without any."""
    rows = [
        [one_line(name, _LONGEST_NAME), str(each["step"]), number(each["value"]), _optional(each["stderr"])]
        for name, each in benchmarks.items()
    ]
    return [["task", "step", "score", "std. error"], *rows] if rows else []


def reward_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """Returns a header and a row for each term of the reward, each named part and each pass@k, or nothing."""
    parts = summary["reward_parts"]
    validated = summary["val_reward_parts"]
    rows = [[f"from the {one_line(name)}", number(value), ""] for name, value in summary["reward_terms"].items()]
    for name in sorted({*parts, *validated}):
        label = f"part {one_line(name, _LONGEST_NAME)}"
        rows.append([label, _optional(parts.get(name)), _optional(validated.get(name))])
    rows += [[f"pass@{one_line(k)}", "", number(value)] for k, value in summary["val_pass_at"].items()]
    return [["reward", "training", "validation"], *rows] if rows else []


def _optional(value: float | None) -> str:
    return "" if value is None else number(value)
