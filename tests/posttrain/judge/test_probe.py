import pytest

from k3train import load_config
from k3train.errors import InputError
from k3train.launch.validate import check_run
from k3train.posttrain.judge.probe import KNOWN_PAIRS
from tests.support.judges import by_stars, judging, verdict

RIGHT = [right for _, right, _ in KNOWN_PAIRS]


def knowing(request):
    return verdict(request.code, *(9 if answer in RIGHT else 1 for answer in request.answers))


def checked(rule, folder, *overrides, **options):
    """The warnings, and the number of matches that the judge was asked for."""
    with judging(lambda request: rule(request) if request.code else "OK") as server:
        judge = f"judge.url={server.url}", "judge.model=m", "judge.retries=0", "judge.instructions=Value stars."
        config = load_config("tiny-rl", ["rl.tasks.0.judge_weight=1", *judge, f"run.dir={folder}/run", *overrides])
        warnings = check_run(config, **options).warnings
    assert not any("Value stars" in str(request.body) for request in server.requests)
    return warnings, len(server.requests) - 1


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (lambda request: verdict(request.code, 8, 3), "chose the first answer in both orders for 4"),
        (lambda request: verdict(request.code, 3, 8), "chose the second answer in both orders for 4"),
        (
            lambda request: verdict(request.code, *(len(a) / 4 for a in request.answers)),
            "preferred the wrong answer for 2",
        ),
        (lambda request: "Both are fine.", "gave no verdict that can be read for 4"),
    ],
)
def test_a_judge_that_cannot_tell_right_from_wrong_is_refused(rule, said, tmp_path):
    with pytest.raises(InputError, match=f"{said}.*judge.probe=false"):
        checked(rule, tmp_path)


def test_a_sound_judge_passes_and_an_unclear_one_gets_a_warning(tmp_path):
    assert checked(knowing, tmp_path) == ([], 8)
    for rule, said in [(by_stars, "called 4 a tie"), (lambda request: (503, {}, {}), "did not answer for 4")]:
        (warning,), _ = checked(rule, tmp_path)
        assert said in warning


def test_no_probe_inside_a_job_or_when_it_is_switched_off(tmp_path):
    assert checked(by_stars, tmp_path, in_job=True) == checked(by_stars, tmp_path, "judge.probe=false") == ([], 0)
