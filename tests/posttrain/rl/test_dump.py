"""The files of the dump of all rollouts: their writer and their reader."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from k3train.errors import InputError
from k3train.posttrain.rl import dump
from k3train.rundir import RunDir
from k3train.rundir.rollbacks import Rollback, RollbackHistory
from k3train.rundir.rollout_dump import append_lines, dump_file, read_dump
from k3train.storage import locate

FROZEN = Path(__file__).parents[2] / "frozen" / "v1" / "rollout-dump"


@pytest.fixture
def run(tmp_path):
    run = RunDir(tmp_path / "run")
    run.create()
    return run


def record(step=1, attempt=1, branch=0, **more):
    place = {"step": step, "attempt": attempt, "branch": branch, "group": 0, "answer": 0}
    return {"version": 1, **place, "tokens": np.arange(3), **more}


def write(run, *records, finished=True):
    first = records[0]
    writer = dump.DumpWriter(run, first["attempt"], 0)
    writer.add(first["step"], list(records))
    writer.finish(60)
    assert writer.take_losses() == (0, None)
    if finished:
        place = {name: first[name] for name in ("step", "attempt", "branch")}
        run.metrics.append(place | {"time": 1, "dump_lines": len(records)})


def read(run, **options):
    warnings = []
    return list(read_dump(run, warnings.append, **options)), warnings


def test_version_1_is_read(run):
    shutil.copytree(FROZEN, run.path, dirs_exist_ok=True)
    rollouts, warnings = read(run)
    assert [rollout["split"] for rollout in rollouts] == ["train"] * 2 + ["validation"] and not warnings
    for rollout in rollouts:
        assert rollout["score"] == pytest.approx(sum(rollout["parts"].values()))
        assert rollout["messages"][0]["role"] == "assistant" and len(rollout["tokens"]) == len(rollout["log_probs"])


def test_steps_that_ran_twice_are_told_apart(run):
    for place in [(9, 1), (10, 1), (11, 1), (10, 2), (11, 2), (11, 3, 1)]:
        write(run, record(*place))
    write(run, record(12, 3, 1), finished=False)
    RollbackHistory((Rollback("a", 1, 10, None, False, "asked", False, settled=True),)).write(locate(run.path))
    everything, warnings = read(run, all_attempts=True)
    assert [(each["step"], each["attempt"], each["status"]) for each in everything] == [
        *[(9, 1, "kept"), (10, 1, "replaced"), (10, 2, "kept")],
        *[(11, 1, "rolled_back"), (11, 2, "rolled_back"), (11, 3, "kept"), (12, 3, "unfinished")],
    ]
    assert [each["attempt"] for each in read(run)[0]] == [1, 2, 3] and not warnings
    assert [each["attempt"] for each in read(run, step=10)[0]] == [2]


def test_the_reader_says_what_is_damaged_missing_or_newer(run):
    with pytest.raises(InputError, match=r"no dump .* rl\.dump_rollouts=true"):
        read(run)
    write(run, record(text="é\ud800\u2028"), record(answer=1))
    file = dump_file(run, 1, 1, 0)
    file.write_bytes(file.read_bytes()[:-9])
    (whole,), (damaged, missing) = read(run)
    assert (whole["text"], whole["tokens"]) == ("é?\u2028", [0, 1, 2])
    assert "line 2 of" in damaged and "lacks 1 of the rollouts of step 1" in missing
    file.write_text('{"version": 2}\n')
    with pytest.raises(InputError, match="version 2"):
        read(run)


def test_a_failed_write_leaves_no_half_line(run):
    def until_the_disk_is_full():
        yield b'{"half'
        raise OSError("No space left on device")

    file = dump_file(run, 1, 1, 0)
    append_lines(run, file, [b"{}\n"])
    with pytest.raises(OSError, match="No space"):
        append_lines(run, file, until_the_disk_is_full())
    assert file.read_bytes() == b"{}\n"


def test_a_hung_file_system_holds_nothing_up_and_every_loss_is_counted(run, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(dump, "append_lines", lambda *_: released.wait())
    monkeypatch.setattr(dump, "_MOST_WAITING_TOKENS", 6)
    writer = dump.DumpWriter(run, 1, 0)
    for step in range(1, 6):
        writer.add(step, [record(step)])
    assert writer.take_losses() == (3, "the run directory's file system does not keep up")
    writer.finish(0)
    assert writer.take_losses()[0] == 2
    released.set()
