"""Branches whose length is in tokens."""

import pytest

from k3train import Run


def test_too_few_tokens_are_refused_as_tokens(parent, tmp_path):
    with pytest.raises(ValueError, match=r"train.tokens=1, which end at step 1, .* Add more train.tokens"):
        Run(parent).branch([f"run.dir={tmp_path}/new", "train.tokens=1"], step=4)
