"""What a verifier may return."""

import math

import numpy as np
import pytest

from k3train.posttrain.environments.protocol import EnvironmentFault
from k3train.posttrain.environments.scores import score_of


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (True, (1, {})),
        (np.float32(0.5), (0.5, {})),
        ({}, (0, {})),
        ({"right": np.True_, "long": -0.25, "tests": None}, (0.75, {"right": 1, "long": -0.25})),
        ({"score": 0, "turns": 7}, (0, {"turns": 7})),
    ],
)
def test_the_score_is_the_sum_of_the_parts_unless_it_is_given(returned, expected):
    assert score_of(returned) == expected


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "a finite number, or a dict of named ones, not None"),
        ("1", "not '1'"),
        ({"score": 1, "right": math.nan}, "finite number for right, not nan"),
        ({"score": None}, "finite number for score"),
        ({"a": {"b": 1}}, "finite number for a"),
        ({"a": 10**400}, "finite number for a"),
        ({"a": 1e308, "b": 1e308}, "finite sum"),
        ({"a/b": 1}, "named 'a/b'"),
        ({"a\n": 1}, "A name has"),
        ({3: 1}, "named 3"),
        ({"a": 1, "Total": 1}, "name it score"),
        ({f"p{n}": 0 for n in range(33)}, "33 parts"),
    ],
)
def test_anything_else_is_a_fault_that_names_the_cause(returned, message):
    with pytest.raises(EnvironmentFault, match=message):
        score_of(returned)
