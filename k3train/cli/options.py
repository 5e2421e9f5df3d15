"""Options that take a number above 0, such as the price that ``k3 plan``, ``status`` and ``report`` share."""

from __future__ import annotations

from typing import Annotated, Any

import typer


def positive_option(help: str) -> Any:
    """Returns an option that takes a finite number above 0."""

    def check(value: float | None) -> float | None:
        if value is not None and not 1e-9 < value < 1e15:
            raise typer.BadParameter("it must be a number above 0")
        return value

    return typer.Option(help=help, callback=check, show_default=False)


Price = Annotated[float | None, positive_option("Of a GPU-hour, in any currency. By default, budget.price.")]
