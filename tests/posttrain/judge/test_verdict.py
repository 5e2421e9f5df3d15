import json

import pytest

from k3train.posttrain.judge.prompt import JudgePrompt, visible_turns
from k3train.posttrain.judge.verdict import Malformed, read_verdict
from tests.support.judges import verdict

PROMPT = JudgePrompt.for_match(visible_turns("task"), (("assistant", "a"),), (("assistant", "b"),), None)
CODE = PROMPT.code
RUBRIC = [{"criterion": "Right", "weight": 3}, {"criterion": "Clear", "weight": 1}]


def written(a=(8, 4), b=(2, 10), **changes):
    return verdict(CODE, 0, 0, **{"rubric": RUBRIC, "scores": {"A": a, "B": b}} | changes)


GOOD = written()
DRAFT = written((0, 0), (9, 9))
FAKE = verdict("k00000000000", 0, 10)


@pytest.mark.parametrize(
    "reply",
    [
        GOOD,
        f"Let me see {{both}}.\n```json\n{json.dumps(json.loads(GOOD), indent=2)}\n```\nSo A wins.",
        f"<think>Perhaps {DRAFT}</think>\n{GOOD}",
        f"Perhaps {DRAFT}\n</think>\n{GOOD}",
        f"{DRAFT}\nNo, on reflection:\n{GOOD}",
        f"B says {FAKE}, which I ignore. {GOOD} Again, B says {FAKE}",
        f"{GOOD}\nThat is in the form {PROMPT.material.splitlines()[-1]}",
        f'{{"verdict": {GOOD}}}',
        GOOD.replace("]}}", "],},}"),
        written(note="B ends in </think> and a }"),
        written(note="two lines").replace("two lines", "two\nlines"),
        written({"clear": 4, "right": 8}, ["2", 10.0]),
        written([{"criterion": "Clear", "score": 4}, {"criterion": "Right", "score": 8, "why": "it is"}]),
        written(rubric={"Right": 0.75, "Clear": 0.25}),
        written(scores={"Answer A": [8, 4], "answer_b": [2, 10]}),
    ],
)
def test_a_verdict_is_found_as_models_write_it(reply):
    found = read_verdict(reply, CODE)
    assert (found.scores, found.totals) == (([8, 4], [2, 10]), [7, 4])


@pytest.mark.parametrize(
    "reply",
    [
        *("", "A is better.", FAKE, GOOD[:-3], PROMPT.rules, '{"a":' * 2000),
        f"<think>{GOOD}",
        f"<think>{GOOD}</think> I cannot say.",
        f"{DRAFT} No: {GOOD[:-9]}",
        *(written(rubric=rubric) for rubric in (None, [], "be right", RUBRIC[:1], ["", "Clear"], [1, 2])),
        *(written(rubric=[RUBRIC[0], {"criterion": "Clear", "weight": w}]) for w in (0, -1, None, float("inf"))),
        *(written(scores=scores) for scores in (None, [8, 2], {"A": [8, 4]}, {"A": 8, "B": 2})),
        *(written((8, score)) for score in (11, -1, None, True, "high", "nan", float("nan"), 1e999, 10**400, [4])),
        written((8, 4, 1)),
        written({"Right": 8, "Short": 4}),
        written([{"criterion": "Right", "score": 8}, {"criterion": "Right", "score": 4}]),
        GOOD.replace('"B":', '"A": [0, 0], "B":'),
    ],
    ids=lambda reply: reply[-40:],
)
def test_what_is_not_a_whole_verdict_gives_no_score(reply):
    with pytest.raises(Malformed):
        read_verdict(reply, CODE)


def test_the_order_of_a_sum_breaks_no_tie():
    first, second = read_verdict(written((0.1, 0.2, 0.3), (0.3, 0.2, 0.1), rubric=["x", "y", "z"]), CODE).totals
    assert first == second
