"""Rollbacks of stopped runs: the data, the old branch, every tier, and a kill half-way."""

import functools
import itertools
import os
import random
import shutil
from pathlib import Path

import pytest

import k3train
from k3train.checkpoint.store.catalog import Catalog, choose
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.checkpoint.store.remote import Remote
from k3train.checkpoint.store.rollback import abandoned, carry_out_rollback, new_rollback
from k3train.checkpoint.store.tiers import committed, newest_step
from k3train.data.state import DataState, MixturePhase, SourceWeight
from k3train.errors import InputError, K3Error
from k3train.launch.validate import check_run
from k3train.oncall.rollback import roll_back
from k3train.rundir import RunDir
from k3train.rundir.events import RollbackFailed
from k3train.rundir.rollbacks import RollbackHistory, add_skipped_batches, current_metrics_record, request_rollback
from k3train.rundir.timing import read_timing
from k3train.storage import LocalPath
from tests.support.commands import events, exact, k3, k3_json, refusal
from tests.support.training import differing, quick, run_loop, saved_tensors

SETTINGS = ["optim.schedule=constant", "optim.warmup_steps=0", "checkpoint.every_steps=2", "checkpoint.keep=9"]


def hashes(run):
    return [line["batch_hash"] for line in k3train.Run(run).metrics()]


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints]


def roll_back_to(run, to, skip=None):
    warnings = []
    return roll_back(RunDir.open(run), to, skip, "a test", 60, warnings.append) | {"warnings": warnings}


@pytest.fixture(scope="module")
def trained(text_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    assert run_loop(quick(run, text_data, *SETTINGS, "train.steps=12")) == 0
    return run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_any_skips_leave_the_batches_of_each_stage_as_if_those_had_never_been_there():
    def history(gaps):
        made = DataState((), gaps)
        for first, names, batch in ((1, "ab", 3), (12, "c", 2), (20, "de", 5)):
            shares = tuple(SourceWeight(name * 16, 10_000, 1 + index, name) for index, name in enumerate(names))
            made = made.continued(MixturePhase(first, 8, batch, 0, shares))
        return made

    def batch(made, step):
        return [made.sequence(step, row) for row in range(made.phase(step).global_batch)]

    generator = random.Random(0)
    stages = (range(1, 12), range(12, 20), range(20, 30))
    for _ in range(40):
        gaps = []
        left = [list(range(100)) for _ in stages]
        for _ in range(4):
            first = generator.randint(1, 25)
            skipped = range(first, first + generator.randint(1, 5))
            gaps = add_skipped_batches(gaps, skipped[0], skipped[-1], [12, 20])
            for stage, places in zip(stages, left, strict=True):
                places[: len(stage)] = [
                    place for step, place in zip(stage, places, strict=False) if step not in skipped
                ]
        ours = history(gaps)
        for phase, stage, places in zip(history(()).phases, stages, left, strict=True):
            assert [batch(ours, step) for step in stage] == [
                batch(DataState([phase]), stage[0] + place) for place in places[: len(stage)]
            ]


def test_a_later_period_reads_on_from_behind_the_skipped_batches():
    shares = (SourceWeight("a" * 16, 10_000, 1, "a"),)
    history = (
        DataState((), [(3, 4)]).continued(MixturePhase(1, 8, 2, 0, shares)).continued(MixturePhase(6, 8, 3, 0, shares))
    )
    assert history.phases[1].shares[0].offset == (5 + 4) * 2 * 8


def test_skipped_batches_stay_out_through_resumes_layouts_and_further_rollbacks(run, trained, text_data):
    first = hashes(run)
    journal = (run / "metrics.jsonl").read_bytes()
    said = k3("rollback", run, "--to", 4, "--skip", "6:7", "--reason", "bad\nshard").stdout
    assert "from step 12 to 4, skipping the batches of steps 6 to 7" in said and "k3 resume" in said
    now = k3_json("status", run)
    assert (now["state"], now["step"], now["checkpoint_step"]) == ("stopped", 4, 4) and hashes(run) == first[:4]
    assert now["loss"] == k3train.Run(trained).metrics()[3]["loss"]
    again = k3_json("rollback", run, "--to", 4, "--skip", "6:7")
    assert (again["branch"], again["done"], [c["step"] for c in again["kept"]]) == (1, True, [6, 8, 10, 12])
    assert choose(again["kept"][-1]["path"], None).model_files.names()
    assert [choose(str(run / "rolled-back-1"), step).step for step in (None, 8)] == [12, 8]
    (event,) = events(run, "rollback", branch=1, step=4, from_step=12, skip=[6, 7], automatic=False)
    assert event["reason"].endswith(": bad shard")

    assert run_loop(quick(run, text_data, *SETTINGS, "train.steps=6")) == 0
    assert exact(k3train.Run(run).metrics()[:5]) == exact(k3train.Run(trained).metrics()[:5])
    assert run_loop(quick(run, text_data, *SETTINGS, "train.steps=8", "parallel.dp=2")) == 0
    assert hashes(run) == first[:5] + first[7:10]
    assert k3_json("data", "show", run, "--step", 7)["batch_hash"] == first[8]
    assert k3_json("data", "show", run, "--step", 7, "--attempt", 1)["batch_hash"] == first[6]

    assert roll_back_to(run, 2, (4, 4))["branch"] == 2
    assert run_loop(quick(run, text_data, *SETTINGS, "train.steps=8")) == 0
    assert hashes(run) == first[:3] + first[4:5] + first[7:11]
    assert (run / "metrics.jsonl").read_bytes().startswith(journal) and not events(run, "divergence")
    assert [line.get("branch", 0) for line in k3train.Run(run).metrics()] == [0] * 2 + [2] * 6
    assert steps(abandoned(RunDir(run), 2).committed()) == [4, 6, 8]


@pytest.mark.xdist_group("s3")
@pytest.mark.slow
def test_no_tier_gives_back_the_old_branch_even_if_s3_was_away(s3, text_data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    new = tmp_path / "new"
    endpoint = os.environ["AWS_ENDPOINT_URL"]

    def attempt(folder, last):
        tiers = [f"checkpoint.remote={s3}", f"checkpoint.local_dir={tmp_path}/node", f"train.steps={last}"]
        assert run_loop(quick(folder, text_data, *SETTINGS, *tiers), environment={"AWS_ENDPOINT_URL": endpoint}) == 0
        return events(folder, "resume")[-1:]

    attempt(run, 8)
    first = hashes(run)
    with monkeypatch.context() as away:
        away.setattr(Remote, "claim", lambda _: (_ for _ in ()).throw(OSError("it does not answer")))
        assert "has not heard of the rollback" in roll_back_to(run, 2, (3, 3))["warnings"][0]
    assert [(e["step"], e["tier"]) for e in attempt(run, 4)] == [(2, "shared")]
    assert [row["step"] for row in Catalog(s3, print).rows()] == [2, 4]
    assert steps(Remote(RunDir(new), s3).tier.committed()) == [2, 4, 6, 8]  # The old branch is still there.

    # To a step that only S3 has, and on to a cluster that has nothing else.
    shutil.rmtree(run / "checkpoints/step-00000002")
    assert roll_back_to(run, 2, (4, 4))["warnings"] == []
    RunDir(new).create()
    with Remote(RunDir(new), s3).adopting():
        pass
    assert [(e["step"], e["tier"]) for e in attempt(new, 6)] == [(2, "remote")]
    assert hashes(new) == [first[3], *first[5:8]]
    assert [row["step"] for row in Catalog(s3, print).rows()] == [2, 4, 6]


class Killed(BaseException):
    pass


def test_a_rollback_that_is_killed_anywhere_is_either_not_begun_or_finished_later(
    trained, text_data, tmp_path, monkeypatch
):
    def kill_at(count, real):
        def call(*arguments):
            if next(calls) >= count:
                raise Killed
            return real(*arguments)

        return call

    halfway = []
    for count in itertools.count():
        folder = RunDir(shutil.copytree(trained, tmp_path / str(count)))
        calls = itertools.count()
        folder.create()
        with monkeypatch.context() as patched:
            for owner, name in ((os, "rename"), (os, "replace"), (LocalPath, "remove")):
                patched.setattr(owner, name, kill_at(count, getattr(owner, name)))
            # A killed process holds no lease.
            patched.setattr("k3train.rundir.lease._process", lambda _: "another")
            try:
                roll_back_to(folder.path, 6, (8, 8))
                break
            except Killed:
                pass
        assert newest_step(folder) == (6 if RollbackHistory.of(folder).course else 12)
        if (folder.checkpoints / "step-00000012").exists() and abandoned(folder, 1).committed():
            halfway.append(shutil.copytree(folder.path, tmp_path / f"halfway-{count}"))
        assert roll_back_to(folder.path, 6, (8, 8))["branch"] == 1 and len(events(folder.path, "rollback")) == 1
        assert (steps(committed(folder)), steps(abandoned(folder, 1).committed())) == ([2, 4, 6], [8, 10, 12])
    assert count > 8 and len(halfway) == 2

    (halfway[0] / "requests/rollback").unlink()
    for folder in (halfway[0], tmp_path / "0"):
        assert run_loop(quick(folder, text_data, *SETTINGS, "train.steps=9")) == 0
    assert hashes(halfway[0]) == hashes(trained)[:7] + hashes(trained)[8:10]
    assert differing(saved_tensors(halfway[0]), saved_tensors(tmp_path / "0")) == []
    assert len(events(halfway[0], "rollback")) == len(events(halfway[0], "replay_agrees", step=7)) == 1


def test_a_request_whose_checkpoint_has_gone_is_dropped_and_nothing_else(run):
    request_rollback(RunDir(run), new_rollback(4, (5, 5), "a test", automatic=False, in_remote=False))
    with pytest.raises(InputError, match=r"under way .* --to 4 --skip 5:5"):
        roll_back_to(run, 2)
    shutil.rmtree(run / "checkpoints/step-00000004")
    with pytest.raises(K3Error, match="checkpoint of step 4 is gone"):
        roll_back_to(run, 4, (5, 5))
    (run / "requests/rollback").touch()
    carry_out_rollback(RunDir(run), RunDir(run).config(), 2, functools.partial(RunDir(run).record, 2))
    assert newest_step(RunDir(run)) == 12 and len(hashes(run)) == 12 and not RunDir(run).requests()


def test_a_request_that_is_called_off_is_not_blamed_on_an_earlier_failure(run, monkeypatch):
    RunDir(run).record(1, RollbackFailed(id="earlier", step=2, reason="the checkpoint of step 2 is gone"))
    monkeypatch.setattr(
        "k3train.oncall.rollback.request_rollback", lambda *_: None
    )  # As if its file were deleted at once.
    with pytest.raises(K3Error, match="the request was withdrawn"):
        roll_back_to(run, 4, (5, 5))


def test_a_copy_that_is_rolled_back_neither_takes_nor_changes_the_originals_remote(run, tmp_path):
    original = RunDir(run)
    url = str(tmp_path / "remote")
    original.create()
    original.save_config(config := load_run_config(original, [f"checkpoint.remote={url}", "checkpoint.keep=1"]))
    assert Remote(original, url).catch_up(config.checkpoint) == [12]
    copy = shutil.copytree(run, tmp_path / "copy")
    assert "is a copy of" in roll_back_to(copy, 0, (1, 1))["warnings"][0] and choose(url, None).step == 12
    with pytest.raises(InputError, match="is a copy of"):
        check_run(RunDir(copy).config())


def test_the_frozen_records_are_read():
    frozen = RunDir(Path(__file__).parents[1] / "frozen/v1/diagnostics")
    lineage = RollbackHistory.of(frozen)
    assert (lineage.skipped_batches(1), lineage.skipped_batches(), current_metrics_record(frozen)["step"]) == (
        [(6, 2)],
        [(4, 1), (5, 2)],
        2,
    )
    assert [lineage.course_of(step) for step in (2, 3)] == [0, 2]
    assert read_timing(frozen)["slowest"]["node"] == "b" and read_timing(frozen)["cause"] == "slow_host"


def test_a_mistake_is_refused_with_its_fix_and_changes_nothing(run):
    (run / "checkpoints/step-00000008/rank-00000.safetensors").write_bytes(b"")
    before = sorted(run.rglob("*"))
    for to, skip, words in (
        (5, None, "nearest before it is --to 4"),
        (1, None, "--to 0, the start"),
        (8, None, "damaged"),
        (4, (4, 6), "skip from step 5"),
        (4, (13, 14), "after the run's last step"),
        (12, None, "nothing to roll back"),
    ):
        with pytest.raises(InputError, match=words):
            roll_back_to(run, to, skip)
    assert "such as 120:135" in refusal("rollback", run, "--to", 4, "--skip", "7:5")
    assert sorted(run.rglob("*")) == before
    RunDir(run).save_config(load_run_config(RunDir(run), ["train.global_batch=4"]))
    assert "train.global_batch: 2 -> 4" in roll_back_to(run, 4, (6, 6))["warnings"][0]
