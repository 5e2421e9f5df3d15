"""Draws a curve over the steps for a terminal, in Braille characters. It needs no NumPy."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

AXIS_WIDTH = 9  # For the labels of the y axis.
MARGIN = AXIS_WIDTH + 2  # The columns before the drawing.
# A Braille character has 4 rows of 2 dots. Its code point is the blank one's plus the bit of each dot that is set.
_BLANK = 0x2800
_BITS = ((1, 8), (2, 16), (4, 32), (64, 128))


def plot_lines(
    steps: Sequence[int],
    low: Sequence[float],
    high: Sequence[float],
    *,
    bottom: float,
    label: Callable[[float], str],
    width: int,
    height: int,
    unicode: bool,
) -> list[str]:
    """Returns a plot of `width` by `height` characters, with its y axis from `bottom` to the highest value.

    Each of the ascending `steps` has a lowest and a highest value. Without `unicode`, it draws with ASCII only.
    """
    top = max(high)
    dot_rows = 4 * height - 1
    cells = [[0] * width for _ in range(height)]
    before = None
    for column, (least, most) in enumerate(_columns(steps, low, high, 2 * width)):
        # Row 0 is at the top. Each column is stretched to touch the one before it, so that the line has no gaps.
        upper, lower = (round((top - value) / ((top - bottom) or 1) * dot_rows) for value in (most, least))
        upper_before, lower_before = before or (upper, lower)
        for row in range(min(upper, lower_before), min(max(lower, upper_before), dot_rows) + 1):
            cells[row // 4][column // 2] |= _BITS[row % 4][column % 2]
        before = (upper, lower)
    labels = {0: label(top), height - 1: label(bottom)}
    return [
        axis_line(labels.get(row, ""), "".join(_character(bits, unicode) for bits in line), unicode)
        for row, line in enumerate(cells)
    ]


def axis_line(label: str, drawing: str, unicode: bool) -> str:
    """Returns one line of a plot: its label, the y axis and the drawing."""
    return f"{label:>{AXIS_WIDTH}} {'│' if unicode else '|'}{drawing}".rstrip()


def step_axis(first: int, last: int, width: int) -> str:
    """Returns the line under a plot, with its first and last step."""
    start = f"step {first}"
    return f"{'':>{MARGIN}}{start}{last:>{width - len(start)}}"


def _columns(
    steps: Sequence[int], low: Sequence[float], high: Sequence[float], count: int
) -> list[tuple[float, float]]:
    """Returns the lowest and highest value in each of `count` columns. One without a point is interpolated."""
    span = steps[-1] - steps[0]
    found: dict[int, tuple[float, float]] = {}
    for step, least, most in zip(steps, low, high, strict=True):
        column = round((step - steps[0]) / (span or 1) * (count - 1))
        least_so_far, most_so_far = found.get(column, (least, most))
        found[column] = (min(least, least_so_far), max(most, most_so_far))

    def interpolated(column: int) -> tuple[float, float]:
        if not span:
            return found[0]
        step = steps[0] + span * column / (count - 1)
        after = min(max(bisect.bisect_right(steps, step), 1), len(steps) - 1)
        share = (step - steps[after - 1]) / ((steps[after] - steps[after - 1]) or 1)
        least, most = (values[after - 1] + share * (values[after] - values[after - 1]) for values in (low, high))
        return least, most

    return [found.get(column) or interpolated(column) for column in range(count)]


def _character(bits: int, unicode: bool) -> str:
    if bits == 0:
        return " "
    return chr(_BLANK + bits) if unicode else "*"
