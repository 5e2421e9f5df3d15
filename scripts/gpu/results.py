"""The results file: every call of `make gpu`, with its machine, and what each of its parts found."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

_VERSION = 1
# Of a long error, this many characters are kept from each end.
_ERROR_END = 10_000


class ResultsError(Exception):
    """The results file cannot be added to."""


@dataclass
class PartResult:
    """What a part has found so far. A part that is killed together with `make gpu` keeps the status `running`."""

    name: str
    status: str = "running"
    seconds: int = 0
    tests: dict[str, dict[str, Any]] = field(default_factory=dict)
    figures: list[dict[str, str]] = field(default_factory=list)
    output: str = ""  # The end of what it printed.

    def add(self, record: dict[str, Any]) -> None:
        if "test" not in record:
            self.figures.append(record)
            return
        name = record.pop("test")
        # What follows a failure, such as the end of its worker, says less than the failure did.
        if self.tests.get(name, {}).get("outcome") == "failed":
            return
        if len(error := record.get("error", "")) > 2 * _ERROR_END:
            record["error"] = f"{error[:_ERROR_END]}\n[...]\n{error[-_ERROR_END:]}"
        self.tests[name] = record

    def summary(self) -> list[str]:
        """A line for the part, and one for each figure and for each test that failed or did not finish."""
        outcomes = Counter(test["outcome"] for test in self.tests.values())
        counts = "".join(f", {count} {outcome}" for outcome, count in sorted(outcomes.items()))
        lines = [f"{self.name}: {self.status} after {self.seconds} s{counts}"]
        for name, test in self.tests.items():
            if test["outcome"] == "failed":
                lines.append(f"  failed {name}: {_cause(test['error']):.200}")
            elif test["outcome"] == "unfinished":
                lines.append(f"  unfinished {name}")
        lines += [f"  {figure['figure']:<58} {figure['value']}" for figure in self.figures]
        if self.status == "failed" and not outcomes["failed"]:
            lines += [f"  {line}" for line in self.output.splitlines()[-3:]]
        return lines


def _cause(error: str) -> str:
    """The first line of the exception, which pytest marks with an E."""
    lines = error.splitlines() or [""]
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[0])


class Results:
    """Adds one call to the file at `path`, after the earlier calls that it holds."""

    def __init__(self, path: Path, machine: dict[str, Any]) -> None:
        self.path = path
        self.parts: list[PartResult] = []
        self._earlier = _read_calls(path)
        self._call = {"started": datetime.now(UTC).isoformat(timespec="seconds"), "machine": machine}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.write()
        except OSError as error:
            raise ResultsError(f"cannot write {path}: {error}") from None

    def write(self) -> None:
        """Replaces the file in one step, so that it is whole whenever this process is killed."""
        call = self._call | {"parts": [asdict(part) for part in self.parts]}
        unfinished = self.path.with_name(f".{self.path.name}.tmp")
        unfinished.write_text(json.dumps({"version": _VERSION, "calls": [*self._earlier, call]}, indent=1) + "\n")
        unfinished.replace(self.path)


def _read_calls(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    try:
        content = json.loads(path.read_text())
    except (OSError, ValueError):
        content = None
    if not isinstance(content, dict) or content.get("version") != _VERSION or "calls" not in content:
        raise ResultsError(f"{path} is not a results file of make gpu. Name another with RESULTS=FILE.")
    return content["calls"]
