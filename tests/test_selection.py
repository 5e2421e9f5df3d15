"""The plugin that picks slow tests, on a small project of its own."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.selection.plugin import SECONDS_FILE, SHARE_SECONDS
from tests.support.selection.shares import Shares, share_of_commit
from tests.support.services import ROOT

SAMPLE = """
import pytest

def test_quick(): pass

@pytest.mark.slow
@pytest.mark.promise
def test_promised(): pass

@pytest.mark.slow
@pytest.mark.xdist_group("group")
@pytest.mark.parametrize("case", ["a", "b"])
def test_long(case): pass

@pytest.mark.slow
@pytest.mark.same_share("pair")
@pytest.mark.parametrize("case", ["a", "b"])
def test_paired(case): pass

@pytest.mark.slow
def test_new(): pass

@pytest.mark.slow
def test_skipped(): pytest.skip()
"""
LONG_A = "tests/test_sample.py::test_long[a]"
LONG_B = "tests/test_sample.py::test_long[b]"
SKIPPED = "tests/test_sample.py::test_skipped"


@pytest.fixture
def project(tmp_path):
    """It has three shares: test_long[a], test_long[b], and the pair with test_skipped."""
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_sample.py").write_text(SAMPLE)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = slow\naddopts = --strict-markers --import-mode=importlib")
    seconds = {LONG_A: SHARE_SECONDS, LONG_B: SHARE_SECONDS, "pair": SHARE_SECONDS - 50, SKIPPED: 50}
    (tmp_path / SECONDS_FILE).write_text(json.dumps(seconds))
    return tmp_path


def run_pytest(project, *arguments, status=0):
    plugins = ["-p", "xdist.plugin", "-p", "tests.support.selection.plugin"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-P", "-m", "pytest", *plugins, "-rp", "-m", "slow", *arguments]
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def passed(output):
    return set(re.findall(r"^PASSED \S+::([^@\s]+)", output, re.MULTILINE))


def git(folder, *arguments):
    settings = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *settings, *map(str, arguments)], cwd=folder, check=True, capture_output=True)


def commit(folder):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "--allow-empty", "--message=next")


def test_successive_commits_run_each_slow_test_once_and_the_promises_always(project):
    commit(project)
    picks = []
    for _ in range(3):
        commit(project)
        picks.append(passed(run_pytest(project, "--share=commit")))
    assert all("test_promised" in pick for pick in picks)
    others = sorted(name for pick in picks for name in pick - {"test_promised"})
    assert others == ["test_long[a]", "test_long[b]", "test_new", "test_paired[a]", "test_paired[b]"]
    assert any({"test_paired[a]", "test_paired[b]"} <= pick for pick in picks)


def test_workers_agree_without_a_history_and_the_printed_option_repeats_the_pick(project):
    output = run_pytest(project, "--share=commit", "--numprocesses=2", "--dist=loadgroup")
    option = re.search(r"To repeat it: (\S+)", output)[1]
    assert passed(output) == passed(run_pytest(project, option)) > {"test_promised"}
    assert re.search(rf"\d+ s  ({re.escape(LONG_A)}|{re.escape(LONG_B)}|pair)\n", output)


def test_the_promises_can_run_alone(project):
    assert passed(run_pytest(project, "--share=none")) == {"test_promised"}


def test_without_its_own_whole_history_a_tree_is_known_by_its_sources(project, tmp_path_factory):
    many = 1 << 40
    by_sources = share_of_commit(project, many)
    commit(project)
    assert share_of_commit(project, many) == by_sources
    commit(project)
    commit(project)
    assert share_of_commit(project, many) == 4

    shallow = tmp_path_factory.mktemp("shallow")
    git(project, "clone", "--depth=2", project.as_uri(), shallow)
    nested = shutil.copytree(project / "tests", project / "nested/tests").parent
    assert share_of_commit(shallow, many) == share_of_commit(nested, many) == by_sources
    (shallow / "tests/test_sample.py").write_text("")
    assert share_of_commit(shallow, many) != by_sources


def test_shares_are_even_and_a_test_beyond_the_limit_has_one_to_itself():
    seconds = {"huge": 900, "large": 80, **{f"small {number}": number for number in range(1, 31)}}
    shares = Shares(seconds, limit=100)
    totals = dict.fromkeys(range(1, shares.count + 1), 0)
    for name, each in seconds.items():
        totals[shares.share_of(name)] += each
    assert totals.pop(shares.share_of("huge")) == 900
    assert len(totals) == 6 and 85 < min(totals.values()) <= max(totals.values()) <= 100


def test_the_times_of_a_whole_run_are_recorded(project):
    (project / SECONDS_FILE).write_text(json.dumps({"gone": 9, LONG_A: 999, SKIPPED: 50}))
    run_pytest(project, "--record-seconds", "--numprocesses=2", "--dist=loadgroup")
    recorded = json.loads((project / SECONDS_FILE).read_text())
    assert recorded.keys() == {LONG_A, LONG_B, SKIPPED, "pair", "tests/test_sample.py::test_new"}
    assert recorded[SKIPPED] == 50 and recorded[LONG_A] < 999


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--share=4"], "or a number from 1 to 3"),
        (["--share=next"], "is not 'commit'"),
        (["--record-seconds", "-k", "long"], "needs every slow test"),
    ],
)
def test_a_mistake_is_refused(project, arguments, message):
    assert message in run_pytest(project, *arguments, status=pytest.ExitCode.USAGE_ERROR)
