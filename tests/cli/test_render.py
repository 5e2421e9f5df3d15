"""The helpers with which commands format their output."""

import pytest

from k3train.cli.render.table import table
from k3train.monitoring.format import long_duration, significant_duration


def test_a_table_aligns_its_columns_and_leaves_no_trailing_space():
    rows = [["name", "count", "note"], ["a", 7, ""], ["longer", 1234567, "x"]]
    assert table(rows, right=[1], indent="  ") == [
        "  name      count  note",
        "  a             7",
        "  longer  1234567  x",
    ]
    assert table([]) == []


@pytest.mark.parametrize(
    ("seconds", "long", "precise"),
    [
        (0.00165, "0 s", "1.65 ms"),
        (91.94, "92 s", "91.9 s"),
        (600, "10 min", "600 s"),
        (9000, "2.5 h", "2.5 h"),
        (3.5 * 86400, "3.5 days", "3.5 days"),
        (1042 * 86400, "1,042 days", "1,042 days"),
    ],
)
def test_durations(seconds, long, precise):
    assert (long_duration(seconds), significant_duration(seconds)) == (long, precise)
