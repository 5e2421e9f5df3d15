"""The ``budget`` section."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from k3train.config.fields import Section


class BudgetConfig(Section):
    """The ``budget`` section: what the run's time costs."""

    price: Annotated[float, Field(gt=0, lt=1e15)] | None = None
    """The price of a GPU-hour, in any currency. With it, `k3 plan`, `status`, `report` and MLflow give the
    [cost](budget.md).
    """

    def cost(self, gpu_hours: float | None) -> float | None:
        """Returns what `gpu_hours` cost, or None if they or the price are unknown."""
        return None if self.price is None or gpu_hours is None else self.price * gpu_hours
