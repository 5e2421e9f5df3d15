"""Collects what the checks of a run have to tell the person who starts it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Notes:
    """Output of the checks that is not an error, to be printed before the run starts."""

    previews: list[str] = field(default_factory=list)  # The first problem of each file, as the model reads it.
    warnings: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        return [*self.previews, *(f"warning: {warning}" for warning in self.warnings)]
