"""A pytest plugin that runs the slow tests behind the README's promises, and one share of the other slow tests."""

import json
from collections import Counter

import pytest

from tests.support.selection.shares import Shares, share_of_commit

SECONDS_FILE = "tests/slow_seconds.json"
# Summed over the tests, as they were recorded: three workers get through this in a third of the time.
SHARE_SECONDS = 600
_PROMISE_SECONDS = 100  # Roughly. It decides only how soon they start.
_PROPERTY = "shared_as"


def pytest_addoption(parser):
    group = parser.getgroup("shares", "shares of the slow tests")
    group.addoption(
        "--share",
        metavar="commit|NUMBER|none",
        help="of the slow tests, run only the promises and one share: the commit's, the one with this number, or none",
    )
    group.addoption(
        "--record-seconds",
        action="store_true",
        help=f"write the slow tests' times to {SECONDS_FILE}, by which they are divided into shares",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "promise: a slow test behind a promise in README.md, which every share runs")
    config.addinivalue_line("markers", "same_share(name): slow tests that are picked together, for a costly fixture")
    if config.option.record_seconds:
        config.pluginmanager.register(Recorder(config))
    if config.option.share is not None:
        config.pluginmanager.register(Selector(config))


def _is_worker(config):
    return hasattr(config, "workerinput")


def _read_seconds(config):
    file = config.rootpath / SECONDS_FILE
    return json.loads(file.read_text()) if file.exists() else {}


def _shared_as(item):
    """The name under which a test is timed and given to a share, or None for a test that no share leaves out."""
    if not item.get_closest_marker("slow") or item.get_closest_marker("promise"):
        return None
    if together := item.get_closest_marker("same_share"):
        return together.args[0]
    # Not item.nodeid, to which xdist adds the test's group.
    return f"{item.parent.nodeid}::{item.name}"


def pytest_itemcollected(item):
    """Reports carry the name, because xdist's controller sees only those."""
    if name := _shared_as(item):
        item.user_properties.append((_PROPERTY, name))


def _name_in(report):
    return dict(report.user_properties).get(_PROPERTY)


class Selector:
    """Leaves out the slow tests of other shares, and says which it kept."""

    def __init__(self, config):
        self._seconds = _read_seconds(config)
        self._shares = Shares(self._seconds, SHARE_SECONDS)
        self._number = config.workerinput["share"] if _is_worker(config) else self._choose(config)
        self._picked = set()
        # xdist would start with the groups that have most tests, however short those are.
        config.option.loadscopereorder = False

    def _choose(self, config):
        asked = config.option.share
        count = self._shares.count
        if asked == "commit":
            return share_of_commit(config.rootpath, count)
        if asked == "none":
            return None
        if not (asked.isdecimal() and 1 <= int(asked) <= count):
            raise pytest.UsageError(f"--share={asked} is not 'commit', 'none' or a number from 1 to {count}")
        return int(asked)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["share"] = self._number

    def pytest_report_header(self):
        number = self._number
        if number is None:
            return "slow tests: the promises alone"
        return f"slow tests: the promises, and share {number} of {self._shares.count}. To repeat it: --share={number}"

    def _is_picked(self, item):
        name = _shared_as(item)
        return name is None or self._shares.share_of(name) == self._number

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not self._is_picked(item)])
        items[:] = filter(self._is_picked, items)

        # The files with the longest tests go first, so that no worker begins a long test as the others finish.
        longest = Counter()
        for item in items:
            name = _shared_as(item)
            seconds = _PROMISE_SECONDS if item.get_closest_marker("promise") else self._seconds.get(name, 0)
            longest[item.path] = max(longest[item.path], seconds)
        items.sort(key=lambda item: -longest[item.path])

    def pytest_runtest_logreport(self, report):
        if name := _name_in(report):
            self._picked.add(name)

    def pytest_terminal_summary(self, terminalreporter):
        if self._number is None:
            return
        terminalreporter.section(f"share {self._number}, with its recorded times")
        for name in sorted(self._picked):
            recorded = f"{self._seconds[name]} s" if name in self._seconds else "none"
            terminalreporter.line(f"{recorded:>7}  {name}")
        terminalreporter.line(self.pytest_report_header())


class Recorder:
    """Writes the times of a run of all slow tests. A test that was skipped or failed keeps the time that it had."""

    def __init__(self, config):
        has_paths = config.args_source == pytest.Config.ArgsSource.ARGS
        if has_paths or config.option.keyword or config.option.share or config.option.markexpr != "slow":
            raise pytest.UsageError("--record-seconds needs every slow test: give -m slow, and no path, -k or --share")
        self._config = config
        self._measured = Counter()
        self._cut_short = set()

    def pytest_runtest_logreport(self, report):
        if name := _name_in(report):
            self._measured[name] += report.duration
            if not report.passed:
                self._cut_short.add(name)

    def pytest_sessionfinish(self, session, exitstatus):
        has_ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not session.shouldfail
        if _is_worker(self._config) or not has_ended or not self._measured:
            return
        before = _read_seconds(self._config)
        seconds = {name: max(1, round(measured)) for name, measured in self._measured.items()}
        seconds |= {name: before[name] for name in self._cut_short if name in before}
        (self._config.rootpath / SECONDS_FILE).write_text(json.dumps(seconds, indent=1, sort_keys=True) + "\n")
