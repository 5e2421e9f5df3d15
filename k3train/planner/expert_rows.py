"""How many rows a dispatch sends when every token chooses its experts at random. This file imports no torch."""

from __future__ import annotations

import math


def chance_of_any(experts: int, chosen: int, held: float) -> float:
    """Returns the chance that a token's `chosen` experts, of `experts`, include any of a given `held`.

    That is the rows that a token sends, on average, to a node or a rank with `held` experts.
    """
    return 1 - math.prod(max(experts - held - index, 0) / (experts - index) for index in range(chosen))
